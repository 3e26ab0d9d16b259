"""The Docker Engine API, as far as it is needed.

aiodocker is no use here: it decodes logs as text, and cannot close only the input of an exec.
"""

import json
import socket
import struct
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode, urlsplit

import aiohttp
import anyio
from anyio.abc import ByteStream, SocketAttribute
from anyio.streams.buffered import BufferedByteStream

_FRAME = struct.Struct(">BxxxI")
_CREDENTIALS = struct.Struct("3i")
_HEAD_LIMIT = 64 * 1024


class EngineError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True, kw_only=True)
class Host:
    """What an engine and its host are like."""

    pid: int | None = None
    name: str = ""
    memory: int = 1
    is_podman: bool = False
    has_apparmor: bool = False


class Engine:
    """Paths have no version, so that an engine answers in its own, however old or new."""

    def __init__(self, host: str) -> None:
        self._host = host
        self._address = urlsplit(host)
        connector = (
            aiohttp.UnixConnector(self._address.path, limit=0)
            if self._address.scheme == "unix"
            else aiohttp.TCPConnector(limit=0)
        )
        self._session = aiohttp.ClientSession(
            f"http://{self._address.netloc or 'engine'}",
            connector=connector,
            timeout=aiohttp.ClientTimeout(),
        )

    async def aclose(self) -> None:
        with anyio.CancelScope(shield=True):
            await self._session.close()

    async def call(self, method: str, path: str, body: object = None, **query: str) -> Any:
        async with self.stream(method, path, body, **query) as content:
            return json.loads(await content.read() or "null")

    async def find(self, path: str) -> Any:
        try:
            return await self.call("GET", path)
        except EngineError as error:
            if error.status != 404:
                raise
            return None

    @asynccontextmanager
    async def stream(
        self, method: str, path: str, body: object = None, /, auth: str = "", **query: str
    ) -> AsyncIterator[aiohttp.StreamReader]:
        headers = {"X-Registry-Auth": auth} if auth else {}
        try:
            async with self._session.request(
                method, path, json=body, params=query, headers=headers
            ) as response:
                if response.status >= 400:
                    raise _error_from_response(response.status, await response.read())
                yield response.content
        except aiohttp.ClientError as error:
            cause = getattr(error, "strerror", None) or error
            raise ConnectionError(
                f"cannot reach the engine at {self._host} ({cause}): start it, or set DOCKER_HOST"
            ) from error

    @asynccontextmanager
    async def hijack(
        self, path: str, body: object = None, **query: str
    ) -> AsyncIterator[BufferedByteStream]:
        """A POST after which the connection carries a process's streams."""
        content = json.dumps(body) if body else ""
        async with BufferedByteStream(await self._connect()) as stream:
            await stream.send(
                f"POST {path}?{urlencode(query)} HTTP/1.1\r\nHost: engine\r\n"
                "Connection: Upgrade\r\nUpgrade: tcp\r\nContent-Type: application/json\r\n"
                f"Content-Length: {len(content)}\r\n\r\n{content}".encode()
            )
            status = int((await stream.receive_until(b"\r\n\r\n", _HEAD_LIMIT)).split()[1])
            if status >= 400:
                raise _error_from_response(status, await stream.receive())
            yield stream

    async def pid(self) -> int:
        """Of the process that listens on the socket, or 0 if that cannot be known."""
        if sys.platform != "linux" or self._address.scheme != "unix":
            return 0
        async with await self._connect() as stream:
            peer = stream.extra(SocketAttribute.raw_socket)
            credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            return int(_CREDENTIALS.unpack(credentials)[0])

    async def describe(self, pid: int) -> Host:
        info, version = await self.call("GET", "/info"), await self.call("GET", "/version")
        return Host(
            pid=pid,
            name=info["Name"],
            memory=info["MemTotal"],
            is_podman=any("Podman" in part["Name"] for part in version.get("Components") or ()),
            has_apparmor=any("apparmor" in option for option in info.get("SecurityOptions") or ()),
        )

    async def _connect(self) -> ByteStream:
        if self._address.scheme == "unix":
            return await anyio.connect_unix(self._address.path)
        return await anyio.connect_tcp(self._address.hostname or "", self._address.port or 80)


async def frames(read: Callable[[int], Awaitable[bytes]]) -> AsyncIterator[tuple[int, bytes]]:
    """Output with no terminal: each piece with 1 or 2 for its stream. `read` reads exactly."""
    with suppress(EOFError, anyio.IncompleteRead):
        while True:
            stream, length = _FRAME.unpack(await read(_FRAME.size))
            if length:
                yield stream, await read(length)


def _error_from_response(status: int, body: bytes) -> EngineError:
    try:
        return EngineError(status, json.loads(body)["message"])
    except (ValueError, LookupError, TypeError):
        return EngineError(status, f"the engine answered {status}")
