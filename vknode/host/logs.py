"""Reading the log that a shim writes, with the `Log` class in `shim/main.py`.

A log is a row of files, `log.0`, `log.1` and so on, of which the shim removes the oldest. Each file
is a row of records. The shim may be in the middle of one, so a reader keeps an incomplete record
until the rest arrives. A piece is what one record holds: a stream's number, and a chunk of output.
"""

import math
import os
from array import array
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import AsyncExitStack, ExitStack, aclosing, asynccontextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import BinaryIO, NamedTuple

import anyio
from anyio.to_thread import run_sync

from vknode.contract.access import LogChunk, LogOptions
from vknode.host.container import HostContainer
from vknode.host.pipes import Pipe
from vknode.host.shim.main import RECORD

_Piece = tuple[int, LogChunk]
_Pieces = AsyncGenerator[_Piece, None]

_BLOCK_SIZE = 256 * 1024
_OPEN_ATTEMPTS = 100
_READ_INTERVAL = 0.05
_READS_PER_CHECK_OF_SHIM = 10
_SHIM_ANSWER_WAIT = 1
_NANOSECONDS_PER_SECOND = 1e9
_ROUNDING = 1000  # in nanoseconds, since a chunk's time has only microseconds


class LogStart(NamedTuple):
    """This is where the wanted part of a log begins: at an offset in the file with this number."""

    number: int = 0
    offset: int = 0
    first: _Piece | None = None
    """This is the wanted end of the record before that offset, if there is any."""


async def read_log(container: HostContainer, options: LogOptions) -> _Pieces:
    """Yield the pieces of a log. Unless it is followed, it ends where the log does now."""
    since = options.since.timestamp() if options.since else None
    start = await run_sync(find_start, container.directory, options.tail, since)
    if start.first:
        yield start.first
    read = follow_log if options.follow else _read_snapshot
    async with aclosing(read(container, start.number, start.offset)) as pieces:
        async for piece in pieces:
            yield piece


def find_start(directory: Path, tail: int | None, since: float | None) -> LogStart:
    """Find the last `tail` lines of a log, or those `since` a Unix time if fewer. This blocks."""
    if tail is None and since is None:
        return LogStart()
    earliest = since * _NANOSECONDS_PER_SECOND if since else -math.inf
    newlines_left = math.inf if tail is None else tail
    is_last_record = True
    with ExitStack() as stack:
        for number, file, size in reversed(_open_all(directory, stack)):
            data = file.read(size)
            starts = array("q", (start for _, _, start, _ in _records(data)))  # which saves memory
            for start in reversed(starts):
                nanoseconds, stream, length = RECORD.unpack_from(data, start - RECORD.size)
                end = start + length
                if nanoseconds + _ROUNDING < earliest:
                    return LogStart(number, end)
                if is_last_record and data.endswith(b"\n", start, end):
                    newlines_left += 1  # the newline that ends the log begins no line
                is_last_record = False
                newlines = data.count(b"\n", start, end)
                if newlines >= newlines_left:
                    lines = data[start:end].split(b"\n")
                    wanted = b"\n".join(lines[len(lines) - int(newlines_left) :])
                    return LogStart(number, end, (stream, _chunk(nanoseconds, wanted)))
                newlines_left -= newlines
    return LogStart()


def split_records(data: bytes) -> tuple[list[_Piece], bytes]:
    """Return the pieces in the whole records at the start of some data, and the bytes left over."""
    pieces = []
    end = 0
    for nanoseconds, stream, start, end in _records(data):
        pieces.append((stream, _chunk(nanoseconds, data[start:end])))
    return pieces, data[end:]


def _records(data: bytes) -> Iterator[tuple[int, int, int, int]]:
    """Yield the time and the stream of each whole record, and where its output starts and ends."""
    end = 0
    while end + RECORD.size <= len(data):
        nanoseconds, stream, length = RECORD.unpack_from(data, end)
        start = end + RECORD.size
        end = start + length
        if not stream or end > len(data):  # on NFS, what has yet to arrive reads as zeros
            return
        yield nanoseconds, stream, start, end


def _chunk(nanoseconds: int, output: bytes) -> LogChunk:
    time = datetime.fromtimestamp(nanoseconds / _NANOSECONDS_PER_SECOND, UTC)
    return LogChunk(data=output, time=time)


