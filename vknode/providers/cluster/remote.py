"""The remote cluster as its watches show it."""

import anyio

from vknode import Context
from vknode.concurrency.supervise import supervise
from vknode.contract.run import node_prefix
from vknode.kube.connection import Connection
from vknode.kube.informer import Informer
from vknode.kube.objects import Object, full_name_of, is_terminal, name_of
from vknode.providers.cluster import added
from vknode.providers.cluster.capacity import Capacity
from vknode.providers.cluster.inbound import DeletedBy, is_being_interrupted
from vknode.providers.cluster.mirror import Mirror
from vknode.providers.cluster.namespaces import Namespaces
from vknode.providers.cluster.outbound import copies_used_by
from vknode.providers.cluster.quotas import Quotas

OWNER_LABEL = "vknode/owner"


class Remote:
    def __init__(self, connection: Connection, context: Context, namespace_prefix: str) -> None:
        self._context = context
        self._keys: dict[str, str] = {}  # of our pods, by namespace and name
        self._forgotten: set[str] = set()  # removed, but still in the informer
        self.label = OWNER_LABEL, node_prefix(context.owner, context.node_names[0])
        self.pods: dict[str, Object] = {}
        """Our pods by key. An ended one stays until it is forgotten, even if it is deleted."""
        self.deleted_by: dict[str, DeletedBy] = {}
        self.namespaces = Namespaces(connection.requests, namespace_prefix, self.label)
        self._capacity = Capacity()
        self._quotas = Quotas(connection, context, self.namespaces, self._capacity_changed)
        self.mirror = Mirror(connection, self.label, self._synced, self._record_warning)
        self._pods = Informer(
            connection.watches, "/api/v1/pods", {}, self._pod_changed, full_name_of
        )
        nodes = Informer(connection.watches, "/api/v1/nodes", {}, self._node_changed)
        self._informers = [self._pods, nodes, *self.mirror.informers.values()]
        self.wrote = self._pods.wrote

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            for informer in self._informers:
                tasks.start_soon(supervise, "remote watch", informer.run)
            tasks.start_soon(supervise, "remote quotas", self._quotas.run)
            await self.mirror.run()

    async def wait_synced(self) -> None:
        for informer in self._informers:
            await informer.wait_synced()

    async def capacity(self) -> dict[str, str]:
        await self.wait_synced()
        await self._quotas.wait_read()
        in_use = {pod["metadata"]["namespace"] for pod in self.pods.values()}
        return self._capacity.free(self._quotas.by_namespace(in_use))

    def failures(self) -> str:
        return next(
            (informer.failures.cause for informer in self._informers if informer.failures.cause), ""
        )

    def owns(self, obj: Object) -> bool:
        return self.label in obj["metadata"].get("labels", {}).items()

    def forget(self, key: str) -> None:
        if (pod := self.pods.pop(key, None)) and full_name_of(pod) in self._keys:
            self._forgotten.add(key)
        self.deleted_by.pop(key, None)
        self.mirror.use(key, set())

    def _synced(self) -> bool:
        return all(informer.synced.value for informer in self._informers)

    def _record_warning(self, key: str, problem: str) -> None:
        self._context.event(key, "MirrorFailed", problem, warning=True)

    def _pod_changed(self, full_name: str, pod: Object | None) -> None:
        if pod and self.owns(pod):
            key = self._keys[full_name] = name_of(pod)
            before, self.pods[key] = self.pods.get(key), pod
            if not before:  # it may be the first in its namespace
                self._capacity_changed()
            self._warn_of_added_containers(key, before, pod)
            if is_being_interrupted(pod):
                self.deleted_by.setdefault(key, DeletedBy.OTHERS)
            self.mirror.use(key, set() if is_terminal(pod) else copies_used_by(pod))
            self._context.changed(key)
        elif key := self._keys.pop(full_name, ""):
            if key in self._forgotten or not is_terminal(self.pods.get(key, {})):
                self.forget(key)
            self._forgotten.discard(key)
            self._context.changed(key)
        elif self._capacity.update_pod(full_name, pod):
            self._capacity_changed()

    def _warn_of_added_containers(self, key: str, before: Object | None, pod: Object) -> None:
        if "deletionTimestamp" not in pod["metadata"] and not is_terminal(pod):
            for problem in set(added.problems(pod)).difference(added.problems(before or {})):
                self._context.event(key, "RemoteContainerFailed", problem, warning=True)

    def _node_changed(self, name: str, node: Object | None) -> None:
        if self._capacity.update_node(name, node):
            self._capacity_changed()

    def _capacity_changed(self) -> None:
        self._context.node_changed(self._context.node_names[0])
