"""A limit on how many keys may do something at once, for callers that cannot block."""

import math
from collections import OrderedDict
from collections.abc import Callable


class Slots:
    """Slots are given out first come, first served."""

    def __init__(self, limit: int | None, granted: Callable[[str], None]) -> None:
        """`granted` is called with a key that had to wait, once it has its slot."""
        self._limit = limit or math.inf
        self._granted = granted
        self._holders: set[str] = set()
        self._waiting: OrderedDict[str, None] = OrderedDict()

    def take(self, key: str) -> bool:
        """Whether the key has a slot now. If not, it keeps its place in line until `release`."""
        if len(self._holders) < self._limit:
            self._holders.add(key)
        elif key not in self._holders:
            self._waiting[key] = None
        return key in self._holders

    def release(self, key: str) -> None:
        """Give up the key's slot or its place in line, if it has either."""
        self._waiting.pop(key, None)
        self._holders.discard(key)
        if self._waiting and len(self._holders) < self._limit:
            first, _ = self._waiting.popitem(last=False)
            self._holders.add(first)
            self._granted(first)
