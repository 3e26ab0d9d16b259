"""Asking a pod's gateway for something, over any byte stream that leads to its socket."""

import json
from typing import Any

import anyio
from anyio.abc import ByteStream
from anyio.streams.buffered import BufferedByteStream

from vknode.host.network.protocol import (
    LINE_LIMIT,
    VERSION,
    PieceDecoder,
    encode_line,
    encode_piece,
)


class RelayedStream(ByteStream):
    """This is a connection with the pod, given the stream of a `connect` or an `accept`.

    Closing it resets the pod's end, unless `send_eof` has come first.
    """

    def __init__(self, stream: ByteStream) -> None:
        self._stream = stream
        self._decoder = PieceDecoder()

    async def receive(self, max_bytes: int = 65536) -> bytes:
        while not self._decoder.has_ended:
            try:
                data = self._decoder.feed(await self._stream.receive(max_bytes))
            except anyio.EndOfStream:
                raise ConnectionResetError("the connection with the pod was cut") from None
            if data:
                return data
        raise anyio.EndOfStream

    async def send(self, item: bytes) -> None:
        if item:
            await self._stream.send(encode_piece(item))

    async def send_eof(self) -> None:
        await self._stream.send(encode_piece(b""))

    async def aclose(self) -> None:
        await self._stream.aclose()


async def ask_gateway(stream: ByteStream, **request: object) -> BufferedByteStream:
    """Send a request of `protocol.py`, and return the stream for all that follows the answer.

    If the gateway refuses or hangs up, this closes the stream and raises ConnectionError.
    """
    buffered = BufferedByteStream(stream)
    try:
        await buffered.send(encode_line(version=VERSION, **request))
        answer = await receive_line(buffered)
        if "error" in answer:
            raise ConnectionRefusedError(str(answer["error"]))
    except BaseException:
        await anyio.aclose_forcefully(stream)
        raise
    return buffered


async def receive_line(stream: BufferedByteStream) -> dict[str, Any]:
    """Return a gateway's next message, or raise ConnectionError."""
    try:
        line = await stream.receive_until(b"\n", LINE_LIMIT)
        return dict(json.loads(line))
    except (anyio.IncompleteRead, anyio.BrokenResourceError) as error:
        raise ConnectionResetError("the pod's gateway has hung up") from error
    except (anyio.DelimiterNotFound, TypeError, ValueError) as error:
        raise ConnectionError("the pod's gateway has sent something that is no message") from error
