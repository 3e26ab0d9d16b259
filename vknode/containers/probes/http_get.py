"""The `httpGet` action of probes and hooks, which sends and accepts what a kubelet does.

A server can tell clients apart by the smallest things, and a probe that passes under a kubelet must
pass here. So aiohttp adds nothing to a request and follows no redirect. This module chooses the
headers and their order, encodes the path, and follows redirects, each as Go's HTTP client does.
`handlers.py` imports it only when it is needed, since a Slurm job may lack aiohttp.
"""

import re
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any
from urllib.parse import quote, unquote_to_bytes

import aiohttp
import anyio
from yarl import URL

from vknode.containers.probes.own_network import WayIntoPod, close_sockets, take_socket
from vknode.containers.probes.verdicts import CheckFailed
from vknode.errors import explain

_Header = tuple[str, str]
_Headers = list[_Header]

_REQUEST_LIMIT = 10
_REDIRECTS = (301, 302, 303, 307, 308)
_BODY_LIMIT = 10 * 1024
_HEADER_SIZE_LIMIT = 1024 * 1024
_HEADER_COUNT_LIMIT = 1000
# Go's transport adds one of these after all other headers, unless the pod sets it.
_LAST_OF_PROBE = ("Connection", "close")
_LAST_OF_HOOK = ("Accept-Encoding", "gzip")
_DROPPED_IF_EMPTY = ("Accept", "Host", "User-Agent")
# OpenSSL gives one of these reasons when a server answers a TLS handshake in plain HTTP.
_ANSWER_WAS_NOT_TLS = ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE")

_KEPT_IN_PATH = "$&+,/:;=@"
_KEPT_IN_QUERY = "".join(map(chr, range(ord("!"), ord("~") + 1)))  # all of visible ASCII
_ENCODED_PATH = re.compile(r"[\w.~!$&'()*+,;=:@\[\]%/-]*", re.ASCII)
_BAD_ESCAPE = re.compile(r"%(?![0-9a-fA-F]{2})")
_SCHEME_AND_HOST = re.compile(r"^([a-zA-Z][a-zA-Z0-9+.-]*:)?//(?!/)[^/]*")


@dataclass(frozen=True)
class HttpGet:
    """This is one `httpGet` action, with its host and its port filled in."""

    action: Mapping[str, Any]
    version: str
    """This is the major and minor version of the node, such as `1.34`."""
    warn: Callable[[str, str], None]
    """This records a Warning with a reason and a message."""
    check_port: Callable[[int], Awaitable[None]]
    """This raises CheckFailed if no request may go to a port. A redirect may change the port."""
    way: WayIntoPod | None = None
    """This leads to the host if that is in the pod's own network."""
    _spare_sockets: list[socket.socket] = field(default_factory=list)
    """The next request uses these sockets of that network. aiohttp cannot wait for one."""

    async def probe(self, timeout: float) -> None:
        """Send the request of a probe, and raise CheckFailed for a bad answer or none.

        A body that breaks off or comes too late raises another error, which is no verdict.
        """
        headers = self._headers("probe")
        deadline = anyio.current_time() + timeout
        async with self._session() as session:
            try:
                with anyio.fail_after(timeout):
                    url = self._url(self.action["scheme"])
                    response = await self._get(session, url, headers, _LAST_OF_PROBE)
            except aiohttp.ClientError as error:
                raise CheckFailed(explain(error)) from error
            except TimeoutError as error:
                raise CheckFailed(f"no answer within {timeout}s") from error
            with anyio.CancelScope(deadline=deadline) as reading:
                await _read_body(response)

        if reading.cancelled_caught:
            raise TimeoutError(f"the answer's body did not end within {timeout}s")
        if not HTTPStatus.OK <= response.status < HTTPStatus.BAD_REQUEST:
            raise CheckFailed(f"HTTP status {response.status}")
        if response.status >= HTTPStatus.MULTIPLE_CHOICES:  # it is a redirect that was not followed
            self.warn("ProbeWarning", f"A probe passed with HTTP status {response.status}")

    async def hook(self) -> None:
        """Send a hook's request, and raise CheckFailed if no answer comes. Any status will do."""
        headers = self._headers("lifecycle")
        async with self._session() as session:
            try:
                response = await self._get_even_without_tls(session, headers)
            except aiohttp.ClientError as error:
                raise CheckFailed(explain(error)) from error
            announced_length = response.content_length or 0
            if announced_length <= _BODY_LIMIT:
                with suppress(aiohttp.ClientError):
                    await _read_body(response)

    @asynccontextmanager
    async def _session(self) -> AsyncIterator[aiohttp.ClientSession]:
        connector = None
        if self.way:
            connector = aiohttp.TCPConnector(socket_factory=self._take_socket)
        try:
            async with _plain_session(connector) as session:
                yield session
        finally:
            close_sockets(self._spare_sockets)

    def _take_socket(self, target: aiohttp.AddrInfoType) -> socket.socket:
        _, _, _, _, (address, *_) = target
        return take_socket(self._spare_sockets, str(address))

    async def _get_even_without_tls(
        self, session: aiohttp.ClientSession, headers: _Headers
    ) -> aiohttp.ClientResponse:
        """Send a hook's request. If the server speaks no TLS, repeat it without credentials."""
        url = self._url(self.action["scheme"])
        try:
            return await self._get(session, url, headers, _LAST_OF_HOOK)
        except aiohttp.ClientSSLError as error:
            cause = error.os_error
            speaks_no_tls = isinstance(cause, ssl.SSLError) and cause.reason in _ANSWER_WAS_NOT_TLS
            if not speaks_no_tls:
                raise
        harmless = _without(headers, "Authorization")
        return await self._get(session, self._url("HTTP"), harmless, _LAST_OF_HOOK)

    async def _get(
        self, session: aiohttp.ClientSession, url: URL, headers: _Headers, last_header: _Header
    ) -> aiohttp.ClientResponse:
        """Return the first answer that is not a redirect to the same host. Its body is unread."""
        host = dict(headers).get("Host", url.raw_authority)
        others = _without(headers, "Host")
        referer: _Headers = []
        for _ in range(_REQUEST_LIMIT):
            sent = _in_order_of_go(host, [*others, *referer], last_header)
            await self.check_port(url.port or 0)
            if self.way:
                close_sockets(self._spare_sockets)
                self._spare_sockets.extend(await self.way.new_sockets())
            response = await session.get(url, headers=sent, ssl=False, allow_redirects=False)
            location = response.headers.get("Location")
            if response.status not in _REDIRECTS or not location:
                return response
            try:
                target = URL(location)
                next_url = url.join(target)
            except ValueError as error:
                raise CheckFailed(f"it redirects to {location!r}, which is not a URL") from error
            if next_url.host != url.host:
                return response

            response.close()
            referer = _referer(url, next_url, others)
            url = next_url
            if target.absolute:  # a pod's own Host header survives only a relative redirect
                host = url.raw_authority
        raise CheckFailed(f"it still redirects after {_REQUEST_LIMIT} requests")

    def _url(self, scheme: str) -> URL:
        host = self.action["host"]
        if ":" in host:  # it is an IPv6 address
            host = f"[{host}]"
        target = _request_target(self.action.get("path", ""))
        return URL(f"{scheme.lower()}://{host}:{self.action['port']}{target}", encoded=True)

    def _headers(self, purpose: str) -> _Headers:
        """Return the pod's headers with the defaults. An empty value removes a default."""
        given = self.action.get("httpHeaders", ())
        headers = [(_canonical(header["name"]), header["value"].strip()) for header in given]
        defaults = {"User-Agent": f"kube-{purpose}/{self.version}", "Accept": "*/*"}
        for name, value in defaults.items():
            if not _has(headers, name):
                headers.append((name, value))
        return [(name, value) for name, value in headers if value or name not in _DROPPED_IF_EMPTY]