async def _read_snapshot(container: HostContainer, first_number: int, offset: int) -> _Pieces:
    """Yield the log as it is now. All files are opened first, so that rotation takes none away."""
    with ExitStack() as stack:
        for number, file, unread in await run_sync(_open_all, container.directory, stack):
            if number < first_number:
                continue
            if number == first_number:
                unread -= file.seek(offset)
            incomplete = b""
            while block := await run_sync(file.read, min(unread, _BLOCK_SIZE)):
                unread -= len(block)
                pieces, incomplete = split_records(incomplete + block)
                for piece in pieces:
                    yield piece


def _open_all(directory: Path, stack: ExitStack) -> list[tuple[int, BinaryIO, int]]:
    """Open a log's files in order, and return each with its number and its size. This blocks.

    If one is rotated away before it is open, this begins again.
    """
    for _ in range(_OPEN_ATTEMPTS):
        with suppress(FileNotFoundError):
            opened: list[tuple[int, BinaryIO, int]] = []
            for path in sorted(directory.glob("log.*"), key=_number_of):
                file = stack.enter_context(path.open("rb", buffering=0))
                opened.append((_number_of(path), file, os.fstat(file.fileno()).st_size))
            return opened
        stack.close()
    return []


class _Growth:
    """This waits until a log may have grown, and notices when its shim has ended."""

    def __init__(self, container: HostContainer, notices: Pipe | None) -> None:
        """The shim sends a byte to `notices` after each record. Without that, the log is polled."""
        self._container = container
        self._notices = notices
        self._polls = 0
        self.has_ended = False

    async def wait(self) -> None:
        await anyio.sleep(_READ_INTERVAL)  # so that a busy log is read in large blocks
        if self._notices and await self._notices.receive():
            return
        if self._polls % _READS_PER_CHECK_OF_SHIM == 0:
            self.has_ended = not self._container.alive()
        self._polls += 1


@asynccontextmanager
async def _growth_of(container: HostContainer) -> AsyncIterator[_Growth]:
    """Ask a container's shim to tell of each record. One with too many followers declines."""
    notices = None
    async with AsyncExitStack() as stack:
        with suppress(OSError), anyio.move_on_after(_SHIM_ANSWER_WAIT):
            answer = await stack.enter_async_context(container.request(attach=False, follow=True))
            for end in answer.ends:
                end.close()  # or else the container's input could never end
            if answer.fields.get("follows"):
                notices = answer.connection
        if not notices:
            await stack.aclose()
        yield _Growth(container, notices)


async def follow_log(container: HostContainer, number: int, offset: int) -> _Pieces:
    """Yield a log's pieces from an offset in the file with this number, until the container ends.

    Files that have been rotated away are skipped.
    """
    async with _growth_of(container) as growth:
        while True:
            oldest = await _first_file_from(container.directory, number)
            if oldest is None:
                return
            if oldest != number:
                number = oldest
                offset = 0

            incomplete = b""
            with suppress(FileNotFoundError):  # it has just been rotated away
                blocks = _follow_file(container.directory, number, offset, growth)
                async with aclosing(blocks):
                    async for block in blocks:
                        pieces, incomplete = split_records(incomplete + block)
                        for piece in pieces:
                            yield piece
            number += 1
            offset = 0


async def _first_file_from(directory: Path, least: int) -> int | None:
    """Return the lowest number that one of a log's files has, of those that are `least` or more."""
    numbers = await run_sync(lambda: [_number_of(path) for path in directory.glob("log.*")])
    return min((number for number in numbers if number >= least), default=None)


async def _follow_file(
    directory: Path, number: int, offset: int, growth: _Growth
) -> AsyncGenerator[bytes, None]:
    """Yield the bytes of one file as they come, until the shim begins the next file or ends."""
    with (directory / f"log.{number}").open("rb", buffering=0) as file:
        file.seek(offset)
        is_complete = False
        while True:
            block = await run_sync(file.read, _BLOCK_SIZE)
            if block:
                yield block
                continue
            # Only a read that began after the file was known to be complete has seen its end.
            if is_complete:
                return
            has_successor = await _first_file_from(directory, number + 1) is not None
            is_complete = growth.has_ended or has_successor
            if not is_complete:
                await growth.wait()


def _number_of(log_file: Path) -> int:
    return int(log_file.suffix.removeprefix("."))
