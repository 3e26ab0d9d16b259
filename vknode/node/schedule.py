"""A node's place among the others of its agent."""

import math
import random
from dataclasses import dataclass

from vknode.telemetry.failures import Throttled


@dataclass(frozen=True, slots=True)
class RenewalSchedule:
    """The default is that of a node that is alone."""

    phase: float | None = None
    """Where in each interval its turn comes, from 0 to 1, so that a fleet's turns are spread."""
    log: Throttled | None = None

    def next_turn(self, last: float, interval: float, slack: float = math.inf) -> float:
        """An interval after `last`; to fall into step, at most half one or `slack` more."""
        if self.phase is None:
            return last + interval
        earliest = last + min(interval / 2, slack)
        return (math.ceil(earliest / interval - self.phase) + self.phase) * interval

    def jittered(self, interval: float) -> float:
        """Lone nodes keep apart by chance."""
        return interval * random.uniform(1, 1.04) if self.phase is None else interval


ALONE = RenewalSchedule()
