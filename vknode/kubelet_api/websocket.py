"""Kubernetes' channels over a WebSocket: the first byte of each message names its channel."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import anyio
from aiohttp import WSMsgType, web

from vknode.concurrency.broadcast import Broadcast
from vknode.kubelet_api.channels import Channel, Link
from vknode.kubelet_api.spdy_frames import FRAME_LIMIT

_PROTOCOLS = ("v5.channel.k8s.io", "v4.channel.k8s.io")
_CLOSE = 255  # in version 5, followed by the channel that the client has ended


class WebSocket(Link):
    def __init__(self, socket: web.WebSocketResponse, channels: int) -> None:
        super().__init__()
        self._socket = socket
        self._paused = Broadcast(False)
        self.channels = [Channel(self, number) for number in range(channels)]

    async def write(self, channel: int, data: bytes) -> None:
        with suppress(ConnectionError):  # the handler is about to be cancelled
            await self._socket.send_bytes(bytes([channel]) + data)
        await anyio.lowlevel.checkpoint()

    async def ping(self) -> None:
        with suppress(ConnectionError):
            await self._socket.ping()

    def throttle(self, paused: bool) -> None:
        self._paused.set(paused)

    async def read(self) -> None:
        """Deliver messages to their channels until the client disconnects."""
        async for message in self._socket:
            if message.type is WSMsgType.ERROR:
                return
            data = message.data.encode() if message.type is WSMsgType.TEXT else message.data
            if data and data[0] < len(self.channels):
                self.channels[data[0]].deliver(data[1:])
            elif len(data) == 2 and data[0] == _CLOSE and data[1] < len(self.channels):
                self.channels[data[1]].deliver(b"", last=True)
            while self._paused.value:
                await self._paused.wait(self._paused.version)


def wants_websocket(request: web.Request) -> bool:
    return request.headers.get("Upgrade", "").lower() == "websocket"


@asynccontextmanager
async def accept_websocket(request: web.Request, channels: int) -> AsyncIterator[WebSocket]:
    """The block is cancelled when the client leaves."""
    socket = web.WebSocketResponse(protocols=_PROTOCOLS, max_msg_size=FRAME_LIMIT, compress=False)
    if not socket.can_prepare(request).protocol:
        raise web.HTTPBadRequest(text=f"offer one of the protocols {', '.join(_PROTOCOLS)}")
    await socket.prepare(request)
    link = WebSocket(socket, channels)

    async def read() -> None:
        await link.read()
        tasks.cancel_scope.cancel()

    try:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(read)
            yield link
            await socket.close()
            tasks.cancel_scope.cancel()
    finally:
        if request.transport:
            request.transport.close()
