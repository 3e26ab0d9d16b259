"""Requests to the API server over one pool of connections, each with a deadline.

A request that is refused with a `Retry-After` waits here and is sent again. A patient client also
waits out the last refusal before it raises, so no caller's retry loop needs to know the header. The
request keeps its slot meanwhile, so that an overloaded server does not get others in its place.

A request passes through three methods. `_request` takes a slot and parses the answer, `_exchange`
sends again for as long as that makes sense, and `_send` makes one attempt. A watch enters at
`_exchange`, and so holds no slot. `connection.py` makes the clients.
"""

import asyncio
import random
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from http import HTTPStatus
from importlib.metadata import version
from urllib.parse import quote

import aiohttp
import anyio
from anyio.abc import TaskGroup
from pydantic_core import from_json

from vknode.concurrency import leader_deadline
from vknode.concurrency.broadcast import Broadcast, Notifier
from vknode.errors import explain
from vknode.kube.credentials import Credentials
from vknode.kube.errors import NO_STATUS, ApiError, NotFound, WatchBroken, error_from_response
from vknode.kube.objects import Object
from vknode.kube.pool import Pool
from vknode.system import clock
from vknode.telemetry import traces
from vknode.telemetry.failures import Throttled
from vknode.telemetry.metrics import API_REQUESTS

LONGEST_RETRY_AFTER = 300
"""A server can make us wait at most this many seconds. Kubernetes' own flow control asks 32."""
_SHORTEST_RETRY_AFTER = 0.1
_USER_AGENT = f"vknode/{version('vknode')}"
_RELOAD_WAIT = 2  # for new credentials, after a 401
_CLOSE_WAIT = 0.1
_FIRST_FAILING_STATUS = 300
_WATCH_LIFETIMES = (300, 600)  # a range, so that watches do not all end together
_WATCH_SILENCE = 90  # an idle watch gets no bookmarks, and so looks like a dead connection
_EVENT_LIMIT = 64 * 1024 * 1024


