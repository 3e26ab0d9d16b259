"""Reading the log that a shim writes."""

import os
from collections.abc import AsyncGenerator
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import BinaryIO

import anyio

from vknode.contract.access import LogChunk
from vknode.providers.process.container import Container
from vknode.providers.process.shim import RECORD

_Pieces = AsyncGenerator[tuple[int, LogChunk], None]

_BLOCK = 256 * 1024
_OPEN_ATTEMPTS = 100
_POLL, _POLLS_PER_CHECK = 0.05, 10


def read_log(container: Container, *, follow: bool) -> _Pieces:
    """Each piece with its stream. Unless it is followed, it ends where the log does now."""
    return follow_log(container) if follow else _snapshot(container)


async def _snapshot(container: Container) -> _Pieces:
    """All the files are opened first, so that rotation takes nothing away."""
    with ExitStack() as stack:
        for file, left in await anyio.to_thread.run_sync(_open_all, container.directory, stack):
            pending = b""
            while block := await anyio.to_thread.run_sync(file.read, min(left, _BLOCK)):
                left -= len(block)
                pieces, pending = split_records(pending + block)
                for piece in pieces:
                    yield piece


def _open_all(directory: Path, stack: ExitStack) -> list[tuple[BinaryIO, int]]:
    """The files with their sizes. If one is rotated away before it is open, this begins again."""
    for _ in range(_OPEN_ATTEMPTS):
        with suppress(FileNotFoundError):
            paths = sorted(directory.glob("log.*"), key=lambda path: int(path.suffix[1:]))
            files = [stack.enter_context(path.open("rb", buffering=0)) for path in paths]
            return [(file, os.fstat(file.fileno()).st_size) for file in files]
        stack.close()
    return []


async def follow_log(container: Container, number: int = 0, offset: int = 0) -> _Pieces:
    """From an offset in a file, until the container ends. What was rotated away is skipped."""
    directory = anyio.Path(container.directory)
    while later := [n async for f in directory.glob("log.*") if (n := int(f.suffix[1:])) >= number]:
        offset, number = offset if min(later) == number else 0, min(later)
        try:
            with (container.directory / f"log.{number}").open("rb", buffering=0) as file:
                file.seek(offset)
                pending, polls, last_round = b"", 0, False
                while True:
                    if block := await anyio.to_thread.run_sync(file.read, _BLOCK):
                        pieces, pending = split_records(pending + block)
                        for piece in pieces:
                            yield piece
                    elif last_round:
                        break
                    else:
                        await anyio.sleep(_POLL)
                        polls += 1
                        last_round = await (directory / f"log.{number + 1}").exists() or (
                            polls % _POLLS_PER_CHECK == 1 and not container.alive()
                        )
        except FileNotFoundError:
            pass
        number, offset = number + 1, 0


def split_records(data: bytes) -> tuple[list[tuple[int, LogChunk]], bytes]:
    """The whole records, and the rest."""
    pieces, at = [], 0
    while (body := at + RECORD.size) <= len(data):
        nanoseconds, stream, length = RECORD.unpack_from(data, at)
        if body + length > len(data):
            break
        time, at = datetime.fromtimestamp(nanoseconds / 1e9, UTC), body + length
        pieces.append((stream, LogChunk(data=data[body:at], time=time)))
    return pieces, data[at:]
