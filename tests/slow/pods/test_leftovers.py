"""No run stays in the back end, whichever of its Node, its pod and its agent goes first."""

import time

import pytest

from tests.support.api import LEASES
from tests.support.back_end import Instance
from tests.support.cloud import Cloud
from tests.support.waiting import until
from vknode import Running
from vknode.contract.run import pod_stem
from vknode.pods import roster

NODES = "/api/v1/nodes"


@pytest.fixture
def manage(api, control_plane, name, start_agent, cloud):
    api.create(NODES, {"metadata": {"name": name, "labels": {"pool": name}}})
    settings = {"kubeconfig": control_plane.kubeconfig, "full_resync_period": "300ms"}
    return lambda **more: start_agent(
        cloud.provider, manage_nodes=f"pool={name}", **settings | more
    )


def rosters_with(api, name):
    return [lease for lease in api.get(LEASES)["items"] if name in roster.names_in(lease)]


@pytest.mark.parametrize("pod_goes", ["while no agent runs", "after the restart"])
def test_the_run_of_a_deleted_node_is_removed_by_the_next_agent(
    api, name, space, manage, cloud, tmp_path, pod_goes
):
    first = manage()
    space.run()
    space.wait_ready()
    foreign = f"{pod_stem('another cluster', name, 'uid')}-0"
    cloud.instances[foreign] = Instance(None, Running())
    first.stop()
    api.delete(f"{NODES}/{name}")
    if pod_goes == "while no agent runs":
        space.delete(grace=0)
    sweeps = cloud.calls["discover"]
    manage(state_dir=tmp_path / "another-host")
    if pod_goes == "after the restart":
        until(lambda: cloud.calls["discover"] > sweeps + 2, "some sweeps")
        assert len(cloud.instances) == 2  # the Node may yet be created again
        space.delete(grace=0)
    until(lambda: list(cloud.instances) == [foreign], "the run to be removed", timeout=10)


@pytest.mark.parametrize("stops_matching", [False, True])
def test_a_node_that_was_served_only_briefly_is_on_the_roster(
    api, name, space, manage, monkeypatch, stops_matching
):
    monkeypatch.setattr(roster, "_BATCHING", 600)
    api.patch(f"{NODES}/{name}", {"metadata": {"labels": {"pool": "other"}}})
    sweeps = []

    async def sweep(self, found):
        sweeps.append(found)
        return []

    monkeypatch.setattr(roster.Roster, "departed", sweep)  # which would write the roster too
    agent = manage()
    until(lambda: sweeps, "the agent to be at work")
    api.patch(f"{NODES}/{name}", {"metadata": {"labels": {"pool": name}}})
    space.run()
    space.wait_ready()
    if stops_matching:
        api.patch(f"{NODES}/{name}", {"metadata": {"labels": {"pool": "other"}}})
        until(
            lambda: "vknode/instance" not in api.lease(name)["metadata"]["annotations"], "release"
        )
    agent.stop()
    assert rosters_with(api, name)


def test_a_node_that_is_gone_leaves_the_roster(api, name, manage, monkeypatch):
    monkeypatch.setattr(roster, "_FORGET_AFTER", 0.5)
    manage()
    until(lambda: rosters_with(api, name), "the roster")
    api.delete(f"{NODES}/{name}")
    until(lambda: not rosters_with(api, name), "the node to be forgotten")


def test_the_run_of_a_node_that_only_stopped_matching_stays(api, name, space, manage, cloud):
    manage()
    space.run()
    space.wait_ready()
    api.patch(f"{NODES}/{name}", {"metadata": {"labels": {"pool": "other"}}})
    until(lambda: "vknode/instance" not in api.lease(name)["metadata"]["annotations"], "release")
    space.delete(grace=0)
    time.sleep(1.5)
    assert len(cloud.instances) == 1
    api.delete(f"{NODES}/{name}")
    until(lambda: not cloud.instances, "the run to be removed", timeout=10)


def test_the_runs_of_nodes_that_a_fleet_has_dropped_go_with_those_nodes(
    api, control_plane, name, space, start_agent
):
    cloud = Cloud()
    settings = {"kubeconfig": control_plane.kubeconfig, "full_resync_period": "300ms"}
    first = start_agent(cloud.provider, nodes=3, **settings)
    space.run(nodeName=f"{name}-2")
    space.wait_ready()
    until(lambda: rosters_with(api, f"{name}-2"), "the roster")
    first.stop()
    start_agent(cloud.provider, nodes=2, delete_node_on_exit=True, **settings)
    api.delete(f"{NODES}/{name}-2")
    space.delete(grace=0)
    until(lambda: not cloud.instances, "the run to be removed", timeout=10)


def test_an_agent_that_deletes_its_node_on_exit_ends_its_runs(control_plane, space, start_agent):
    cloud = Cloud()
    agent = start_agent(
        cloud.provider, kubeconfig=control_plane.kubeconfig, delete_node_on_exit=True
    )
    space.run()
    space.wait_ready()
    agent.stop()
    assert cloud.instances == {}
