"""Failover between real agents."""

import signal
import time

import pytest

from tests.support.agents import http_get, metric, run_vknode
from tests.support.api import condition, seconds, writes_of
from tests.support.batch import Scheduler
from tests.support.proxy import Proxy
from tests.support.waiting import until
from vknode import FatalError
from vknode.testing import wait_for_leader

FAST = {
    "leader_elect_lease_duration": "4s",
    "leader_elect_renew_deadline": "3s",
    "leader_elect_retry_period": "300ms",
}


@pytest.fixture
def scheduler(tmp_path):
    (tmp_path / "batch.yaml").write_text(f"directory: {tmp_path / 'jobs'}")
    return Scheduler(tmp_path / "jobs")


@pytest.fixture
def candidate(control_plane, space, spawn_agent, scheduler, tmp_path):
    """Starts an agent whose host name is `pod`, under an identity of its own."""

    def start(pod, kubeconfig=None, **settings):
        user = f"{space.name}-{pod}"
        return spawn_agent(
            {"HOSTNAME": pod},
            kubeconfig=kubeconfig or control_plane.kubeconfig_for(user, groups=["system:masters"]),
            provider="tests.support.batch:Batch",
            provider_config=tmp_path / "batch.yaml",
            leader_elect=True,
            leader_elect_namespace=space.name,
            **settings,
        )

    return start


@pytest.fixture
def writes(control_plane, space):
    return lambda pod: writes_of(control_plane, f"{space.name}-{pod}")


@pytest.mark.parametrize(("number", "limit"), [(signal.SIGTERM, 2), (signal.SIGKILL, 20)])
def test_a_standby_takes_over_and_nothing_is_created_twice(
    api, space, candidate, scheduler, writes, number, limit
):
    first = candidate("a", node_ip="127.0.0.2")
    space.run("before", restartPolicy="Never")
    space.wait_ready("before")
    ready_since = condition(api.wait_ready(space.name))["lastTransitionTime"]
    second = candidate("b", node_ip="127.0.0.3", metrics_addr="127.0.0.1:0")
    port = second.wait_logged("health.listening")["port"]
    until(lambda: http_get(port, "/readyz")[0] == 200, "the standby to be ready")
    assert (writes("b"), metric(port, "vknode_leader")) == ([], 0)
    assert "vknode_provider_call_duration_seconds_count" not in http_get(port, "/metrics")[1]

    first.send_signal(number)
    second.wait_logged("election.won", timeout=limit)
    space.run("after", restartPolicy="Never")
    space.wait_ready("after")
    assert metric(port, "vknode_leader") == 1
    until(
        lambda: api.node(space.name)["status"]["addresses"][0]["address"] == "127.0.0.3", "its IP"
    )
    assert condition(api.node(space.name))["lastTransitionTime"] == ready_since
    assert len(scheduler.history()) == 2


def test_a_leader_that_wakes_past_its_lease_begins_nothing(space, candidate, scheduler, writes):
    first = candidate("a", lease_duration="1s", **FAST)
    first.wait_logged("node.ready")
    second = candidate("b", **FAST)
    second.wait_logged("election.standing_by")
    first.send_signal(signal.SIGSTOP)
    for number in range(5):  # watch events that wait in its socket until it wakes
        space.run(f"p{number}", restartPolicy="Never")
    space.wait_ready("p4")
    woken = time.time()
    first.send_signal(signal.SIGCONT)
    first.wait_logged("election.lost")
    first.wait_logged("election.standing_by")
    late = [write for write in writes("a") if seconds(write["requestReceivedTimestamp"]) > woken]
    # The pause may have caught a renewal of either lease on its way. That must change nothing.
    assert len({write["requestURI"] for write in late}) == len(late)
    for write in late:
        assert (write["verb"], write["objectRef"]["resource"]) == ("update", "leases")
        assert write["responseStatus"]["code"] >= 400
    assert len(scheduler.history()) == 5

    second.terminate()
    until(lambda: len(first.logged("election.won")) == 2, "its second term")
    space.run("again")
    space.wait_ready("again")


def test_a_leader_that_is_cut_off_stops_before_the_standby_begins(
    control_plane, space, candidate, writes, tmp_path
):
    direct = control_plane.kubeconfig_for(f"{space.name}-a", groups=["system:masters"])
    with Proxy.for_kubeconfig(direct, tmp_path / "proxied") as proxy:
        first = candidate("a", proxy.kubeconfig, **FAST)
        first.wait_logged("node.ready")
        second = candidate("b", **FAST)
        second.wait_logged("election.standing_by")
        proxy.cut()
        won, lost = second.wait_logged("election.won"), first.wait_logged("election.lost")
        assert lost["timestamp"] < won["timestamp"]
        before = writes("a")
        proxy.heal()
        first.wait_logged("election.standing_by")
        assert writes("a") == before


def test_the_leader_command_names_the_pod_that_renews(control_plane, space, candidate):
    def leader(*more):
        where = ["--kubeconfig", control_plane.kubeconfig, "--leader-elect-namespace", space.name]
        return run_vknode("leader", *where, "--node-name", space.name, *more)

    def wait(**options):
        return wait_for_leader(
            space.name, space.name, kubeconfig=control_plane.kubeconfig, **options
        )

    done = leader("--wait", "500ms")
    assert (done.returncode, done.stdout, "does not exist" in done.stderr) == (1, "", True)
    agent = candidate("vk-10", **FAST)
    assert leader().stdout == "vk-10\n"

    unbound = {"nodeName": "", "schedulerName": "none"}
    space.run("vk-1", {"labels": {"app": "vk"}}, **unbound)
    with pytest.raises(FatalError, match="vk-10 is not a live pod that matches app=vk"):
        wait(selector="app=vk", timeout=1.5)
    space.run("vk-10", {"labels": {"app": "vk"}}, **unbound)
    assert wait(selector="app=vk") == "vk-10"

    agent.kill()
    with pytest.raises(FatalError, match="vk-10 has not renewed"):
        wait(timeout=1)
