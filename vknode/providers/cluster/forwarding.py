"""A connection to a remote pod's port, through the remote API server."""

import math
from contextlib import AsyncExitStack

import anyio
from aiohttp import ClientWebSocketResponse, WSMsgType
from anyio.abc import ByteStream

from vknode.kube.client import Client
from vknode.kube.errors import ApiError

_PROTOCOL = "v4.channel.k8s.io"
_DATA, _ERROR = 0, 1
_PORT_BYTES = 2  # each channel begins with the port's number
_LINGER = 5


async def forward(client: Client, pod: str, port: int) -> ByteStream:
    opening = client.websocket(f"{pod}/portforward", [("ports", str(port))], [_PROTOCOL])
    stack = AsyncExitStack()
    try:
        return _Forwarded(await stack.enter_async_context(opening), stack)
    except ApiError as error:
        hint = ": grant get and create on pods/portforward there" if error.code == 403 else ""
        raise ConnectionError(f"the remote cluster: {error}{hint}") from None


class _Forwarded(ByteStream):
    """The protocol cannot pass on a half-close, so the pod's side may never end after `send_eof`.

    From then on, the stream ends once the pod has been silent for `_LINGER` seconds.
    """

    def __init__(self, socket: ClientWebSocketResponse, stack: AsyncExitStack) -> None:
        self._socket = socket
        self._stack = stack
        self._opened: set[int] = set()
        self._pending = b""
        self._patience = math.inf
        self._waiting = anyio.CancelScope()

    async def send(self, item: bytes) -> None:
        await self._socket.send_bytes(bytes([_DATA]) + item)

    async def send_eof(self) -> None:
        self._patience = _LINGER
        self._waiting.deadline = anyio.current_time() + _LINGER

    async def receive(self, max_bytes: int = 65536) -> bytes:
        with anyio.move_on_after(self._patience) as self._waiting:
            while not self._pending:
                self._pending = await self._next_data()
        if not self._pending:
            raise anyio.EndOfStream
        data, self._pending = self._pending[:max_bytes], self._pending[max_bytes:]
        return data

    async def aclose(self) -> None:
        await self._stack.aclose()

    async def _next_data(self) -> bytes:
        """It is empty if the message held none."""
        message = await self._socket.receive()
        if message.type is not WSMsgType.BINARY:
            raise anyio.EndOfStream
        if len(message.data) < 2:
            return b""
        channel, data = message.data[0], bytes(message.data[1:])
        if channel not in self._opened:
            self._opened.add(channel)
            data = data[_PORT_BYTES:]
        if channel == _ERROR and data:
            raise ConnectionError(f"in the remote cluster: {data.decode(errors='replace')}")
        return data
