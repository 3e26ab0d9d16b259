"""A queue of keys that need attention.

Keys come out first in, first out. A key that is waiting is not queued twice. A key that is being
worked on is not handed out again until it is `done`, and adds in that time queue it once more.
Of two delayed adds the earlier wins. Queueing a key cancels its delayed add, so a worker must
schedule the next one each time it handles the key.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)


class WorkQueue(Generic[K]):
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._waiting: OrderedDict[K, float] = OrderedDict()  # when each key was added
        self._working: dict[K, bool] = {}  # whether it was added again
        self._delayed: dict[K, asyncio.TimerHandle] = {}
        self._unclaimed = asyncio.Semaphore(0)  # so that a key wakes only one worker

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, key: K) -> None:
        self._cancel_delayed(key)
        if key in self._working:
            self._working[key] = True
        elif key not in self._waiting:
            self._waiting[key] = self._loop.time()
            self._unclaimed.release()

    def add_after(self, key: K, delay: float) -> None:
        due = self._loop.time() + delay
        earlier = self._delayed.get(key)
        if key not in self._waiting and not (earlier and earlier.when() <= due):
            self._cancel_delayed(key)
            self._delayed[key] = self._loop.call_at(due, self.add, key)

    async def get(self) -> tuple[K, float]:
        """The next key, and how long it has waited. The caller must call `done`."""
        await self._unclaimed.acquire()
        key, since = self._waiting.popitem(last=False)
        self._working[key] = False
        return key, self._loop.time() - since

    def done(self, key: K) -> None:
        if self._working.pop(key):
            self.add(key)

    def _cancel_delayed(self, key: K) -> None:
        if timer := self._delayed.pop(key, None):
            timer.cancel()
