"""A bounded line of messages from any thread to one task.

The sender needs no reference to the receiver, so the receiver can be constructed later.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Generic, TypeVar

from vknode.concurrency.broadcast import Changes, Notifier

T = TypeVar("T")

_CAPACITY = 2**20


class Inbox(Generic[T]):
    """Keeps messages in order until they are read. When it is full, the oldest is dropped."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._messages: deque[T] = deque(maxlen=_CAPACITY)
        self._arrivals = Notifier()

    def put(self, message: T) -> None:
        """Add a message. This is safe from any thread, even one that outlives the event loop."""
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._receive, message)

    async def __aiter__(self) -> AsyncIterator[T]:
        """Yield each message, and wait for more."""
        arrivals = Changes(self._arrivals)
        while True:
            while self._messages:
                yield self._messages.popleft()
            await arrivals.wait()

    def _receive(self, message: T) -> None:
        self._messages.append(message)
        self._arrivals.notify()
