"""What the agent's Nodes look like to the rest of the cluster, and which Nodes it leaves alone."""

import time

import pytest

from tests.support.api import condition
from tests.support.neighbours import NODES, REAL
from tests.support.space import container
from tests.support.waiting import until
from vknode import MockProvider, NodeDescription


def sweep_as_a_cloud_controller(api, name):
    """Its one rule that matters here: an unready Node that names no machine is deleted."""
    node = api.node(name)
    if condition(node).get("status") != "True" and not node["spec"].get("providerID"):
        api.delete(f"{NODES}/{name}")


def test_a_cloud_controller_leaves_the_node_alone_while_its_agent_is_down(api, name, start_agent):
    agent = start_agent()
    api.wait_ready(name)
    until(lambda: api.lease(name), "the lease")
    agent.stop()
    api.set_condition(f"{NODES}/{name}", "Ready", "Unknown")
    sweep_as_a_cloud_controller(api, name)
    assert api.node(name), "the Node was deleted"
    assert api.node(name)["spec"]["providerID"] == f"vknode://{name}"


def test_the_default_provider_id_waits_for_a_provider_that_is_slow_to_name_its_own(
    api, name, start_agent
):
    class Slow(MockProvider):
        async def describe_node(self, name):
            if not self.context.node(name):
                raise OSError("not yet")
            return NodeDescription(provider_id="farm://7")

    start_agent(Slow)
    api.wait_ready(name)
    assert until(lambda: api.node(name)["spec"].get("providerID"), "its ID") == "farm://7"


def test_a_provider_id_that_cannot_be_set_is_explained(api, name, start_agent, logs):
    first = start_agent(provider_id="x://1")
    api.wait_ready(name)
    first.stop()
    start_agent(provider_id="x://2")

    def warnings():
        return [event for event in api.events(name) if event["reason"] == "ProviderIDDiffers"]

    (event,) = until(warnings, "the Warning", timeout=10)
    assert "keeps the providerID 'x://1'" in event["message"]
    assert "delete the Node" in logs.named("node.provider_id_differs")[0]["cause"]


def test_the_role_label_is_set_by_an_identity_that_may_and_kept_by_one_that_may_not(
    api, control_plane, name, start_agent
):
    def role():
        return api.wait_ready(name)["metadata"]["labels"].get("kubernetes.io/role")

    as_node = start_agent()
    assert role() is None
    as_node.stop()
    as_admin = start_agent(kubeconfig=control_plane.kubeconfig)
    until(lambda: role() == "agent", "the label", timeout=10)
    as_admin.stop()
    start_agent(node_labels="later=yes")
    until(lambda: "later" in api.node(name)["metadata"]["labels"], "the node's own write")
    assert role() == "agent"


def create(api, name, status, **metadata):
    labels = {"pool": name} | metadata.pop("labels", {})
    node = {"metadata": {"name": name, "labels": labels, **metadata}, "status": status}
    api.create(NODES, node)


@pytest.mark.parametrize(
    ("status", "metadata", "cause"),
    [
        (REAL, {}, "a kubelet"),
        (REAL, {"annotations": {"vknode/provider": "mock"}}, "a kubelet"),
        ({}, {"annotations": {"vknode/provider": "process"}}, "provider 'process'"),
        (
            {"conditions": REAL["conditions"]},
            {"labels": {"type": "virtual-kubelet"}},
            "another virtual kubelet",
        ),
    ],
)
def test_a_node_that_another_has_served_is_not_managed(
    api, name, space, manage, logs, status, metadata, cause
):
    create(api, name, status, **metadata)
    space.run(containers=[container(command=["false"])])
    manage()
    (line,) = until(lambda: logs.named("node.left_alone"), "the agent to decline", timeout=10)
    assert cause in line["cause"]
    assert "--adopt-node" in line["hint"]
    time.sleep(0.3)
    assert not api.lease(name)
    assert condition(api.node(name)).get("status") != "True"
    assert "containerStatuses" not in space.pod()["status"]


@pytest.mark.parametrize(
    ("metadata", "settings"),
    [({}, {"adopt_node": True}), ({"annotations": {"kwok.x-k8s.io/node": "fake"}}, {})],
)
def test_a_real_node_is_managed_on_request_and_so_is_kwoks_copy_of_one(
    api, name, manage, metadata, settings
):
    create(api, name, REAL, **metadata)
    manage(**settings)
    api.wait_ready(name)
