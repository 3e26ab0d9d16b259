"""Workers that reconcile the keys of a queue, for any kind of object.

A reconcile deals with its own errors and returns an outcome. It never queues its own key: the
worker does that, from the outcome. `queue.py` sees to it that no two workers have the same key, so
a reconcile needs no lock. `pods/controller.py` runs one of these for the agent's pods.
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
_ERROR_DELAYS = (0.1, 30)  # the first and the longest


class Result(Enum):
    """A result says how a reconcile ended, when it names no time for the next one."""

    DONE = auto()
    """Nothing is left to do until somebody queues the key again."""
    NOT_SYNCED = auto()
    """A cache or a cluster is not ready. The key is tried again after a fixed delay."""
    ERROR = auto()
    """The key is tried again for ever, with a back-off that any other outcome resets."""


@dataclass(frozen=True)
class Recheck:
    """This outcome asks for another reconcile, at the latest in `after` seconds."""

    after: float
    failed: bool = False
    """A failed reconcile also counts as an ERROR, and the earlier of the two delays wins."""


Outcome: TypeAlias = Result | Recheck


class Controller(Generic[K]):
    """A controller is a queue and a fixed number of workers. Add keys to its `queue`."""

    def __init__(self, workers: int, on_wait: Callable[[float], None] = lambda _: None) -> None:
        """Make a controller that tells `on_wait` how long each key has waited for its turn."""
        self.queue = WorkQueue[K]()
        self._workers = workers
        self._on_wait = on_wait
        self._backoffs: dict[K, Backoff] = {}

    async def run(self, reconcile: Callable[[K], Awaitable[Outcome]]) -> None:
        """Reconcile keys until cancelled. A reconcile that raises counts as an ERROR."""
        async with anyio.create_task_group() as tasks:
            for _ in range(self._workers):
                tasks.start_soon(self._work, reconcile)

    async def _work(self, reconcile: Callable[[K], Awaitable[Outcome]]) -> None:
        while True:
            await anyio.lowlevel.checkpoint()  # many turns never wait, and must not hold the loop
            key, waited = await self.queue.get()
            self._on_wait(waited)
            await self._take_turn(reconcile, key)

    async def _take_turn(self, reconcile: Callable[[K], Awaitable[Outcome]], key: K) -> None:
        try:
            outcome = await reconcile(key)
        except Exception:
            log.exception("task.crashed", task="reconcile", key=key)
            outcome = Result.ERROR
        self.queue.done(key)
        self._schedule_next_turn(key, outcome)

    def _schedule_next_turn(self, key: K, outcome: Outcome) -> None:
        backoff = self._backoffs.pop(key, None)  # only another failure puts it back
        match outcome:
            case Result.ERROR | Recheck(failed=True):
                if backoff is None:
                    backoff = Backoff(*_ERROR_DELAYS)
                self._backoffs[key] = backoff
                self.queue.add_after(key, backoff.delay())
            case Result.NOT_SYNCED:
                self.queue.add_after(key, _NOT_SYNCED_DELAY)
        if isinstance(outcome, Recheck):
            self.queue.add_after(key, outcome.after)
