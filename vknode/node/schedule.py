"""When in each interval a node renews, so that a fleet's renewals are spread out."""

import math
import random
from dataclasses import dataclass

from vknode.telemetry.failures import Throttled

_TICKS = 40  # in an interval. Renewals that share a tick share the cost of waking the process


@dataclass(frozen=True, slots=True)
class RenewalSchedule:
    """The defaults are for an agent with a single node."""

    phase: float | None = None
    """The node's offset within each interval, from 0 to 1."""
    log: Throttled | None = None

    def next_turn(self, last: float, interval: float, slack: float = math.inf) -> float:
        """An interval after `last`, moved to the node's phase.

        That makes it later by at most half an interval or `slack`, whichever is less.
        """
        if self.phase is None:
            return last + interval
        earliest = last + min(interval / 2, slack)
        phase = math.floor(self.phase * _TICKS) / _TICKS
        return (math.ceil(earliest / interval - phase) + phase) * interval

    def jittered(self, interval: float) -> float:
        """A single node has no phase, so jitter spreads the renewals of many agents."""
        return interval * random.uniform(1, 1.04) if self.phase is None else interval


ALONE = RenewalSchedule()
