"""The remote cluster as its watches show it."""

import anyio

from vknode.concurrency.supervise import supervise
from vknode.contract.context import Context
from vknode.contract.run import node_prefix
from vknode.kube.connection import Connection
from vknode.kube.informer import Informer
from vknode.kube.objects import Object, full_name_of, is_terminal, name_of
from vknode.providers.cluster.capacity import Capacity
from vknode.providers.cluster.inbound import Ending
from vknode.providers.cluster.mirror import Mirror
from vknode.providers.cluster.outbound import copies_used_by

OWNER_LABEL = "vknode/owner"


class Remote:
    def __init__(self, connection: Connection, context: Context) -> None:
        self._context = context
        self._keys: dict[str, str] = {}  # of our pods, by namespace and name
        self._forgotten: set[str] = set()  # though the watch still has them
        self.label = OWNER_LABEL, node_prefix(context.owner, context.node_names[0])
        self.pods: dict[str, Object] = {}
        """Ours, by key. One that has ended stays until it is forgotten, even if it is deleted."""
        self.endings: dict[str, Ending] = {}
        self.capacity = Capacity()
        self.mirror = Mirror(connection, self.label, self._synced, self._complain)
        self._pods = Informer(connection.watches, "/api/v1/pods", {}, self._saw_pod, full_name_of)
        nodes = Informer(connection.watches, "/api/v1/nodes", {}, self._saw_node)
        self._caches = [self._pods, nodes, *self.mirror.caches.values()]
        self.wrote = self._pods.wrote

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            for cache in self._caches:
                tasks.start_soon(supervise, "remote watch", cache.run)
            await self.mirror.run()

    async def wait_synced(self) -> None:
        for cache in self._caches:
            await cache.wait_synced()

    def failures(self) -> str:
        return next((cache.failures.cause for cache in self._caches if cache.failures.cause), "")

    def owns(self, obj: Object) -> bool:
        return self.label in obj["metadata"].get("labels", {}).items()

    def forget(self, key: str) -> None:
        if (pod := self.pods.pop(key, None)) and full_name_of(pod) in self._keys:
            self._forgotten.add(key)
        self.endings.pop(key, None)
        self.mirror.use(key, set())

    def _synced(self) -> bool:
        return all(cache.synced.value for cache in self._caches)

    def _complain(self, key: str, problem: str) -> None:
        self._context.event(key, "MirrorFailed", problem, warning=True)

    def _saw_pod(self, full_name: str, pod: Object | None) -> None:
        if pod and self.owns(pod):
            key = self._keys[full_name] = name_of(pod)
            self.pods[key] = pod
            if "deletionTimestamp" in pod["metadata"] and not is_terminal(pod):
                self.endings.setdefault(key, Ending.BY_OTHERS)
            self.mirror.use(key, set() if is_terminal(pod) else copies_used_by(pod))
            self._context.changed(key)
        elif key := self._keys.pop(full_name, ""):
            if key in self._forgotten or not is_terminal(self.pods.get(key, {})):
                self.forget(key)
            self._forgotten.discard(key)
            self._context.changed(key)
        elif self.capacity.saw_pod(full_name, pod):
            self._context.node_changed(self._context.node_names[0])

    def _saw_node(self, name: str, node: Object | None) -> None:
        if self.capacity.saw_node(name, node):
            self._context.node_changed(self._context.node_names[0])
