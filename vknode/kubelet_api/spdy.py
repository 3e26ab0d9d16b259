"""A SPDY connection, taken over from aiohttp, which does not know this upgrade."""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import cast

import anyio
import structlog
from aiohttp import web

from vknode.kubelet_api import spdy_frames as frames
from vknode.kubelet_api.channels import Channel, Link

log = structlog.get_logger()

STREAM_LIMIT = 1024
_VERSION = "X-Stream-Protocol-Version"


class Spdy(Link, asyncio.Protocol):
    def __init__(self, transport: asyncio.Transport) -> None:
        super().__init__()
        self._transport = transport
        self._http = transport.get_protocol()
        self._decoder, self._encoder = frames.Decoder(), frames.Encoder()
        self._channels: dict[int, Channel] = {}
        self._latest = 0
        self._paused = False
        self._writable = asyncio.Event()
        self._writable.set()
        # STREAM_LIMIT bounds this queue.
        self._arrivals, self.arrivals = anyio.create_memory_object_stream[
            tuple[dict[str, str], Channel]
        ](math.inf)

    async def write(self, channel: int, data: bytes) -> None:
        while not self._writable.is_set():
            await self._writable.wait()
        self._send(frames.data_frame(channel, data))
        await anyio.lowlevel.checkpoint()

    async def ping(self) -> None:
        self._send(frames.ping_frame(2))  # a server's ping IDs are even

    def throttle(self, paused: bool) -> None:
        if paused != self._paused and not self._transport.is_closing():
            self._paused = paused
            (self._transport.pause_reading if paused else self._transport.resume_reading)()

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
        self._http.connection_lost(exc)  # which cancels the handler

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    def close(self) -> None:
        self._arrivals.close()
        self.arrivals.close()
        self._transport.close()

    def _handle(self, frame: frames.Frame) -> None:
        match frame:
            case frames.Opened(number, headers, last):
                self._open(number, headers, last)
            case frames.Data(number, data, last) if number in self._channels:
                self._channels[number].deliver(data, last=last)
            case frames.Reset(number) if number in self._channels:
                self._channels[number].broken.set()
                self._channels[number].deliver(b"", last=True)
            case frames.Ping(number) if number % 2 and self._writable.is_set():
                self._send(frames.ping_frame(number))
            case frames.GoAway():
                self._transport.close()

    def _open(self, number: int, headers: dict[str, str], last: bool) -> None:
        if number <= self._latest:
            raise frames.ProtocolError("a stream's number was used before")
        if self._transport.get_write_buffer_size() > 8 * frames.FRAME_LIMIT:
            raise frames.ProtocolError("the client opens streams but does not read")
        self._latest = number
        if len(self._channels) >= STREAM_LIMIT or self._transport.is_closing():
            return self._send(frames.reset_frame(number))
        channel = self._channels[number] = Channel(self, number)
        channel.deliver(b"", last=last)
        self._send(self._encoder.reply(number))
        self._arrivals.send_nowait((headers, channel))

    def _send(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)


@asynccontextmanager
async def accept_spdy(request: web.Request, protocol: str) -> AsyncIterator[Spdy]:
    offered = ",".join(request.headers.getall(_VERSION, ())).replace(" ", "").split(",")
    if request.headers.get("Upgrade", "").upper() != "SPDY/3.1" or protocol not in offered:
        raise web.HTTPBadRequest(text=f"upgrade to WebSocket, or to SPDY/3.1 with {protocol}")
    transport = cast(asyncio.Transport, request.transport)
    transport.set_protocol(link := Spdy(transport))
    transport.write(
        "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: SPDY/3.1\r\n"
        f"{_VERSION}: {protocol}\r\n\r\n".encode()
    )
    try:
        yield link
    finally:
        link.close()
