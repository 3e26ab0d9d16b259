"""What becomes of a pod's status when somebody else writes the pod too, in virtual time."""

import anyio
import pytest

from tests.support.api import condition
from tests.support.model.world import KINDS, WholePods, agent, phases
from vknode import Ended

pytestmark = pytest.mark.usefixtures("virtual_clock")


def finish_the_run(back_end):
    (instance,) = back_end.instances.values()
    instance.state = Ended(exit_code=0)


@KINDS
async def test_a_write_that_lands_late_leaves_a_terminal_phase_as_it_is(store, back_end, kind):
    async with agent(store, back_end.provider(kind)):
        store.create("a")
        await anyio.sleep(20)
        back_end.faults["write"] = [20]
        finish_the_run(back_end)
        await anyio.sleep(10)
        assert (phases(store), back_end.faults["write"]) == (["Running"], [])

        pod = store.pods["a"]
        store.put(pod | {"status": pod["status"] | {"phase": "Failed"}})
        await anyio.sleep(60)
    assert phases(store) == ["Failed"]


@KINDS
async def test_an_end_is_published_while_the_watch_lags_behind_an_edit(store, back_end, kind):
    async with agent(store, back_end.provider(kind)):
        store.create("a")
        await anyio.sleep(20)
        store.lag = 600
        pod = store.pods["a"]
        store.put(pod | {"metadata": pod["metadata"] | {"labels": {"edited": "yes"}}})
        finish_the_run(back_end)
        await anyio.sleep(5)
    assert phases(store) == ["Succeeded"]


@pytest.mark.parametrize("lag", [0, 600], ids=["seen on the watch", "seen as a conflict"])
async def test_a_start_is_published_while_a_slow_stop_follows_it(store, back_end, lag):
    back_end.faults["start"] = [0.5]
    back_end.faults["stop"] = [15]
    async with agent(store, back_end.provider(WholePods)):
        store.create("a")
        await anyio.sleep(0.2)
        assert condition(store.pods["a"], "vknode/Run")["reason"] == "Starting"
        store.lag = lag
        store.ask_to_delete("a", 30)
        await anyio.sleep(5)
        assert back_end.faults["stop"] == []
        assert condition(store.pods["a"], "vknode/Run")["reason"] == "Started"
