"""Nodes that the agent creates. Their names are fixed when it starts."""

from functools import partial

import anyio
from anyio.abc import TaskGroup

from vknode.kube.connection import Connection
from vknode.kube.errors import ApiError
from vknode.kube.events import Recorder
from vknode.kube.objects import Object, uid_of
from vknode.node.controller import NodeController, NodeTiming
from vknode.node.desired import NodeOptions
from vknode.node.handover import Handover
from vknode.node.nodes import Nodes
from vknode.node.schedule import ALONE, RenewalSchedule
from vknode.node.status import NODES
from vknode.provider_client import ProviderClient

_STARTED_AT_ONCE = 20


class OwnNodes(Nodes):
    def __init__(
        self,
        connection: Connection,
        recorder: Recorder,
        provider: ProviderClient,
        options: NodeOptions,
        timing: NodeTiming,
        instance: str,
    ) -> None:
        super().__init__(connection, recorder, provider, options, timing)
        names = provider.spec.node_names
        # The first node's lease stands for the whole fleet.
        self._handover = Handover(instance, partial(provider.nodes.get, names[0]))
        for at, name in enumerate(names):
            schedule = RenewalSchedule(at / len(names), self._log) if names[1:] else ALONE
            handover = self._handover if at == 0 else None
            self._controllers[name] = NodeController(name, self._shared, schedule, handover)

    async def wait_for_handover(self) -> None:
        """Return once no other agent works on the pods. Without leases, that cannot be checked."""
        if self._shared.timing.lease:
            await self._handover.done.wait()

    async def delete(self) -> None:
        """Delete the Nodes, once `run` has ended."""
        async with anyio.create_task_group() as tasks:
            for name, node in self._informer.objects.items():
                tasks.start_soon(self._delete, name, uid_of(node))

    def _changed(self, name: str, node: Object | None) -> None:
        self._shared.provider.nodes[name] = node
        self._controllers[name].observe(node)

    async def _start(self, tasks: TaskGroup) -> None:
        for controller in self._controllers.values():
            controller.start_lease(tasks)
        tasks.start_soon(self._start_statuses, tasks)

    async def _start_statuses(self, tasks: TaskGroup) -> None:
        """Only as fast as they can be written, since a request that waits its turn takes memory."""
        for at, controller in enumerate(self._controllers.values(), start=1):
            controller.start_status(tasks)
            if at % _STARTED_AT_ONCE == 0:
                await anyio.lowlevel.checkpoint()
                await self._shared.connection.requests.wait_for_turn()

    async def _delete(self, name: str, uid: str) -> None:
        try:
            await self._shared.connection.requests.delete(f"{NODES}/{name}", uid)
            self._log.info("node.deleted", node=name)
        except ApiError as error:
            hint = "a system:node identity cannot delete its Node; a ServiceAccount can"
            self._log.warning("node.delete_failed", node=name, error=str(error), hint=hint)