class Client:
    """A client sends requests to paths of one API server. A request that fails raises ApiError."""

    def __init__(
        self,
        server: str,
        credentials: Broadcast[Credentials],
        unauthorized: Notifier,
        tasks: TaskGroup,
        max_in_flight: int,
        deadline: float,
        *,
        patient: bool,
        on_timeout: Callable[[], None] | None = None,
    ) -> None:
        """Prepare a client, which connects at its first request.

        It notifies `unauthorized` of each 401, so that the credentials can be reloaded. It closes
        the pools that it has replaced in `tasks`.

        A `patient` client waits for a `Retry-After` beyond its deadline. Any other raises at the
        deadline, for callers to whom a late answer is of no use.

        When a request gets no answer, `on_timeout` is called, or else the client reconnects.
        """
        self._server = server
        self._credentials = credentials
        self._unauthorized = unauthorized
        self._tasks = tasks
        self._slots = anyio.Semaphore(max_in_flight, fast_acquire=True)
        self._max_in_flight = max_in_flight
        self._latest_wait_for_slot = 0.0
        self._deadline = deadline
        self._patient = patient
        self._log = Throttled()
        self._pool: Pool | None = None
        self._streams: set[aiohttp.ClientResponse] = set()
        self._on_timeout = on_timeout or self.reconnect

    async def get(self, path: str, query: Mapping[str, object] | None = None) -> Object:
        return await self._request("GET", path, query=query)

    async def find(self, path: str) -> Object | None:
        """Return the object at a path, or None if the server says that it does not exist."""
        try:
            return await self.get(path)
        except NotFound:
            return None

    async def find_by_name(self, collection: str, name: str) -> Object | None:
        """Return the object of a name that a user wrote, or None if there is none.

        The API server hardly checks such a name, so it must not be able to lead to another path.
        """
        if not name.strip("."):  # "", "." and ".." would mean the collection, or its parent
            return None
        return await self.find(f"{collection}/{quote(name, safe='')}")

    async def create(self, path: str, body: Object) -> Object:
        return await self._request("POST", path, body=body)

    async def replace(self, path: str, body: Object) -> Object:
        return await self._request("PUT", path, body=body)

    async def patch(self, path: str, body: Object) -> Object:
        """Apply a strategic merge patch, and return the object as it then is."""
        return await self._request("PATCH", path, body=body)

    async def delete(self, path: str, uid: str, grace: int = 0) -> None:
        """Delete the object at a path, but only if it has this UID."""
        options = {"preconditions": {"uid": uid}, "gracePeriodSeconds": grace}
        await self._request("DELETE", path, body=options)

    async def is_allowed(self, attributes: Mapping[str, object]) -> bool:
        """Ask whether the client's identity has a permission, by a SelfSubjectAccessReview."""
        path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
        review = await self.create(path, {"spec": {"resourceAttributes": attributes}})
        return bool(review["status"]["allowed"])

    @property
    def in_flight(self) -> int:
        """Count the requests that hold a slot. Watches and streams hold none."""
        return self._max_in_flight - self._slots.value

    @property
    def is_behind(self) -> bool:
        """Say whether requests now wait for a slot for over a quarter of their deadline."""
        return not self._slots.value and self._latest_wait_for_slot > self._deadline / 4

    async def wait_for_turn(self) -> None:
        """Return once the requests that are waiting now have been sent."""
        async with self._slots:
            pass

    def server_ca(self) -> bytes:
        """Return the CA that we trust for the server, or no bytes if that is left to the system."""
        return self._credentials.value.tls.ca

    @asynccontextmanager
    async def watch(
        self, path: str, query: Mapping[str, object]
    ) -> AsyncIterator[AsyncIterator[Object]]:
        """Open a watch, and yield its events. Reading them can raise WatchBroken.

        The events end normally after five to ten minutes, or sooner if the stream stays silent.
        """
        lifetime = random.randint(*_WATCH_LIFETIMES)
        query = {**query, "watch": 1, "timeoutSeconds": lifetime}
        async with self.stream(path, query) as content:
            yield _events(content)

    @asynccontextmanager
    async def stream(
        self, path: str, query: Mapping[str, object]
    ) -> AsyncIterator[aiohttp.StreamReader]:
        """Send a GET, and yield its body as it arrives. Reading that can raise aiohttp's errors."""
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
        """Open a WebSocket with one of `protocols`, as for an exec. This is tried only once."""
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
            code = getattr(error, "status", NO_STATUS)
            cause = explain(error) if code == NO_STATUS else f"HTTP {code}"
            raise ApiError(code, f"{self._server} opens no stream: {cause}") from error
        try:
            yield socket
        finally:
            with anyio.move_on_after(_CLOSE_WAIT, shield=True):  # a close that is cut short aborts
                await socket.close()

    def reconnect(self) -> None:
        """Use new connections from now on. Requests in flight may finish; watches end."""
        if self._pool:
            self._tasks.start_soon(_close_later, self._pool, self._deadline)
            self._pool = None
        for response in self._streams:
            response.close()

    async def aclose(self) -> None:
        if self._pool:
            await _close_later(self._pool, delay=0)

    async def _request(
        self,
        verb: str,
        path: str,
        query: Mapping[str, object] | None = None,
        body: Object | None = None,
    ) -> Object:
        """Make a request in one of the client's slots, and return the object that it answers."""
        with traces.span(verb, {"http.request.method": verb, "url.path": path}):
            asked_at = clock.monotonic()
            async with self._slots:
                self._latest_wait_for_slot = clock.monotonic() - asked_at
                _, content = await self._exchange(verb, path, query, body)
        try:
            return dict(from_json(content))
        except (ValueError, TypeError):
            message = f"{self._server} does not answer like an API server"
            raise ApiError(NO_STATUS, message) from None

    async def _exchange(
        self, verb: str, path: str, query: Mapping[str, object] | None, body: Object | None
    ) -> tuple[aiohttp.ClientResponse, bytes]:
        """Send a request until it succeeds, and return the response with its body.

        Until the deadline, it is sent again after a `Retry-After` or with renewed credentials.
        """
        give_up_at = clock.monotonic() + self._deadline
        while True:
            credentials_version = self._credentials.version
            response, content = await self._send(verb, path, query, body)
            if response.status < _FIRST_FAILING_STATUS:
                return response, content
            remaining = give_up_at - clock.monotonic()
            if response.status == HTTPStatus.UNAUTHORIZED:
                timeout = min(remaining, _RELOAD_WAIT)
                if await self._renew_credentials(credentials_version, timeout):
                    continue
            if await self._wait_as_told(response, remaining):
                continue
            raise error_from_response(response.status, content)

    async def _wait_as_told(self, response: aiohttp.ClientResponse, remaining: float) -> bool:
        """Wait for the answer's `Retry-After`, and return whether to send the request again."""
        header = response.headers.get("Retry-After", "").strip()
        if not header.isdecimal():
            return False
        pause = min(max(float(header), _SHORTEST_RETRY_AFTER), LONGEST_RETRY_AFTER)
        if not self._patient:
            until_deadline = max(remaining, 0)
            await anyio.sleep(min(pause, until_deadline))
            return pause < remaining
        if pause > self._deadline:
            self._log.warning("api.told_to_wait", code=response.status, seconds=pause)
        await anyio.sleep(pause)
        return remaining > 0

    async def _renew_credentials(self, refused_version: int, timeout: float) -> bool:
        """Ask for newer credentials than those refused, and return whether they came in time."""
        self._unauthorized.notify()
        with suppress(TimeoutError):
            await self._credentials.wait(refused_version, timeout=timeout)
            return True
        return False

    async def _send(
        self, verb: str, path: str, query: Mapping[str, object] | None, body: Object | None
    ) -> tuple[aiohttp.ClientResponse, bytes]:
        """Send a request once, and return the response with its body, whatever its status.

        The verb WATCH is a GET whose body is left unread if it succeeds.
        """
        await leader_deadline.confirm()
        is_watch = verb == "WATCH"
        method = "GET" if is_watch else verb
        headers = {"User-Agent": _USER_AGENT, **self._credentials.value.headers}
        if verb == "PATCH":
            headers["Content-Type"] = "application/strategic-merge-patch+json"
        pool = None
        try:
            pool = self._current_pool()
            async with asyncio.timeout(self._deadline):
                response = await pool.request(
                    method,
                    self._server + path,
                    query_params=query,
                    headers=headers,
                    body=body,
                    _preload_content=False,  # or else the library logs bodies, Secrets included
                )
                if is_watch and response.status < _FIRST_FAILING_STATUS:
                    content = b""
                else:
                    content = await response.read()
        except (aiohttp.ClientError, OSError) as error:
            API_REQUESTS.labels(verb, "error").inc()
            if not isinstance(error, TimeoutError):
                message = f"cannot reach {self._server}: {explain(error)}"
                raise ApiError(NO_STATUS, message) from error
            if pool is self._pool:  # its other connections are likely dead too
                self._on_timeout()
            message = f"no answer from {self._server} in {self._deadline:g}s"
            raise ApiError(NO_STATUS, message) from error
        API_REQUESTS.labels(verb, response.status).inc()
        return response, content

    def _current_pool(self) -> Pool:
        if self._pool is None:
            credentials = self._credentials.value
            self._pool = Pool(credentials.tls, credentials.proxy)
        return self._pool


async def _close_later(pool: Pool, delay: float) -> None:
    """Close a pool after `delay` seconds, or as soon as this is cancelled."""
    try:
        await anyio.sleep(delay)
    finally:
        with anyio.CancelScope(shield=True):
            await pool.close()


async def _events(content: aiohttp.StreamReader) -> AsyncIterator[Object]:
    """Yield the event on each line of a watch's body, until that ends or stays silent.

    aiohttp could split the lines, but an escaped pod can be longer than its longest line.
    """
    pending = bytearray()
    while True:
        try:
            async with asyncio.timeout(_WATCH_SILENCE) as silence:
                chunk = await content.readany()
        except (aiohttp.ClientError, OSError) as error:
            if silence.expired():
                return
            raise WatchBroken(NO_STATUS, f"the watch broke off: {explain(error)}") from error
        if not chunk:
            return
        pending += chunk
        if b"\n" in chunk:
            *lines, pending = pending.split(b"\n")
            for line in lines:
                yield from_json(line)
        elif len(pending) > _EVENT_LIMIT:
            raise ApiError(NO_STATUS, "a watch event is larger than 64 MiB")
