import anyio

from vknode import Broadcast
from vknode.backend.hosted import UNDECIDED
from vknode.concurrency.calls import Calls
from vknode.node.polling import ping_forever


async def results(ping, seconds):
    """Each change of the result, as (time, healthy, cause)."""
    result, calls, seen = Broadcast(UNDECIDED), Calls(), []
    with anyio.move_on_after(seconds):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(ping_forever, lambda: calls.call("ping", ping, 5), 10, 3, result)
            await result.wait(0)
            async for latest in result:
                seen.append((anyio.current_time(), latest.healthy, latest.cause))
    return seen


def scripted(pattern):
    outcomes = iter(pattern)

    async def ping():
        if next(outcomes) == "x":
            raise RuntimeError("down")

    return ping


async def test_only_the_threshold_of_failures_in_a_row_counts_and_one_success_heals():
    assert await results(scripted(".xx.xxxx.."), 95) == [
        (0, True, ""),
        (60, False, "the provider's ping failed: down"),
        (80, True, ""),
    ]


async def test_there_is_no_result_before_a_success_or_the_threshold():
    assert await results(scripted("xx."), 25) == [(20, True, "")]


async def test_a_ping_that_ignores_cancellation_times_out_and_is_never_run_twice_at_once():
    entered = []

    async def ping():
        entered.append(anyio.current_time())
        with anyio.CancelScope(shield=True):
            await anyio.sleep(47 if len(entered) == 1 else 0)

    assert await results(ping, 55) == [
        (25, False, "the provider's ping failed: no answer within 5s"),
        (50, True, ""),
    ]
    assert entered == [0, 50]
