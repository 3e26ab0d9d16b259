"""A local copy of a collection, kept current by a list and then a watch.

A failure never empties the cache: an object leaves only when the server says that it is gone.

Resource versions go back when etcd is restored, and the server accepts a watch from a version in
its future without an error. So a watch that broke resumes only if the server has reached its
version. A 429 or a 401 comes from a server that is up and has not looked at the request, so the
same request is made again. Every other failure leads to a new list, which replaces the cache
whatever its age.

`Informer.run` is that state machine, and `_request_after` is its rule for failures.
"""

from collections.abc import Callable, Mapping
from enum import Enum, auto
from http import HTTPStatus

import anyio

from vknode.concurrency.backoff import Backoff
from vknode.concurrency.broadcast import Broadcast
from vknode.kube.client import LONGEST_RETRY_AFTER, Client
from vknode.kube.errors import ApiError, WatchBroken, WatchEnded
from vknode.kube.objects import Object, name_of
from vknode.telemetry.failures import FailureLog

_PAGE = 500
_LEAST_WATCH_INTERVAL = 1
_RETRY_DELAYS = (0.2, 5)  # the first and the longest
_TURNED_AWAY = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.UNAUTHORIZED)
_DENIED = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)


class _NextRequest(Enum):
    """This names the request with which an informer goes on."""

    LIST = auto()
    CHECK_VERSION = auto()
    WATCH = auto()


