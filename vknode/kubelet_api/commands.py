"""Exec and attach: from an upgraded connection to a provider's plain streams, and back.

A session has up to five channels (`channels.py`). Three are the command's standard streams.
`resize` brings the size of the user's terminal, and `error` takes the command's outcome back, as a
Status, whether or not it is an error. Over WebSocket each channel has a fixed number. Over SPDY the
client opens each one and names it. From there on, `_run` treats both alike.
"""

import json
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from typing import Self, TypeAlias

import anyio
from aiohttp import web
from anyio.abc import ByteSendStream

from vknode.concurrency.broadcast import Broadcast, Changes
from vknode.contract.access import Streams
from vknode.errors import explain
from vknode.kube.objects import Object
from vknode.kubelet_api.channels import Channel, Link
from vknode.kubelet_api.spdy import Spdy, accept_spdy
from vknode.kubelet_api.websocket import OLD_PROTOCOLS, PROTOCOLS, accept_websocket, wants_websocket

RunCommand: TypeAlias = Callable[[Streams], Awaitable[int | None]]
"""This is a provider's exec or attach. It returns the exit code, where None stands for 0."""

HANDSHAKE_TIMEOUT = 30
_CHANNEL_NAMES = ("stdin", "stdout", "stderr", "error", "resize")  # by their WebSocket number
_WRITABLE_CHANNELS = ("stdout", "stderr", "error")
_FIRST_SIZE_WAIT = 0.25
_FINAL_STATUS_DEADLINE = 0.2
_RESIZE_MESSAGE_LIMIT = 1024
_UINT16_MASK = 0xFFFF  # a terminal's width and height each have 16 bits
_HIGHEST_EXIT_CODE = 255


@dataclass(frozen=True)
class _StreamOptions:
    """These options say which channels a client wants, and how it reads the outcome."""

    tty: bool
    channel_names: frozenset[str]
    plain_status: bool = False
    """Before version 4 of the protocol, a failure is sent as text and a success not at all."""

    @classmethod
    def of(cls, query: Mapping[str, str]) -> Self:
        """Read the options from a request's query, or raise HTTPBadRequest."""
        tty = query.get("tty") == "1"
        names = set()
        if query.get("input") == "1":
            names.add("stdin")
        if query.get("output") == "1":
            names.add("stdout")
        if query.get("error") == "1" and not tty:  # a terminal has only one output
            names.add("stderr")
        if not names:
            raise web.HTTPBadRequest(text="ask for at least one of input, output and error")
        names.add("error")
        if tty:
            names.add("resize")
        return cls(tty, frozenset(names))


async def serve_command(request: web.Request, command: RunCommand, idle_timeout: float) -> None:
    """Upgrade a request's connection, run a command on its streams, and send back the outcome."""
    options = _StreamOptions.of(request.query)
    if wants_websocket(request):
        await _serve_over_websocket(request, options, command, idle_timeout)
    else:
        await _serve_over_spdy(request, options, command, idle_timeout)


async def _serve_over_websocket(
    request: web.Request, options: _StreamOptions, command: RunCommand, idle_timeout: float
) -> None:
    async with accept_websocket(request, len(_CHANNEL_NAMES), PROTOCOLS + OLD_PROTOCOLS) as link:
        channels = {}
        for name, channel in zip(_CHANNEL_NAMES, link.channels, strict=True):
            if name in options.channel_names:
                channels[name] = channel
            else:
                channel.close()
        # As from a kubelet, an empty message tells the client that the session has begun.
        first_writable = next(name for name in _WRITABLE_CHANNELS if name in channels)
        await link.write(_CHANNEL_NAMES.index(first_writable), b"")
        options = replace(options, plain_status=link.protocol in OLD_PROTOCOLS)
        await _run(link, channels, options, command, idle_timeout)


async def _serve_over_spdy(
    request: web.Request, options: _StreamOptions, command: RunCommand, idle_timeout: float
) -> None:
    async with accept_spdy(request, "v4.channel.k8s.io") as link:
        channels = await _accept_channels(link, options.channel_names)
        if channels.keys() != options.channel_names:
            return
        # kubectl takes an empty status for success. This space makes it fail if the agent dies.
        await channels["error"].send(b" ")
        await _run(link, channels, options, command, idle_timeout)
        await link.wait_idle(idle_timeout)  # closing first could lose data in flight


