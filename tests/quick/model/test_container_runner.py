"""What a runtime may rely on in the order and the timing of its calls, in virtual time."""

from contextlib import asynccontextmanager

import anyio
import pytest

from tests.support.model.world import SingleContainers, agent
from tests.support.space import container
from vknode import Ended, Running

pytestmark = pytest.mark.usefixtures("virtual_clock")


async def test_two_hints_during_a_start_do_not_spin(store, back_end):
    class Hinting(SingleContainers):
        poll_interval, min_poll_interval, settling_time = 30, 5, 0

        async def start(self, run, pod):
            if run.container == "slow":
                for _ in range(2):
                    await anyio.sleep(2)
                    self.context.changed(run.key)
                await anyio.sleep(10)
            return await super().start(run, pod)

    async with agent(store, back_end.provider(Hinting)):
        store.create("a", containers=[container("quick"), container("slow")])
        await anyio.sleep(20)
    assert len(back_end.observed_at) < 10, len(back_end.observed_at)


async def test_an_edit_is_observed_soon(store, back_end):
    back_end.first_state = Running()
    async with agent(store, back_end.provider(SingleContainers, poll_interval=50, settling_time=0)):
        store.create("a")
        await anyio.sleep(10)
        pod = store.pods["a"]
        store.put(pod | {"metadata": pod["metadata"] | {"annotations": {"x": "y"}}})
        await anyio.sleep(45)
    assert min(t for t in back_end.observed_at if t >= 10) < 12


async def test_a_cancelled_call_cleans_up_inside_the_lifespan(store, back_end):
    log = []

    class Tidy(SingleContainers):
        @asynccontextmanager
        async def lifespan(self):
            yield
            log.append("lifespan left")

        async def pull(self, run, pod):
            try:
                await anyio.sleep(100)
            finally:
                with anyio.CancelScope(shield=True):
                    await anyio.sleep(0.1)
                log.append("pull cleaned up")

    async with agent(store, back_end.provider(Tidy)):
        store.create("a")
        await anyio.sleep(5)
    assert log == ["pull cleaned up", "lifespan left"]


async def test_a_sandbox_is_not_opened_after_it_was_closed(store, back_end):
    log, slow = [], []

    class Boxes(SingleContainers):
        async def open_sandbox(self, run):
            log.append((run.manifest["metadata"]["name"], "open"))
            if slow:
                await anyio.sleep(3)
            return ["192.0.2.1"]

        async def close_sandbox(self, run):
            log.append((run.manifest["metadata"]["name"], "close"))

        async def remove_sandbox(self, run):
            log.append((run.manifest["metadata"]["name"], "remove"))

    back_end.first_state = Ended(exit_code=1)
    kind = back_end.provider(Boxes)
    async with agent(store, kind):
        store.create("a", "Always")
        store.create("b", "Always")
        await anyio.sleep(100)
    log.clear()
    slow.append(1)
    async with agent(store, kind):
        await anyio.sleep(1)
        other = "b" if log[0][0] == "a" else "a"
        pod = store.pods[other]
        store.put(pod | {"spec": pod["spec"] | {"activeDeadlineSeconds": 1}})
        await anyio.sleep(30)
    calls = [verb for name, verb in log if name == other]
    assert calls[-1] == "close", calls
