import anyio
import pytest

from vknode import Broadcast
from vknode.concurrency.broadcast import Changes


async def collect(broadcast, into, pause=0):
    async for value in broadcast:
        into.append(value)
        await anyio.sleep(pause)


async def test_every_waiter_wakes_on_a_change():
    broadcast, woken = Broadcast("old"), []

    async def wait():
        woken.append((await broadcast.wait(0), anyio.current_time()))

    async with anyio.create_task_group() as tasks:
        for _ in range(100):
            tasks.start_soon(wait)
        await anyio.sleep(3)
        broadcast.set("new")
    assert woken == [("new", 3)] * 100


async def test_a_change_before_the_wait_is_not_lost():
    broadcast = Broadcast(1)
    seen = broadcast.version
    broadcast.set(2)
    broadcast.set(1)
    assert await broadcast.wait(seen, timeout=1) == 1
    assert anyio.current_time() == 0


async def test_a_late_subscriber_sees_the_current_value_and_a_slow_one_only_the_newest():
    broadcast, seen = Broadcast(0), []
    broadcast.set(1)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(collect, broadcast, seen, 10)
        for value in (2, 3, 4):
            await anyio.sleep(1)
            broadcast.set(value)
        await anyio.sleep(60)
        tasks.cancel_scope.cancel()
    assert seen == [1, 4]


async def test_an_equal_value_wakes_nobody_and_the_wait_times_out():
    broadcast = Broadcast([1])
    broadcast.set([1])
    with pytest.raises(TimeoutError):
        await broadcast.wait(0, timeout=5)
    assert (broadcast.version, anyio.current_time()) == (0, 5)


async def test_a_cancelled_waiter_leaves_nothing_behind_and_disturbs_no_other():
    broadcast, seen = Broadcast(0), []
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(collect, broadcast, seen)
        with anyio.move_on_after(1):
            await broadcast.wait(0)
        assert len(broadcast._waiters) == 1
        broadcast.set(1)
        await anyio.sleep(1)
        tasks.cancel_scope.cancel()
    assert seen == [0, 1]


def test_setting_needs_no_event_loop():
    broadcast = Broadcast(0)
    broadcast.set(5)
    assert (broadcast.value, broadcast.version) == (5, 1)


async def test_changes_reports_each_change_of_any_broadcast_once():
    first, second = Broadcast(0), Broadcast(0)
    changes = Changes(first, second)
    second.set(1)
    await changes.wait(10)
    assert anyio.current_time() == 0
    await changes.wait(10)
    assert anyio.current_time() == 10
