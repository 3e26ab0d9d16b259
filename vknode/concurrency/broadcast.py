"""A versioned latest value that any number of tasks can wait on.

There is no queue: a waiter compares versions, so it cannot miss a change, and it sees only the
newest value. Everything happens on one event loop; nothing here is thread-safe.
"""

import asyncio
import math
from collections.abc import AsyncIterator, Mapping
from typing import Any, Generic, TypeVar

import anyio

T = TypeVar("T")


class Broadcast(Generic[T]):
    """Holds a value and wakes every waiter when it changes. Never mutate a value once set."""

    def __init__(self, value: T) -> None:
        self._value = value
        self._version = 0
        self._waiters: set[asyncio.Future[bool]] = set()

    @property
    def value(self) -> T:
        """The newest value."""
        return self._value

    @property
    def version(self) -> int:
        """The number of changes so far."""
        return self._version

    def set(self, value: T) -> None:
        """Publish `value`, without blocking. A value equal to the current one wakes nobody."""
        if value == self._value:
            return
        self._value = value
        self._version += 1
        for waiter in self._waiters:
            _wake(waiter)

    async def wait(self, seen: int, *, timeout: float | None = None) -> T:
        """Return the newest value as soon as `version` is past `seen`, or raise TimeoutError."""
        await _any_newer({self: seen}, timeout)
        if self._version <= seen:
            raise TimeoutError
        return self._value

    async def __aiter__(self) -> AsyncIterator[T]:
        """Yield the current value, then the newest after each change."""
        while True:
            seen = self._version
            yield self._value
            await self.wait(seen)


class Notifier(Broadcast[int]):
    """A broadcast with no value: it only wakes its waiters."""

    def __init__(self) -> None:
        super().__init__(0)

    def notify(self) -> None:
        self.set(self.value + 1)


class Changes:
    """Follows several broadcasts, for a task that looks at them all whenever one changes."""

    def __init__(self, *broadcasts: Broadcast[Any]) -> None:
        self._seen = {broadcast: broadcast.version for broadcast in broadcasts}

    async def wait(self, timeout: float | None = None) -> None:
        """Return once any has changed since the previous return, or the timeout has passed."""
        await _any_newer(self._seen, timeout)
        self._seen = {broadcast: broadcast.version for broadcast in self._seen}


async def _any_newer(seen: Mapping[Broadcast[Any], int], timeout: float | None) -> None:
    """On a bare future: a fleet has thousands of these waits, and a scope and event are 2 KiB."""
    loop = asyncio.get_running_loop()
    deadline = math.inf if timeout is None else loop.time() + timeout
    await anyio.lowlevel.checkpoint()
    while all(broadcast._version <= version for broadcast, version in seen.items()):
        woken = loop.create_future()
        timer = loop.call_at(deadline, _wake, woken, True) if deadline < math.inf else None
        for broadcast in seen:
            broadcast._waiters.add(woken)
        try:
            if await woken:
                return
        finally:
            if timer:
                timer.cancel()
            for broadcast in seen:
                broadcast._waiters.discard(woken)


def _wake(waiter: asyncio.Future[bool], timed_out: bool = False) -> None:
    if not waiter.done():
        waiter.set_result(timed_out)
