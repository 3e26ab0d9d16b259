"""Kubernetes' channels over SPDY, on a connection that is taken over from aiohttp.

aiohttp does not know this upgrade. So `accept_spdy` answers the request itself, and puts its own
asyncio protocol on the transport. That protocol still tells aiohttp's when the connection is lost,
and aiohttp then cancels the request's handler as usual.

Only the client opens streams, and each becomes a channel (`channels.py`). The bytes on the wire are
the business of `spdy_frames.py`.
"""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TypeAlias, cast

import anyio
import structlog
from aiohttp import web

from vknode.kubelet_api import spdy_frames as frames
from vknode.kubelet_api.channels import Channel, Link

log = structlog.get_logger()

_Arrival: TypeAlias = tuple[dict[str, str], Channel]

STREAM_LIMIT = 1024
_UNSENT_LIMIT = 8 * frames.FRAME_LIMIT
_OUR_PING_ID = 2  # a server's ping IDs are even, and a client's are odd
_VERSION_HEADER = "X-Stream-Protocol-Version"


class Spdy(Link, asyncio.Protocol):
    """This is a link over SPDY, and also the asyncio protocol that its transport calls."""

    def __init__(self, transport: asyncio.Transport) -> None:
        super().__init__()
        self._transport = transport
        self._http_protocol = transport.get_protocol()
        self._decoder = frames.Decoder()
        self._encoder = frames.Encoder()
        self._channels: dict[int, Channel] = {}
        self._latest_stream = 0
        self._paused = False
        self._writable = asyncio.Event()
        self._writable.set()
        # STREAM_LIMIT bounds this queue.
        sender, receiver = anyio.create_memory_object_stream[_Arrival](math.inf)
        self._arrivals_sender = sender
        self.arrivals = receiver
        """Each channel that the client opens arrives here, after the headers that describe it."""

    async def write(self, channel: int, data: bytes) -> None:
        while not self._writable.is_set():
            await self._writable.wait()
        self._send(frames.data_frame(channel, data))
        await anyio.lowlevel.checkpoint()

    async def ping(self) -> None:
        self._send(frames.ping_frame(_OUR_PING_ID))

    def throttle(self, paused: bool) -> None:
        if paused == self._paused or self._transport.is_closing():
            return
        self._paused = paused
        if paused:
            self._transport.pause_reading()
        else:
            self._transport.resume_reading()

    def finish(self, channel: int) -> None:
        self._send(frames.data_frame(channel, b"", last=True))

    def release(self, channel: int) -> None:
        self._channels.pop(channel, None)

    def data_received(self, data: bytes) -> None:
        try:
            for frame in self._decoder.feed(data):
                self._handle(frame)
        except frames.ProtocolError as error:
            log.warning("stream.protocol_error", error=str(error))
            self._transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._http_protocol.connection_lost(exc)  # which cancels the handler

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    def close(self) -> None:
        self._arrivals_sender.close()
        self.arrivals.close()
        self._transport.close()

    def _handle(self, frame: frames.Frame) -> None:
        """Act on a frame from the client. One for a channel that we have closed is dropped."""
        match frame:
            case frames.Opened(number, headers, last):
                self._open(number, headers, last)
            case frames.Data(number, data, last) if number in self._channels:
                self._channels[number].deliver(data, last=last)
            case frames.Reset(number) if number in self._channels:
                self._channels[number].broken.set()
                self._channels[number].deliver(b"", last=True)
            case frames.Ping(number):
                self._answer_ping(number)
            case frames.GoAway():
                self._transport.close()

    def _answer_ping(self, number: int) -> None:
        is_from_client = number % 2 == 1  # and not the answer to one of ours
        if is_from_client and self._writable.is_set():  # or else answers would pile up unsent
            self._send(frames.ping_frame(number))

    def _open(self, number: int, headers: dict[str, str], last: bool) -> None:
        """Accept a stream as a new channel, or reset it if there is no room for it."""
        if number <= self._latest_stream:
            raise frames.ProtocolError("a stream's number was used before")
        if self._transport.get_write_buffer_size() > _UNSENT_LIMIT:
            raise frames.ProtocolError("the client opens streams but does not read")
        self._latest_stream = number
        if len(self._channels) >= STREAM_LIMIT or self._transport.is_closing():
            self._send(frames.reset_frame(number))
            return
        channel = Channel(self, number)
        self._channels[number] = channel
        channel.deliver(b"", last=last)
        self._send(self._encoder.reply(number))
        self._arrivals_sender.send_nowait((headers, channel))

    def _send(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)


@asynccontextmanager
async def accept_spdy(request: web.Request, protocol: str) -> AsyncIterator[Spdy]:
    """Upgrade a request's connection for the length of the block, or raise HTTPBadRequest."""
    wants_spdy = request.headers.get("Upgrade", "").upper() == "SPDY/3.1"
    if not wants_spdy or protocol not in _offered_protocols(request):
        raise web.HTTPBadRequest(text=f"upgrade to WebSocket, or to SPDY/3.1 with {protocol}")
    transport = cast(asyncio.Transport, request.transport)
    link = Spdy(transport)
    transport.set_protocol(link)
    transport.write(
        "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: SPDY/3.1\r\n"
        f"{_VERSION_HEADER}: {protocol}\r\n\r\n".encode()
    )
    try:
        yield link
    finally:
        link.close()


def _offered_protocols(request: web.Request) -> list[str]:
    """Return the protocols that a client offers, in a header that may be repeated or be a list."""
    listed = ",".join(request.headers.getall(_VERSION_HEADER, ()))
    return listed.replace(" ", "").split(",")
