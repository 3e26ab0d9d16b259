"""Capped, jittered delays between attempts."""

import random


class Backoff:
    """Delays that double from `first` to `cap`, each cut by up to a fifth to spread retries."""

    def __init__(self, first: float, cap: float) -> None:
        self._first = self._next = min(first, cap)
        self._cap = cap

    def delay(self) -> float:
        delay, self._next = self._next, min(self._next * 2, self._cap)
        return delay * random.uniform(0.8, 1)

    def reset(self) -> None:
        self._next = self._first
