"""When to try again after a start, a stop or another call has been refused or has failed."""

import zlib
from dataclasses import dataclass

_LEAST_DELAY = 0.1


@dataclass(frozen=True)
class RetrySchedule:
    """A schedule has the delays after the first failure, the second and so on. The last repeats."""

    delays: tuple[float, ...]
    jitter: float = 0
    """A delay is cut by up to this fraction, so that many retries do not come at once."""

    def next_try(self, earlier_failures: int, now: float, asked: float | None = None) -> float:
        """Return when to try again. A delay that the provider has `asked` for comes first."""
        delay = asked
        if delay is None:
            delay = self.delays[min(earlier_failures, len(self.delays) - 1)]
            delay *= 1 - self.jitter * _chance(now)
        return now + max(delay, _LEAST_DELAY)


POD_ACTION = RetrySchedule((0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 12.8, 15), jitter=0.2)
"""This is for anything that the lifecycle of a pod asks for."""
REFUSED_CONTAINER = RetrySchedule((1, 2, 5, 10))
"""What a container lacks, such as a Secret, may come at any time, so this too stays short."""
FAILED_CONTAINER = RetrySchedule((1, 2, 5, 10, 20, 40, 80, 160, 300))
CONTAINER_STOP = RetrySchedule((1, 2, 4, 5), jitter=0.2)


def _chance(now: float) -> float:
    """Return a number from 0 to 1 that looks random, yet keeps the step functions repeatable."""
    return zlib.crc32(repr(now).encode()) / 2**32
