"""Restarts a task that crashes."""

from collections.abc import Awaitable, Callable

import anyio
import structlog

from vknode.concurrency.backoff import Backoff
from vknode.errors import FatalError

log = structlog.get_logger()

_LONGEST_DELAY = 10


async def supervise(name: str, task: Callable[[], Awaitable[object]]) -> None:
    """Run `task`, and again with back-off whenever it crashes. Only a FatalError gets out."""
    backoff = Backoff(0.2, _LONGEST_DELAY)
    while True:
        started = anyio.current_time()
        try:
            await task()
            return
        except Exception as error:
            if ExceptionGroup("", [error]).subgroup(FatalError):
                raise
            log.exception("task.crashed", task=name)
        if anyio.current_time() - started > _LONGEST_DELAY:
            backoff.reset()
        await anyio.sleep(backoff.delay())
