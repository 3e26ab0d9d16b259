"""A limit on how many keys may do something at once, such as start a pod or a container."""

import asyncio
import math
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager


class Slots:
    """Gives out a limited number of slots, first come, first served."""

    def __init__(self, limit: int | None) -> None:
        self._limit = limit or math.inf
        self._holders: set[str] = set()
        self._waiting: OrderedDict[str, Callable[[str], None]] = OrderedDict()

    def take(self, key: str, on_granted: Callable[[str], None]) -> bool:
        """Say whether the key has a slot now. This is for callers that cannot wait.

        If it has none, it keeps its place in line until `release`, and `on_granted` is called with
        the key once it has its slot.
        """
        if len(self._holders) < self._limit:
            self._holders.add(key)
        elif key not in self._holders:
            self._waiting[key] = on_granted
        return key in self._holders

    def release(self, key: str) -> None:
        """Give up the key's slot or its place in line, if it has either."""
        self._waiting.pop(key, None)
        self._holders.discard(key)
        if self._waiting and len(self._holders) < self._limit:
            first, on_granted = self._waiting.popitem(last=False)
            self._holders.add(first)
            on_granted(first)

    @asynccontextmanager
    async def held(self, key: str) -> AsyncIterator[None]:
        """Wait for a slot, and hold it during the block."""
        granted = asyncio.Event()
        try:
            if not self.take(key, lambda _: granted.set()):
                await granted.wait()
            yield
        finally:
            self.release(key)
