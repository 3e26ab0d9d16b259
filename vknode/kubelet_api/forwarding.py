"""Port-forward: joining each of the user's connections to a port of a pod.

Each connection is a pair of channels (`channels.py`): one for its data, and one for the message if
it cannot be made. Over SPDY the client opens a pair whenever its user connects. Over WebSocket the
query lists the ports, and each port gets exactly one connection, at the start. From there on,
`_forward` treats both alike.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from functools import partial
from typing import TypeAlias

import anyio
from aiohttp import web
from anyio.abc import ByteStream, TaskGroup

from vknode.errors import explain
from vknode.kubelet_api.channels import Channel
from vknode.kubelet_api.spdy import Spdy, accept_spdy
from vknode.kubelet_api.websocket import PROTOCOLS, accept_websocket, wants_websocket

Connect: TypeAlias = Callable[[int], AbstractAsyncContextManager[ByteStream]]
"""This opens a connection to a port of the pod, for the length of a block."""

_MOST_PORTS = 127  # each takes two channels, whose numbers are one byte, and 255 is reserved
_HIGHEST_PORT = 65535
_PORT_DIGITS = 5
_NOT_A_PORT = 0
_BROKEN = (anyio.BrokenResourceError, anyio.ClosedResourceError, OSError)


async def serve_forwarding(request: web.Request, connect: Connect, idle_timeout: float) -> None:
    """Upgrade a request's connection, and forward ports until the client leaves or goes idle."""
    if wants_websocket(request):
        await _serve_over_websocket(request, connect, idle_timeout)
    else:
        await _serve_over_spdy(request, connect, idle_timeout)


async def _serve_over_spdy(request: web.Request, connect: Connect, idle_timeout: float) -> None:
    async with (
        accept_spdy(request, "portforward.k8s.io") as link,
        anyio.create_task_group() as tasks,
    ):
        tasks.start_soon(_pair_up, link, connect, tasks)
        await link.wait_idle(idle_timeout)
        tasks.cancel_scope.cancel()


async def _pair_up(link: Spdy, connect: Connect, tasks: TaskGroup) -> None:
    """Forward a connection each time the client has opened both channels of one request."""
    unpaired: dict[tuple[str, str], Channel] = {}
    async for headers, channel in link.arrivals:
        request_id = headers.get("requestid", "")
        stream_type = headers.get("streamtype", "")
        if stream_type not in ("data", "error") or (request_id, stream_type) in unpaired:
            channel.close()
            continue
        unpaired[request_id, stream_type] = channel
        if (request_id, "data") in unpaired and (request_id, "error") in unpaired:
            data = unpaired.pop((request_id, "data"))
            error = unpaired.pop((request_id, "error"))
            port = _port_in(headers.get("port", ""))
            tasks.start_soon(partial(_forward, connect, port, data, error, can_half_close=True))


async def _serve_over_websocket(
    request: web.Request, connect: Connect, idle_timeout: float
) -> None:
    ports = _requested_ports(request)
    async with (
        accept_websocket(request, 2 * len(ports), PROTOCOLS) as link,
        anyio.create_task_group() as tasks,
    ):

        async def forward_to_the_end() -> None:
            await _forward_each(ports, link.channels, connect)
            tasks.cancel_scope.cancel()

        tasks.start_soon(forward_to_the_end)
        await link.wait_idle(idle_timeout)
        tasks.cancel_scope.cancel()


def _requested_ports(request: web.Request) -> list[int]:
    """Return the ports in a query, where `port` may be repeated and may hold a list."""
    listed = ",".join(request.query.getall("port", ()))
    ports = [_port_in(text) for text in listed.split(",")]
    if _NOT_A_PORT in ports or len(ports) > _MOST_PORTS:
        raise web.HTTPBadRequest(text=f"port must list 1 to {_MOST_PORTS} port numbers")
    return ports


async def _forward_each(
    ports: Sequence[int], channels: Sequence[Channel], connect: Connect
) -> None:
    """Forward one connection to each port, over two channels each, until all have ended."""
    async with anyio.create_task_group() as forwards:
        for index, port in enumerate(ports):
            data = channels[2 * index]
            error = channels[2 * index + 1]
            prefix = port.to_bytes(2, "little")  # the protocol begins each channel with its port
            await data.send(prefix)
            await error.send(prefix)
            forwards.start_soon(partial(_forward, connect, port, data, error, can_half_close=False))


async def _forward(
    connect: Connect, port: int, data: Channel, error: Channel, *, can_half_close: bool
) -> None:
    """Connect to a port and relay `data`, or send on `error` why that cannot be done.

    With `can_half_close`, the protocol can tell the client that the pod has no more to send, so the
    client may go on sending. Otherwise the end of the pod's data ends the connection.
    """
    async with AsyncExitStack() as stack:
        stack.callback(error.close)
        stack.callback(data.close)
        try:
            if port == _NOT_A_PORT:
                raise ValueError("it is not a port number")
            target = await stack.enter_async_context(connect(port))
        except Exception as failure:
            with suppress(*_BROKEN):
                cause = explain(failure.__cause__ or failure)
                await error.send(f"cannot forward to port {port}: {cause}".encode())
            return
        async with anyio.create_task_group() as relay:
            relay.start_soon(_cancel_on_reset, data, relay)
            async with anyio.create_task_group() as upload:
                upload.start_soon(_copy, data, target)
                download_is_whole = await _copy(target, data)
                if not (download_is_whole and can_half_close):
                    upload.cancel_scope.cancel()
                error.close()  # kubectl waits for this before it ends its own half
            relay.cancel_scope.cancel()


async def _cancel_on_reset(channel: Channel, tasks: TaskGroup) -> None:
    await channel.broken.wait()
    tasks.cancel_scope.cancel()


async def _copy(source: ByteStream, sink: ByteStream) -> bool:
    """Copy until the end of `source`, and return False if either stream broke before that."""
    with suppress(*_BROKEN):
        async for piece in source:
            await sink.send(piece)
        await sink.send_eof()
        return True
    return False


def _port_in(text: str) -> int:
    """Return the port number that a text holds, or _NOT_A_PORT."""
    if not text.isdecimal() or len(text) > _PORT_DIGITS:
        return _NOT_A_PORT
    number = int(text)
    if number > _HIGHEST_PORT:
        return _NOT_A_PORT
    return number
