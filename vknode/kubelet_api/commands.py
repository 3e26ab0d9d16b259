"""Exec and attach: from an upgraded connection to a provider's plain streams, and back."""

import json
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from typing import TypeAlias

import anyio
from aiohttp import web
from anyio.abc import ByteSendStream

from vknode.concurrency.broadcast import Broadcast, Changes
from vknode.contract.access import Streams
from vknode.errors import explain
from vknode.kubelet_api.channels import Channel, Link
from vknode.kubelet_api.spdy import accept_spdy
from vknode.kubelet_api.websocket import OLD_PROTOCOLS, PROTOCOLS, accept_websocket, wants_websocket

Work: TypeAlias = Callable[[Streams], Awaitable[int | None]]

HANDSHAKE_TIMEOUT = 30
_CHANNELS = ("stdin", "stdout", "stderr", "error", "resize")
_FIRST_SIZE_WAIT = 0.25
_FINAL_STATUS_DEADLINE = 0.2
_SIZE_LIMIT = 1024


@dataclass(frozen=True)
class _StreamOptions:
    tty: bool
    names: frozenset[str]
    plain_status: bool = False
    """Before version 4, a failure is sent as text and a success not at all."""

    @classmethod
    def of(cls, query: Mapping[str, str]) -> "_StreamOptions":
        tty = query.get("tty") == "1"
        asked = {"stdin": "input", "stdout": "output", **({} if tty else {"stderr": "error"})}
        if not (names := {name for name, key in asked.items() if query.get(key) == "1"}):
            raise web.HTTPBadRequest(text="ask for at least one of input, output and error")
        return cls(tty, frozenset({*names, "error", *(["resize"] if tty else [])}))


async def serve_command(request: web.Request, work: Work, idle_timeout: float) -> None:
    options = _StreamOptions.of(request.query)
    if wants_websocket(request):
        async with accept_websocket(request, len(_CHANNELS), PROTOCOLS + OLD_PROTOCOLS) as socket:
            channels = dict(zip(_CHANNELS, socket.channels, strict=True))
            for name in channels.keys() - options.names:
                channels.pop(name).close()
            lowest = next(n for n in (1, 2, 3) if _CHANNELS[n] in channels)
            await socket.write(lowest, b"")
            options = replace(options, plain_status=socket.protocol in OLD_PROTOCOLS)
            await _run(socket, channels, options, work, idle_timeout)
        return

    async with accept_spdy(request, "v4.channel.k8s.io") as link:
        channels = {}
        with anyio.move_on_after(HANDSHAKE_TIMEOUT):
            while channels.keys() != options.names:
                headers, channel = await link.arrivals.receive()
                if (name := headers.get("streamtype", "")) in options.names - channels.keys():
                    channels[name] = channel
                else:
                    channel.close()
        if channels.keys() == options.names:
            # kubectl takes an empty status for success. This space makes it fail if the agent dies.
            await channels["error"].send(b" ")
            await _run(link, channels, options, work, idle_timeout)
            await link.wait_idle(idle_timeout)  # closing first could lose data in flight


async def _run(
    link: Link,
    channels: Mapping[str, Channel],
    options: _StreamOptions,
    work: Work,
    idle_timeout: float,
) -> None:
    stdout = channels.get("stdout") or _Discard()
    streams = Streams(
        stdin=channels.get("stdin"),
        stdout=stdout,
        stderr=stdout if options.tty else channels.get("stderr") or _Discard(),
        tty=options.tty,
    )
    status = _failure(f"no data has passed for {idle_timeout:g}s")

    async def finish() -> None:
        nonlocal status
        try:
            if options.tty:
                await Changes(streams.terminal_size).wait(_FIRST_SIZE_WAIT)
            status = _outcome(await work(streams) or 0)
        except Exception as error:
            status = _failure(explain(error))
        tasks.cancel_scope.cancel()

    try:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(finish)
            if options.tty:
                tasks.start_soon(_follow_size, channels["resize"], streams.terminal_size)
            await link.wait_idle(idle_timeout)
            tasks.cancel_scope.cancel()
    except anyio.get_cancelled_exc_class():
        with anyio.move_on_after(_FINAL_STATUS_DEADLINE, shield=True):
            await _send_status(channels, options, _failure("the node's agent is stopping"))
        raise
    with anyio.move_on_after(idle_timeout):
        await _send_status(channels, options, status)


async def _send_status(
    channels: Mapping[str, Channel], options: _StreamOptions, status: Mapping[str, object]
) -> None:
    for name in channels.keys() - {"error"}:
        channels[name].close()
    text = (
        status.get("message", "")
        if options.plain_status
        else json.dumps({"metadata": {}, **status})
    )
    if not channels["error"].broken.is_set():
        await channels["error"].send(str(text).encode())
    channels["error"].close()


async def _follow_size(channel: Channel, size: Broadcast[tuple[int, int]]) -> None:
    pending = b""
    async for data in channel:
        *whole, pending = (pending[-_SIZE_LIMIT:] + data).split(b"}")
        for text in whole[-1:]:
            try:
                fields = {key.lower(): int(n) for key, n in json.loads(text + b"}").items()}
                size.set((fields["width"] & 0xFFFF, fields["height"] & 0xFFFF))
            except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
                continue


def _outcome(code: int) -> dict[str, object]:
    if code == 0:
        return {"status": "Success"}
    code = code if 0 < code < 256 else 255
    return {
        "status": "Failure",
        "reason": "NonZeroExitCode",
        "message": f"command terminated with exit code {code}",
        "details": {"causes": [{"reason": "ExitCode", "message": str(code)}]},
    }


def _failure(message: str) -> dict[str, object]:
    return {"status": "Failure", "reason": "InternalError", "code": 500, "message": message}


class _Discard(ByteSendStream):
    async def send(self, item: bytes) -> None:
        await anyio.lowlevel.checkpoint()

    async def aclose(self) -> None:
        pass
