"""How the gateway uses stream sockets: accepting them, reading messages, and joining two.

All sockets here are non-blocking, and belong to the gateway's asyncio loop.
"""

import asyncio
import json
import socket
import struct
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from vknode.host.network.protocol import LINE_LIMIT, PieceDecoder, encode_line, encode_piece

_READ_SIZE = 128 * 1024
"""A relayed connection holds at most so many bytes of the gateway's memory, in each direction."""
_NO_LINGER = struct.pack("ii", 1, 0)
_PAUSE_AFTER_ERROR = 0.1

_running: set[asyncio.Task[None]] = set()  # the loop itself keeps only weak references


def in_background(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """Start a task whose failure harms no other."""
    task = asyncio.create_task(work)
    _running.add(task)
    task.add_done_callback(_running.discard)
    return task


class Acceptor:
    """This hands each connection of a listening socket to `take`, until it is closed."""

    def __init__(self, listener: socket.socket, take: Callable[[socket.socket], None]) -> None:
        self._listener = listener
        self._take = take
        self._loop = asyncio.get_running_loop()
        listener.setblocking(False)
        self._resume()

    def close(self) -> None:
        self._loop.remove_reader(self._listener)
        self._listener.close()

    def _resume(self) -> None:
        is_closed = self._listener.fileno() < 0
        if not is_closed:
            self._loop.add_reader(self._listener, self._accept)

    def _accept(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError:  # too many files are open
            self._loop.remove_reader(self._listener)
            self._loop.call_later(_PAUSE_AFTER_ERROR, self._resume)
            return
        connection.setblocking(False)
        self._take(connection)


class GatewayCaller:
    """This is one connection to the gateway's Unix socket."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.unread = bytearray()
        """These bytes have arrived after the last message."""

    async def receive(self) -> dict[str, Any]:
        """Return the next message. Raises OSError at the end, and ValueError for a bad one."""
        loop = asyncio.get_running_loop()
        while b"\n" not in self.unread:
            if len(self.unread) > LINE_LIMIT:
                raise ValueError(f"a message is longer than {LINE_LIMIT} bytes")
            data = await loop.sock_recv(self.connection, _READ_SIZE)
            if not data:
                raise ConnectionResetError("the caller has hung up")
            self.unread += data
        line, _, self.unread = self.unread.partition(b"\n")
        message = json.loads(line)
        if not isinstance(message, dict):
            raise ValueError("a message must be a JSON object")
        return message

    async def send(self, **fields: object) -> None:
        await asyncio.get_running_loop().sock_sendall(self.connection, encode_line(**fields))

    async def wait_for_hang_up(self) -> None:
        """Return once the caller has closed its end, or has sent anything more."""
        await asyncio.get_running_loop().sock_recv(self.connection, 1)


def reset(connection: socket.socket) -> None:
    """Close a TCP connection so that its peer sees an error, and not an orderly end."""
    with suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGER)
    connection.close()


async def relay(caller: GatewayCaller, of_pod: socket.socket) -> None:
    """Answer the caller's request, and copy bytes both ways until neither way has more."""
    of_pod.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    try:
        await caller.send()
        async with asyncio.TaskGroup() as copies:
            outwards = copies.create_task(_copy_from_pod(of_pod, caller.connection))
            has_reached_the_end = await _copy_to_pod(caller, of_pod)
            if has_reached_the_end:
                hang_up = copies.create_task(caller.wait_for_hang_up())
                await asyncio.wait([outwards, hang_up], return_when=asyncio.FIRST_COMPLETED)
                outwards.cancel()
                hang_up.cancel()
    except* OSError:
        reset(of_pod)


async def _copy_from_pod(of_pod: socket.socket, sink: socket.socket) -> None:
    """Copy what the pod sends, and its end. Raises OSError if the pod resets its connection."""
    loop = asyncio.get_running_loop()
    while True:
        data = await loop.sock_recv(of_pod, _READ_SIZE)
        try:
            await loop.sock_sendall(sink, encode_piece(data))
        except OSError:  # what the caller has sent before it closed must still be delivered
            return
        if not data:
            return
        await asyncio.sleep(0)  # neither call yields to other connections unless it has to wait


async def _copy_to_pod(caller: GatewayCaller, of_pod: socket.socket) -> bool:
    """Copy what the caller sends, and its end. Return False if the pod has stopped taking it.

    Raises OSError if the caller hangs up before its last piece.
    """
    loop = asyncio.get_running_loop()
    decoder = PieceDecoder()
    received = bytes(caller.unread)
    while not decoder.has_ended:
        received = received or await loop.sock_recv(caller.connection, _READ_SIZE)
        if not received:
            raise ConnectionResetError("the caller has hung up")
        try:
            await loop.sock_sendall(of_pod, decoder.feed(received))
        except OSError:  # what the pod has sent before it closed must still be delivered
            return False
        received = b""
        await asyncio.sleep(0)
    with suppress(OSError):
        of_pod.shutdown(socket.SHUT_WR)
    return True
