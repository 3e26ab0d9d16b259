"""Byte streams that share one connection, over either SPDY or WebSocket.

Neither has flow control per stream. So the connection stops reading while too much is unread,
and a sender waits while the connection is congested.
"""

from abc import ABC, abstractmethod
from collections import deque

import anyio
from anyio.abc import ByteStream

from vknode import clock
from vknode.concurrency.broadcast import Changes, Notifier

UNREAD_LIMIT = 1024 * 1024
_PIECE = 64 * 1024
_PING_INTERVAL = 2


class Link(ABC):
    """One upgraded connection."""

    def __init__(self) -> None:
        self.unread = 0
        self.active_at = clock.monotonic()

    @abstractmethod
    async def write(self, channel: int, data: bytes) -> None: ...

    @abstractmethod
    async def ping(self) -> None: ...

    @abstractmethod
    def throttle(self, paused: bool) -> None: ...

    def finish(self, channel: int) -> None:  # noqa: B027
        """Tell the peer that a channel has no more data, if the protocol can."""

    def release(self, channel: int) -> None:  # noqa: B027
        """Forget a channel."""

    def count_unread(self, change: int) -> None:
        self.unread += change
        self.throttle(self.unread > UNREAD_LIMIT)

    async def wait_idle(self, timeout: float) -> None:
        """Return when no data has passed for so long. While we do not read, only a failing ping
        shows that the peer has gone."""
        while (left := self.active_at + timeout - clock.monotonic()) > 0:
            await anyio.sleep(min(left, _PING_INTERVAL))
            if self.unread > UNREAD_LIMIT:
                await self.ping()


class Channel(ByteStream):
    def __init__(self, link: Link, number: int) -> None:
        self._link = link
        self._number = number
        self._pieces: deque[bytes] = deque()
        self._arrivals = Notifier()
        self._ended = self._finished = False
        self.broken = anyio.Event()
        """Set when the peer has reset it."""

    def deliver(self, data: bytes, *, last: bool = False) -> None:
        if data and not self._ended:
            self._pieces.append(data)
            self._link.active_at = clock.monotonic()
            self._link.count_unread(_cost(data))
        self._ended |= last
        self._arrivals.notify()

    async def receive(self, max_bytes: int = _PIECE) -> bytes:
        await anyio.lowlevel.checkpoint()
        while not self._pieces:
            if self._ended:
                raise anyio.EndOfStream
            await Changes(self._arrivals).wait()
        whole = self._pieces.popleft()
        if rest := whole[max_bytes:]:
            self._pieces.appendleft(rest)
        self._link.count_unread(_cost(rest) - _cost(whole))
        return whole[:max_bytes]

    async def send(self, item: bytes) -> None:
        for at in range(0, len(item), _PIECE):
            if self._finished or self.broken.is_set():
                raise anyio.BrokenResourceError
            await self._link.write(self._number, item[at : at + _PIECE])
            self._link.active_at = clock.monotonic()

    async def send_eof(self) -> None:
        self._finish()

    async def aclose(self) -> None:
        self.close()

    def close(self) -> None:
        """What is unread, or yet to arrive, is dropped."""
        self._finish()
        self._link.count_unread(-sum(map(_cost, self._pieces)))
        self._pieces.clear()
        self.deliver(b"", last=True)
        self._link.release(self._number)

    def _finish(self) -> None:
        if not (self._finished or self.broken.is_set()):
            self._link.finish(self._number)
        self._finished = True


def _cost(piece: bytes) -> int:
    """The memory that a buffered piece takes, including the overhead of its object."""
    return len(piece) and len(piece) + 64
