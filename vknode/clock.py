"""The clocks, in one place so that the wall clock can follow virtual time."""

import asyncio
from datetime import UTC, datetime
from typing import NamedTuple


def now() -> datetime:
    return datetime.now(UTC)


def monotonic() -> float:
    """The event loop's clock. Unlike anyio's, it can always be read from a plain callback."""
    return asyncio.get_running_loop().time()


class Now(NamedTuple):
    """One reading of both clocks, for pure functions."""

    monotonic: float
    """The event loop's clock, for delays."""
    wall: datetime
    """For comparing with times that are stored or reported."""


def read() -> Now:
    return Now(monotonic(), now())
