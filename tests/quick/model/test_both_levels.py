"""Rules that hold for whole pods and for single containers alike, in virtual time."""

import anyio
import pytest

from tests.support.model.world import KINDS, agent, phases
from tests.support.space import container, status_of
from vknode import Ended, Gone, RetryLater, Running

pytestmark = pytest.mark.usefixtures("virtual_clock")


def live(back_end):
    return [key for key, state in back_end.runs.items() if not isinstance(state, Ended)]


async def time_until(check, limit=1000):
    began = anyio.current_time()
    with anyio.fail_after(limit):
        while not check():  # noqa: ASYNC110
            await anyio.sleep(0.1)
    return anyio.current_time() - began


@KINDS
@pytest.mark.parametrize("policy", ["Never", "Always"])
async def test_a_run_that_is_listed_late_is_started_once(store, back_end, kind, policy):
    back_end.lag = 4
    async with agent(store, back_end.provider(kind, settling_time=30, poll_interval=1)):
        store.create("a", policy)
        await anyio.sleep(60)
    assert (phases(store), sum(back_end.starts.values())) == (["Running"], 1)


@KINDS
async def test_a_run_that_is_listed_late_survives_a_restart_of_the_agent(store, back_end, kind):
    back_end.lag = 10
    provider = back_end.provider(kind, settling_time=30)
    store.create("a")
    for lifetime in (2, 60):
        async with agent(store, provider):
            await anyio.sleep(lifetime)
    assert (phases(store), sum(back_end.starts.values())) == (["Running"], 1)


@KINDS
async def test_a_pod_that_is_deleted_before_its_run_is_listed_leaves_nothing(store, back_end, kind):
    back_end.lag = 4
    async with agent(store, back_end.provider(kind, settling_time=30, poll_interval=1)):
        store.create("a")
        await anyio.sleep(1.5)
        store.ask_to_delete("a", 9)
        await time_until(lambda: not store.pods, limit=20)
        assert live(back_end) == []


@KINDS
async def test_a_run_that_has_been_observed_is_lost_at_once_and_stopped_all_the_same(
    store, back_end, kind
):
    class Forgetful(kind):
        async def observe(self, runs):
            states = await super().observe(runs)
            return dict.fromkeys(states, Gone()) if anyio.current_time() > 5 else states

    async with agent(store, back_end.provider(Forgetful, settling_time=30)):
        store.create("a")
        await anyio.sleep(10)
    assert (phases(store), live(back_end)) == (["Failed"], [])


@KINDS
async def test_a_secret_that_comes_late_is_picked_up_soon(store, back_end, kind):
    source = {"envFrom": [{"secretRef": {"name": "late"}}]}
    async with agent(store, back_end.provider(kind)):
        store.create("a", containers=[container(**source)])
        await anyio.sleep(330)
        assert not back_end.starts
        store.leases["late"] = {"data": {}}  # the store finds any object by its name
        assert await time_until(lambda: back_end.starts) <= 15


@KINDS
async def test_a_back_end_that_has_long_been_full_is_asked_again_soon(store, back_end, kind):
    back_end.faults["start"] = [RetryLater("full")] * 1000
    async with agent(store, back_end.provider(kind)):
        store.create("a")
        await anyio.sleep(330)
        back_end.faults.clear()
        assert await time_until(lambda: back_end.starts) <= 15


async def crash(back_end):
    """End the live run, and return how long it takes until the next."""
    (key,) = live(back_end)
    back_end.instances[key].state = Ended(exit_code=1)
    return await time_until(lambda: live(back_end))


@KINDS
async def test_restarts_of_long_ago_cause_no_back_off_after_a_restart_of_the_agent(
    store, back_end, kind
):
    provider = back_end.provider(kind, poll_interval=1)
    async with agent(store, provider):
        store.create("a", "Always")
        for _ in range(6):
            await anyio.sleep(700)
            await crash(back_end)
        await anyio.sleep(5)
    assert status_of(store.pods["a"])["restartCount"] == 6
    async with agent(store, provider):
        await anyio.sleep(5)
        assert 9 <= await crash(back_end) <= 12


@KINDS
@pytest.mark.parametrize("restart_while", ["running", "backing off"])
async def test_a_crash_loop_keeps_its_back_off_through_a_restart_of_the_agent(
    store, back_end, kind, restart_while
):
    provider = back_end.provider(kind, poll_interval=1)
    async with agent(store, provider):
        store.create("a", "Always")
        for _ in range(4):  # which waits 0, 10, 20 and 40 s
            await anyio.sleep(5)
            await crash(back_end)
        await anyio.sleep(5)
        if restart_while == "backing off":
            back_end.instances[live(back_end)[0]].state = Ended(exit_code=1)
            await anyio.sleep(2)
    async with agent(store, provider):
        if restart_while == "running":
            await anyio.sleep(2)
            back_end.instances[live(back_end)[0]].state = Ended(exit_code=1)
        assert 76 <= await time_until(lambda: live(back_end)) <= 82


@KINDS
async def test_a_hint_just_before_a_slow_start_returns_is_acted_on(store, back_end, kind):
    class Hasty(kind):
        async def start(self, run, pod):
            await super().start(run, pod)
            await anyio.sleep(5)
            back_end.instances[run.key].state = Ended(exit_code=0)
            self.context.changed(run.key)
            await anyio.sleep(0.5)
            return Running()

    async with agent(store, back_end.provider(Hasty, poll_interval=3600, settling_time=0)):
        store.create("a")
        await anyio.sleep(10)
    assert phases(store) == ["Succeeded"]
