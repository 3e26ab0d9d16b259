from dataclasses import replace

import pytest

from vknode import NodeDescription
from vknode.backend.hosted import UNDECIDED, PingResult
from vknode.node.desired import NodeOptions, desired_node
from vknode.node.patch import new_node, status_patch
from vknode.node.polling import Undescribed
from vknode.node.readiness import ALLOWED, NOT_LISTED, Health, PodAccess

OPTIONS = NodeOptions(
    port=10250,
    shares_port=False,
    provider="p",
    server_version="v1.34.3",
    addresses=["127.0.0.1"],
    taints=(),
    labels={},
    annotations={},
    capacity={},
    os=None,
    provider_id=None,
    adopt=False,
)
DESCRIPTION = NodeDescription(capacity={"cpu": "0.5"}, labels={"a": "1"})
HEALTHY, DOWN = PingResult(True), PingResult(False, "down")
DENIED = PodAccess(False, "forbidden")


def health(ping, pods=ALLOWED, survives_outage=False):
    return Health(ping=ping, pods=pods, survives_outage=survives_outage)


def current(ping=HEALTHY):
    node = new_node(desired_node("n", OPTIONS, DESCRIPTION, health(ping)), "then")
    node["metadata"]["uid"] = "u"
    return node


def patch(node, description=DESCRIPTION, ping=HEALTHY, heartbeat=False, lease_healthy=True, **more):
    desired = desired_node("n", OPTIONS, description, health(ping, **more))
    return status_patch(node, desired, "now", heartbeat=heartbeat, lease_healthy=lease_healthy)


def test_nothing_is_written_when_the_server_only_respelt_a_quantity():
    node = current()
    node["status"]["capacity"] = {"cpu": "500m", "pods": "110"}
    assert patch(node) is None


def test_the_transition_time_moves_only_with_the_status():
    conditions = patch(current(), ping=PingResult(False, "down"))["status"]["conditions"]
    assert {
        condition["type"] for condition in conditions if condition["lastTransitionTime"] == "now"
    } == {"Ready"}
    assert {condition["lastHeartbeatTime"] for condition in conditions} == {"now"}


@pytest.mark.parametrize("ping", [HEALTHY, PingResult(False, "down")])
def test_a_restart_that_knows_nothing_yet_changes_nothing(ping):
    assert patch(current(ping), Undescribed(), UNDECIDED) is None


def test_an_unknown_stands_while_the_lease_fails_even_when_a_heartbeat_is_due():
    node = current()
    for condition in node["status"]["conditions"]:
        condition["status"] = "Unknown"
    assert patch(node, heartbeat=True, lease_healthy=False) is None
    assert len(patch(node)["status"]["conditions"]) == 5


def test_the_record_of_format_version_1_says_what_to_remove():
    node = current()
    node["metadata"]["labels"] |= {"old": "1", "foreign": "1"}
    node["metadata"]["annotations"]["vknode/managed"] = (
        '{"version":1,"labels":["old"],"annotations":[],"capacity":[],"conditions":[]}'
    )
    assert patch(node)["metadata"]["labels"] == {"old": None}


@pytest.mark.parametrize("record", ["", "[]", "{}", '{"labels": 3}'])
def test_a_spoilt_record_removes_nothing(record):
    node = current()
    node["metadata"]["annotations"]["vknode/managed"] = record
    assert "labels" not in patch(node, NodeDescription())["metadata"]


@pytest.mark.parametrize(
    ("machine", "label"), [("x86_64", "amd64"), ("AMD64", "amd64"), ("aarch64", "arm64")]
)
def test_an_architecture_is_spelt_as_kubernetes_does(machine, label):
    assert NodeDescription(architecture=machine).architecture == label


@pytest.mark.parametrize("ping", [HEALTHY, DOWN])
def test_ready_stays_as_it_is_until_pods_are_listed(ping):
    assert patch(current(ping), pods=NOT_LISTED) is None


@pytest.mark.parametrize(
    ("ping", "pods", "survives_outage", "ready", "network_unavailable"),
    [
        (HEALTHY, NOT_LISTED, False, "ProviderStarting", "False"),
        (UNDECIDED, DENIED, False, "CannotListPods", "False"),
        (DOWN, NOT_LISTED, False, "ProviderNotReady", "False"),
        (DOWN, NOT_LISTED, True, "ProviderStarting", "True"),
        (DOWN, DENIED, True, "CannotListPods", "True"),
    ],
)
def test_a_new_node_names_a_known_failure_before_what_is_undecided(
    ping, pods, survives_outage, ready, network_unavailable
):
    new = desired_node("n", OPTIONS, DESCRIPTION, health(ping, pods, survives_outage)).conditions
    assert (new["Ready"]["status"], new["Ready"]["reason"]) == ("False", ready)
    assert new["NetworkUnavailable"]["status"] == network_unavailable


def test_an_outage_ends_only_once_the_node_is_described():
    outage = health(DOWN, survives_outage=True)
    node = new_node(desired_node("n", OPTIONS, Undescribed(), outage), "then")
    node["metadata"]["uid"] = "u"
    assert patch(node, Undescribed(), survives_outage=True) is None


def test_declared_features_go_with_any_write_but_cause_none():
    options = replace(OPTIONS, declared_features=["RestartAllContainersOnContainerExits"])
    desired = desired_node("n", options, DESCRIPTION, health(HEALTHY))
    assert new_node(desired, "now")["status"]["declaredFeatures"] == options.declared_features
    dropped = current()  # as by a server that does not know the field
    assert status_patch(dropped, desired, "now", heartbeat=False, lease_healthy=True) is None
    written = status_patch(dropped, desired, "now", heartbeat=True, lease_healthy=True)
    assert written["status"]["declaredFeatures"] == options.declared_features


def test_the_address_of_a_nodes_creator_stays_and_that_of_an_earlier_agent_goes():
    node = {
        "metadata": {"uid": "u"},
        "status": {"addresses": [{"type": "InternalIP", "address": "192.0.2.7"}]},
    }
    for agent in ("10.0.0.1", "10.0.0.2"):
        options = replace(OPTIONS, addresses=[agent], as_written=True, given_addresses="last")
        desired = desired_node("n", options, DESCRIPTION, health(HEALTHY))
        written = status_patch(node, desired, "now", heartbeat=False, lease_healthy=True)
        *addresses, _ = written["status"]["addresses"]
        assert [entry["address"] for entry in addresses] == [agent, "192.0.2.7"]
        node = {"metadata": written["metadata"], "status": {"addresses": addresses}}
