"""What an agent does while it drains, and while its lease is overdue, in virtual time."""

import anyio
import pytest

from tests.support.api import condition
from tests.support.model.world import KINDS, SingleContainers, WholePods, agent, phases
from tests.support.space import container
from vknode import Ended, RetryLater
from vknode.concurrency.tenure import Tenure
from vknode.kube.errors import ApiError
from vknode.pods.reconciler import Reconciler
from vknode.system import clock

pytestmark = pytest.mark.usefixtures("virtual_clock")


def stage(store):
    return condition(store.pods["a"], "vknode/Run").get("reason")


@KINDS
async def test_a_start_under_way_is_finished_and_no_other_is_begun(store, back_end, kind):
    back_end.faults["start"] = [8]
    async with agent(store, back_end.provider(kind, max_concurrent_starts=1)) as running:
        store.create("a")
        await anyio.sleep(0.5)
        store.create("queued")
        await anyio.sleep(0.1)
        await running.pods.drain()
        assert anyio.current_time() == pytest.approx(8, abs=0.1)
        store.create("later")
        await anyio.sleep(10)
    assert ([name for name, _ in back_end.starts], stage(store)) == (["a"], "Started")


@pytest.mark.parametrize(
    "faults",
    [
        {"after write": [2]},
        {"after write": [ApiError(0, "no answer")], "write": [0, *[ApiError(0, "down")] * 8]},
        {"start": [RetryLater("full", after=0.3)] * 3},
    ],
    ids=["recording", "lost answer", "refused for a moment"],
)
async def test_a_start_that_is_recorded_and_has_created_nothing_is_taken_back(
    store, back_end, faults
):
    back_end.faults.update({step: list(planned) for step, planned in faults.items()})
    provider = back_end.provider(WholePods)
    async with agent(store, provider) as running:
        store.create("a")
        await anyio.sleep(0.05)
        assert stage(store) == "Starting"
        await running.pods.drain()
    assert (stage(store), back_end.starts) == ("New", {})
    async with agent(store, provider):
        await anyio.sleep(10)
    assert phases(store) == ["Running"]


async def test_an_end_that_only_this_agent_knows_is_published_before_it_exits(store, back_end):
    class Instant(WholePods):
        async def start(self, run, pod):
            back_end.faults["write"] = [ApiError(0, "down")] * 3
            return Ended(exit_code=0)

    async with agent(store, back_end.provider(Instant)) as running:
        store.create("a")
        await anyio.sleep(0.05)
        await running.pods.drain()
    assert phases(store) == ["Succeeded"]


@KINDS
async def test_an_agent_whose_renewal_is_overdue_takes_on_no_pod_and_judges_none(
    store, back_end, kind
):
    tenure = Tenure(30)
    async with agent(store, back_end.provider(kind), managing=True) as running:
        running.pods.take("n", tenure)
        store.create("a")
        await anyio.sleep(31)
        back_end.instances.clear()
        store.create("b")
        await anyio.sleep(100)
        assert phases(store) == ["Running", "Pending"]
        tenure.renewed(clock.read())
        await anyio.sleep(5)
    assert phases(store) == ["Failed", "Running"]


async def test_containers_are_restarted_while_the_api_server_is_away_but_not_after_a_pause(
    store, back_end
):
    tenure = Tenure(30)
    async with agent(store, back_end.provider(SingleContainers), managing=True) as running:
        running.pods.take("n", tenure)
        store.create("a", "Always", containers=[container("main")])
        await anyio.sleep(31)
        (key,) = back_end.runs
        back_end.instances[key].state = Ended(exit_code=1)
        await anyio.sleep(20)
        assert back_end.starts["a", "main"] == 1
        tenure.tried(clock.read())
        await anyio.sleep(1)
        assert back_end.starts["a", "main"] == 2


@KINDS
async def test_pods_crawl_while_heartbeats_are_late(store, back_end, kind):
    async with agent(store, back_end.provider(kind, max_concurrent_starts=None)):
        await anyio.sleep(1)
        store.is_behind = True
        for number in range(50):
            store.create(f"p{number}")
        await anyio.sleep(4.5)
        assert len(back_end.starts) == 8  # two workers take a turn a second each
        store.is_behind = False
        await anyio.sleep(0.6)
        assert len(back_end.starts) == 50


@KINDS
async def test_the_pods_of_a_lost_machine_rest_until_it_is_back(store, back_end, kind, monkeypatch):
    tenure = Tenure()
    tenure.set_suspended(True)
    async with agent(store, back_end.provider(kind), managing=True) as running:
        running.pods.take("n", tenure)
        with monkeypatch.context() as patch:
            turns = []
            patch.setattr(Reconciler, "reconcile", lambda *arguments: turns.append(arguments))
            store.create("a")
            await anyio.sleep(10)
        assert not turns
        tenure.set_suspended(False)
        await anyio.sleep(0.1)
        assert len(back_end.starts) == 1
