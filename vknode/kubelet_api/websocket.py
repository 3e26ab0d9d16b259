"""Kubernetes' channels over a WebSocket: the first byte of each message names its channel.

In the base64 protocols a message is text: the channel as a digit, and then the data in base64.
"""

import binascii
from base64 import b64decode, b64encode
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

import anyio
from aiohttp import WSCloseCode, WSMsgType, web

from vknode.concurrency.broadcast import Broadcast
from vknode.kubelet_api.channels import Channel, Link
from vknode.kubelet_api.spdy_frames import FRAME_LIMIT

PROTOCOLS = ("v5.channel.k8s.io", "v4.channel.k8s.io", "v4.base64.channel.k8s.io")
OLD_PROTOCOLS = ("channel.k8s.io", "base64.channel.k8s.io")
_ZERO = ord("0")
_CLOSE = 255  # in version 5, followed by the channel that the client has ended


class WebSocket(Link):
    def __init__(self, socket: web.WebSocketResponse, channels: int) -> None:
        super().__init__()
        self._socket = socket
        self.protocol = socket.ws_protocol or OLD_PROTOCOLS[0]
        self._base64 = "base64" in self.protocol
        self._paused = Broadcast(False)
        self.channels = [Channel(self, number) for number in range(channels)]

    async def write(self, channel: int, data: bytes) -> None:
        with suppress(ConnectionError):  # the handler is about to be cancelled
            if self._base64:
                await self._socket.send_str(chr(_ZERO + channel) + b64encode(data).decode())
            else:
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
            if self._base64 and data:
                try:
                    data = bytes([(data[0] - _ZERO) % 256]) + b64decode(data[1:], validate=True)
                except binascii.Error:
                    await self._socket.close(code=WSCloseCode.INVALID_TEXT, message=b"not base64")
                    return
            if data and data[0] < len(self.channels):
                self.channels[data[0]].deliver(data[1:])
            elif len(data) == 2 and data[0] == _CLOSE and data[1] < len(self.channels):
                self.channels[data[1]].deliver(b"", last=True)
            while self._paused.value:
                await self._paused.wait(self._paused.version)


def wants_websocket(request: web.Request) -> bool:
    return request.headers.get("Upgrade", "").lower() == "websocket"


@asynccontextmanager
async def accept_websocket(
    request: web.Request, channels: int, protocols: Sequence[str]
) -> AsyncIterator[WebSocket]:
    """A client may also offer no protocol. The block is cancelled when the client leaves."""
    socket = web.WebSocketResponse(protocols=protocols, max_msg_size=FRAME_LIMIT, compress=False)
    offers = request.headers.get("Sec-WebSocket-Protocol", "").strip()
    if not (ready := socket.can_prepare(request)).ok or (offers and not ready.protocol):
        raise web.HTTPBadRequest(text=f"offer one of the protocols {', '.join(protocols)}")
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
