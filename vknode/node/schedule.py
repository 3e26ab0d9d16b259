"""This module spreads the periodic work of many nodes over each interval.

Each node of a fleet has a phase, which is its fixed place in every interval. A node's Lease, its
description and its status all follow its schedule; see `controller.py`.
"""

import math
import random
from dataclasses import dataclass

from vknode.telemetry.failures import Throttled

# An interval has this many ticks. Renewals that share a tick share the cost of waking the process.
_TICKS = 40
_MOST_JITTER = 1.04  # a kubelet's


@dataclass(frozen=True, slots=True)
class RenewalSchedule:
    """This says when a node takes its turns. The defaults are for an agent with a single node."""

    phase: float | None = None
    """This is the node's offset within each interval, from 0 to 1."""
    log: Throttled | None = None
    """The nodes of a fleet share this log, so that they do not all repeat the same line."""

    def next_turn(self, last: float, interval: float, slack: float = math.inf) -> float:
        """Return the time that is an interval after `last`, moved to the node's phase.

        The move makes it later by at most half an interval or `slack`, whichever is less.
        """
        if self.phase is None:
            return last + interval
        earliest = last + min(interval / 2, slack)
        phase = math.floor(self.phase * _TICKS) / _TICKS
        whole_intervals = math.ceil(earliest / interval - phase)
        return (whole_intervals + phase) * interval

    def jittered(self, interval: float) -> float:
        """Lengthen the interval of a node with no phase at random, to spread out many agents."""
        if self.phase is None:
            return interval * random.uniform(1, _MOST_JITTER)
        return interval


ALONE = RenewalSchedule()
"""This is the schedule of an agent's only node."""
