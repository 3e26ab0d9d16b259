"""Kubernetes' channels over a WebSocket: the first byte of each message names its channel.

In the base64 protocols a message is text: the channel as a digit, and then the data in base64.
All channels exist from the start. Only the client can end one of them, and only in version 5.
`channels.py` has what this shares with SPDY.
"""

import binascii
from base64 import b64decode, b64encode
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

import anyio
from aiohttp import WSCloseCode, WSMessage, WSMsgType, web

from vknode.concurrency.broadcast import Broadcast
from vknode.kubelet_api.channels import Channel, Link
from vknode.kubelet_api.spdy_frames import FRAME_LIMIT

PROTOCOLS = ("v5.channel.k8s.io", "v4.channel.k8s.io", "v4.base64.channel.k8s.io")
OLD_PROTOCOLS = ("channel.k8s.io", "base64.channel.k8s.io")
"""The old protocols report a command's failure as plain text, and not as a Status."""
_DIGIT_ZERO = ord("0")
_CLOSE_SIGNAL = 255  # in version 5, followed by the channel that the client has ended


class WebSocket(Link):
    """This is a link over a WebSocket, with a fixed number of channels."""

    def __init__(self, socket: web.WebSocketResponse, channel_count: int) -> None:
        super().__init__()
        self._socket = socket
        self.protocol = socket.ws_protocol or OLD_PROTOCOLS[0]
        self._base64 = "base64" in self.protocol
        self._paused = Broadcast(False)
        self.channels = [Channel(self, number) for number in range(channel_count)]

    async def write(self, channel: int, data: bytes) -> None:
        with suppress(ConnectionError):  # the handler is about to be cancelled
            if self._base64:
                digit = chr(_DIGIT_ZERO + channel)
                await self._socket.send_str(digit + b64encode(data).decode())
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
            try:
                self._deliver(message)
            except binascii.Error:
                await self._socket.close(code=WSCloseCode.INVALID_TEXT, message=b"not base64")
                return
            while self._paused.value:
                await self._paused.wait(self._paused.version)

    def _deliver(self, message: WSMessage) -> None:
        """Pass a message on to its channel, if there is one. Bad base64 raises binascii.Error."""
        content = message.data.encode() if message.type is WSMsgType.TEXT else message.data
        if not content:
            return
        number = content[0]
        data = content[1:]
        if self._base64:
            number = (number - _DIGIT_ZERO) % 256  # it wraps around, as a byte does
            data = b64decode(data, validate=True)
        if number < len(self.channels):
            self.channels[number].deliver(data)
        elif number == _CLOSE_SIGNAL and len(data) == 1:
            ended = data[0]
            if ended < len(self.channels):
                self.channels[ended].deliver(b"", last=True)


def wants_websocket(request: web.Request) -> bool:
    return request.headers.get("Upgrade", "").lower() == "websocket"


@asynccontextmanager
async def accept_websocket(
    request: web.Request, channel_count: int, protocols: Sequence[str]
) -> AsyncIterator[WebSocket]:
    """Upgrade a request's connection for the length of the block, or raise HTTPBadRequest.

    The client must offer one of `protocols`, or none. When it leaves, the block is cancelled.
    """
    socket = web.WebSocketResponse(protocols=protocols, max_msg_size=FRAME_LIMIT, compress=False)
    offers = request.headers.get("Sec-WebSocket-Protocol", "").strip()
    handshake = socket.can_prepare(request)
    if not handshake.ok or (offers and not handshake.protocol):
        raise web.HTTPBadRequest(text=f"offer one of the protocols {', '.join(protocols)}")
    await socket.prepare(request)
    link = WebSocket(socket, channel_count)

    async def read_until_client_leaves() -> None:
        await link.read()
        tasks.cancel_scope.cancel()

    try:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(read_until_client_leaves)
            yield link
            await socket.close()
            tasks.cancel_scope.cancel()
    finally:
        if request.transport:
            request.transport.close()