class Informer:
    """An informer keeps the objects at one path current while `run` runs. Never mutate them."""

    def __init__(
        self,
        client: Client,
        path: str,
        selector: Mapping[str, str],
        changed: Callable[[str, Object | None], None],
        key: Callable[[Object], str] = name_of,
        keep: Callable[[Object], bool] = bool,
    ) -> None:
        """Prepare to follow the objects at `path` that the query in `selector` picks.

        `changed` is called with each key and its new object, or with None once that is gone. It
        must not block or mutate. `keep` narrows what the selector cannot, and its answer for one
        object must never change.
        """
        self._client = client
        self._path = path
        self._selector = selector
        self._changed = changed
        self._key = key
        self._keep = keep
        self._version = 0  # the latest resourceVersion from a list or a watch
        self.objects: dict[str, Object] = {}
        self.synced = Broadcast(False)
        """This turns true with the first list, and stays so."""
        self.denial = Broadcast("")
        """This holds the message of the latest 401 or 403 that came before the first list."""
        self.failures = FailureLog("watch", path=path)

    @property
    def version(self) -> int:
        """Return the resource version up to which the cache is current."""
        return self._version

    async def wait_synced(self) -> None:
        """Return once the first list is in `objects`."""
        await self.synced.wait(seen=0)

    def wrote(self, obj: Object) -> None:
        """Store the object that a write returned, so that it is used before the watch brings it."""
        if _version_of(obj) > self._version:
            self._store(obj)

    def correct(self, outdated: Object, current: Object) -> None:
        """Replace a cached object with one that was read since, unless the watch has been quicker.

        The one that was read may have the lower version, if etcd has been restored.
        """
        key = self._key(outdated)
        cached = self.objects.get(key)
        is_still_cached = cached is not None and _version_of(cached) == _version_of(outdated)
        if is_still_cached and _version_of(current) != _version_of(outdated):
            self.objects[key] = _trimmed(current)
            self._changed(key, current)

    async def run(self) -> None:
        """Keep the cache current until cancelled. Failed requests are logged and tried again."""
        backoff = Backoff(*_RETRY_DELAYS)
        request = _NextRequest.LIST
        while True:
            started = anyio.current_time()
            try:
                if request is _NextRequest.CHECK_VERSION and await self._server_is_behind():
                    request = _NextRequest.LIST
                if request is _NextRequest.LIST:
                    await self._list()
                request = _NextRequest.WATCH
                version_before = self._version
                await self._watch(backoff)
                # A watch that ends with no news must not be reopened in a tight loop. One that had
                # news may have been dropped for falling behind, so it is reopened at once.
                if self._version == version_before:
                    await anyio.sleep_until(started + _LEAST_WATCH_INTERVAL)
            except ApiError as error:
                request = _request_after(error, request)
                self._report(error)
                await anyio.sleep(max(backoff.delay(), _wait_asked_by(error)))

    def _report(self, error: ApiError) -> None:
        if error.code in _DENIED and not self.synced.value:
            self.denial.set(str(error))
        if error.code != HTTPStatus.GONE:  # it is routine for a version to be too old
            self.failures.failed(str(error))

    async def _server_is_behind(self) -> bool:
        """Say whether the server's resource version is older than the one that we have seen."""
        page = await self._client.get(self._path, {**self._selector, "limit": 1})
        return _version_of(page) < self._version

    async def _list(self) -> None:
        """Read the whole collection, page by page, and then replace the cache with it."""
        found: dict[str, Object] = {}
        query = {**self._selector, "limit": _PAGE}
        while True:
            page = await self._client.get(self._path, query)
            for obj in page["items"] or ():
                if self._keep(obj):
                    key = self._key(obj)
                    found[key] = _trimmed(obj)
            token = page["metadata"].get("continue")
            if not token:
                break
            query["continue"] = token
        self._replace_cache(found, _version_of(page))

    def _replace_cache(self, found: dict[str, Object], version: int) -> None:
        """Take a list as the whole truth, and report how it differs from the cache."""
        old = self.objects
        self.objects = found
        self._version = version
        for key in old | found:
            if old.get(key) != found.get(key):
                self._changed(key, found.get(key))
        self.synced.set(True)

    async def _watch(self, backoff: Backoff) -> None:
        """Apply the events of one watch request, until the server ends it."""
        query = {**self._selector, "resourceVersion": self._version, "allowWatchBookmarks": "true"}
        async with self._client.watch(self._path, query) as events:
            self.failures.succeeded()
            async for event in events:
                event_type = event["type"]
                obj = event["object"]
                if event_type == "ERROR":
                    raise WatchEnded(obj)
                backoff.reset()
                self._version = _version_of(obj)
                if event_type == "BOOKMARK" or not self._keep(obj):
                    continue
                if event_type == "DELETED":
                    self._remove(obj)
                else:
                    self._store(obj)

    def _store(self, obj: Object) -> None:
        """Put an object in the cache, unless `wrote` has put that version or a newer one there."""
        key = self._key(obj)
        cached = self.objects.get(key)
        if cached:
            if _version_of(cached) >= _version_of(obj):
                return
            if "spec" in cached and cached["spec"] == obj.get("spec"):
                obj["spec"] = cached["spec"]  # shared between versions, to save memory
        self.objects[key] = _trimmed(obj)
        self._changed(key, obj)

    def _remove(self, obj: Object) -> None:
        """Take a deleted object out of the cache, unless a newer one has taken its key."""
        key = self._key(obj)
        cached = self.objects.get(key)
        if cached and _version_of(cached) <= _version_of(obj):
            del self.objects[key]
            self._changed(key, None)


def _request_after(error: ApiError, failed: _NextRequest) -> _NextRequest:
    """Choose the request that follows one which has failed with `error`."""
    if isinstance(error, WatchBroken):
        return _NextRequest.CHECK_VERSION
    if error.code in _TURNED_AWAY:
        return failed
    return _NextRequest.LIST


def _wait_asked_by(error: ApiError) -> float:
    """Return the wait that an ERROR event asks for. The client has waited for any header."""
    if isinstance(error, WatchEnded):
        return min(error.retry_after, LONGEST_RETRY_AFTER)
    return 0


def _version_of(obj: Object) -> int:
    return int(obj["metadata"]["resourceVersion"])


def _trimmed(obj: Object) -> Object:
    """Drop managedFields to save memory, and the type fields, which list items do not have."""
    obj["metadata"].pop("managedFields", None)
    obj.pop("kind", None)
    obj.pop("apiVersion", None)
    return obj
