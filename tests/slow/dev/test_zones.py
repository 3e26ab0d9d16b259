"""The manual's first cluster, and the examples that run in it."""

import re

import pytest

from tests.support.api import Api, condition
from tests.support.manual import blocks, running
from tests.support.space import terminated
from tests.support.waiting import until

pytestmark = pytest.mark.xdist_group("zones")

PODS = "/api/v1/namespaces/default/pods"
VOLUMES = "/api/v1/persistentvolumes"
METRICS = "/apis/metrics.k8s.io/v1beta1"


@pytest.fixture(scope="module")
def dev(tmp_path_factory):
    with running(*blocks("A cluster with three zones"), tmp_path_factory.mktemp("dev")) as dev:
        yield dev


def test_a_chart_installs_passes_its_test_and_its_volumes_go_with_its_claims(dev):
    shown = dev.sh(*blocks("A chart"))
    assert re.search(r"Phase: +Succeeded", shown)
    assert len(re.findall(r"data-store-[01] +Bound .* 5Gi ", shown)) == 2
    assert re.search(r"store +LoadBalancer +10\.(\S+) +240\.\1 ", shown)
    assert condition(
        dev.api.get("/apis/batch/v1/namespaces/default/jobs/store-migrate"), "Complete"
    )
    dev.sh("helm uninstall store; kubectl delete pvc --all")
    until(lambda: not dev.items(VOLUMES), "the volumes to be deleted")


def test_a_class_of_ones_own_may_wait_for_a_pod_and_retain_its_volumes(dev):
    kept = {"reclaimPolicy": "Retain", "volumeBindingMode": "WaitForFirstConsumer"}
    kept |= {"metadata": {"name": "kept"}, "provisioner": "mock.vknode/volumes"}
    dev.api.create("/apis/storage.k8s.io/v1/storageclasses", kept)
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    template = {"volumeClaimTemplate": {"spec": claim | {"storageClassName": "kept"}}}
    main = {"name": "c", "image": "i", "volumeMounts": [{"name": "v", "mountPath": "/v"}]}
    spec = {"containers": [main], "volumes": [{"name": "v", "ephemeral": template}]}
    dev.api.create(PODS, {"metadata": {"name": "keeper"}, "spec": spec})
    dev.sh("kubectl wait pod/keeper --for=condition=Ready; kubectl delete pod/keeper")
    dev.sh("kubectl wait pv --all --for=jsonpath={.status.phase}=Released; kubectl delete pv --all")


@pytest.mark.parametrize("mode", ["WaitForFirstConsumer", "Immediate"])
def test_a_pod_cannot_follow_its_volume_out_of_its_zone(dev, mode):
    name = mode.lower()
    storage_class = {"provisioner": "mock.vknode/volumes", "volumeBindingMode": mode}
    dev.api.create(
        "/apis/storage.k8s.io/v1/storageclasses", storage_class | {"metadata": {"name": name}}
    )
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    claim = {"metadata": {"name": name}, "spec": claim | {"storageClassName": name}}
    dev.api.create("/api/v1/namespaces/default/persistentvolumeclaims", claim)

    def run_in(zone):
        spec = {
            "containers": [
                {"name": "c", "image": "i", "volumeMounts": [{"name": "v", "mountPath": "/v"}]}
            ],
            "volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": name}}],
            "nodeSelector": {"topology.kubernetes.io/zone": zone},
        }
        dev.api.create(PODS, {"metadata": {"name": name}, "spec": spec})

    run_in("a")
    dev.sh(f"kubectl wait pod/{name} --for=condition=Ready")
    dev.sh("kubectl wait pv --all --for=jsonpath={.spec.nodeAffinity..values[0]}=a")
    dev.sh(f"kubectl delete pod/{name}")
    run_in("b")
    why = lambda: condition(dev.api.get(f"{PODS}/{name}"), "PodScheduled").get("message", "")  # noqa: E731
    until(lambda: "PersistentVolume's node affinity" in why(), "the scheduler to give up")
    dev.sh(f"kubectl delete pod/{name} pvc/{name}; kubectl wait pv --all --for=delete")


