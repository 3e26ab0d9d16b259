"""Port-forward: each of the user's connections is a pair of channels, for data and for an error."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from typing import TypeAlias

import anyio
from aiohttp import web
from anyio.abc import ByteStream, TaskGroup

from vknode.errors import explain
from vknode.kubelet_api.channels import Channel
from vknode.kubelet_api.spdy import Spdy, accept_spdy
from vknode.kubelet_api.websocket import PROTOCOLS, accept_websocket, wants_websocket

Connect: TypeAlias = Callable[[int], AbstractAsyncContextManager[ByteStream]]

_PORT_LIMIT = 127
_BROKEN = (anyio.BrokenResourceError, anyio.ClosedResourceError, OSError)


async def serve_forwarding(request: web.Request, connect: Connect, idle_timeout: float) -> None:
    if not wants_websocket(request):
        async with (
            accept_spdy(request, "portforward.k8s.io") as link,
            anyio.create_task_group() as tasks,
        ):
            tasks.start_soon(_pair_up, link, connect, tasks)
            await link.wait_idle(idle_timeout)
            tasks.cancel_scope.cancel()
        return

    ports = [_port(text) for text in ",".join(request.query.getall("port", ())).split(",")]
    if not all(ports) or len(ports) > _PORT_LIMIT:
        raise web.HTTPBadRequest(text=f"port must list 1 to {_PORT_LIMIT} port numbers")
    async with (
        accept_websocket(request, 2 * len(ports), PROTOCOLS) as socket,
        anyio.create_task_group() as tasks,
    ):

        async def forward_all() -> None:
            async with anyio.create_task_group() as forwards:
                for at, port in enumerate(ports):
                    for channel in (pair := socket.channels[2 * at : 2 * at + 2]):
                        await channel.send(port.to_bytes(2, "little"))
                    forwards.start_soon(_forward, connect, port, pair[0], pair[1], False)
            tasks.cancel_scope.cancel()

        tasks.start_soon(forward_all)
        await socket.wait_idle(idle_timeout)
        tasks.cancel_scope.cancel()


async def _pair_up(link: Spdy, connect: Connect, tasks: TaskGroup) -> None:
    single: dict[tuple[str, str], Channel] = {}
    async for headers, channel in link.arrivals:
        request, kind = headers.get("requestid", ""), headers.get("streamtype", "")
        if kind not in ("data", "error") or (request, kind) in single:
            channel.close()
            continue
        single[request, kind] = channel
        if (request, "data") in single and (request, "error") in single:
            data, error = single.pop((request, "data")), single.pop((request, "error"))
            tasks.start_soon(_forward, connect, _port(headers.get("port", "")), data, error, True)


async def _forward(
    connect: Connect, port: int, data: Channel, error: Channel, half_closes: bool
) -> None:
    async with AsyncExitStack() as stack:
        stack.callback(error.close)
        stack.callback(data.close)
        try:
            if not port:
                raise ValueError("it is not a port number")
            target = await stack.enter_async_context(connect(port))
        except Exception as failure:
            with suppress(*_BROKEN):
                cause = explain(failure.__cause__ or failure)
                await error.send(f"cannot forward to port {port}: {cause}".encode())
            return
        async with anyio.create_task_group() as copies:
            copies.start_soon(_until_reset, data, copies)
            async with anyio.create_task_group() as upload:
                upload.start_soon(_copy, data, target)
                if not await _copy(target, data) or not half_closes:
                    upload.cancel_scope.cancel()
                error.close()  # kubectl waits for this before it ends its own half
            copies.cancel_scope.cancel()


async def _until_reset(data: Channel, copies: TaskGroup) -> None:
    await data.broken.wait()
    copies.cancel_scope.cancel()


async def _copy(source: ByteStream, sink: ByteStream) -> bool:
    """Copy until the end of `source`. Returns False if either stream broke first."""
    with suppress(*_BROKEN):
        async for piece in source:
            await sink.send(piece)
        await sink.send_eof()
        return True
    return False


def _port(text: str) -> int:
    """The port number in `text`, or 0 if it is not one."""
    return int(text) if text.isdecimal() and len(text) <= 5 and int(text) < 65536 else 0
