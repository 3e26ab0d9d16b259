"""A versioned latest value that any number of tasks can wait on.

There is no queue: a waiter compares versions, so it cannot miss a change, and it sees only the
newest value. Everything happens on one event loop; nothing here is thread-safe.

A `Broadcast` carries a value, and a `Notifier` only wakes. Most tasks wait through `Changes`, which
remembers the versions for them: make it before the first look, then look and wait in a loop.
"""

import asyncio
import math
from collections.abc import AsyncIterator, Mapping
from typing import Any, Generic, TypeVar

import anyio

T = TypeVar("T")


class Broadcast(Generic[T]):
    """A broadcast holds a value, and wakes every waiter when it changes. Never mutate the value."""

    def __init__(self, value: T) -> None:
        self._value = value
        self._version = 0
        self._waiters: set[asyncio.Future[bool]] = set()  # each ends with whether it timed out

    @property
    def value(self) -> T:
        """Return the newest value, without waiting."""
        return self._value

    @property
    def version(self) -> int:
        """Return the number of changes so far."""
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
        await _wait_for_newer({self: seen}, timeout)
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
    """A notifier is a broadcast with no value of interest: it only wakes its waiters."""

    def __init__(self) -> None:
        super().__init__(0)

    def notify(self) -> None:
        self.set(self.value + 1)


class Changes:
    """This follows several broadcasts, for a task that looks at them all whenever one changes."""

    def __init__(self, *broadcasts: Broadcast[Any]) -> None:
        self._seen = {broadcast: broadcast.version for broadcast in broadcasts}

    async def wait(self, timeout: float | None = None) -> None:
        """Return once a broadcast has changed, or the timeout has passed.

        A change counts if it came after the previous wait returned, or after this object was made.
        """
        await _wait_for_newer(self._seen, timeout)
        self._seen = {broadcast: broadcast.version for broadcast in self._seen}


async def _wait_for_newer(seen: Mapping[Broadcast[Any], int], timeout: float | None) -> None:
    """Return once any broadcast is past the version that was seen, or the timeout has passed.

    This waits on a bare future, because a fleet has thousands of these waits at once, and a cancel
    scope with an event would take 2 KiB for each.
    """
    loop = asyncio.get_running_loop()
    deadline = math.inf if timeout is None else loop.time() + timeout
    await anyio.lowlevel.checkpoint()
    while all(broadcast._version <= version for broadcast, version in seen.items()):
        woken = loop.create_future()
        timer = None
        if deadline < math.inf:
            timer = loop.call_at(deadline, _time_out, woken)
        for broadcast in seen:
            broadcast._waiters.add(woken)
        try:
            timed_out = await woken
            if timed_out:
                return
        finally:
            if timer:
                timer.cancel()
            for broadcast in seen:
                broadcast._waiters.discard(woken)


def _wake(waiter: asyncio.Future[bool]) -> None:
    if not waiter.done():
        waiter.set_result(False)


def _time_out(waiter: asyncio.Future[bool]) -> None:
    if not waiter.done():
        waiter.set_result(True)
