from contextlib import asynccontextmanager
from itertools import pairwise

import anyio

from vknode.concurrency.controller import Controller, Recheck, Result


@asynccontextmanager
async def running(reconcile, workers=2):
    """Yields the controller, and the (key, time) of each turn."""
    controller, turns = Controller(workers), []

    async def logged(key):
        turns.append((key, anyio.current_time()))
        return await reconcile(controller, key)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(controller.run, logged)
        yield controller.queue, turns
        await anyio.sleep(1000)
        tasks.cancel_scope.cancel()


async def slow(controller, key):
    await anyio.sleep(10)
    return Result.DONE


def answering(*outcomes):
    remaining = list(outcomes)

    async def reconcile(controller, key):
        outcome = remaining.pop(0) if remaining else Result.DONE
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    return reconcile


async def test_keys_merge_and_go_in_order_to_a_bounded_number_of_workers():
    async with running(slow) as (queue, turns):
        for key in "abacbd":
            queue.add(key)
    assert turns == [("a", 0), ("b", 0), ("c", 10), ("d", 10)]


async def test_adds_during_a_turn_cause_exactly_one_more_afterwards():
    async with running(slow) as (queue, turns):
        for _ in range(5):
            queue.add("a")
            await anyio.sleep(1)
    assert turns == [("a", 0), ("a", 10)]


async def test_the_earlier_of_two_delayed_adds_wins():
    async with running(answering()) as (queue, turns):
        for key, delay in [("a", 9), ("a", 3), ("b", 4), ("b", 8)]:
            queue.add_after(key, delay)
    assert turns == [("a", 3), ("b", 4)]


async def test_each_outcome_has_its_own_delay():
    async with running(answering(Recheck(7), Result.NOT_SYNCED)) as (queue, turns):
        queue.add("a")
    assert [time for _, time in turns] == [0, 7, 8]


async def test_errors_back_off_without_giving_up_and_any_other_outcome_resets_that(logs):
    outcomes = [RuntimeError("a bug"), *[Result.ERROR] * 29, Recheck(1), Result.ERROR]
    async with running(answering(*outcomes)) as (queue, turns):
        queue.add("a")
    gaps = [later - earlier for (_, earlier), (_, later) in pairwise(turns)]
    assert len(gaps) == 32
    assert gaps[0] <= 0.1 < gaps[1] < gaps[2]
    assert 24 <= gaps[29] <= 30
    assert gaps[31] <= 0.1
    assert len(logs.named("task.crashed")) == 1


async def test_a_long_back_off_does_not_make_a_key_miss_its_own_timer():
    outcomes = [*[Result.ERROR] * 20, Recheck(2, failed=True), Recheck(500, failed=True)]
    async with running(answering(*outcomes)) as (queue, turns):
        queue.add("a")
    gaps = [later - earlier for (_, earlier), (_, later) in pairwise(turns)]
    assert round(gaps[20]) == 2
    assert 24 <= gaps[21] <= 30