async def _accept_channels(link: Spdy, names: frozenset[str]) -> dict[str, Channel]:
    """Wait for the client to open a channel of each name. Return those that it opens in time."""
    channels: dict[str, Channel] = {}
    with anyio.move_on_after(HANDSHAKE_TIMEOUT):
        while channels.keys() != names:
            headers, channel = await link.arrivals.receive()
            name = headers.get("streamtype", "")
            if name in names and name not in channels:
                channels[name] = channel
            else:
                channel.close()
    return channels


async def _run(
    link: Link,
    channels: Mapping[str, Channel],
    options: _StreamOptions,
    command: RunCommand,
    idle_timeout: float,
) -> None:
    """Run a command until it ends, the link goes idle or the agent stops, and say which it was."""
    streams = _streams_over(channels, tty=options.tty)
    status = _failure_status(f"no data has passed for {idle_timeout:g}s")  # unless it ends first

    async def run_to_its_end() -> None:
        nonlocal status
        status = await _status_after(command, streams)
        tasks.cancel_scope.cancel()

    try:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(run_to_its_end)
            if options.tty:
                tasks.start_soon(_follow_size, channels["resize"], streams.terminal_size)
            await link.wait_idle(idle_timeout)
            tasks.cancel_scope.cancel()
    except anyio.get_cancelled_exc_class():
        with anyio.move_on_after(_FINAL_STATUS_DEADLINE, shield=True):
            await _send_status(channels, options, _failure_status("the node's agent is stopping"))
        raise
    with anyio.move_on_after(idle_timeout):
        await _send_status(channels, options, status)


def _streams_over(channels: Mapping[str, Channel], *, tty: bool) -> Streams:
    """Present channels as a provider's streams. Output that the user does not want is dropped."""
    stdout = channels.get("stdout", _Discard())
    stderr = channels.get("stderr", _Discard())
    if tty:
        stderr = stdout
    return Streams(stdin=channels.get("stdin"), stdout=stdout, stderr=stderr, tty=tty)


async def _status_after(command: RunCommand, streams: Streams) -> Object:
    """Run a command, and return the Status that says how it ended."""
    try:
        if streams.tty:  # so that the command starts at the true size of the user's terminal
            await Changes(streams.terminal_size).wait(_FIRST_SIZE_WAIT)
        exit_code = await command(streams)
        return _exit_status(exit_code or 0)
    except Exception as error:
        return _failure_status(explain(error))


async def _send_status(
    channels: Mapping[str, Channel], options: _StreamOptions, status: Object
) -> None:
    """End a session: close the command's channels, and then send its Status as the last thing."""
    for name, channel in channels.items():
        if name != "error":
            channel.close()
    if options.plain_status:
        text = status.get("message", "")
    else:
        text = json.dumps({"metadata": {}, **status})
    error_channel = channels["error"]
    if not error_channel.broken.is_set():
        await error_channel.send(text.encode())
    error_channel.close()


async def _follow_size(channel: Channel, terminal_size: Broadcast[tuple[int, int]]) -> None:
    """Publish the latest size from the `resize` channel, which is a run of flat JSON objects."""
    pending = b""
    async for data in channel:
        received = pending[-_RESIZE_MESSAGE_LIMIT:] + data
        *messages, pending = received.split(b"}")
        if messages:
            size = _size_in(messages[-1] + b"}")
            if size:
                terminal_size.set(size)


def _size_in(message: bytes) -> tuple[int, int] | None:
    """Return the columns and rows in `{"Width": 80, "Height": 24}`, or None if it is malformed."""
    try:
        fields = {key.lower(): int(value) for key, value in json.loads(message).items()}
        return fields["width"] & _UINT16_MASK, fields["height"] & _UINT16_MASK
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
        return None


def _exit_status(exit_code: int) -> Object:
    if exit_code == 0:
        return {"status": "Success"}
    if not 0 < exit_code <= _HIGHEST_EXIT_CODE:  # kubectl reads the code as one unsigned byte
        exit_code = _HIGHEST_EXIT_CODE
    return {
        "status": "Failure",
        "reason": "NonZeroExitCode",
        "message": f"command terminated with exit code {exit_code}",
        "details": {"causes": [{"reason": "ExitCode", "message": str(exit_code)}]},
    }


def _failure_status(message: str) -> Object:
    return {"status": "Failure", "reason": "InternalError", "code": 500, "message": message}


class _Discard(ByteSendStream):
    """This stream takes the output that the user has not asked for."""

    async def send(self, item: bytes) -> None:
        await anyio.lowlevel.checkpoint()

    async def aclose(self) -> None:
        pass
