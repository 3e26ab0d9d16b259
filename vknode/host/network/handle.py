"""One pod's gateway as the runtime on its host sees it: a socket, and what may be asked there.

The runtime keeps nothing about a gateway in memory. It is alive while something listens on its
socket. `launch.py` starts and stops it, and `main.py` is the other end.
"""

import json
import socket
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import anyio
from anyio.abc import ByteStream, UNIXSocketStream
from anyio.to_thread import run_sync

from vknode.host.network.launch import launch_gateway, stop_gateway
from vknode.host.network.protocol import VERSION, encode_line
from vknode.host.shim.network import short_address

_ANSWER_LIMIT = 4096
_MOST_DESCRIPTORS = 2
_ANSWER_TIMEOUT = 60


class GatewayHandle:
    """This is a handle on the gateway whose socket has this path, whether or not it runs."""

    def __init__(self, path: Path) -> None:
        self.path = path

    async def started_at(self) -> datetime | None:
        """Return when the gateway started, or None if there is none."""
        try:
            with anyio.fail_after(_ANSWER_TIMEOUT):
                answer, _ = await self._ask(describe=True)
        except ConnectionError:
            return None
        return datetime.fromtimestamp(answer["started_at"], UTC)

    async def open(self, tools: Sequence[Path] = ()) -> datetime:
        """Start the gateway unless it runs, and return when it started. Raises OSError."""
        started_at = await self.started_at()
        if not started_at:
            await run_sync(launch_gateway, self.path, tools)
            started_at = await self.started_at()
        if not started_at:
            raise OSError("the gateway has ended as soon as it started")
        return started_at

    async def close(self) -> None:
        """End the gateway. Its socket stays, as the record that the pod had its own network."""
        if await anyio.Path(self.path).exists():  # it never does where there is no Linux
            await run_sync(stop_gateway, self.path)

    async def wait_for_catalogue(self, seconds: float) -> None:
        """Return once the gateway has had a catalogue, or is so many seconds old.

        Raises ConnectionError if it ends meanwhile.
        """
        with anyio.move_on_after(seconds):
            await self._ask(wait=seconds)

    async def new_sockets(self) -> list[socket.socket]:
        """Return an unconnected TCP socket of the pod's network for each IP version."""
        with anyio.fail_after(_ANSWER_TIMEOUT):
            _, made = await self._ask(sockets=True)
        return made

    async def connect(self) -> ByteStream:
        """Return a new stream for `client.py`, or raise ConnectionError at once."""
        return await UNIXSocketStream.from_socket(self._connect())

    def _connect(self) -> socket.socket:
        peer = socket.socket(socket.AF_UNIX)
        peer.setblocking(False)
        try:
            with short_address(self.path) as address:
                peer.connect(address)
        except OSError as error:
            peer.close()
            if isinstance(error, FileNotFoundError | ConnectionRefusedError):
                raise ConnectionRefusedError("the pod has no gateway") from error
            raise
        return peer

    async def _ask(self, **request: object) -> tuple[dict[str, Any], list[socket.socket]]:
        """Return the answer to a request, and the sockets that came with it.

        Raises ConnectionError only if the gateway is gone.
        """
        with self._connect() as peer:
            peer.send(encode_line(version=VERSION, **request))
            await anyio.wait_readable(peer)
            # Nothing is awaited from here on, so no cancellation leaks a descriptor.
            line, descriptors, _, _ = socket.recv_fds(peer, _ANSWER_LIMIT, _MOST_DESCRIPTORS)
        if not line:
            raise ConnectionResetError("the pod's gateway has ended")
        answer = json.loads(line)
        if "error" in answer:
            raise OSError(f"the pod's gateway says: {answer['error']}")
        sockets = [socket.socket(fileno=descriptor) for descriptor in descriptors]
        for made in sockets:
            made.setblocking(False)
        return answer, sockets
