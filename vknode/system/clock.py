"""The clocks, in one place so that the wall clock can follow virtual time.

Call `clock.now()` through the module, and do not import the function, since tests replace it here.
"""

import asyncio
from datetime import UTC, datetime
from typing import NamedTuple

_WAKE_INTERVAL = 60


def now() -> datetime:
    """Return the time of the wall clock, in UTC."""
    return datetime.now(UTC)


def monotonic() -> float:
    """Return the event loop's time. Unlike anyio's, it can always be read from a plain callback."""
    return asyncio.get_running_loop().time()


class Now(NamedTuple):
    """This is one reading of both clocks, which a pure function can be given."""

    monotonic: float
    """This is the event loop's time, which is for delays."""
    wall: datetime
    """This is the time of day, which is for comparing with times that are stored or reported."""

    def since(self, earlier: "Now") -> float:
        """Return the seconds that have passed, by whichever clock has gone further.

        The event loop's clock stands still while the machine is suspended.
        """
        by_loop = self.monotonic - earlier.monotonic
        by_wall = (self.wall - earlier.wall).total_seconds()
        return max(by_loop, by_wall)


def read() -> Now:
    """Read both clocks."""
    return Now(monotonic(), now())


async def sleep_through_suspend(seconds: float) -> None:
    """Sleep for long, and count any time for which the machine is suspended.

    No event tells of a resume, so this wakes now and then to look at the wall clock.
    """
    began = read()
    while True:
        left = seconds - read().since(began)
        if left <= 0:
            return
        await asyncio.sleep(min(left, _WAKE_INTERVAL))
