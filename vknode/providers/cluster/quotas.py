"""The ResourceQuotas of the node's namespaces in the remote cluster. Reading them is optional."""

from collections.abc import Callable, Iterable
from contextlib import suppress

import anyio

from vknode import Broadcast, Context
from vknode.concurrency.broadcast import Changes, Notifier
from vknode.concurrency.supervise import supervise
from vknode.kube.connection import Connection
from vknode.kube.errors import ApiError
from vknode.kube.informer import Informer
from vknode.kube.objects import Object, full_name_of, name_of
from vknode.providers.cluster.namespaces import NAMESPACES, Namespaces

_FIRST_READ_TIMEOUT = 5
_RECHECK_INTERVAL = 30


class Quotas:
    def __init__(
        self,
        connection: Connection,
        context: Context,
        namespaces: Namespaces,
        changed: Callable[[], None],
    ) -> None:
        self._client = connection.requests
        self._log = context.log
        self._namespaces = namespaces
        self._changed = changed
        self._informer = Informer(
            connection.watches,
            "/api/v1/resourcequotas",
            {},
            self._quota_changed,
            full_name_of,
            lambda quota: namespaces.could_be_ours(_namespace_of(quota)),
        )
        self._names: set[str] = set()
        self._new_quota = Notifier()
        self._ours: set[str] = set()
        self._read = Broadcast(False)

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(supervise, "remote watch", self._informer.run)
            await self._follow_namespaces()

    async def wait_read(self) -> None:
        """Wait briefly for the first read, so that the node does not begin by offering too much."""
        with anyio.move_on_after(_FIRST_READ_TIMEOUT):
            await self._read.wait(0)
        self._read.set(True)

    def by_namespace(self, in_use: Iterable[str]) -> dict[str, list[Object]]:
        """For each namespace of ours that is known. `in_use` are those that hold our pods."""
        found: dict[str, list[Object]] = {name: [] for name in (*self._ours, *in_use)}
        for quota in self._informer.objects.values():
            if (name := _namespace_of(quota)) in found:
                found[name].append(quota)
        return found

    def _quota_changed(self, name: str, quota: Object | None) -> None:
        if quota and name not in self._names:
            self._new_quota.notify()
        (self._names.add if quota else self._names.discard)(name)
        self._changed()

    async def _follow_namespaces(self) -> None:
        informer = self._informer
        changes, denied = Changes(self._new_quota, informer.synced, informer.denial), False
        while True:
            if informer.synced.value:
                with suppress(ApiError):  # the last answer stands
                    self._ours = await self._find_ours()
                    self._changed()
                self._read.set(True)
            elif informer.denial.value and not denied:
                denied = True
                hint = "to follow them, grant list and watch on resourcequotas there"
                self._log.info("remote.quotas_ignored", hint=hint)
                self._read.set(True)
            await changes.wait(_RECHECK_INTERVAL)

    async def _find_ours(self) -> set[str]:
        """All of them if namespaces may be listed, and otherwise those that have a quota."""
        if not (limited := set(map(_namespace_of, self._informer.objects.values()))):
            return set()
        try:
            query = {"labelSelector": "=".join(self._namespaces.label)}
            found = (await self._client.get(NAMESPACES, query))["items"]
        except ApiError as error:
            if error.code != 403:
                raise
            found = [await self._client.find(f"{NAMESPACES}/{name}") for name in limited]
        return {name_of(ns) for ns in found if ns and self._namespaces.owns(ns)}


def _namespace_of(quota: Object) -> str:
    return str(quota["metadata"]["namespace"])
