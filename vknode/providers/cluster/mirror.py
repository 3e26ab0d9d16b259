"""Keeping copies of objects in the remote cluster, for as long as a pod there uses them.

Only objects with our label are seen, changed or deleted. A name that another object has taken is
a problem to report.

The pods of a namespace share each copy, which has the keys that any of them reads and no other.

A user of a copy is the key of a run. Two sources say what it uses. The watch of remote pods tells
which copies must not be deleted (`use`). The provider, once it has resolved the local pod, also
tells what they must hold (`set_desired`). After a restart of the agent only the first is known for
a while, and a copy is then left as it is. Each change queues the copy, and `_reconcile` makes one
write at a time until it is in sync.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from http import HTTPStatus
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
from vknode.providers.cluster.kinds import KINDS, DataByKey, Kind
from vknode.providers.cluster.records import OwnerLabel, has_label, labels_with, selector_of

_WORKERS = 8
_MIRROR_TIMEOUT = 10


class Copy(NamedTuple):
    """This names the copy of a ConfigMap or a Secret in the remote cluster."""

    kind: Kind
    namespace: str
    name: str

    @property
    def collection_path(self) -> str:
        return f"/api/v1/namespaces/{self.namespace}/{self.kind.plural}"

    @property
    def path(self) -> str:
        return f"{self.collection_path}/{quote(self.name, safe='')}"


class Need(NamedTuple):
    """This is what one run asks of a copy."""

    data: DataByKey | None
    """This is all that the original holds, or None if it does not exist, and nor must the copy."""
    keys: frozenset[str]
    """These are the keys that the run reads."""


class Mirror:
    """The mirror creates, updates and deletes the copies that the node's remote pods read."""

    def __init__(
        self,
        connection: Connection,
        label: OwnerLabel,
        ready: Callable[[], bool],
        record_warning: Callable[[str, str], None],
    ) -> None:
        """Nothing is written until `ready` is true. `record_warning` gets a key and a message."""
        self._client = connection.requests
        self._label = label
        self._ready = ready
        self._record_warning = record_warning
        self._controller = Controller[Copy](_WORKERS)
        self._used: dict[str, set[Copy]] = {}  # by user
        self._users: defaultdict[Copy, set[str]] = defaultdict(set)
        self._originals: dict[Copy, DataByKey | None] = {}  # once a user has said
        self._keys: dict[str, dict[Copy, frozenset[str]]] = {}  # by user, once it has said
        self._problems: dict[Copy, str] = {}
        self._deleted: dict[Copy, str] = {}  # UIDs that the cache has yet to drop
        self._progress = Notifier()
        selector = {"labelSelector": selector_of(label)}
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
        else:
            self._keys.pop(user, None)
        for copy in copies - before:
            self._users[copy].add(user)
        for copy in before - copies:
            self._users[copy].discard(user)
            if not self._users[copy]:
                del self._users[copy]
                self._originals.pop(copy, None)
                self._problems.pop(copy, None)
            self._controller.queue.add(copy)

    def set_desired(self, user: str, needs: Mapping[Copy, Need]) -> None:
        """Record which copies a run uses, and what it needs each of them to hold."""
        self.use(user, set(needs))
        self._keys[user] = {copy: need.keys for copy, need in needs.items()}
        for copy, need in needs.items():
            self._originals[copy] = need.data
            self._problems.pop(copy, None)
            self._controller.queue.add(copy)

    async def wait_mirrored(self, user: str) -> None:
        """Wait until a run's copies are in sync. Raises RetryLater or ApiError."""
        used = self._used.get(user, ())
        absent = [copy for copy in used if self._originals.get(copy) is None]
        for copy in absent:
            await self._check_ours(copy)  # or an optional reference could read a foreign object
        progress = Changes(self._progress)
        with anyio.move_on_after(_MIRROR_TIMEOUT):
            while pending := self._pending(user):
                for copy in pending:
                    if copy in self._problems:
                        raise RetryLater(self._problems[copy], reason="MirrorFailed")
                await progress.wait()
            return
        raise RetryLater("its ConfigMaps and Secrets are not there yet", reason="MirrorFailed")

    def _pending(self, user: str) -> list[Copy]:
        """Return the copies of a run that are not yet in sync."""
        return [copy for copy in self._used.get(user, ()) if not self._in_sync(copy)]

    def _changed(self, kind: Kind, full_name: str, obj: Object | None) -> None:
        namespace, name = full_name.split("/")
        copy = Copy(kind, namespace, name)
        if not obj or uid_of(obj) != self._deleted.get(copy):
            self._deleted.pop(copy, None)
        self._controller.queue.add(copy)

    def _current(self, copy: Copy) -> Object | None:
        """Return a copy as the cache has it, or None if it is not there or we have deleted it."""
        cached = self.informers[copy.kind].objects.get(f"{copy.namespace}/{copy.name}")
        if cached and uid_of(cached) == self._deleted.get(copy):
            return None
        return cached

    async def _check_ours(self, copy: Copy) -> Object | None:
        """Get the object that has a copy's name, if any does. Raise ApiError if it is not ours."""
        found = await self._client.find(copy.path)
        if found and not has_label(found, self._label):
            message = f"{copy.kind.plural}/{copy.name} in {copy.namespace} is not ours"
            raise ApiError(HTTPStatus.CONFLICT.value, message)
        return found

    def _body(self, copy: Copy) -> Object | None:
        """Return the fields that the copy should have, or None if it should not exist."""
        original = self._originals.get(copy)
        if original is None:
            return None
        keys = self._keys_read(copy)
        return copy.kind.body({key: value for key, value in original.items() if key in keys})

    def _keys_read(self, copy: Copy) -> set[str]:
        """Return the keys that any user of a copy reads."""
        keys: set[str] = set()
        for user in self._users.get(copy, ()):
            if user in self._keys:
                keys.update(self._keys[user].get(copy, ()))
            else:  # an earlier agent started it, and it may read any key that is there
                current = self._current(copy) or {}
                keys.update(current.get("data", ()), current.get("binaryData", ()))
        return keys

    def _in_sync(self, copy: Copy) -> bool:
        if copy in self._users and copy not in self._originals:
            return True  # its desired data has not been set since the agent restarted
        current = self._current(copy)
        body = self._body(copy)
        if body is None:
            return current is None
        if current is None:
            return False
        return all(current.get(field) == value for field, value in body.items())

    async def _reconcile(self, copy: Copy) -> Outcome:
        if not self._ready():
            return Result.NOT_SYNCED
        try:
            if not self._in_sync(copy):
                await self._write(copy)
        except ApiError as error:
            if not error.code:  # the remote gave no answer, which the ping reports
                return Result.NOT_SYNCED
            self._report(copy, f"cannot mirror {copy.kind.plural}/{copy.name}: {error}")
            return Result.ERROR
        else:
            self._problems.pop(copy, None)
            return Result.DONE
        finally:
            self._progress.notify()

    def _report(self, copy: Copy, problem: str) -> None:
        """Keep a copy's problem for `wait_mirrored`, and warn its users if the problem is new."""
        if self._problems.get(copy) != problem:
            for user in self._users.get(copy, ()):
                self._record_warning(user, problem)
        self._problems[copy] = problem

    async def _write(self, copy: Copy) -> None:
        """Bring a copy one step nearer to what it should be.

        One that cannot be updated is deleted. The watch then queues it again, and it is created.
        """
        current = self._current(copy)
        body = self._body(copy)
        if current and body:
            with suppress(Invalid):  # its type differs, or someone has made it immutable
                replaced = await self._client.replace(copy.path, current | body)
                self.informers[copy.kind].wrote(replaced)
                return
        if current:
            await self._delete(copy, uid_of(current))
        elif body:
            created = await self._create(copy, body)
            self.informers[copy.kind].wrote(created)

    async def _delete(self, copy: Copy, uid: str) -> None:
        self._deleted[copy] = uid
        try:
            await self._client.delete(copy.path, uid)
        except ApiError:
            self._deleted.pop(copy, None)
            raise

    async def _create(self, copy: Copy, body: Object) -> Object:
        """Create a copy and return it. If the cache has only missed it, return the one there is."""
        metadata = {"name": copy.name, "labels": labels_with(self._label)}
        try:
            return await self._client.create(copy.collection_path, {"metadata": metadata, **body})
        except Conflict:
            ours = await self._check_ours(copy)
            if not ours:
                raise
            return ours
