"""Capped, jittered delays between the attempts of a loop that never gives up."""

import random


class Backoff:
    """Gives delays that double from `first` to `cap`. Each is cut by up to a fifth, at random."""

    def __init__(self, first: float, cap: float) -> None:
        self._first = min(first, cap)
        self._next = self._first
        self._cap = cap

    def delay(self) -> float:
        """Return how long to wait after one more failure."""
        delay = self._next
        self._next = min(delay * 2, self._cap)
        return delay * random.uniform(0.8, 1)

    def reset(self) -> None:
        """Begin again with the first delay, as after a success."""
        self._next = self._first
