"""Byte streams that share one connection, over either SPDY or WebSocket.

A `Link` is the connection, and `spdy.py` and `websocket.py` each implement one. A `Channel` is one
stream on it, such as an exec's stdin. The link delivers what arrives to its channels, which hold it
until somebody receives it.

Neither protocol has flow control per stream. So the whole link stops reading while too much is
unread, and a sender waits while the link is congested.
"""

from abc import ABC, abstractmethod
from collections import deque

import anyio
from anyio.abc import ByteStream

from vknode.concurrency.broadcast import Changes, Notifier
from vknode.system import clock

UNREAD_LIMIT = 1024 * 1024
_PIECE_SIZE = 64 * 1024
_PIECE_OVERHEAD = 64  # so that a flood of tiny pieces reaches the limit too
_PING_INTERVAL = 2


class Link(ABC):
    """A link is one upgraded connection, which carries channels that are known by number."""

    def __init__(self) -> None:
        self.unread = 0
        """This is the memory, in bytes, that all channels hold for their receivers."""
        self.active_at = clock.monotonic()
        """This is when data last passed, in either direction."""

    @abstractmethod
    async def write(self, channel: int, data: bytes) -> None:
        """Send data on a channel, and wait while the connection is congested."""

    @abstractmethod
    async def ping(self) -> None:
        """Send something that the peer's channels do not see, to test the connection."""

    @abstractmethod
    def throttle(self, paused: bool) -> None:
        """Stop reading from the connection, or go on with it."""

    def finish(self, channel: int) -> None:  # noqa: B027
        """Tell the peer that a channel has no more data, if the protocol can."""

    def release(self, channel: int) -> None:  # noqa: B027
        """Forget a channel that has been closed."""

    def count_unread(self, change: int) -> None:
        """Take note that the channels hold more or less, and throttle the connection to match."""
        self.unread += change
        self.throttle(self.unread > UNREAD_LIMIT)

    async def wait_idle(self, timeout: float) -> None:
        """Return once no data has passed for `timeout` seconds."""
        while True:
            remaining = self.active_at + timeout - clock.monotonic()
            if remaining <= 0:
                return
            await anyio.sleep(min(remaining, _PING_INTERVAL))
            if self.unread > UNREAD_LIMIT:
                # While we do not read, only a failing ping shows that the peer has gone.
                await self.ping()


class Channel(ByteStream):
    """A channel is one two-way stream on a link. Each direction can end without the other."""

    def __init__(self, link: Link, number: int) -> None:
        self._link = link
        self._number = number
        self._pieces: deque[bytes] = deque()
        self._arrivals = Notifier()
        self._input_ended = False
        self._output_ended = False
        self.broken = anyio.Event()
        """This is set when the peer has reset the channel."""

    def deliver(self, data: bytes, *, last: bool = False) -> None:
        """Take in data that the link has read. With `last`, nothing more is taken in after it."""
        if data and not self._input_ended:
            self._pieces.append(data)
            self._link.active_at = clock.monotonic()
            self._link.count_unread(_cost(data))
        if last:
            self._input_ended = True
        self._arrivals.notify()

    async def receive(self, max_bytes: int = _PIECE_SIZE) -> bytes:
        await anyio.lowlevel.checkpoint()
        while not self._pieces:
            if self._input_ended:
                raise anyio.EndOfStream
            await Changes(self._arrivals).wait()
        piece = self._pieces.popleft()
        rest = piece[max_bytes:]
        if rest:
            self._pieces.appendleft(rest)
        self._link.count_unread(_cost(rest) - _cost(piece))
        return piece[:max_bytes]

    async def send(self, item: bytes) -> None:
        for start in range(0, len(item), _PIECE_SIZE):
            if not self._can_send:
                raise anyio.BrokenResourceError
            await self._link.write(self._number, item[start : start + _PIECE_SIZE])
            self._link.active_at = clock.monotonic()

    async def send_eof(self) -> None:
        self._end_output()

    async def aclose(self) -> None:
        self.close()

    def close(self) -> None:
        """End both directions at once. What is unread, or yet to arrive, is dropped."""
        self._end_output()
        dropped = sum(map(_cost, self._pieces))
        self._link.count_unread(-dropped)
        self._pieces.clear()
        self.deliver(b"", last=True)
        self._link.release(self._number)

    @property
    def _can_send(self) -> bool:
        return not self._output_ended and not self.broken.is_set()

    def _end_output(self) -> None:
        if self._can_send:
            self._link.finish(self._number)
        self._output_ended = True


def _cost(piece: bytes) -> int:
    """Return the memory that a buffered piece takes, with the overhead of its object."""
    if not piece:
        return 0
    return len(piece) + _PIECE_OVERHEAD
