"""A control plane that is kept and configured."""

import json
import os
import re
import subprocess

import psutil
import pytest

from tests.support.agents import VKNODE, run_vknode
from tests.support.manual import running
from tests.support.releases import SECOND, code_of
from vknode import FatalError, MockProvider
from vknode.dev.control_plane.cluster_directory import ClusterDirectory
from vknode.testing import DevCluster

SCHEDULER = """
apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
profiles: [{schedulerName: mine}]
"""
MINE = """--overrides='{"spec": {"schedulerName": "mine"}}'"""


def test_a_cluster_is_kept_through_a_components_death_and_comes_back_as_configured(tmp_path):
    kept = tmp_path / "my cluster"
    (tmp_path / "my.yaml").write_text(SCHEDULER)
    flags = "--component-arg kube-scheduler=--config=my.yaml --component-arg kube-apiserver=v=1"
    gates = "--component-arg kube-apiserver=--runtime-config=batch/v1=false,policy/v1=true"
    with running(f"vknode dev --cluster-dir '{kept}' {flags} {gates}", tmp_path) as dev:
        assert (dev.kubeconfig, dev.api.get("/apis/batch/v1")) == (kept / "kubeconfig", None)
        dev.sh(f"kubectl run p --image=i {MINE}; kubectl wait pod/p --for=condition=Ready")
        before, kubeconfig = dev.sh("kubectl get pod/p -o yaml"), dev.kubeconfig.read_bytes()
        token = dev.sh("kubectl create token default").strip()

        second = run_vknode("dev", "--cluster-dir", kept)
        assert (second.returncode, "another `vknode dev` is using it" in second.stderr) == (1, True)

        children = psutil.Process(dev.process.pid).children()
        next(child for child in children if child.name() == "kube-scheduler").kill()
        assert dev.process.wait(timeout=20) == 1
        assert "kube-scheduler exited with -9" in dev.output

    assert {"etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler"} < {
        log.stem for log in kept.glob("*.log") if log.stat().st_size
    }
    stored = {"cluster.json", "kubeconfig", "etcd", "ca.key", "front-proxy.crt", "tokens.key"}
    assert stored < {path.name for path in kept.iterdir()}

    class Own(MockProvider):
        pass

    everything = "kube-scheduler, Load-Balancers, metrics-api, pod-api-server, storage"
    with DevCluster(Own, cluster_dir=kept, disable=everything, adopt_node=True) as again:
        assert again.kubeconfig.read_bytes() == kubeconfig
        again.kubectl("create", "service", "loadbalancer", "lb", "--tcp=80")
        again.kubectl("run", "unscheduled", "--image=i")
        assert "has started" in again.kubectl("logs", "p")
        pod = again.kubectl("get", "pod/p", "-o", "yaml")
        assert re.findall(r"(?:startedAt|podIP): .*", pod) == re.findall(
            r"(?:startedAt|podIP): .*", before
        )
        review = {
            "apiVersion": "authentication.k8s.io/v1",
            "kind": "TokenReview",
            "spec": {"token": token},
        }
        assert "authenticated: true" in again.kubectl(
            "create", "-oyaml", "-f-", stdin=json.dumps(review)
        )
        assert "metrics" not in again.kubectl("get", "apiservices")
        assert again.kubectl("get", "storageclasses") == ""
        assert "<pending>" in again.kubectl("get", "service/lb")
        assert again.kubectl("get", "pod/unscheduled", "-ojsonpath={.spec.nodeName}") == ""


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("notes.txt", "mine", "it is not empty, and holds no cluster"),
        ("cluster.json", '{"version": 2}', "a later release"),
        ("cluster.json", "{", "cluster.json cannot be read"),
    ],
)
def test_a_directory_that_is_not_ours_is_refused_and_left_as_it_is(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(FatalError, match=cause):
        DevCluster(cluster_dir=tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: text}


def test_a_kept_cluster_keeps_its_version_unless_another_is_given(tmp_path):
    ClusterDirectory(tmp_path).begin_run("one.29")
    with pytest.raises(FatalError, match=r"--kubernetes-version 'one\.29'"):
        DevCluster(cluster_dir=tmp_path)
    DevCluster(cluster_dir=tmp_path, kubernetes_version="1.34")


def test_a_cluster_that_the_second_release_has_kept_opens_whole(tmp_path):
    def dev(script, variables):
        command = [VKNODE, "dev", "--cluster-dir=kept", "--nodes=2", "--", "sh", "-ec", script]
        options = {"cwd": tmp_path, "env": os.environ | variables, "timeout": 180, "text": True}
        return subprocess.check_output(command, **options)

    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    manifest = {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "c"}}
    (tmp_path / "claim.json").write_text(json.dumps(manifest | {"spec": claim}))
    make = """
        kubectl create -f claim.json
        kubectl run p --image=i
        kubectl wait pvc/c --for=jsonpath={.status.phase}=Bound
        kubectl wait pod/p --for=condition=Ready
    """
    look = """
        cat "$KUBECONFIG"; echo
        kubectl get nodes,pods,pvc,pv --output=jsonpath='{..metadata.uid} {..phase} {..podIP}'
        kubectl get pod/p --output=jsonpath='{..startedAt} {..restartCount} {..ready}'
    """
    before = dev(f"({make}) >&2; {look}", code_of(SECOND))
    assert "Running Bound Bound" in before
    assert not (tmp_path / "kept/nodes.json").exists()  # which only this release writes
    use = "kubectl logs p; kubectl run q --image=i; kubectl wait pod/q --for=condition=Ready"
    assert dev(f"({use}; kubectl delete pod q) >&2; {look}", {}) == before
