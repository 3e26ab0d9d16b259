"""Each node has one agent, whatever other agents there are."""

import json
import signal
import time

import pytest

from tests.support.api import audit
from tests.support.batch import Scheduler
from tests.support.cloud import Cloud
from tests.support.releases import SECOND, code_of
from tests.support.space import status_of
from tests.support.waiting import until

NODES = "/api/v1/nodes"


def test_a_paused_agent_touches_no_pod_of_its_successor_and_leaves(space, spawn_agent, tmp_path):
    def start(host):
        """Each agent has a back end of its own, as on two machines."""
        config = tmp_path / f"{host}.json"
        config.write_text(json.dumps({"directory": str(tmp_path / f"{host}-jobs")}))
        return spawn_agent(
            provider="tests.support.batch:Batch",
            provider_config=config,
            state_dir=tmp_path / host,
            lease_duration="3s",
        )

    first = start("first")
    space.run("before")
    space.wait_ready("before")
    first.send_signal(signal.SIGSTOP)
    second = start("second")
    space.run("once", restartPolicy="Never")
    space.run("always")
    before = {name: status_of(space.wait_ready(name)) for name in ("once", "always")}
    first.send_signal(signal.SIGCONT)

    assert first.wait(20) == 1
    assert "another agent took over" in first.output
    assert len(Scheduler(tmp_path / "first-jobs").history()) == 1
    assert {name: status_of(space.pod(name)) for name in before} == before
    assert second.poll() is None


def test_of_two_agents_on_one_host_whose_selectors_overlap_one_has_the_node(
    api, control_plane, name, space, start_agent, logs
):
    def start(user, cloud, selector):
        kubeconfig = control_plane.kubeconfig_for(f"{name}-{user}", groups=["system:masters"])
        start_agent(
            cloud.provider, kubeconfig=kubeconfig, manage_nodes=selector, lease_duration="4s"
        )

    api.create(NODES, {"metadata": {"name": name, "labels": {"pool": name, "rack": name}}})
    first, second = Cloud(), Cloud()
    start("first", first, f"pool={name}")
    space.run(restartPolicy="Never")
    space.wait_ready()
    start("second", second, f"rack={name}")
    until(lambda: logs.named("node.left_alone"), "the second agent to give way", timeout=20)
    space.run("later")
    space.wait_ready("later")

    assert space.pod()["status"]["phase"] == "Running"
    assert (len(first.instances), second.created) == (2, [])
    patches = [r for r in audit(control_plane, f"{name}-second") if r["verb"] == "patch"]
    assert [request["requestURI"] for request in patches] == []


@pytest.mark.parametrize("predecessor", ["this release", "0.2.0"])
def test_a_group_that_is_put_in_front_does_not_skip_the_handover_of_the_others(
    api, control_plane, name, space, spawn_agent, tmp_path, predecessor
):
    def start(host, groups, variables=None):
        config = tmp_path / f"{host}.json"
        listed = [{"name": f"{name}-{group}", "count": 2} for group in groups]
        config.write_text(json.dumps({"node-groups": listed}))
        settings = {"kubeconfig": control_plane.kubeconfig, "state_dir": tmp_path / host}
        return spawn_agent(variables, config=config, lease_duration="6s", **settings)

    try:
        old = start("old", "b", code_of(SECOND) if predecessor == "0.2.0" else None)
        space.run("before", nodeName=f"{name}-b-1")
        space.wait_ready("before")
        until(lambda: api.lease(f"{name}-b-0") and api.lease(f"{name}-b-1"), "both leases")
        old.kill()
        space.run("on-old", nodeName=f"{name}-b-1")
        space.run("on-new", nodeName=f"{name}-a-0")
        new = start("new", "ab")
        new.wait_logged("agent.starting")
        began = time.monotonic()
        space.wait_ready("on-new")
        space.wait_ready("on-old")
        assert time.monotonic() - began >= 6
        assert new.logged("pods.waiting")
    finally:
        for suffix in ("a-0", "a-1", "b-0", "b-1"):
            api.delete(f"{NODES}/{name}-{suffix}")
