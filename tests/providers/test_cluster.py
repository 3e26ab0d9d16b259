"""Two real control planes. The remote one's node is an agent with the process provider."""

import base64
import json
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from tests.support.agents import AgentProcess
from tests.support.api import Api, condition
from tests.support.space import Space, container, status_of, terminated, waiting
from tests.support.tools import tool_dir
from tests.support.waiting import until
from vknode import Running
from vknode.pods.resolve.inputs import plain_pod
from vknode.providers.cluster import ClusterProvider
from vknode.providers.cluster.inbound import state_of
from vknode.providers.cluster.outbound import remote_pod
from vknode.providers.cluster.remote import Remote
from vknode.testing import Conformance, ControlPlane

pytestmark = pytest.mark.xdist_group("remote")

IDLE = "trap 'exit 0' TERM; sleep 600 & wait"


@pytest.fixture(scope="module")
def remote(control_plane, tmp_path_factory):
    directory = tmp_path_factory.mktemp("remote")
    config = {"namespaces": "*", "bubblewrap": str(tool_dir("bubblewrap") / "bwrap")}
    (directory / "config.json").write_text(json.dumps(config))
    with ControlPlane(bin_dir=control_plane.bin_dir) as plane:
        settings = {
            "kubeconfig": plane.kubeconfig,
            "provider": "process",
            "provider_config": directory / "config.json",
            "state_dir": plane.kubeconfig.with_name("state"),  # its workloads end with it
            "capacity": "cpu=8",
            "disable_taint": True,
            "full_resync_period": "1s",
            "metrics_addr": "off",
            "kubelet_port": 0,
        }
        agent = AgentProcess(settings, directory / "log")
        try:
            plane.api = Api(plane.kubeconfig)
            plane.api.wait_ready("vknode")
            yield plane
        finally:
            agent.kill()


@pytest.fixture
def there(remote, space, start_agent, api, name):
    """Lists a kind in the remote namespace, by name, once an agent bursts to it."""
    quick = dict.fromkeys(("full_resync_period", "ping_interval"), "500ms")

    def restart(**config):
        config["kubeconfig"] = remote.kubeconfig
        return start_agent(ClusterProvider, provider_config=config, **quick)

    remote.restart = restart
    remote.agent, remote.namespace = remote.restart(), f"/api/v1/namespaces/{name}-{name}"
    api.wait_ready(name)

    def there(kind):
        found = remote.api.get(f"{remote.namespace}/{kind}")["items"]
        return {
            o["metadata"]["name"]: o for o in found if o["metadata"]["name"] != "kube-root-ca.crt"
        }

    yield there
    space.clear()
    until(lambda: not there("pods"), "the remote pods to go")


def sh(script, **fields):
    return [container(command=["sh", "-c", script], **fields)]


class TestConformance(Conformance):
    provider = ClusterProvider

    @pytest.fixture(autouse=True)
    def _remote(self, remote, name):
        self.config = {"kubeconfig": remote.kubeconfig, "namespacePrefix": f"{name}-"}


def test_a_job_reads_its_objects_sees_an_edit_and_leaves_nothing(
    space, there, remote, control_plane, api, name
):
    def kubectl(*arguments, **options):
        return control_plane.kubectl("--namespace", name, *arguments, **options)

    space.create("configmaps", "c", data={"word": "one"})
    space.create("secrets", "s", stringData={"KEY": "secret"})
    script = "echo $KEY $NAME `cat /c/*`; until grep -q two /c/*; do sleep 0.1; done; cat /c/*"
    field = {"name": "NAME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.namespace"}}}
    mounts, env = [{"name": "c", "mountPath": "/c"}], [{"secretRef": {"name": "s"}}]
    pod = {
        "containers": sh(script, env=[field], envFrom=env, volumeMounts=mounts),
        "volumes": [{"name": "c", "configMap": {"name": "c"}}],
        "restartPolicy": "Never",
    }
    space.workload("jobs", "job", pod)
    until(lambda: space.get("jobs", "job")["status"].get("ready"), "the Job to run")

    token = kubectl(
        "exec", "job/job", "--", "cat", "/var/run/secrets/kubernetes.io/serviceaccount/token"
    )
    review = api.create("/apis/authentication.k8s.io/v1/tokenreviews", {"spec": {"token": token}})
    assert review["status"]["user"]["username"] == f"system:serviceaccount:{name}:default"
    assert kubectl("exec", "-i", "job/job", "--", "cat", stdin="through") == "through"
    with pytest.raises(RuntimeError, match="exit code 7"):
        kubectl("exec", "job/job", "--", "sh", "-c", "exit 7")

    remote.api.patch(f"{remote.namespace}/configmaps/c", {"data": {"word": "drift"}})
    remote.api.delete(f"{remote.namespace}/secrets/s")
    until(
        lambda: there("configmaps")["c"]["data"] == {"word": "one"} and "s" in there("secrets"),
        "repairs",
    )
    api.patch(space.path("configmaps", "c"), {"data": {"word": "two"}})
    until(lambda: space.get("jobs", "job")["status"].get("succeeded"), "the Job to complete")
    assert kubectl("logs", "job/job").split() == ["secret", name, "one", "two"]
    kubectl("delete", "job/job")
    until(lambda: not any(map(there, ("pods", "configmaps", "secrets"))), "everything to go")


