"""A local copy of a collection, kept current by a list and then a watch.

A failure never empties the cache: an object leaves only when the server says that it is gone.

Resource versions go back when etcd is restored, and the server accepts a watch from a version in
its future without an error. So a watch that broke resumes only if the server has reached its
version, and every other failure leads to a new list, which replaces the cache whatever its age.
"""

from collections.abc import Callable, Mapping

import anyio

from vknode.concurrency.backoff import Backoff
from vknode.concurrency.broadcast import Broadcast
from vknode.kube.client import Client
from vknode.kube.errors import ApiError, WatchBroken
from vknode.kube.objects import Object, name_of
from vknode.telemetry.failures import FailureLog

_PAGE = 500
_LEAST_WATCH_INTERVAL = 1


class Informer:
    def __init__(
        self,
        client: Client,
        path: str,
        selector: Mapping[str, str],
        changed: Callable[[str, Object | None], None],
        key: Callable[[Object], str] = name_of,
        keep: Callable[[Object], bool] = bool,
    ) -> None:
        """`changed` gets each key with its new object, or None. It must not block or mutate.

        `keep` narrows what the selector cannot. Its answer for one object must never change.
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
        self.denial = Broadcast("")
        """The message of the latest 401 or 403 that came before the first list."""
        self.failures = FailureLog("watch", path=path)

    async def wait_synced(self) -> None:
        await self.synced.wait(0)

    def wrote(self, obj: Object) -> None:
        """Store the object that a write returned, so that it is used before the watch brings it."""
        if _version_of(obj) > self._version:
            self._apply(obj, deleted=False)

    async def run(self) -> None:
        backoff, must_list, broken = Backoff(0.2, 5), True, False
        while True:
            started = anyio.current_time()
            try:
                if must_list or (broken and await self._server_version() < self._version):
                    await self._list()
                must_list, broken, version = False, False, self._version
                await self._watch(backoff)
                if self._version == version:  # else we may have been dropped for falling behind
                    await anyio.sleep_until(started + _LEAST_WATCH_INTERVAL)
            except ApiError as error:
                broken = isinstance(error, WatchBroken)
                must_list = not broken
                if error.code in (401, 403) and not self.synced.value:
                    self.denial.set(str(error))
                if error.code != 410:
                    self.failures.failed(str(error))
                await anyio.sleep(backoff.delay())

    async def _server_version(self) -> int:
        return _version_of(await self._client.get(self._path, {**self._selector, "limit": 1}))

    async def _list(self) -> None:
        found: dict[str, Object] = {}
        query = {**self._selector, "limit": _PAGE}
        while True:
            page = await self._client.get(self._path, query)
            kept = filter(self._keep, page["items"] or ())
            found |= {self._key(obj): _trimmed(obj) for obj in kept}
            if not (token := page["metadata"].get("continue")):
                break
            query["continue"] = token
        old, self.objects, self._version = self.objects, found, _version_of(page)
        for key in old | found:
            if old.get(key) != found.get(key):
                self._changed(key, found.get(key))
        self.synced.set(True)

    async def _watch(self, backoff: Backoff) -> None:
        query = {**self._selector, "resourceVersion": self._version, "allowWatchBookmarks": "true"}
        async with self._client.watch(self._path, query) as events:
            self.failures.succeeded()
            async for event in events:
                kind, obj = event["type"], event["object"]
                if kind == "ERROR":
                    raise ApiError(obj["code"], obj["message"])
                backoff.reset()
                self._version = _version_of(obj)
                if kind != "BOOKMARK" and self._keep(obj):
                    self._apply(obj, deleted=kind == "DELETED")

    def _apply(self, obj: Object, *, deleted: bool) -> None:
        key = self._key(obj)
        current = self.objects.get(key)
        if deleted:
            if current and _version_of(current) <= _version_of(obj):
                del self.objects[key]
                self._changed(key, None)
        elif not current or _version_of(current) < _version_of(obj):
            if current and "spec" in current and current["spec"] == obj.get("spec"):
                obj["spec"] = current["spec"]  # shared between versions, to save memory
            self.objects[key] = _trimmed(obj)
            self._changed(key, obj)


def _version_of(obj: Object) -> int:
    return int(obj["metadata"]["resourceVersion"])


def _trimmed(obj: Object) -> Object:
    """Drop managedFields to save memory, and the type fields, which list items do not have."""
    obj["metadata"].pop("managedFields", None)
    obj.pop("kind", None)
    obj.pop("apiVersion", None)
    return obj