def test_a_pod_is_resized(dev):
    dev.sh(*blocks("Resize a pod"))
    assert dev.api.get(f"{PODS}/db")["status"]["containerStatuses"][0]["restartCount"] == 0


def test_an_annotation_makes_a_running_pod_crash(dev):
    assert dev.sh(*blocks("Tell pods what to do")).endswith("cannot open the database\n")


def test_a_rule_reaches_a_jobs_pods(dev):
    """A pod's fate is drawn from its name, and a Job's pods have random names, so all may succeed.

    Their fates are therefore compared with those of plain pods that get the same names and rule.
    Pods with fixed names show that the rule makes some fail and others succeed.
    """
    labelled = f"{PODS}?labelSelector=job-name=flaky"

    def exit_codes(at_least):
        """Wait until so many of the pods have ended, and return their exit codes by name."""

        def of_enough_pods():
            ended = [pod for pod in dev.items(labelled) if terminated(pod)]
            codes = {pod["metadata"]["name"]: terminated(pod)["exitCode"] for pod in ended}
            return codes if len(codes) >= at_least else None

        return until(of_enough_pods, f"{at_least} pods to end")

    dev.sh(*blocks("Rules"))
    of_the_job = exit_codes(at_least=20)
    dev.sh("kubectl delete job flaky")
    until(lambda: not dev.items(labelled), "the Job's pods to go")

    fixed_names = [f"fixed-{number}" for number in range(10)]
    names = [*of_the_job, *fixed_names]
    spec = {"restartPolicy": "Never", "containers": [{"name": "flaky", "image": "app"}]}
    for name in names:
        metadata = {"name": name, "labels": {"job-name": "flaky"}}
        dev.api.create(PODS, {"metadata": metadata, "spec": spec})
    of_plain_pods = exit_codes(at_least=len(names))
    assert {of_plain_pods[name] for name in fixed_names} == {0, 1}
    assert of_the_job == {name: of_plain_pods[name] for name in of_the_job}
    dev.api.delete(labelled)


def test_an_autoscaler_follows_annotated_usage_up_and_down(dev):
    shown = dev.sh(*blocks("Autoscale on usage"))
    assert re.search(r"^web-\S+ +900m +16Mi", shown, re.M)


def test_the_metrics_api_selects_and_answers_only_the_api_server(dev):
    dev.sh("kubectl run measured --image=i -l measured=yes")
    dev.sh("kubectl wait pod/measured --for=condition=Ready")
    (found,) = dev.items(f"{METRICS}/pods?labelSelector=measured")
    assert found["containers"] == [
        {"name": "measured", "usage": {"cpu": "10000000n", "memory": "16384Ki"}}
    ]
    assert dev.items(f"{METRICS}/namespaces/kube-system/pods") == []
    assert dev.api.get(f"{METRICS}/namespaces/default/pods/absent") is None
    assert dev.api.get(f"{METRICS}/nodes/gpu-0")["usage"]["cpu"] == "50000000n"
    assert len(dev.sh("kubectl top nodes -l topology.kubernetes.io/zone=a").splitlines()) == 3
    assert "measured" in dev.sh("kubectl get podmetrics")
    assert dev.api.get("/apis/metrics.k8s.io/v1/nodes/gpu-0")["apiVersion"] == "metrics.k8s.io/v1"

    registered = dev.api.get("/apis/apiregistration.k8s.io/v1/apiservices/v1beta1.metrics.k8s.io")
    direct = Api(dev.kubeconfig)  # even an administrator
    direct.port = registered["spec"]["service"]["port"]
    with pytest.raises(OSError):  # noqa: PT011 (a TLS alert or a reset, whichever comes first)
        direct.get(f"{METRICS}/nodes")


def test_the_pods_of_a_zone_that_is_not_ready_move(dev):
    (script,) = blocks("Break a zone")
    before, after = script.split("kubectl annotate nodes -l")
    assert "small-b" in dev.sh(f"{before}\nkubectl get pods -l app=spread -o wide")
    shown = dev.sh(f"kubectl annotate nodes -l{after}")
    assert len(re.findall(r"^spread-\S+ +1/1 +Running .* small-a-[01] ", shown, re.M)) == 8
    dev.sh("kubectl wait nodes --all --for=condition=Ready")