def test_a_deleted_remote_pod_is_left_to_its_restart_policy(space, there, remote):
    for policy in ("Always", "Never"):
        space.run(policy.lower(), containers=sh(IDLE), restartPolicy=policy)
        space.wait_ready(policy.lower())
    for pod in there("pods"):
        remote.api.delete(f"{remote.namespace}/pods/{pod}")
    assert terminated(space.wait_phase("Failed", "never"))["exitCode"] != 0
    space.wait(
        lambda pod: status_of(pod)["restartCount"] == 1 and status_of(pod)["ready"],
        "a restart",
        "always",
    )
    assert len(there("pods")) == 1


def test_a_new_image_and_label_arrive_and_the_previous_log_comes_back(space, there, control_plane):
    space.run(containers=sh(f"date +%N; {IDLE}"))
    space.wait_ready()
    logs = ("--namespace", space.name, "logs", "p")
    first = until(lambda: control_plane.kubectl(*logs), "a line")
    change = {"metadata": {"labels": {"a": "b"}}, "spec": {"containers": [container(image="new")]}}
    space.api.patch(space.path("pods", "p"), change)
    space.wait(lambda pod: status_of(pod)["restartCount"] == 1, "a restart there")
    assert [pod["metadata"]["labels"]["a"] for pod in there("pods").values()] == ["b"]
    assert control_plane.kubectl(*logs, "--previous") == first