def _plain_session(connector: aiohttp.BaseConnector | None) -> aiohttp.ClientSession:
    """Return a session that adds nothing to a request. Closing it closes every connection."""
    return aiohttp.ClientSession(
        connector=connector,
        timeout=aiohttp.ClientTimeout(),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept", "Accept-Encoding", "User-Agent"),
        auto_decompress=False,
        max_line_size=_HEADER_SIZE_LIMIT,
        max_field_size=_HEADER_SIZE_LIMIT,
        max_headers=_HEADER_COUNT_LIMIT,
    )


async def _read_body(response: aiohttp.ClientResponse) -> None:
    """Read the body to its end, or as far as a kubelet does."""
    left = _BODY_LIMIT
    while left:
        data = await response.content.read(left)
        if not data:
            return
        left -= len(data)


def _request_target(text: str) -> str:
    """Return the path and query to ask for. Escapes and dots stay as the pod has them."""
    without_fragment, _, _ = text.partition("#")
    path, question_mark, query = without_fragment.partition("?")
    if _BAD_ESCAPE.search(path):  # it is no URL, so all of it counts as the path
        return _absolute(quote(text, safe=_KEPT_IN_PATH))
    path = _SCHEME_AND_HOST.sub("", path)
    if not _ENCODED_PATH.fullmatch(path):
        path = quote(unquote_to_bytes(path), safe=_KEPT_IN_PATH)
    return _absolute(path) + question_mark + quote(query, safe=_KEPT_IN_QUERY)


def _absolute(path: str) -> str:
    return "/" + path.removeprefix("/")


def _in_order_of_go(host: str, headers: _Headers, last_header: _Header) -> _Headers:
    """Order headers as Go does: Host, User-Agent, the others by name, and the transport's own."""

    def place(header: _Header) -> tuple[bool, str]:
        name, _ = header
        return name != "User-Agent", name

    ordered = [("Host", host), *sorted(headers, key=place)]
    last_name, _ = last_header
    if not _has(headers, last_name):
        ordered.append(last_header)
    return ordered


def _referer(url: URL, next_url: URL, headers: _Headers) -> _Headers:
    """Return the Referer to add after a redirect, or no header if Go would add none."""
    loses_tls = url.scheme == "https" and next_url.scheme == "http"
    if loses_tls or _has(headers, "Referer"):
        return []
    return [("Referer", str(url))]


def _has(headers: _Headers, wanted: str) -> bool:
    return any(name == wanted for name, _ in headers)


def _without(headers: _Headers, unwanted: str) -> _Headers:
    return [(name, value) for name, value in headers if name != unwanted]


def _canonical(name: str) -> str:
    """Spell a header's name as Go does, such as `User-Agent` for `user-agent`."""
    return "-".join(word.capitalize() for word in name.split("-"))
