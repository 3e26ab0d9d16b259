"""The frames that carry calls to the login helper, and any number of byte streams to jobs.

    link.py  <--ssh-->  login/relay.py  <--TCP or srun-->  job/bridge.py  <-->  a Unix socket

The agent and the bridge are the two ends of each stream, and the relay passes frames on unchanged.
A frame is a header, with its kind, its stream's number and its length, and then its payload. Only
the agent opens streams, so it alone chooses their numbers, which are unique among all of its jobs.

A sender keeps to its `SendWindow`, and a reader reports its progress with READ frames. So whoever
reads a shared connection can always take the next frame, and no stream holds up another.

Each end sends one last frame, which is CLOSE or RESET. A stream counts against the limits until
both have, so that closing and opening streams cannot pile up data for a job that reads nothing.

The bridge is of the agent's own release, even if the job is of an earlier one, so frames may
change. The bridge has no libraries, so this module needs only Python itself. It does no I/O.
"""

import struct
from collections import deque
from collections.abc import Callable
from enum import IntEnum
from itertools import islice
from typing import Literal, NamedTuple, TypeAlias

SocketName: TypeAlias = Literal["control", "gateway"]
"""A stream leads to one of these sockets in the job's directory."""

LARGEST_PIECE = 256 * 1024
"""A DATA frame has at most so many bytes, after which another stream gets its turn."""
LARGEST_CALL = 256 * 2**20
LEAST_WINDOW = 8 * 1024
LARGEST_WINDOW = 2 * 2**20
"""OpenSSH gives a forwarded connection as much."""
SHARED_WINDOW = 8 * 2**20
"""In each direction, a job's streams share this, and each has `LEAST_WINDOW` besides."""
MOST_STREAMS: dict[SocketName, int] = {"control": 256, "gateway": 1088}
"""A job has at most so many streams. A gateway's are 512 connections each way, and a few spare."""

_HEADER = struct.Struct("!BQI")
_COUNT = struct.Struct("!I")
_SMALL_PART = 4096
_PARTS_IN_A_WRITE = 64
_SHARE_OF_ONE_STREAM = 4
"""A stream may fill a quarter of what the others have left of `SHARED_WINDOW`."""
_REPORT_AT_THE_LATEST = LARGEST_WINDOW // 4


class FrameKind(IntEnum):
    """This is what a frame says."""

    CALL = 1
    """The payload is a request or an answer of `calls.py`. It belongs to no stream."""
    OPEN = 2
    """The agent begins a stream, and may send at once. `encode_destination` makes the payload."""
    DATA = 3
    """Either end sends the payload to the other."""
    READ = 4
    """Either end has passed on more bytes. `ReadCounter` makes the payload."""
    END = 5
    """Either end has no more data, but goes on reading."""
    CLOSE = 6
    """The agent is done with the stream. The bridge delivers the rest, and answers with RESET."""
    RESET = 7
    """Either end, or the relay, is done with the stream at once. The payload may say why."""


class Frame(NamedTuple):
    """This is the unit that a connection carries."""

    kind: FrameKind
    stream: int
    payload: bytes = b""


class ByteQueue:
    """This keeps bytes in order, in the parts in which they came, since copying is what costs."""

    def __init__(self) -> None:
        self._parts: deque[bytes] = deque()
        self._start = 0
        """So many bytes of the first part are gone."""
        self.size = 0

    def append(self, data: bytes) -> None:
        self.size += len(data)
        if self._parts and len(self._parts[-1]) + len(data) < _SMALL_PART:
            self._parts[-1] += data  # tiny parts would take many times their size
        elif data:
            self._parts.append(data)

    def append_frame(self, frame: Frame) -> None:
        self.append(_HEADER.pack(frame.kind, frame.stream, len(frame.payload)))
        self.append(frame.payload)

    def take(self, most: int) -> bytes:
        """Remove and return so many bytes, or all if there are fewer."""
        wanted = min(most, self.size)
        pieces: list[bytes | memoryview] = []
        while wanted:
            part = self._parts[0]
            count = min(wanted, len(part) - self._start)
            if count == len(part):
                pieces.append(part)
            else:
                pieces.append(memoryview(part)[self._start : self._start + count])
            self.drop(count)
            wanted -= count
        return b"".join(pieces)

    def write_with(self, write: Callable[[list[bytes | memoryview]], int]) -> int:
        """Call a function like `socket.sendmsg` once, and remove and count what it has written."""
        pieces: list[bytes | memoryview] = list(islice(self._parts, _PARTS_IN_A_WRITE))
        pieces[0] = memoryview(pieces[0])[self._start :]
        count = write(pieces)
        self.drop(count)
        return count

    def drop(self, count: int) -> None:
        self.size -= count
        self._start += count
        while self._parts and self._start >= len(self._parts[0]):
            self._start -= len(self._parts.popleft())


