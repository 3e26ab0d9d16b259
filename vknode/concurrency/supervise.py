"""Restarting a task that crashes, so that a bug in one part does not end the whole agent.

A task that wants to end the agent raises a FatalError (`errors.py`).
"""

from collections.abc import Awaitable, Callable

import anyio
import structlog

from vknode.concurrency.backoff import Backoff
from vknode.errors import FatalError

log = structlog.get_logger()

_FIRST_DELAY = 0.2
_LONGEST_DELAY = 10


async def supervise(name: str, task: Callable[[], Awaitable[object]]) -> None:
    """Run `task` until it returns, and again after each crash. Only a FatalError gets out."""
    backoff = Backoff(_FIRST_DELAY, _LONGEST_DELAY)
    while True:
        started = anyio.current_time()
        try:
            await task()
            return
        except Exception as error:
            if _is_fatal(error):
                raise
            log.exception("task.crashed", task=name)
        lasted = anyio.current_time() - started
        if lasted > _LONGEST_DELAY:  # it is not crashing in a loop
            backoff.reset()
        await anyio.sleep(backoff.delay())


def _is_fatal(error: Exception) -> bool:
    """Say whether an error is a FatalError, or a group that holds one at any depth."""
    return ExceptionGroup("", [error]).subgroup(FatalError) is not None
