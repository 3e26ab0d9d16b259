import asyncio
import threading
from functools import partial

import anyio
import pytest

from vknode.concurrency.calls import CallExecutor, Calls


async def answer():
    return 42


async def uncancellable(seconds):
    with anyio.CancelScope(shield=True):
        await anyio.sleep(seconds)


async def test_a_call_that_ignores_cancellation_times_out_and_keeps_only_its_own_lane():
    calls = Calls()
    with pytest.raises(TimeoutError, match="within 5s"):
        await calls.call("a", partial(uncancellable, 20), 5)
    assert await calls.call("b", answer, 5) == 42
    assert anyio.current_time() == 5
    with pytest.raises(TimeoutError):
        await calls.call("a", answer, 5)
    assert await calls.call("a", answer, 60) == 42
    assert anyio.current_time() == 20


async def test_a_call_is_cancelled_at_its_deadline():
    calls = Calls()
    with pytest.raises(TimeoutError):
        await calls.call("a", anyio.sleep_forever, 5)
    assert await calls.call("a", answer, 1) == 42


async def test_a_callee_that_raises_cancelled_error_is_an_ordinary_failure():
    async def cancelled():
        raise asyncio.CancelledError

    with pytest.raises(RuntimeError, match="cancelled"):
        await Calls().call("a", cancelled, 5)


async def test_a_stuck_call_is_abandoned_on_the_way_out():
    calls = Calls()
    with anyio.move_on_after(1):
        async with calls.draining():
            await calls.call("a", partial(uncancellable, 100), 50)
    assert anyio.current_time() == 1.3


@pytest.mark.real_time
@pytest.mark.parametrize("in_thread", [asyncio.to_thread, anyio.to_thread.run_sync])
async def test_a_call_lasts_as_long_as_its_thread(in_thread):
    asyncio.get_running_loop().set_default_executor(CallExecutor())
    calls, release = Calls(), threading.Event()
    try:
        with pytest.raises(TimeoutError):
            await calls.call("a", partial(in_thread, release.wait), 0.2)
        with pytest.raises(TimeoutError):
            await calls.call("a", answer, 0.2)
    finally:
        release.set()
    assert await calls.call("a", answer, 10) == 42


async def test_the_calls_of_a_series_share_one_task_and_free_their_lanes():
    calls = Calls()

    async def own_task():
        return asyncio.current_task()

    async def series():
        return [await calls.call(lane, own_task, 5) for lane in "aab"]

    tasks = await calls.in_series(series)
    assert len(set(tasks)) == 1
    assert tasks[0] is not asyncio.current_task()
    assert await calls.call("a", answer, 5) == 42


async def test_a_call_that_overruns_ends_its_series_and_keeps_only_its_own_lane():
    calls = Calls()
    went_on = []

    async def series():
        await calls.call("a", partial(anyio.sleep, 4), 5)
        await calls.call("b", partial(uncancellable, 20), 5)
        went_on.append(True)

    with pytest.raises(TimeoutError, match="within 5s"):
        await calls.in_series(series)
    assert await calls.call("a", answer, 5) == 42
    assert anyio.current_time() == 9
    assert await calls.call("b", answer, 60) == 42
    assert (anyio.current_time(), went_on) == (24, [])


async def test_an_error_of_a_call_can_be_caught_inside_its_series():
    calls = Calls()

    async def fail():
        raise OSError

    async def series():
        with pytest.raises(OSError):  # noqa: PT011
            await calls.call("a", fail, 5)
        return await calls.call("a", answer, 5)

    assert await calls.in_series(series) == 42


async def test_a_series_ends_with_its_caller_or_with_a_callee_that_cancels_itself():
    calls = Calls()

    async def cancelled():
        raise asyncio.CancelledError

    with anyio.move_on_after(1):
        await calls.in_series(partial(calls.call, "a", anyio.sleep_forever, 50))
    with pytest.raises(RuntimeError, match="cancelled"):
        await calls.in_series(partial(calls.call, "a", cancelled, 5))
    assert await calls.call("a", answer, 5) == 42
    assert anyio.current_time() == 1
