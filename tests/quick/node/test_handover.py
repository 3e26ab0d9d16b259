"""When an agent may begin to work on pods: in virtual time, and on a real API server."""

from datetime import UTC, datetime, timedelta

import anyio
import pytest

from tests.support.leases import Agent, LeaseStore
from tests.support.waiting import until
from vknode import FatalError
from vknode.kube.errors import ApiError


@pytest.fixture
async def store(virtual_clock):
    """With the lease of the instance `first`, which was killed a second ago."""
    store = LeaseStore()
    assert await Agent(store, "first").waited() == 0
    await anyio.sleep(1)
    return store


async def test_a_restart_does_not_wait(store, logs):
    assert (await Agent(store, "first").waited(), logs) == (0, [])


async def test_a_lease_that_names_no_instance_is_not_waited_for(store):
    del store.lease["metadata"]["annotations"]["vknode/instance"]
    assert await Agent(store, "second").waited() == 0


@pytest.mark.parametrize(("duration", "interval"), [(40, 10), (4, 1), (400, 100)])
async def test_another_instance_waits_for_its_predecessors_duration(
    store, logs, duration, interval
):
    assert await Agent(store, "second", duration, interval).waited() == 40
    assert [line["event"] for line in logs] == ["pods.waiting", "pods.wait_ended"]
    assert await Agent(store, "second").waited() == 0


async def test_the_wait_ends_at_a_deadline_that_is_no_round_number(store):
    await anyio.sleep(40.101953)
    assert anyio.current_time() + 40 > round(anyio.current_time() + 40, 6)
    assert await Agent(store, "second").waited() == pytest.approx(40)


async def test_a_restart_of_the_waiting_agent_waits_in_full(store):
    assert await Agent(store, "second", 4, 1).waited(limit=30) is None
    assert await Agent(store, "second", 4, 1).waited() == 40


@pytest.mark.parametrize("interval", [1, 10, 100])
async def test_the_wait_never_ends_while_the_predecessor_renews(store, interval):
    second = Agent(store, "second", 4 * interval, interval)
    async with Agent(store, "first").running():
        await anyio.sleep(1)
        with pytest.raises(FatalError, match="another agent"), anyio.fail_after(1000):
            await second.lease.run()
    assert not second.handover.done.is_set()


async def test_a_release_ends_the_wait_at_the_next_renewal(store):
    first, second = Agent(store, "first"), Agent(store, "second")
    await first.waited()
    async with second.running():
        await anyio.sleep(1)
        await first.lease.release()
        await anyio.sleep(10)
    assert second.handover.done.is_set()


async def test_only_the_instance_that_has_the_lease_releases_it(store):
    replaced, second, waiting = (Agent(store, name) for name in ("first", "second", "third"))
    await replaced.waited()
    await second.waited()
    await waiting.waited(limit=1)
    before = store.lease
    await replaced.lease.release()
    await waiting.lease.release()
    assert store.lease is before


async def test_a_deleted_lease_does_not_shorten_the_wait(store):
    second = Agent(store, "second")
    async with second.running():
        await anyio.sleep(1)
        store.lease = None
        await second.handover.done.wait()
    assert anyio.current_time() == 1 + 40


@pytest.mark.parametrize(
    ("outage", "error_delay"), [(100, 0), (34, 10)], ids=["errors", "timeouts"]
)
async def test_time_in_which_nobody_could_renew_does_not_count(store, outage, error_delay):
    second = Agent(store, "second")
    async with second.running():
        await anyio.sleep(5)
        store.error, store.error_delay = ApiError(0, "no answer"), error_delay
        await anyio.sleep(outage)
        store.error, back = None, anyio.current_time()
        await second.handover.done.wait()
    assert 40 - 7 <= anyio.current_time() - back <= 40 + error_delay  # 7 s is the longest back-off


async def test_a_lease_that_cannot_be_read_is_not_taken_for_absent(store, logs):
    store.error = ApiError(403, "forbidden")
    assert await Agent(store, "first").waited() is None
    (line,) = logs.named("pods.waiting")
    assert "lease cannot be written" in line["cause"]


@pytest.mark.parametrize("annotation", ["", "[]", '{"version": 2}', '{"id": 1, "duration": 1e999}'])
async def test_an_unreadable_instance_is_waited_for(store, annotation):
    store.lease["metadata"]["annotations"]["vknode/instance"] = annotation
    assert await Agent(store, "second").waited() == 40


@pytest.mark.parametrize(
    ("status", "after_the_renewal", "wait"),
    [("Unknown", 50, 0), ("Unknown", -1, 40), ("False", 50, 40)],
)
async def test_a_node_that_turned_unknown_after_the_last_renewal_needs_no_wait(
    store, status, after_the_renewal, wait
):
    since = datetime.fromisoformat(store.lease["spec"]["renewTime"])
    since += timedelta(seconds=after_the_renewal)
    ready = {"type": "Ready", "status": status, "lastTransitionTime": since.isoformat()}
    assert await Agent(store, "second", node={"status": {"conditions": [ready]}}).waited() == wait


def test_another_state_directory_takes_over_once_a_killed_agents_lease_has_run_out(
    space, spawn_agent, start_agent, logs, tmp_path
):
    first = spawn_agent(lease_duration="3s")
    space.run("before")
    space.wait_ready("before")
    first.kill()
    killed = datetime.now(UTC)
    start_agent(state_dir=tmp_path / "other")
    space.run()
    space.wait_ready()
    assert datetime.now(UTC) - killed >= timedelta(seconds=3)
    assert len(logs.named("pods.wait_ended")) == 1


@pytest.mark.parametrize(
    ("end", "state", "leases"),
    [
        pytest.param("kill", "first", True, id="a restart"),
        pytest.param("terminate", "other", True, id="a graceful exit"),
        pytest.param("kill", "other", False, id="leases off"),
    ],
)
def test_a_successor_starts_pods_at_once(
    space, spawn_agent, start_agent, logs, tmp_path, end, state, leases
):
    first = spawn_agent(lease_duration="10m", state_dir=tmp_path / "first")
    space.run("before")
    space.wait_ready("before")
    getattr(first, end)()
    first.wait(10)
    start_agent(state_dir=tmp_path / state, enable_node_lease=leases)
    space.run()
    space.wait_ready()
    assert logs.named("pods.waiting") == []


def test_an_elected_successor_with_another_state_directory_does_not_wait(
    control_plane, space, spawn_agent, tmp_path
):
    def candidate(state):
        return spawn_agent(
            kubeconfig=control_plane.kubeconfig,
            leader_elect=True,
            leader_elect_namespace=space.name,
            lease_duration="10m",
            state_dir=tmp_path / state,
        )

    first = candidate("a")
    until(lambda: space.api.lease(space.name), "the node's lease")
    second = candidate("b")
    first.terminate()
    first.wait(10)
    space.run()
    space.wait_ready()
    assert second.logged("pods.waiting") == []
