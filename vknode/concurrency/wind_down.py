"""Letting work go on for a while after it has been cancelled.

A cancellation normally reaches every task at once. Here the work is shielded from it, so the work
is still running while a last step, such as draining the nodes, depends on it. The order is:

1. The caller is cancelled.
2. The wind-down runs to its end, unless the work fails first.
3. The work is cancelled.
"""

from collections.abc import Awaitable, Callable

import anyio

from vknode.errors import ungrouped


async def run_with_wind_down(
    work: Callable[[], Awaitable[object]], wind_down: Callable[[], Awaitable[object]]
) -> None:
    """Run `work`, which never returns. When cancelled, await `wind_down` and then cancel `work`.

    Nothing from outside can cancel `wind_down`, so it must bound its own time.
    """
    working = anyio.CancelScope(shield=True)
    winding_down = anyio.CancelScope(shield=True)

    async def work_shielded() -> None:
        try:
            with working:
                await work()
        finally:
            winding_down.cancel()

    async def wind_down_and_stop_work() -> None:
        try:
            with winding_down:
                await anyio.lowlevel.checkpoint_if_cancelled()  # `work` may have failed
                await wind_down()
        finally:
            working.cancel()

    with ungrouped():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(work_shielded)
            try:
                await anyio.sleep_forever()
            finally:
                await wind_down_and_stop_work()
