"""Logs, exec and attach, passed on through the remote API server."""

import json
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from datetime import datetime

import anyio
from aiohttp import ClientWebSocketResponse, WSMsgType

from vknode import LogChunk, LogOptions, Streams
from vknode.kube.client import Client
from vknode.values import timestamp

_V5, _V4 = "v5.channel.k8s.io", "v4.channel.k8s.io"
_STDIN, _STDOUT, _STDERR, _STATUS, _RESIZE, _CLOSE = 0, 1, 2, 3, 4, 255


async def logs(
    client: Client, pod: str, container: str, options: LogOptions
) -> AsyncIterator[LogChunk]:
    flags = {"follow": options.follow, "previous": options.previous, "timestamps": True}
    query: dict[str, object] = {name: "true" for name, on in flags.items() if on}
    query |= {"sinceTime": timestamp(options.since)} if options.since else {}
    query |= {} if options.tail is None else {"tailLines": options.tail}
    async with client.stream(f"{pod}/log", {**query, "container": container}) as content:
        pending, time = b"", None
        async for data in content.iter_any():
            *lines, rest = (pending + data).split(b"\n")
            pending = b""
            for line in (*(whole + b"\n" for whole in lines), rest):
                if time is None:  # a line begins, with its time
                    stamp, space, line = line.partition(b" ")
                    if not space:
                        pending = stamp
                        continue
                    time = datetime.fromisoformat(stamp.decode())
                yield LogChunk(data=line, time=time)
                time = None if line.endswith(b"\n") else time


async def session(
    client: Client, path: str, container: str, command: Sequence[str], streams: Streams
) -> int:
    flags = {"stdin": streams.stdin, "stdout": True, "stderr": not streams.tty, "tty": streams.tty}
    query = [("container", container), *(("command", word) for word in command)]
    query += [(name, "true") for name, on in flags.items() if on]
    outputs, status = {_STDOUT: streams.stdout, _STDERR: streams.stderr}, b""
    async with (
        client.websocket(path, query, [_V5, _V4]) as socket,
        anyio.create_task_group() as inputs,
    ):
        inputs.start_soon(_feed, socket, streams)
        if streams.tty:
            inputs.start_soon(_resize, socket, streams)
        async for message in socket:
            if message.type is not WSMsgType.BINARY or len(message.data) < 2:
                continue
            if output := outputs.get(message.data[0]):
                await output.send(message.data[1:])
            elif message.data[0] == _STATUS:
                status += message.data[1:]
        inputs.cancel_scope.cancel()
    return _exit_code(status)


async def _feed(socket: ClientWebSocketResponse, streams: Streams) -> None:
    with suppress(ConnectionError):
        if streams.stdin:
            async for data in streams.stdin:
                await socket.send_bytes(bytes([_STDIN]) + data)
            if socket.protocol == _V5:
                await socket.send_bytes(bytes([_CLOSE, _STDIN]))


async def _resize(socket: ClientWebSocketResponse, streams: Streams) -> None:
    with suppress(ConnectionError):
        async for columns, rows in streams.terminal_size:
            size = json.dumps({"Width": columns, "Height": rows})
            await socket.send_bytes(bytes([_RESIZE]) + size.encode())


def _exit_code(text: bytes) -> int:
    if not text.strip():
        raise ConnectionError("the stream from the remote cluster broke off")
    status = json.loads(text)
    for cause in status.get("details", {}).get("causes", ()):
        if cause.get("reason") == "ExitCode":
            return int(cause["message"])
    if status["status"] != "Success":
        raise RuntimeError(f"in the remote cluster: {status.get('message')}")
    return 0
