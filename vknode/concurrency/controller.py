"""Workers that reconcile the keys of a queue, for any kind of object.

A reconcile deals with its own errors and returns an outcome. It never queues its own key: the
worker does that, from the outcome.
"""

from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Generic, TypeAlias, TypeVar

import anyio
import structlog

from vknode.concurrency.backoff import Backoff
from vknode.concurrency.queue import WorkQueue

K = TypeVar("K", bound=Hashable)

log = structlog.get_logger()

_NOT_SYNCED_DELAY = 1
_ERROR_DELAYS = (0.1, 30)


class Result(Enum):
    DONE = auto()
    NOT_SYNCED = auto()
    """A cache or a cluster is not ready. Tried again after a fixed delay."""
    ERROR = auto()
    """Tried again for ever, with a back-off that any other outcome resets."""


@dataclass(frozen=True)
class Recheck:
    after: float
    failed: bool = False
    """If so, it also counts as an ERROR, and the earlier of the two delays wins."""


Outcome: TypeAlias = Result | Recheck


class Controller(Generic[K]):
    def __init__(self, workers: int, on_wait: Callable[[float], None] = lambda _: None) -> None:
        """`on_wait` is told how long each key has waited for its turn."""
        self.queue = WorkQueue[K]()
        self._workers = workers
        self._on_wait = on_wait
        self._backoffs: dict[K, Backoff] = {}

    async def run(self, reconcile: Callable[[K], Awaitable[Outcome]]) -> None:
        async with anyio.create_task_group() as tasks:
            for _ in range(self._workers):
                tasks.start_soon(self._work, reconcile)

    async def _work(self, reconcile: Callable[[K], Awaitable[Outcome]]) -> None:
        while True:
            await anyio.lowlevel.checkpoint()  # many turns never wait, and must not hold the loop
            key, waited = await self.queue.get()
            self._on_wait(waited)
            await self._turn(reconcile, key)

    async def _turn(self, reconcile: Callable[[K], Awaitable[Outcome]], key: K) -> None:
        try:
            outcome = await reconcile(key)
        except Exception:
            log.exception("task.crashed", task="reconcile", key=key)
            outcome = Result.ERROR
        self.queue.done(key)
        backoff = self._backoffs.pop(key, None)
        match outcome:
            case Result.ERROR | Recheck(failed=True):
                self._backoffs[key] = backoff = backoff or Backoff(*_ERROR_DELAYS)
                self.queue.add_after(key, backoff.delay())
            case Result.NOT_SYNCED:
                self.queue.add_after(key, _NOT_SYNCED_DELAY)
        if isinstance(outcome, Recheck):
            self.queue.add_after(key, outcome.after)
