"""Logs, exec and attach, passed on through the remote API server.

Exec and attach use Kubernetes' WebSocket protocol, in which the first byte of each message is the
number of its channel. `forwarding.py` does port-forward in much the same way.
"""

import json
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from datetime import datetime

import anyio
from aiohttp import ClientWebSocketResponse, WSMsgType

from vknode import LogChunk, LogOptions, Streams
from vknode.kube.client import Client
from vknode.podspec.values import timestamp

_V5 = "v5.channel.k8s.io"
_V4 = "v4.channel.k8s.io"

_STDIN = 0
_STDOUT = 1
_STDERR = 2
_STATUS = 3
_RESIZE = 4
_CLOSE = 255
"""A message on this channel closes the channel that it names. Only version 5 has it."""


async def logs(
    client: Client, pod_path: str, container: str, options: LogOptions
) -> AsyncIterator[LogChunk]:
    """Yield a remote container's log as it arrives. Each part of a line has that line's time."""
    async with client.stream(f"{pod_path}/log", _log_query(container, options)) as content:
        time = None  # that of the line that has begun, if one has
        partial_stamp = b""
        async for data in content.iter_any():
            pieces = _cut_after_newlines(partial_stamp + data)
            partial_stamp = b""
            for piece in pieces:
                text = piece
                if time is None:  # a line begins, with its time
                    stamp, space, text = piece.partition(b" ")
                    if not space:
                        partial_stamp = stamp
                        continue
                    time = datetime.fromisoformat(stamp.decode())
                yield LogChunk(data=text, time=time)
                if text.endswith(b"\n"):
                    time = None


def _log_query(container: str, options: LogOptions) -> dict[str, object]:
    query: dict[str, object] = {"container": container, "timestamps": "true"}
    if options.follow:
        query["follow"] = "true"
    if options.previous:
        query["previous"] = "true"
    if options.since:
        query["sinceTime"] = timestamp(options.since)
    if options.tail is not None:
        query["tailLines"] = options.tail
    return query


def _cut_after_newlines(data: bytes) -> list[bytes]:
    """Return the whole lines in some data, and then the rest, which may be empty."""
    *lines, rest = data.split(b"\n")
    return [line + b"\n" for line in lines] + [rest]


async def session(
    client: Client, path: str, container: str, command: Sequence[str], streams: Streams
) -> int:
    """Join the user's streams to a remote exec or attach, and return its exit code."""
    query = _session_query(container, command, streams)
    async with (
        client.websocket(path, query, [_V5, _V4]) as socket,
        anyio.create_task_group() as inputs,
    ):
        inputs.start_soon(_copy_input, socket, streams)
        if streams.tty:
            inputs.start_soon(_follow_terminal_size, socket, streams)
        status = await _copy_output(socket, streams)
        inputs.cancel_scope.cancel()
    return _exit_code(status)


def _session_query(
    container: str, command: Sequence[str], streams: Streams
) -> list[tuple[str, str]]:
    query = [("container", container)]
    query += [("command", word) for word in command]
    if streams.stdin:
        query.append(("stdin", "true"))
    query.append(("stdout", "true"))
    if streams.tty:  # a terminal has only one output
        query.append(("tty", "true"))
    else:
        query.append(("stderr", "true"))
    return query


async def _copy_output(socket: ClientWebSocketResponse, streams: Streams) -> bytes:
    """Copy all output to the user, and return what has come on the status channel."""
    status = b""
    async for message in socket:
        if message.type is not WSMsgType.BINARY or len(message.data) < 2:  # it holds no data
            continue
        channel = message.data[0]
        data = message.data[1:]
        if channel == _STDOUT:
            await streams.stdout.send(data)
        elif channel == _STDERR:
            await streams.stderr.send(data)
        elif channel == _STATUS:
            status += data
    return status


async def _copy_input(socket: ClientWebSocketResponse, streams: Streams) -> None:
    if not streams.stdin:
        return
    with suppress(ConnectionError):  # the command need not read it all
        async for data in streams.stdin:
            await socket.send_bytes(bytes([_STDIN]) + data)
        if socket.protocol == _V5:
            await socket.send_bytes(bytes([_CLOSE, _STDIN]))


async def _follow_terminal_size(socket: ClientWebSocketResponse, streams: Streams) -> None:
    with suppress(ConnectionError):
        async for columns, rows in streams.terminal_size:
            size = json.dumps({"Width": columns, "Height": rows})
            await socket.send_bytes(bytes([_RESIZE]) + size.encode())


def _exit_code(text: bytes) -> int:
    """Read the Status with which a session ends. Raise if it gives an error and no exit code."""
    if not text.strip():
        raise ConnectionError("the stream from the remote cluster broke off")
    status = json.loads(text)
    causes = status.get("details", {}).get("causes", ())
    for cause in causes:
        if cause.get("reason") == "ExitCode":
            return int(cause["message"])
    if status["status"] != "Success":
        raise RuntimeError(f"in the remote cluster: {status.get('message')}")
    return 0
