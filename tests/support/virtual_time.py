"""An event loop whose clock jumps to the next timer."""

import asyncio

import looptime

_TICK = 1e-6


class VirtualTimeLoop(looptime.LoopTimeEventLoop, asyncio.SelectorEventLoop):
    """Every wait takes at least a tick, as it does on a real clock.

    The clock counts whole ticks, and a sum of floats may lie just past one. A loop that waits for
    such a deadline would wake at that tick, find the deadline still ahead, and spin for ever.
    """

    def __init__(self, noop_cycles=5):
        super().__init__(start=0, noop_cycles=noop_cycles, resolution=_TICK)

    def call_at(self, when, *arguments, **options):
        now = self.time()
        when = max(when, now + _TICK) if when > now else when
        return super().call_at(when, *arguments, **options)