def test_refusals_show_here_and_what_is_not_ours_is_untouched(space, there, remote):
    space.run("large", containers=sh(IDLE, resources={"requests": {"cpu": "99"}}))
    assert "Insufficient cpu" in waiting(space.wait_reason("Unschedulable", "large"))["message"]
    theirs = remote.api.create(f"{remote.namespace}/configmaps", {"metadata": {"name": "c"}})
    space.create("configmaps", "c", data={"a": "b"})
    space.run("clash", containers=sh(IDLE, envFrom=[{"configMapRef": {"name": "c"}}]))
    assert "not ours" in waiting(space.wait_reason("MirrorFailed", "clash"))["message"]
    remote.api.create(f"{remote.namespace}/secrets", {"metadata": {"name": "s"}})
    space.run("peek", containers=sh(IDLE, envFrom=[{"secretRef": {"name": "s", "optional": True}}]))
    assert "not ours" in waiting(space.wait_reason("RemoteRefused", "peek"))["message"]
    space.delete("clash")
    space.wait_gone("clash")
    remote.api.patch(
        remote.namespace,
        {"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "baseline"}}},
    )
    space.run("host", containers=sh(IDLE), hostPID=True)
    assert "PodSecurity" in waiting(space.wait_reason("RemoteRefused", "host"))["message"]
    assert there("configmaps")["c"] == {"metadata": theirs["metadata"]}


def test_the_way_home_and_the_remote_address_are_passed_on_if_asked_for(
    space, there, remote, control_plane
):
    space.run("plain", containers=sh(IDLE))
    assert "podIP" not in space.wait_ready("plain")["status"]
    remote.agent.stop()
    remote.restart(apiServer="https://home.invalid:6443", reportPodIPs=True)
    space.run(containers=sh(f"echo $KUBERNETES_SERVICE_HOST $KUBERNETES_SERVICE_PORT; {IDLE}"))
    assert space.wait_ready()["status"]["podIP"] == "127.0.0.1"
    logs = until(lambda: control_plane.kubectl("--namespace", space.name, "logs", "p"), "a line")
    assert logs == "home.invalid 6443\n"


def test_a_remote_namespace_of_others_is_not_used(space, there, remote):
    remote.api.create("/api/v1/namespaces", {"metadata": {"name": remote.namespace.split("/")[-1]}})
    space.run(containers=sh(IDLE))
    assert "namespacePrefix" in waiting(space.wait_reason("RemoteRefused"))["message"]
    assert not there("pods")


def test_a_cluster_cannot_burst_to_itself(start_agent, control_plane, api, name):
    config = {"kubeconfig": control_plane.kubeconfig}
    start_agent(ClusterProvider, provider_config=config, ping_failure_threshold=1)
    until(lambda: "this very cluster" in condition(api.node(name)).get("message", ""), "the cause")
    assert condition(api.node(name))["status"] == "False"


def test_capacity_is_what_others_leave_free(space, there, remote, api, name):
    def cpu():
        return api.node(name)["status"]["allocatable"]["cpu"]

    space.run(containers=sh(IDLE, resources={"requests": {"cpu": "1"}}))
    space.wait_ready()
    other = Space(remote.api, name)
    other.run(nodeName="vknode", containers=sh(IDLE, resources={"requests": {"cpu": "2500m"}}))
    until(lambda: cpu() == "5500m", "less capacity")
    other.clear()
    until(lambda: cpu() == "8", "all of it")


def test_an_outage_there_and_a_restart_here_lose_nothing(space, there, remote, api, name):
    space.create("secrets", "s", stringData={"KEY": "old"})
    space.run(containers=sh(IDLE, envFrom=[{"secretRef": {"name": "s"}}]), restartPolicy="Never")
    before, copy = space.wait_ready(), there("secrets")["s"]
    remote.stop_api_server()
    try:
        api.wait_ready(name, "False")
        remote.agent.stop()
        renewed = api.lease(name)["spec"]["renewTime"]
        remote.restart()
        api.patch(space.path("secrets", "s"), {"stringData": {"KEY": "new"}})
        space.run("later", containers=sh(IDLE))
        until(lambda: api.lease(name)["spec"]["renewTime"] != renewed, "the lease to go on")
    finally:
        remote.start_api_server()
        remote.api = Api(remote.kubeconfig)
    api.wait_ready(name)
    space.wait_ready("later", timeout=90)
    until(lambda: base64.b64decode(there("secrets")["s"]["data"]["KEY"]) == b"new", "the edit")
    assert there("secrets")["s"]["metadata"]["uid"] == copy["metadata"]["uid"]
    assert status_of(space.wait_ready()) == status_of(before)


def test_placement_stays_here_and_pull_secrets_go_along():
    placement = {"nodeName": "n", "nodeSelector": {"a": "b"}, "affinity": {"nodeAffinity": {}}}
    placement |= {"priority": 9, "priorityClassName": "high"}
    spec = {"containers": [container()], "imagePullSecrets": [{"name": "pull"}], **placement}
    pod = plain_pod({"metadata": {"namespace": "ns", "name": "p", "uid": "u"}, "spec": spec})
    sent, copies = remote_pod(pod, "key", "there", ("owner", "us"), {})
    assert spec.keys() - sent["spec"].keys() == placement.keys()
    assert [(copy.namespace, copy.name) for copy in copies] == [("there", "pull")]


def test_a_pod_on_a_dead_remote_node_is_unready_and_then_pre_empted():
    running = {"running": {"startedAt": "2030-01-01T00:00:00Z"}}
    conditions = {"Ready": "False", "ContainersReady": "True", "DisruptionTarget": "True"}
    pod = {
        "metadata": {"namespace": "n", "name": "p", "deletionTimestamp": "2030-01-01T01:00:00Z"},
        "status": {
            "phase": "Running",
            "conditions": [{"type": kind, "status": status} for kind, status in conditions.items()],
            "containerStatuses": [
                {"name": "c", "ready": True, "restartCount": 0, "state": running}
            ],
        },
    }
    early, late = (
        state_of(pod, datetime(2030, 1, 1, hour, tzinfo=UTC), deleted_by=None, with_addresses=False)
        for hour in (0, 2)
    )
    assert (type(early), early.containers["c"].ready, late.preempted) == (Running, False, True)


async def test_a_late_watch_event_does_not_bring_back_a_removed_pod():
    context = SimpleNamespace(owner="o", node_names=["n"], changed=lambda key: None)
    remote = Remote(SimpleNamespace(requests=None, watches=None), context)
    metadata = {"namespace": "ns", "name": "key", "labels": dict([remote.label])}
    ended = {"metadata": metadata, "status": {"phase": "Failed"}}
    remote._pod_changed("ns/key", ended)
    remote.forget("key")
    for event in (ended, None):
        remote._pod_changed("ns/key", event)
    assert remote.pods == {}
