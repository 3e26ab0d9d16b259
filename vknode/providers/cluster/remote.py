"""The remote cluster as its watches show it.

One watch sees every remote pod. Those with our label are runs: each change of one is a hint to
observe it, and tells `mirror.py` which copies are in use. Other people's pods, and the remote's
nodes, only go into the free capacity (`capacity.py`).
"""

import anyio

from vknode import Context
from vknode.concurrency.supervise import supervise
from vknode.contract.run import node_prefix
from vknode.kube.connection import Connection
from vknode.kube.informer import Informer
from vknode.kube.objects import Object, full_name_of, is_terminal, name_of
from vknode.providers.cluster import added
from vknode.providers.cluster.capacity import Capacity
from vknode.providers.cluster.events import Events
from vknode.providers.cluster.inbound import DeletedBy, is_being_interrupted
from vknode.providers.cluster.mirror import Mirror
from vknode.providers.cluster.namespaces import RemoteNamespaces
from vknode.providers.cluster.outbound import copies_used_by
from vknode.providers.cluster.platforms import Platform
from vknode.providers.cluster.quotas import Quotas
from vknode.providers.cluster.records import OWNER_LABEL, OwnerLabel, has_label


class Remote:
    """This holds all that is known of the remote cluster, and runs the tasks that keep it so."""

    def __init__(self, connection: Connection, context: Context, namespace_prefix: str) -> None:
        self._context = context
        self.label: OwnerLabel = (OWNER_LABEL, node_prefix(context.owner, context.node_names[0]))
        self.pods: dict[str, Object] = {}
        """These are our pods by key. An ended one stays until it is forgotten, even if deleted."""
        self.deleted_by: dict[str, DeletedBy] = {}
        """This says, by key, who has deleted each pod that was still running then."""
        self._keys: dict[str, str] = {}  # of our pods in the informer, by namespace and name
        self._forgotten: set[str] = set()  # the keys of pods that are removed, but still in it

        self.namespaces = RemoteNamespaces(connection.requests, namespace_prefix, self.label)
        self.events = Events(connection, context, self.namespaces)
        self.mirror = Mirror(connection, self.label, self._is_synced, self._warn_of_mirror)
        self._capacity = Capacity()
        self._quotas = Quotas(connection, context, self.namespaces, self._capacity_changed)

        watches = connection.watches
        self._pod_informer = Informer(watches, "/api/v1/pods", {}, self._pod_changed, full_name_of)
        node_informer = Informer(watches, "/api/v1/nodes", {}, self._node_changed)
        # The provider cannot work without these. It can without those of quotas and Events.
        self._informers = [self._pod_informer, node_informer, *self.mirror.informers.values()]

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            for informer in self._informers:
                tasks.start_soon(supervise, "remote watch", informer.run)
            tasks.start_soon(supervise, "remote quotas", self._quotas.run)
            tasks.start_soon(supervise, "remote events", self.events.run)
            await self.mirror.run()

    async def wait_synced(self) -> None:
        for informer in self._informers:
            await informer.wait_synced()

    def watch_failure(self) -> str:
        """Return why one of the watches that are needed fails, or an empty text if none does."""
        for informer in self._informers:
            if informer.failures.cause:
                return informer.failures.cause
        return ""

    async def capacity(self) -> dict[str, str]:
        """Return the capacity that the local Node should show, once it is known."""
        await self.wait_synced()
        await self._quotas.wait_read()
        in_use = {manifest["metadata"]["namespace"] for manifest in self.pods.values()}
        return self._capacity.free(self._quotas.by_namespace(in_use))

    def platforms(self) -> list[Platform]:
        """Return the platform of each remote node that takes pods."""
        return self._capacity.platforms()

    def wrote(self, manifest: Object) -> None:
        """Take in the API server's answer to a write of a pod, ahead of the watch."""
        self._pod_informer.wrote(manifest)

    def forget(self, key: str) -> None:
        """Drop all that is kept about a run, and let go of its copies."""
        manifest = self.pods.pop(key, None)
        if manifest and full_name_of(manifest) in self._keys:
            self._forgotten.add(key)
        self.deleted_by.pop(key, None)
        self.events.forget(key)
        self.mirror.use(key, set())

    def _is_synced(self) -> bool:
        return all(informer.synced.value for informer in self._informers)

    def _warn_of_mirror(self, key: str, problem: str) -> None:
        self._context.event(key, "MirrorFailed", problem, warning=True)

    def _pod_changed(self, full_name: str, manifest: Object | None) -> None:
        if manifest and has_label(manifest, self.label):
            self._our_pod_changed(full_name, manifest)
        elif full_name in self._keys:
            self._our_pod_left(full_name)
        elif self._capacity.update_pod(full_name, manifest):
            self._capacity_changed()

    def _our_pod_changed(self, full_name: str, manifest: Object) -> None:
        key = name_of(manifest)
        self._keys[full_name] = key
        before = self.pods.get(key)
        self.pods[key] = manifest
        if not before:  # it may be the first in its namespace
            self._capacity_changed()
        self._warn_of_added_containers(key, before, manifest)
        if is_being_interrupted(manifest):
            self.deleted_by.setdefault(key, DeletedBy.OTHERS)
        copies = set() if is_terminal(manifest) else copies_used_by(manifest)
        self.mirror.use(key, copies)
        self._context.changed(key)

    def _our_pod_left(self, full_name: str) -> None:
        """Deal with a pod that is gone, or has lost our label. If it had ended, its end is kept."""
        key = self._keys.pop(full_name)
        had_ended = is_terminal(self.pods.get(key, {}))
        # A late watch event may have brought back a pod that was forgotten.
        if key in self._forgotten or not had_ended:
            self.forget(key)
        self._forgotten.discard(key)
        self._context.changed(key)

    def _warn_of_added_containers(self, key: str, before: Object | None, manifest: Object) -> None:
        """Record a Warning for each new problem of a container that the remote has added."""
        if "deletionTimestamp" in manifest["metadata"] or is_terminal(manifest):
            return
        problems = set(added.problems(manifest))
        known = set(added.problems(before or {}))
        for problem in problems - known:
            self._context.event(key, "RemoteContainerFailed", problem, warning=True)

    def _node_changed(self, name: str, node: Object | None) -> None:
        if self._capacity.update_node(name, node):
            self._capacity_changed()

    def _capacity_changed(self) -> None:
        self._context.node_changed(self._context.node_names[0])
