"""A container's log: how the engine is to keep it, and reading it back as it was written.

The engine gives a log in pieces, each with its time in front. A piece is a line, or a part of a
long line. Without a terminal, each piece comes in a frame (`engine.py`). A terminal's log on Docker
has no frames, so the end of each piece must be found from its newline or from its size.
"""

import re
from collections.abc import AsyncIterator
from dataclasses import replace
from datetime import datetime
from typing import Any

import aiohttp

from vknode.contract.access import LogChunk, LogOptions
from vknode.providers.docker.config import DockerConfig
from vknode.providers.docker.engine import PODMAN_API, STDOUT, Engine, frames

_PIECE = 16 * 1024
"""Docker cuts a longer line into pieces of this size, and puts a time in front of each."""
_DOCKER_23 = (1, 42)
"""Before this API version, the `local` driver loses the newline at the end of a longer line."""
_LOST_NEWLINE = re.compile(rb"\r(?=\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{9}Z )")
"""Where a terminal's line has lost its newline, its carriage return meets the next piece's time."""


def log_config(config: DockerConfig, *, podman: bool) -> dict[str, Any]:
    """Return the field of `HostConfig` that chooses a log driver.

    Unlike `json-file`, the drivers that are chosen here keep any bytes.
    """
    if config.use_engine_log_driver:
        return {}
    if podman:  # it keeps one file, and empties it when it is full
        options = {"max-size": str(config.log_size * config.log_files)}
        return {"LogConfig": {"Type": "k8s-file", "Config": options}}
    options = {
        "max-size": str(int(config.log_size)),
        "max-file": str(config.log_files),
        "compress": "false",
    }
    return {"LogConfig": {"Type": "local", "Config": options}}


async def read_log(
    engine: Engine, name: str, options: LogOptions, *, podman: bool
) -> AsyncIterator[LogChunk]:
    """Yield the pieces of a container's log, with any newline that the engine has lost."""
    info = await engine.call("GET", f"/containers/{name}/json")
    loses_newlines = _loses_newlines(engine, info)
    path = f"/containers/{name}/logs"
    is_framed = not info["Config"]["Tty"]
    if podman and not is_framed:  # only its own API shows where a terminal's pieces begin
        path = PODMAN_API + path
        is_framed = True
    async with engine.stream("GET", path, None, **_query(options)) as content:
        if is_framed:
            pieces = frames(content.readexactly)
        else:
            pieces = _terminal_pieces(content, loses_newlines=loses_newlines)
        in_long_line: dict[int, bool] = {}  # by stream
        async for stream, piece in pieces:
            chunk = _stamped(piece)
            is_full = _is_full(piece)
            ends_long_line = in_long_line.get(stream) and not is_full
            if loses_newlines and ends_long_line and not chunk.data.endswith(b"\n"):
                chunk = replace(chunk, data=chunk.data + b"\n")
            in_long_line[stream] = is_full
            yield chunk


def _loses_newlines(engine: Engine, info: Any) -> bool:
    """Say whether a container's log lacks the newline at the end of each long line."""
    if not engine.api_version or engine.api_version >= _DOCKER_23:
        return False
    return bool(info["HostConfig"]["LogConfig"]["Type"] == "local")


def _query(options: LogOptions) -> dict[str, str]:
    query = {"stdout": "1", "stderr": "1", "timestamps": "1"}
    query["follow"] = "1" if options.follow else "0"
    if options.tail is not None:
        query["tail"] = str(options.tail)
    if options.since:
        query["since"] = str(int(options.since.timestamp()))
    return query


async def _terminal_pieces(
    content: aiohttp.StreamReader, *, loses_newlines: bool
) -> AsyncIterator[tuple[int, bytes]]:
    """Cut a log that has no frames into its pieces, and yield them as `frames` would."""
    buffer = bytearray()
    may_lack_newline = False
    async for data in content.iter_any():
        buffer += data
        while length := _first_piece_length(buffer, may_lack_newline=may_lack_newline):
            piece = bytes(buffer[:length])
            del buffer[:length]
            may_lack_newline = loses_newlines and _is_full(piece)
            yield STDOUT, piece
    if buffer:
        yield STDOUT, bytes(buffer)


def _first_piece_length(buffer: bytearray, *, may_lack_newline: bool) -> int:
    """Return the length of the first piece in a buffer, or 0 if that is not yet whole.

    A piece ends with its line, or when it is full.
    """
    stamp_length = buffer.find(b" ") + 1
    full_length = stamp_length + _PIECE
    line_length = buffer.find(b"\n", 0, full_length) + 1  # which is 0 if there is no newline
    if may_lack_newline:
        lost = _LOST_NEWLINE.search(buffer, 0, line_length or len(buffer))
        if lost:
            return min(lost.end(), full_length)
    if line_length:
        return line_length
    return full_length if len(buffer) >= full_length else 0


def _is_full(piece: bytes) -> bool:
    """Say whether a piece was cut off for its size, so that its line goes on in the next."""
    stamp_length = piece.find(b" ") + 1
    return len(piece) - stamp_length >= _PIECE and not piece.endswith(b"\n")


def _stamped(piece: bytes) -> LogChunk:
    """Split a piece into its time and its data."""
    stamp, _, data = piece.partition(b" ")
    try:
        return LogChunk(data=data, time=datetime.fromisoformat(stamp.decode()))
    except ValueError:  # some versions of podman stamp only the first piece of a long line
        return LogChunk(data=piece)
