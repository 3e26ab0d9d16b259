"""Finding code that blocks the event loop, which is the likeliest way to lose a lease.

A task on the loop ticks, and a thread looks at whether it still does. When the ticks stop, the
thread reports the loop's stack, which shows the code that blocks it. The thread counts its own
turns and not the time, so a process that was paused or starved as a whole is not taken for a
blocked loop.
"""

import sys
import threading
import time
import traceback
from collections.abc import Callable

import anyio
import structlog

from vknode.telemetry.metrics import LOOP_LAG

log = structlog.get_logger()

_TICK = 0.25
_TURNS_UNTIL_BLOCKED = 4


def _log_stack(stack: traceback.StackSummary) -> None:
    hint = "run blocking calls with anyio.to_thread.run_sync"
    log.warning("event_loop.blocked", hint=hint, stack="".join(stack.format()))


async def watch_event_loop(report: Callable[[traceback.StackSummary], None] = _log_stack) -> None:
    """Watch until cancelled. Another thread calls `report` once each time the loop is blocked."""
    loop_thread = threading.get_ident()
    stopped = threading.Event()
    due = time.monotonic() + _TICK

    def watch() -> None:
        last_due = due
        turns_without_tick = 0
        while not stopped.wait(_TICK):
            if due == last_due:
                turns_without_tick += 1
            else:
                turns_without_tick = 0
            last_due = due
            if turns_without_tick == _TURNS_UNTIL_BLOCKED:
                frame = sys._current_frames()[loop_thread]
                report(traceback.extract_stack(frame))

    threading.Thread(target=watch, name="vknode-watchdog", daemon=True).start()
    try:
        while True:
            await anyio.sleep(_TICK)
            lag = time.monotonic() - due
            LOOP_LAG.observe(max(0, lag))
            due = time.monotonic() + _TICK
    finally:
        stopped.set()
