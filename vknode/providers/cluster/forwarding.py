"""A connection to a remote pod's port, through the remote API server.

As in `relay.py`, the first byte of each WebSocket message is the number of its channel.
"""

import math
from contextlib import AsyncExitStack
from http import HTTPStatus

import anyio
from aiohttp import ClientWebSocketResponse, WSMsgType
from anyio.abc import ByteStream

from vknode.kube.client import Client
from vknode.kube.errors import ApiError

_PROTOCOL = "v4.channel.k8s.io"
_DATA = 0
_ERROR = 1
_PORT_BYTES = 2  # each channel begins with the port's number
_LINGER = 5


async def forward(client: Client, pod_path: str, port: int) -> ByteStream:
    """Connect to a port of a remote pod. Raises ConnectionError if the remote refuses."""
    opening = client.websocket(f"{pod_path}/portforward", [("ports", str(port))], [_PROTOCOL])
    stack = AsyncExitStack()
    try:
        socket = await stack.enter_async_context(opening)
    except ApiError as error:
        message = f"the remote cluster: {error}"
        if error.code == HTTPStatus.FORBIDDEN:
            message += ": grant get and create on pods/portforward there"
        raise ConnectionError(message) from None
    return _RemotePortStream(socket, stack)


class _RemotePortStream(ByteStream):
    """This is a TCP connection to a remote pod, carried by a WebSocket.

    The protocol cannot pass on a half-close, so the pod's side may never end after `send_eof`.
    From then on, the stream ends once the pod has been silent for `_LINGER` seconds.
    """

    def __init__(self, socket: ClientWebSocketResponse, stack: AsyncExitStack) -> None:
        self._socket = socket
        self._stack = stack
        self._opened: set[int] = set()  # the channels whose first message has come
        self._pending = b""
        self._patience = math.inf  # for how many seconds `receive` waits
        self._waiting = anyio.CancelScope()  # that of the latest `receive`, which may be under way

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
        data = self._pending[:max_bytes]
        self._pending = self._pending[max_bytes:]
        return data

    async def aclose(self) -> None:
        await self._stack.aclose()

    async def _next_data(self) -> bytes:
        """Receive one message and return the pod's data in it, which may be none."""
        message = await self._socket.receive()
        if message.type is not WSMsgType.BINARY:
            raise anyio.EndOfStream
        if len(message.data) < 2:  # it has at most the number of a channel
            return b""
        channel = message.data[0]
        data = bytes(message.data[1:])
        if channel not in self._opened:
            self._opened.add(channel)
            data = data[_PORT_BYTES:]
        if channel == _ERROR and data:
            raise ConnectionError(f"in the remote cluster: {data.decode(errors='replace')}")
        return data
