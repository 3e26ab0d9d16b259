"""A client of the Docker Engine API, as far as it is needed. podman serves the same API.

Most requests go through aiohttp. Those that turn into a process's streams (`hijack`) are written
by hand on a socket of their own. aiodocker is no use here: it decodes logs as text, and cannot
close only the input of an exec.
"""

import json
import socket
import struct
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any
from urllib.parse import urlencode, urlsplit

import aiohttp
import anyio
from anyio.abc import ByteStream, SocketAttribute
from anyio.streams.buffered import BufferedByteStream
from yarl import URL

PODMAN_API = "/v4.0.0/libpod"
"""This is the prefix of podman's own API, which tells some things that its Docker API does not."""
STDOUT = 1
"""A frame of standard output has this number. One of standard error has 2."""

_NEWEST_API = (1, 52)
_DEFAULT_PORT = 2375
_FRAME_HEADER = struct.Struct(">BxxxI")  # the stream's number, and the length of the data
_PEER_CREDENTIALS = struct.Struct("3i")  # the pid, uid and gid
_HEAD_LIMIT = 64 * 1024


class EngineError(Exception):
    """The engine has answered with an error. If it cannot be reached, the error is an OSError."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True, kw_only=True)
class EngineFacts:
    """This is what an engine and its host are like. The defaults hold until the first ping."""

    pid: int | None = None
    hostname: str = ""
    memory: int = 1  # not 0, since requests are divided by it
    is_podman: bool = False
    has_apparmor: bool = False
    limits_memory: bool = True


class Engine:
    """This sends requests to one engine, in the newest version of the API that both sides know.

    Requests have no deadline of their own, since logs and events may stream for ever.
    """

    def __init__(self, host: str) -> None:
        self._host = host
        self._address = urlsplit(host)
        self._hostname = self._address.hostname or "localhost"
        self._port = self._address.port or _DEFAULT_PORT
        self._is_podman = False
        self.api_version: tuple[int, ...] | None = None
        """The agreed version is None until a ping, and empty if a proxy hides the engine's."""
        connector: aiohttp.BaseConnector
        if self._address.scheme == "unix":
            connector = aiohttp.UnixConnector(self._address.path, limit=0)
        else:
            connector = aiohttp.TCPConnector(limit=0)
        self._session = aiohttp.ClientSession(
            URL.build(scheme="http", host=self._hostname, port=self._port),
            connector=connector,
            timeout=aiohttp.ClientTimeout(),
        )

    async def aclose(self) -> None:
        with anyio.CancelScope(shield=True):
            await self._session.close()

    async def ping(self) -> None:
        """Check that the engine answers, and agree on a version, which a restart may change."""
        async with self._request("GET", "/_ping") as response:
            offered = response.headers.get("Api-Version")
            self._is_podman = "Libpod-Api-Version" in response.headers
        if offered:
            theirs = tuple(int(part) for part in offered.split("."))
            self.api_version = min(theirs, _NEWEST_API)
        else:
            self.api_version = ()

    async def call(self, method: str, path: str, body: object = None, **query: str) -> Any:
        """Send a request, and return the JSON of its answer, or None if the answer is empty."""
        async with self.stream(method, path, body, **query) as content:
            answer = await content.read()
            return json.loads(answer) if answer else None

    async def find(self, path: str) -> Any:
        """Get an object, or return None if the engine has no such one."""
        try:
            return await self.call("GET", path)
        except EngineError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            return None

    @asynccontextmanager
    async def stream(
        self, method: str, path: str, body: object = None, /, auth: str = "", **query: str
    ) -> AsyncIterator[aiohttp.StreamReader]:
        """Send a request, and give its answer as it arrives. `auth` is a login for a registry."""
        headers = {"X-Registry-Auth": auth} if auth else {}
        path = await self._versioned(path)
        async with self._request(method, path, json=body, params=query, headers=headers) as answer:
            yield answer.content

    @asynccontextmanager
    async def hijack(
        self, path: str, body: object = None, **query: str
    ) -> AsyncIterator[BufferedByteStream]:
        """Send a POST after which the connection carries a process's streams, and give that."""
        content = json.dumps(body) if body else ""
        path = await self._versioned(path)
        request = (
            f"POST {path}?{urlencode(query)} HTTP/1.1\r\n"
            "Host: engine\r\n"
            "Connection: Upgrade\r\n"
            "Upgrade: tcp\r\n"
            "Content-Type: application/json\r\n"
            f"Content-Length: {len(content)}\r\n"
            f"\r\n{content}"
        )
        async with BufferedByteStream(await self._connect()) as stream:
            await stream.send(request.encode())
            head = await stream.receive_until(b"\r\n\r\n", _HEAD_LIMIT)
            status = int(head.split()[1])  # as in `HTTP/1.1 101 UPGRADED`
            if status >= HTTPStatus.BAD_REQUEST:
                raise _error_from_response(status, await stream.receive())
            yield stream

    async def pid(self) -> int:
        """Return the id of the process that listens on the socket, or 0 if that cannot be known."""
        if sys.platform != "linux" or self._address.scheme != "unix":
            return 0
        async with await self._connect() as stream:
            peer = stream.extra(SocketAttribute.raw_socket)
            packed = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER_CREDENTIALS.size)
            pid, _, _ = _PEER_CREDENTIALS.unpack(packed)
            return int(pid)

    async def describe(self, pid: int) -> EngineFacts:
        """Ask the engine, whose process has this id, what it and its host are like."""
        host = await self.call("GET", "/info")
        security_options = host.get("SecurityOptions") or ()
        return EngineFacts(
            pid=pid,
            hostname=host["Name"],
            memory=host["MemTotal"],
            is_podman=self._is_podman,
            has_apparmor=any("apparmor" in option for option in security_options),
            limits_memory=host.get("MemoryLimit", True),
        )

    async def _versioned(self, path: str) -> str:
        """Put the agreed version in front of a path, and agree on one first if need be."""
        if path.startswith(PODMAN_API):
            return path
        if self.api_version is None:
            await self.ping()
        if not self.api_version:
            return path
        version = ".".join(map(str, self.api_version))
        return f"/v{version}{path}"

    @asynccontextmanager
    async def _request(
        self, method: str, path: str, **options: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with self._session.request(method, path, **options) as response:
                if response.status >= HTTPStatus.BAD_REQUEST:
                    raise _error_from_response(response.status, await response.read())
                yield response
        except aiohttp.ClientError as error:
            cause = getattr(error, "strerror", None) or error
            raise ConnectionError(
                f"cannot reach the engine at {self._host} ({cause}): start it, or set DOCKER_HOST"
            ) from error

    async def _connect(self) -> ByteStream:
        if self._address.scheme == "unix":
            return await anyio.connect_unix(self._address.path)
        return await anyio.connect_tcp(self._hostname, self._port)


async def frames(
    read_exactly: Callable[[int], Awaitable[bytes]],
) -> AsyncIterator[tuple[int, bytes]]:
    """Yield the output of a process that has no terminal, each piece with its stream's number."""
    with suppress(EOFError, anyio.IncompleteRead):
        while True:
            header = await read_exactly(_FRAME_HEADER.size)
            stream, length = _FRAME_HEADER.unpack(header)
            if length:
                yield stream, await read_exactly(length)


def _error_from_response(status: int, body: bytes) -> EngineError:
    try:
        return EngineError(status, json.loads(body)["message"])
    except (ValueError, LookupError, TypeError):
        return EngineError(status, f"the engine answered {status}")
