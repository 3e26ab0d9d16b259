"""What a slow or remote back end is spared, in virtual time."""

from contextlib import asynccontextmanager
from itertools import pairwise

import anyio
import pytest

from tests.support.api import condition
from tests.support.model.world import KINDS, SingleContainers, WholePods, agent, phases
from tests.support.space import container, waiting
from vknode import Ended, RetryLater

pytestmark = pytest.mark.usefixtures("virtual_clock")


@KINDS
async def test_starts_wait_their_turn_outside_their_deadline(store, back_end, kind):
    turns, peak = anyio.Semaphore(2), []

    class Throttled(kind):
        async def start(self, run, pod):
            peak.append(2 - turns.value + turns.statistics().tasks_waiting + 1)
            async with turns:
                await anyio.sleep(11)
                return await super().start(run, pod)

    for number in range(25):
        store.create(f"p{number}")
    async with agent(store, back_end.provider(Throttled, call_timeout=120)):
        await anyio.sleep(200)
    assert (phases(store), set(back_end.starts.values())) == (["Running"] * 25, {1})
    assert max(peak) == 16


async def test_a_pod_that_waits_its_turn_is_not_recorded_and_survives_a_restart(store, back_end):
    provider = back_end.provider(WholePods, max_concurrent_starts=1)
    back_end.faults["after start"] = [15]
    store.create("first")
    store.create("second")
    async with agent(store, provider):
        await anyio.sleep(5)
    assert not condition(store.pods["second"], "vknode/Run")
    assert ("second", "Queued", False) in store.events
    async with agent(store, provider):
        await anyio.sleep(10)
    assert (phases(store), set(back_end.starts.values())) == (["Running"] * 2, {1})


@KINDS
async def test_observe_keeps_its_least_interval_while_pods_stop_or_it_fails(store, back_end, kind):
    back_end.ignores_term = True
    back_end.faults["after start"] = [0, RuntimeError("timed out")]
    async with agent(store, back_end.provider(kind, poll_interval=5, min_poll_interval=10)):
        for name in "ab":
            store.create(name)
        await anyio.sleep(25)
        back_end.faults["observe"] = [RuntimeError("down")] * 2
        store.ask_to_delete("a", 30)
        await anyio.sleep(100)
    assert list(store.pods) == ["b"]
    assert min(later - earlier for earlier, later in pairwise(back_end.observed_at)) >= 9.99


@KINDS
async def test_after_one_early_poll_a_pod_is_polled_only_at_the_poll_interval(
    store, back_end, kind
):
    async with agent(store, back_end.provider(kind, poll_interval=30)):
        store.create("a")
        await anyio.sleep(100)
    assert [round(time) for time in back_end.observed_at] == [1, 30, 60, 90]


@KINDS
async def test_a_graceful_stop_is_sent_once_and_then_the_kill(store, back_end, kind):
    back_end.ignores_term = True
    async with agent(store, back_end.provider(kind)):
        store.create("a")
        await anyio.sleep(10)
        store.ask_to_delete("a", 12)
        await anyio.sleep(60)
    assert (back_end.stops[:2], store.pods) == ([(10, 12), (22, 0)], {})


@KINDS
async def test_a_single_stop_is_sent_again_for_a_shorter_grace_or_by_a_new_agent(
    store, back_end, kind
):
    back_end.ignores_term, provider = True, back_end.provider(kind)
    async with agent(store, provider):
        store.create("a")
        for grace in (300, 100):
            await anyio.sleep(10)
            store.ask_to_delete("a", grace)
        await anyio.sleep(10)
    async with agent(store, provider):
        await anyio.sleep(10)
    assert back_end.stops == [(10, 300), (20, 100), (30, 100)]


async def test_a_pod_that_is_refused_for_long_costs_few_writes_and_survives_a_restart(
    store, back_end
):
    back_end.faults["start"] = [RetryLater("full", after=0.3)] * 1000
    provider = back_end.provider(WholePods)
    store.create("a")
    async with agent(store, provider):
        await anyio.sleep(61)
    assert len(store.history) < 30
    assert waiting(store.pods["a"])["reason"] == "ProviderBusy"
    back_end.faults.clear()
    async with agent(store, provider):
        await anyio.sleep(10)
    assert phases(store) == ["Running"]


@KINDS
async def test_an_observe_that_only_talks_nonsense_cannot_keep_a_pod(store, back_end, kind):
    async with agent(store, back_end.provider(kind)):
        store.create("a")
        await anyio.sleep(10)
        back_end.faults["observe"] = ["RUNNING"] * 1000
        store.ask_to_delete("a", 5)
        await anyio.sleep(10)
    assert (store.pods, back_end.runs) == ({}, {})
    assert store.events.count(("a", "StatusRefused", True)) == 1


async def test_a_bug_of_ours_is_not_blamed_on_the_provider(store, back_end, logs, monkeypatch):
    monkeypatch.setattr("vknode.pods.status.publisher.status_patch", lambda *_, **__: 1 / 0)
    async with agent(store, back_end.provider(WholePods)):
        store.create("a")
        await anyio.sleep(10)
    assert store.events == [("a", "InternalError", True)]
    assert "ZeroDivisionError" in logs.named("task.crashed")[0]["exception"]


async def test_containers_carry_on_when_a_runtimes_lifespan_is_entered_again(store, back_end):
    class Fragile(SingleContainers):
        @asynccontextmanager
        async def lifespan(self):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(break_later)
                yield
                tasks.cancel_scope.cancel()

    async def break_later():
        if anyio.current_time() < 10:
            await anyio.sleep_until(10)
            raise RuntimeError("the connection broke")

    async with agent(store, back_end.provider(Fragile)):
        store.create("a", "Always", containers=[container("main")])
        await anyio.sleep(20)
        (key,) = back_end.runs
        back_end.instances[key].state = Ended(exit_code=1)
        await anyio.sleep(20)
    assert (phases(store), back_end.starts["a", "main"]) == (["Running"], 2)


@KINDS
async def test_a_pod_with_an_unknown_field_runs_with_one_warning(store, back_end, kind):
    async with agent(store, back_end.provider(kind)):
        store.create("a", sparkle=True)
        await anyio.sleep(100)
    assert store.pods["a"]["status"]["phase"] == "Running"
    assert [event for event in store.events if event[2]] == [("a", "UnknownFields", True)]
