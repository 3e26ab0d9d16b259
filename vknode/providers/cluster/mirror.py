"""Keeping copies of objects in the remote cluster, for as long as a pod there uses them.

Only objects with our label are seen, changed or deleted. A name that another object has taken is
a problem to report.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import NamedTuple
from urllib.parse import quote

import anyio

from vknode import RetryLater
from vknode.concurrency.broadcast import Changes, Notifier
from vknode.concurrency.controller import Controller, Outcome, Result
from vknode.kube.connection import Connection
from vknode.kube.errors import ApiError, Conflict, Invalid
from vknode.kube.informer import Informer
from vknode.kube.objects import Object, full_name_of, uid_of
from vknode.providers.cluster.kinds import KINDS, Data, Kind

_WORKERS = 8
_MIRROR_TIMEOUT = 10


class Copy(NamedTuple):
    kind: Kind
    namespace: str
    name: str

    @property
    def path(self) -> str:
        return f"/api/v1/namespaces/{self.namespace}/{self.kind.plural}/{quote(self.name, safe='')}"


class Mirror:
    def __init__(
        self,
        connection: Connection,
        label: tuple[str, str],
        ready: Callable[[], bool],
        record_warning: Callable[[str, str], None],
    ) -> None:
        """Nothing is done until `ready`. `record_warning` gets a run's key and a message."""
        self._client = connection.requests
        self._label = label
        self._ready = ready
        self._record_warning = record_warning
        self._controller = Controller[Copy](_WORKERS)
        self._used: dict[str, set[Copy]] = {}
        self._users: defaultdict[Copy, set[str]] = defaultdict(set)
        self._bodies: dict[Copy, Object | None] = {}
        self._problems: dict[Copy, str] = {}
        self._deleted: dict[Copy, str] = {}  # UIDs that the cache has yet to drop
        self._progress = Notifier()
        selector = {"labelSelector": "=".join(label)}
        self.informers = {
            kind: Informer(
                connection.watches,
                f"/api/v1/{kind.plural}",
                selector,
                partial(self._changed, kind),
                full_name_of,
            )
            for kind in KINDS
        }

    async def run(self) -> None:
        await self._controller.run(self._reconcile)

    def use(self, user: str, copies: set[Copy]) -> None:
        """Record which copies a run uses, so that they are not deleted."""
        before = self._used.pop(user, set())
        if copies:
            self._used[user] = copies
        for copy in copies - before:
            self._users[copy].add(user)
        for copy in before - copies:
            self._users[copy].discard(user)
            if not self._users[copy]:
                del self._users[copy]
                self._bodies.pop(copy, None)
                self._controller.queue.add(copy)

    def set_desired(self, user: str, contents: Mapping[Copy, Data | None]) -> None:
        """Like `use`, with each copy's desired data. None means that it must not exist."""
        self.use(user, set(contents))
        for copy, data in contents.items():
            self._bodies[copy] = None if data is None else copy.kind.body(data)
            self._problems.pop(copy, None)
            self._controller.queue.add(copy)

    async def wait_mirrored(self, user: str) -> None:
        """Wait until a run's copies are in sync. Raises RetryLater or ApiError."""
        for copy in [used for used in self._used.get(user, ()) if not self._bodies.get(used)]:
            await self._check_ours(copy)  # or an optional reference could read a foreign object
        progress = Changes(self._progress)
        with anyio.move_on_after(_MIRROR_TIMEOUT):
            while pending := [c for c in self._used.get(user, ()) if not self._in_sync(c)]:
                for copy in self._problems.keys() & pending:
                    raise RetryLater(self._problems[copy], reason="MirrorFailed")
                await progress.wait()
            return
        raise RetryLater("its ConfigMaps and Secrets are not there yet", reason="MirrorFailed")

    def _changed(self, kind: Kind, full_name: str, obj: Object | None) -> None:
        copy = Copy(kind, *full_name.split("/"))
        if not obj or uid_of(obj) != self._deleted.get(copy):
            self._deleted.pop(copy, None)
        self._controller.queue.add(copy)

    def _current(self, copy: Copy) -> Object | None:
        current = self.informers[copy.kind].objects.get(f"{copy.namespace}/{copy.name}")
        return None if current and uid_of(current) == self._deleted.get(copy) else current

    async def _check_ours(self, copy: Copy) -> Object | None:
        found = await self._client.find(copy.path)
        if found and self._label not in found["metadata"].get("labels", {}).items():
            raise ApiError(409, f"{copy.kind.plural}/{copy.name} in {copy.namespace} is not ours")
        return found

    def _in_sync(self, copy: Copy) -> bool:
        if copy in self._users and copy not in self._bodies:
            return True  # its desired data has not been set since the agent restarted
        current, body = self._current(copy), self._bodies.get(copy)
        if current is None or body is None:
            return current is body
        return all(current.get(field) == value for field, value in body.items())

    async def _reconcile(self, copy: Copy) -> Outcome:
        if not self._ready():
            return Result.NOT_SYNCED
        try:
            if not self._in_sync(copy):
                await self._write(copy)
        except ApiError as error:
            if not error.code:
                return Result.NOT_SYNCED
            problem = f"cannot mirror {copy.kind.plural}/{copy.name}: {error}"
            for user in self._users.get(copy, ()) if self._problems.get(copy) != problem else ():
                self._record_warning(user, problem)
            self._problems[copy] = problem
            return Result.ERROR
        else:
            self._problems.pop(copy, None)
            return Result.DONE
        finally:
            self._progress.notify()

    async def _write(self, copy: Copy) -> None:
        current, body, informer = (
            self._current(copy),
            self._bodies.get(copy),
            self.informers[copy.kind],
        )
        if current and body:
            with suppress(Invalid):  # its type differs, or someone has made it immutable
                return informer.wrote(await self._client.replace(copy.path, current | body))
        if current:
            self._deleted[copy] = uid_of(current)
            try:
                await self._client.delete(copy.path, uid_of(current))
            except ApiError:
                self._deleted.pop(copy, None)
                raise
        elif body:
            new = {"metadata": {"name": copy.name, "labels": dict([self._label])}, **body}
            try:
                informer.wrote(await self._client.create(copy.path.rpartition("/")[0], new))
            except Conflict:
                if not (ours := await self._check_ours(copy)):
                    raise
                informer.wrote(ours)
