"""A queue of keys that need attention. `controller.py` has the workers that empty it.

The queue promises these things:

- Keys come out first in, first out, and a key that is waiting is not queued twice.
- A key that is being worked on is not handed out again until it is `done`. Any number of adds in
  that time queue it once more.
- Of two delayed adds of a key, the earlier wins.

Queueing a key cancels its delayed add, so a worker must schedule the next one each time it handles
the key.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)


class WorkQueue(Generic[K]):
    """A work queue hands each key to one worker at a time. Make it on the running event loop."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._waiting: OrderedDict[K, float] = OrderedDict()  # when each key was added
        self._working: dict[K, bool] = {}  # whether each key has been added again
        self._delayed: dict[K, asyncio.TimerHandle] = {}
        self._unclaimed = asyncio.Semaphore(0)  # so that a key wakes only one worker

    def __len__(self) -> int:
        """Count the keys that wait for a worker, without those that are delayed."""
        return len(self._waiting)

    def add(self, key: K) -> None:
        """Queue a key now, or as soon as the worker that has it is done."""
        self._cancel_delayed(key)
        if key in self._working:
            self._working[key] = True
        elif key not in self._waiting:
            self._waiting[key] = self._loop.time()
            self._unclaimed.release()

    def add_after(self, key: K, delay: float) -> None:
        """Queue a key in `delay` seconds, unless it is waiting already or is due sooner."""
        if key in self._waiting:
            return
        due = self._loop.time() + delay
        timer = self._delayed.get(key)
        if timer and timer.when() <= due:
            return
        self._cancel_delayed(key)
        self._delayed[key] = self._loop.call_at(due, self.add, key)

    async def get(self) -> tuple[K, float]:
        """Return the next key, and the seconds that it has waited. The caller must call `done`."""
        await self._unclaimed.acquire()
        key, added_at = self._waiting.popitem(last=False)
        self._working[key] = False
        return key, self._loop.time() - added_at

    def done(self, key: K) -> None:
        """End the work on a key that `get` returned, so that it can be handed out again."""
        was_added_again = self._working.pop(key)
        if was_added_again:
            self.add(key)

    def _cancel_delayed(self, key: K) -> None:
        timer = self._delayed.pop(key, None)
        if timer:
            timer.cancel()
