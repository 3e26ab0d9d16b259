"""Copying bytes between a TCP connection in the cluster and a stream to a pod's gateway."""

import socket
import struct
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import anyio
from anyio.abc import ByteStream, SocketAttribute

PIECE = 256 * 1024
"""The agent holds at most one piece of so many bytes for each direction of a connection."""
BROKEN = (OSError, anyio.BrokenResourceError, anyio.ClosedResourceError)
"""A stream raises these when its other end is lost."""
_LINGER_FOR_NO_TIME = struct.pack("ii", 1, 0)


@asynccontextmanager
async def relayed(peer: ByteStream) -> AsyncIterator[None]:
    """Close a connection after the block, and reset it unless the block has run to its end.

    So a peer never takes an answer that was cut short for a whole one. An error of a broken stream
    ends the block quietly.
    """
    raw = peer.extra(SocketAttribute.raw_socket, None)  # under `dev`, a peer may be another pod
    is_whole = False
    try:
        if raw:
            raw.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # a peer may vanish
        yield
        is_whole = True
    except* BROKEN:
        pass
    finally:
        if is_whole:
            await peer.aclose()
        else:
            if raw:
                with suppress(OSError):
                    raw.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _LINGER_FOR_NO_TIME)
            await anyio.aclose_forcefully(peer)


async def splice(peer: ByteStream, gateway: ByteStream) -> None:
    """Copy both ways until both have ended, or until either breaks."""
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(_copy, peer, gateway)
        tasks.start_soon(_copy, gateway, peer)


async def _copy(source: ByteStream, sink: ByteStream) -> None:
    while True:
        try:
            piece = await source.receive(PIECE)
        except anyio.EndOfStream:
            await sink.send_eof()
            return
        await sink.send(piece)
