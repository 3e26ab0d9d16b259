from collections import Counter
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.api import audit
from tests.support.kubelet import samples
from tests.support.waiting import until
from vknode import ConfigError, MockProvider
from vknode.node.schedule import RenewalSchedule
from vknode.settings.types import DEFAULT_TAINT


@given(st.floats(0, 0.999), st.floats(0, 1e6), st.floats(0, 20))
def test_a_turn_keeps_its_phase_and_is_never_much_late(phase, last, slack):
    turn = RenewalSchedule(phase).next_turn(last, 10, slack)
    assert last - 1e-6 <= turn <= last + 10 + min(5, slack) + 1e-6
    assert RenewalSchedule(phase).next_turn(turn + 0.1, 10, slack) == pytest.approx(turn + 10)


def test_a_thousand_nodes_renew_in_even_batches():
    turns = [RenewalSchedule(node / 1000).next_turn(100, 10, 5) for node in range(1000)]
    batches = Counter(round(turn, 6) for turn in turns)
    assert len(batches) == 40
    assert max(batches.values()) <= 26


def test_a_fleet_shares_its_watches_and_port_and_spreads_its_renewals(
    api, name, control_plane, start_agent, space, kubelet
):
    admin = control_plane.kubeconfig_for(name, groups=["system:masters"])
    settings = {"nodes": 20, "lease_renew_interval": "2s", "delete_node_on_exit": True}
    agent = start_agent(kubeconfig=admin, **settings)
    nodes = [api.wait_ready(f"{name}-{number}") for number in range(20)]
    space.run("elsewhere", nodeName=f"{name}-20")
    space.run(nodeName=f"{name}-7")
    space.wait_ready()
    assert "has started" in control_plane.kubectl("-n", name, "logs", "p")
    assert "startTime" not in space.pod("elsewhere")["status"]

    def figures(node):
        port = node["status"]["daemonEndpoints"]["kubeletEndpoint"]["Port"]
        path = node["metadata"]["annotations"]["metrics.k8s.io/resource-metrics-path"]
        return samples(kubelet(port).get(path)[1])

    busy, idle = figures(nodes[7]), figures(nodes[8])
    memory = "node_memory_working_set_bytes", None
    assert busy[memory].value > idle[memory].value
    assert [("container_start_time_seconds", "main") in usage for usage in (busy, idle)] == [
        True,
        False,
    ]

    def requests(verb):
        return [request for request in audit(control_plane, name) if request["verb"] == verb]

    until(lambda: len(requests("update")) >= 60, "three rounds of renewals")
    order = [
        int(update["objectRef"]["name"].rpartition("-")[2]) for update in requests("update")[-20:]
    ]
    assert sum((b - a) % 20 == 1 for a, b in pairwise(order)) >= 10
    assert len({watch["auditID"] for watch in requests("watch")}) == 3
    created = Counter(create["objectRef"]["resource"] for create in requests("create"))
    assert (created["nodes"], created["leases"]) == (20, 20)
    agent.stop()
    assert not any(api.node(node["metadata"]["name"]) for node in nodes)


def test_node_groups_have_shapes_of_their_own(api, name, control_plane, start_agent, tmp_path):
    (config := tmp_path / "vknode.yaml").write_text(f"""
node-labels: {{zone: a, team: x}}
node-groups:
  - name: {name}-small
    count: 2
    capacity: {{cpu: 2}}
  - name: {name}-gpu
    capacity: nvidia.com/gpu=8
    labels: {{zone: b}}
    annotations: {{note: hot}}
    taints: [gpu=yes:NoSchedule, {{key: spot, effect: PreferNoSchedule}}]
""")
    start_agent(config=config, kubeconfig=control_plane.kubeconfig, delete_node_on_exit=True)

    def shape(suffix):
        node = api.wait_ready(f"{name}-{suffix}")
        metadata, resources = node["metadata"], node["status"]["allocatable"]
        taints = {taint["key"] for taint in node["spec"]["taints"]} & {
            "gpu",
            "spot",
            DEFAULT_TAINT.key,
        }
        said = (
            metadata["labels"]["zone"],
            metadata["labels"]["team"],
            metadata["annotations"].get("note"),
        )
        return resources["cpu"], resources.get("nvidia.com/gpu"), *said, len(taints)

    assert shape("small-0") == shape("small-1") == ("2", None, "a", "x", None, 1)
    assert shape("gpu-0") == ("64", "8", "b", "x", "hot", 3)


def test_a_real_pool_refuses_a_fleet_and_a_nodes_identity_is_told_why_not(start_agent, logs):
    start_agent(nodes=2)
    until(lambda: "--nodes needs a ServiceAccount" in str(logs), "the hint")
    error = start_agent(type("Pool", (MockProvider,), {"single_node": True}), nodes=2).failure()
    assert (type(error), "single node" in str(error)) == (ConfigError, True)
