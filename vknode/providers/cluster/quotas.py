"""The ResourceQuotas of the node's namespaces in the remote cluster. Reading them is optional.

A watch brings the quotas of every namespace whose name could be ours. Namespaces are not watched,
so which of them really are ours is asked when a new quota appears, and now and then. `capacity.py`
works out what the quotas leave.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from http import HTTPStatus

import anyio

from vknode import Broadcast, Context
from vknode.concurrency.broadcast import Changes, Notifier
from vknode.concurrency.supervise import supervise
from vknode.kube.connection import Connection
from vknode.kube.errors import ApiError
from vknode.kube.informer import Informer
from vknode.kube.objects import Object, full_name_of, name_of
from vknode.providers.cluster.namespaces import NAMESPACES, RemoteNamespaces
from vknode.providers.cluster.records import selector_of

_FIRST_READ_TIMEOUT = 5
_RECHECK_INTERVAL = 30


class Quotas:
    """This follows the quotas that bind our pods, and calls `changed` when they may differ."""

    def __init__(
        self,
        connection: Connection,
        context: Context,
        namespaces: RemoteNamespaces,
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
        self._known_quotas: set[str] = set()  # by namespace and name
        self._new_quota = Notifier()
        self._our_namespaces: set[str] = set()
        self._read = Broadcast(False)  # it is set once nobody need wait for the first read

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
        """Return the quotas of each namespace that is known to be ours, or that is `in_use`."""
        found: dict[str, list[Object]] = {name: [] for name in (*self._our_namespaces, *in_use)}
        for quota in self._informer.objects.values():
            namespace = _namespace_of(quota)
            if namespace in found:
                found[namespace].append(quota)
        return found

    def _quota_changed(self, full_name: str, quota: Object | None) -> None:
        if not quota:
            self._known_quotas.discard(full_name)
        elif full_name not in self._known_quotas:
            self._new_quota.notify()
            self._known_quotas.add(full_name)
        self._changed()

    async def _follow_namespaces(self) -> None:
        """Keep the set of our namespaces up to date, or log once that quotas may not be read."""
        informer = self._informer
        changes = Changes(self._new_quota, informer.synced, informer.denial)
        has_logged_denial = False
        while True:
            if informer.synced.value:
                with suppress(ApiError):  # the last answer stands
                    self._our_namespaces = await self._find_our_namespaces()
                    self._changed()
                self._read.set(True)
            elif informer.denial.value and not has_logged_denial:
                has_logged_denial = True
                hint = "to follow them, grant list and watch on resourcequotas there"
                self._log.info("remote.quotas_ignored", hint=hint)
                self._read.set(True)
            await changes.wait(_RECHECK_INTERVAL)

    async def _find_our_namespaces(self) -> set[str]:
        """Return our namespaces, or only those with a quota if namespaces may not be listed."""
        with_quota = {_namespace_of(quota) for quota in self._informer.objects.values()}
        if not with_quota:  # it does not matter then
            return set()
        query = {"labelSelector": selector_of(self._namespaces.label)}
        try:
            listed = await self._client.get(NAMESPACES, query)
            found = listed["items"]
        except ApiError as error:
            if error.code != HTTPStatus.FORBIDDEN:
                raise
            found = [await self._client.find(f"{NAMESPACES}/{name}") for name in with_quota]
        existing = [namespace for namespace in found if namespace]
        return {name_of(namespace) for namespace in existing if self._namespaces.owns(namespace)}


def _namespace_of(quota: Object) -> str:
    return str(quota["metadata"]["namespace"])
