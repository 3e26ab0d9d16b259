"""Devices, machines that are lost, and Nodes with addresses of their own."""

import re

from tests.support.api import Api, condition
from tests.support.manual import blocks, running
from tests.support.waiting import until
from vknode.testing import DevCluster

DRA = "/apis/resource.k8s.io/v1"
PODS = "/api/v1/namespaces/default/pods"


def devices_by_node(api):
    slices = [item["spec"] for item in api.get(f"{DRA}/resourceslices")["items"]]
    return {spec["nodeName"]: [device["name"] for device in spec["devices"]] for spec in slices}


def test_the_gpu_pods_of_a_lost_machine_are_replaced_and_stick_until_it_is_back(tmp_path):
    command, script = blocks("GPUs, and a machine that is lost")
    with running(command, tmp_path) as dev:
        shown = dev.sh(script)
        assert len(re.findall(r"^train-\S+ +1/1 +Running .* gpu-1 ", shown, re.M)) == 8
        stuck = re.findall(r"^(train-\S+) +1/1 +Terminating .* gpu-0 ", shown, re.M)
        assert stuck
        claims = dev.items(f"{DRA}/resourceclaims")
        given = [claim["status"]["allocation"]["devices"]["results"][0] for claim in claims]
        assert len({device["device"] for device in given if device["pool"] == "gpu-1"}) == 8

        dev.sh("kubectl annotate node/gpu-0 mock.vknode/lost-devices=gpu-0,gpu-3")
        assert dev.api.get(f"{PODS}/{stuck[0]}")
        dev.sh("kubectl annotate node/gpu-0 mock.vknode/unreachable-")
        dev.api.wait_ready("gpu-0")
        until(lambda: len(dev.items(PODS)) == 8, "the old pods to go")
        until(lambda: len(devices_by_node(dev.api)["gpu-0"]) == 6, "two devices to be lost")

        # A Node that is deleted comes back with its devices, unless its machine is lost.
        dev.sh("kubectl annotate node/gpu-1 mock.vknode/unreachable=true")
        dev.api.wait_ready("gpu-1", "Unknown")
        dev.sh("kubectl delete nodes --all --wait=false")
        all_eight = [f"gpu-{number}" for number in range(8)]
        until(lambda: devices_by_node(dev.api) == {"gpu-0": all_eight}, "the slices to follow")
        dev.api.renewals("gpu-0", 2)
        assert dev.api.node("gpu-1") is None


def test_a_device_gives_an_extended_resource_and_goes_when_the_config_drops_it(tmp_path):
    group = {"name": "gpu", "devices": [{"driver": "gpu.example.com"}]}
    components = ("kube-apiserver", "kube-scheduler", "kube-controller-manager")
    gates = [f"{name}=--feature-gates=DRAExtendedResource=true" for name in components]
    settings = {
        "cluster_dir": tmp_path,
        "component_arg": gates,
        "provider_config": {"strict": True},
    }
    with DevCluster(node_groups=[group], **settings) as dev:
        api = Api(dev.kubeconfig)
        device_class = {"metadata": {"name": "any"}, "spec": {"extendedResourceName": "a.io/gpu"}}
        api.create(f"{DRA}/deviceclasses", device_class)
        main = {"name": "main", "image": "app", "resources": {"limits": {"a.io/gpu": "1"}}}
        api.create(PODS, {"metadata": {"name": "extended"}, "spec": {"containers": [main]}})
        dev.kubectl("wait", "pod/extended", "--for=condition=Ready")

        # A pod that goes round the scheduler has no devices.
        claims = [{"name": "gpu", "resourceClaimName": "absent"}]
        spec = {"containers": [{"name": "main", "image": "app"}], "resourceClaims": claims}
        api.create(PODS, {"metadata": {"name": "bound"}, "spec": spec | {"nodeName": "gpu-0"}})
        reasons = lambda: [event["reason"] for event in api.events("bound")]  # noqa: E731
        until(lambda: "FailedPrepareDynamicResources" in reasons(), "the Warning")
        assert condition(api.get(f"{PODS}/bound")).get("status") != "True"

    with DevCluster(node_groups=[{"name": "gpu"}], **settings) as dev:
        assert devices_by_node(Api(dev.kubeconfig)) == {}


def test_a_managed_node_keeps_its_address_and_gives_pods_theirs_from_its_range():
    with DevCluster(manage_nodes="fake") as dev:
        api = Api(dev.kubeconfig)
        own = {"type": "InternalIP", "address": "192.0.2.7"}
        node = {"metadata": {"name": "fake", "labels": {"fake": ""}}}
        api.create(
            "/api/v1/nodes",
            node | {"spec": {"podCIDR": "10.1.2.0/24"}, "status": {"addresses": [own]}},
        )
        assert api.wait_ready("fake")["status"]["addresses"][0] == own
        dev.kubectl("run", "web", "--image=web")
        dev.kubectl("wait", "pod/web", "--for=condition=Ready")
        status = api.get(f"{PODS}/web")["status"]
        assert (status["podIP"][:7], status["hostIP"]) == ("10.1.2.", "192.0.2.7")
        assert "has started" in dev.kubectl("logs", "web")
