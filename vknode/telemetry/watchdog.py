"""Finds code that blocks the event loop, which is the likeliest way to lose a lease."""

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
_LIMIT = 1.0


def _log(stack: str) -> None:
    hint = "run blocking calls with anyio.to_thread.run_sync"
    log.warning("event_loop.blocked", hint=hint, stack=stack)


async def watch_event_loop(report: Callable[[str], None] = _log) -> None:
    """Tick on the loop, while a thread reports the loop's stack once for each tick that is late."""
    loop_thread = threading.get_ident()
    stopped = threading.Event()
    due = time.monotonic() + _TICK

    def watch() -> None:
        reported = None
        while not stopped.wait(_TICK):
            if reported != due and time.monotonic() - due > _LIMIT:
                reported = due
                report("".join(traceback.format_stack(sys._current_frames()[loop_thread])))

    threading.Thread(target=watch, name="vknode-watchdog", daemon=True).start()
    try:
        while True:
            await anyio.sleep(_TICK)
            LOOP_LAG.observe(max(0, time.monotonic() - due))
            due = time.monotonic() + _TICK
    finally:
        stopped.set()
