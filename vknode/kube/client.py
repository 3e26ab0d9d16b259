"""Requests to the API server over one pool of connections, each with a deadline."""

import asyncio
import random
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from importlib.metadata import version

import aiohttp
import anyio
from anyio.abc import TaskGroup
from pydantic_core import from_json

from vknode.concurrency import leader_deadline
from vknode.concurrency.broadcast import Broadcast, Notifier
from vknode.errors import explain
from vknode.kube.credentials import Credentials
from vknode.kube.errors import ApiError, NotFound, WatchBroken, error_from_response
from vknode.kube.objects import Object
from vknode.kube.pool import Pool
from vknode.telemetry import traces
from vknode.telemetry.metrics import API_REQUESTS

_USER_AGENT = f"vknode/{version('vknode')}"
_RELOAD_WAIT = 2
_WATCH_SILENCE = 90  # an idle watch gets no bookmarks, and so looks like a dead connection
_EVENT_LIMIT = 64 * 1024 * 1024


class Client:
    """Every method raises ApiError. Patches are strategic merges."""

    def __init__(
        self,
        server: str,
        credentials: Broadcast[Credentials],
        unauthorized: Notifier,
        tasks: TaskGroup,
        max_in_flight: int,
        deadline: float,
    ) -> None:
        """`unauthorized` is notified of each 401, so that the credentials can be reloaded."""
        self._server = server
        self._credentials = credentials
        self._unauthorized = unauthorized
        self._tasks = tasks
        self._slots = anyio.Semaphore(max_in_flight, fast_acquire=True)
        self._max_in_flight = max_in_flight
        self._deadline = deadline
        self._pool: Pool | None = None
        self._streams: set[aiohttp.ClientResponse] = set()
        self.on_timeout: Callable[[], None] = self.reconnect

    async def get(self, path: str, query: Mapping[str, object] | None = None) -> Object:
        return await self._request("GET", path, query=query)

    async def find(self, path: str) -> Object | None:
        """The object, or None if the server says that it does not exist."""
        try:
            return await self.get(path)
        except NotFound:
            return None

    async def create(self, path: str, body: Object) -> Object:
        return await self._request("POST", path, body=body)

    async def replace(self, path: str, body: Object) -> Object:
        return await self._request("PUT", path, body=body)

    async def patch(self, path: str, body: Object) -> Object:
        return await self._request("PATCH", path, body=body)

    async def delete(self, path: str, uid: str, grace: int = 0) -> None:
        """Delete only the object with this UID."""
        options = {"preconditions": {"uid": uid}, "gracePeriodSeconds": grace}
        await self._request("DELETE", path, body=options)

    async def is_allowed(self, attributes: Mapping[str, object]) -> bool:
        """Whether this identity has a permission, by a SelfSubjectAccessReview."""
        path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
        review = await self.create(path, {"spec": {"resourceAttributes": attributes}})
        return bool(review["status"]["allowed"])

    @property
    def in_flight(self) -> int:
        return self._max_in_flight - self._slots.value

    async def wait_for_turn(self) -> None:
        """Return once the requests that are waiting now have been sent."""
        async with self._slots:
            pass

    def server_ca(self) -> bytes:
        """The CA that we trust for the server, or nothing if that is left to the system."""
        return self._credentials.value.tls.ca

    @asynccontextmanager
    async def watch(
        self, path: str, query: Mapping[str, object]
    ) -> AsyncIterator[AsyncIterator[Object]]:
        """The events of one watch request. Reading them raises WatchBroken.

        They end normally after five to ten minutes, or sooner if the stream stays silent.
        """
        query = {**query, "watch": 1, "timeoutSeconds": random.randint(300, 600)}
        async with self.stream(path, query) as content:
            yield _events(content)

    @asynccontextmanager
    async def stream(
        self, path: str, query: Mapping[str, object]
    ) -> AsyncIterator[aiohttp.StreamReader]:
        """The body of a GET, as it arrives. Reading it raises aiohttp's errors."""
        response, _ = await self._exchange("WATCH", path, query, None)
        self._streams.add(response)
        try:
            yield response.content
        finally:
            self._streams.discard(response)
            response.close()

    @asynccontextmanager
    async def websocket(
        self, path: str, query: Sequence[tuple[str, str]], protocols: Sequence[str]
    ) -> AsyncIterator[aiohttp.ClientWebSocketResponse]:
        try:
            pool = self._current_pool()
            with anyio.fail_after(self._deadline):
                socket = await pool.pool_manager.ws_connect(
                    self._server + path,
                    params=query,
                    protocols=protocols,
                    headers=self._credentials.value.headers,
                    proxy=pool.proxy,
                )
        except (aiohttp.ClientError, OSError) as error:
            cause = f"HTTP {code}" if (code := getattr(error, "status", 0)) else explain(error)
            raise ApiError(code, f"{self._server} opens no stream: {cause}") from error
        try:
            yield socket
        finally:
            with anyio.move_on_after(0.1, shield=True):  # a close that is cut short aborts
                await socket.close()

    def reconnect(self) -> None:
        """Use new connections from now on. Requests in flight may finish; watches end."""
        if self._pool:
            self._tasks.start_soon(_close, self._pool, self._deadline)
            self._pool = None
        for response in self._streams:
            response.close()

    async def aclose(self) -> None:
        if self._pool:
            await _close(self._pool, 0)

    async def _request(
        self,
        verb: str,
        path: str,
        query: Mapping[str, object] | None = None,
        body: Object | None = None,
    ) -> Object:
        with traces.span(verb, {"http.request.method": verb, "url.path": path}):
            async with self._slots:
                _, content = await self._exchange(verb, path, query, body)
        try:
            return dict(from_json(content))
        except (ValueError, TypeError):
            raise ApiError(0, f"{self._server} does not answer like an API server") from None

    async def _exchange(
        self, verb: str, path: str, query: Mapping[str, object] | None, body: Object | None
    ) -> tuple[aiohttp.ClientResponse, bytes]:
        """Send, and again after a `Retry-After` or with renewed credentials, up to the deadline."""
        give_up = anyio.current_time() + self._deadline
        while True:
            seen = self._credentials.version
            response, content = await self._send(verb, path, query, body)
            if response.status < 300:
                return response, content
            remaining = give_up - anyio.current_time()
            pause = response.headers.get("Retry-After", "")
            if response.status == 401 and await self._renewed(seen, min(remaining, _RELOAD_WAIT)):
                continue
            if pause.isdecimal() and remaining > 0:
                await anyio.sleep(min(max(int(pause), 0.1), remaining))
                if int(pause) < remaining:
                    continue
            raise error_from_response(response.status, content)

    async def _renewed(self, seen: int, timeout: float) -> bool:
        self._unauthorized.notify()
        with suppress(TimeoutError):
            await self._credentials.wait(seen, timeout=timeout)
            return True
        return False

    async def _send(
        self, verb: str, path: str, query: Mapping[str, object] | None, body: Object | None
    ) -> tuple[aiohttp.ClientResponse, bytes]:
        await leader_deadline.confirm()
        headers = {"User-Agent": _USER_AGENT, **self._credentials.value.headers}
        if verb == "PATCH":
            headers["Content-Type"] = "application/strategic-merge-patch+json"
        pool = None
        try:
            pool = self._current_pool()
            async with asyncio.timeout(self._deadline):
                response = await pool.request(
                    "GET" if verb == "WATCH" else verb,
                    self._server + path,
                    query_params=query,
                    headers=headers,
                    body=body,
                    _preload_content=False,  # or else the library logs bodies, Secrets included
                )
                streaming = verb == "WATCH" and response.status < 300
                content = b"" if streaming else await response.read()
        except (aiohttp.ClientError, OSError) as error:
            API_REQUESTS.labels(verb, "error").inc()
            if not isinstance(error, TimeoutError):
                raise ApiError(0, f"cannot reach {self._server}: {explain(error)}") from error
            if pool is self._pool:  # its other connections are likely dead too
                self.on_timeout()
            raise ApiError(0, f"no answer from {self._server} in {self._deadline:g}s") from error
        API_REQUESTS.labels(verb, response.status).inc()
        return response, content

    def _current_pool(self) -> Pool:
        if self._pool is None:
            self._pool = Pool(self._credentials.value.tls, self._credentials.value.proxy)
        return self._pool


async def _close(pool: Pool, delay: float) -> None:
    try:
        await anyio.sleep(delay)
    finally:
        with anyio.CancelScope(shield=True):
            await pool.close()


async def _events(content: aiohttp.StreamReader) -> AsyncIterator[Object]:
    """Split the stream ourselves: an escaped pod can be longer than aiohttp's longest line."""
    pending = bytearray()
    while True:
        chunk = b""
        try:
            with anyio.move_on_after(_WATCH_SILENCE):
                chunk = await content.readany()
        except (aiohttp.ClientError, OSError) as error:
            raise WatchBroken(0, f"the watch broke off: {explain(error)}") from error
        if not chunk:
            return
        pending += chunk
        if b"\n" in chunk:
            *lines, pending = pending.split(b"\n")
            for line in lines:
                yield from_json(line)
        elif len(pending) > _EVENT_LIMIT:
            raise ApiError(0, "a watch event is larger than 64 MiB")