class FrameDecoder:
    """This finds the frames in what arrives on one connection."""

    def __init__(self, largest_payload: int = LARGEST_PIECE) -> None:
        self._largest_payload = largest_payload
        self._arrived = ByteQueue()
        self._header: tuple[FrameKind, int, int] | None = None

    def feed(self, data: bytes) -> list[Frame]:
        """Return the frames that these bytes complete. Raise ValueError if they are no frames."""
        self._arrived.append(data)
        frames: list[Frame] = []
        while True:
            if not self._header:
                if self._arrived.size < _HEADER.size:
                    return frames
                number_of_kind, stream, length = _HEADER.unpack(self._arrived.take(_HEADER.size))
                if length > self._largest_payload:
                    raise ValueError(f"a frame of {length} bytes is too long")
                self._header = (FrameKind(number_of_kind), stream, length)
            kind, stream, length = self._header
            if self._arrived.size < length:
                return frames
            frames.append(Frame(kind, stream, self._arrived.take(length)))
            self._header = None


def encode_destination(key: str, socket_name: SocketName) -> bytes:
    return f"{socket_name} {key}".encode()


def decode_destination(payload: bytes) -> tuple[str, str]:
    """Return the job's key and the socket's name."""
    socket_name, _, key = payload.decode().partition(" ")
    return key, socket_name


class SharedWindow:
    """This counts the bytes that one end has sent on all of a job's streams, and are unread."""

    def __init__(self) -> None:
        self.unread = 0


class SendWindow:
    """This says how much one end may send on a stream.

    The sender sizes the window by what is unread now. So an idle stream holds nothing back from a
    busy one, and stalled streams, however many, leave every other at least `LEAST_WINDOW`.
    """

    def __init__(self, shared: SharedWindow) -> None:
        self._shared = shared
        self._unread = 0

    def room(self) -> int:
        """Return the size of the largest DATA frame that may go now. After 0, a READ will come."""
        left_by_others = SHARED_WINDOW - (self._shared.unread - self._unread)
        share = min(left_by_others // _SHARE_OF_ONE_STREAM, LARGEST_WINDOW)
        window = max(share, LEAST_WINDOW)
        return max(0, min(window - self._unread, LARGEST_PIECE))

    def count_sent(self, count: int) -> None:
        self._unread += count
        self._shared.unread += count

    def count_read(self, payload: bytes) -> None:
        """Take in the payload of a READ frame."""
        self.count_sent(-min(int.from_bytes(payload), self._unread))

    def release(self) -> None:
        """Leave the stream's share to the others, once the reader has dropped what it had."""
        self.count_sent(-self._unread)


class ReadCounter:
    """This decides when the reader of a stream sends a READ frame."""

    def __init__(self) -> None:
        self._unreported = 0

    def count(self, count: int, *, has_more: bool) -> bytes:
        """Count bytes that were passed on. Return the payload of a READ frame, if one is due."""
        self._unreported += count
        due_at = _REPORT_AT_THE_LATEST if has_more else LEAST_WINDOW // 2
        if self._unreported < due_at:
            return b""
        payload = _COUNT.pack(self._unreported)
        self._unreported = 0
        return payload
