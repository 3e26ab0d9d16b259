"""This module runs the Nodes that the agent creates. Their names are fixed when it starts.

Every node's Lease and status are looked after from the start. Only its pods wait, until the agent
that had them before is known to be gone; see `lease/handover.py`.
"""

from functools import partial

import anyio
from anyio.abc import TaskGroup

from vknode.backend.hosted import HostedProvider
from vknode.concurrency.tenure import Tenure
from vknode.kube.connection import Connection
from vknode.kube.events import Recorder
from vknode.kube.objects import Object
from vknode.node.controller import NodeController, NodeTiming
from vknode.node.desired import NodeOptions
from vknode.node.lease.handover import Handover
from vknode.node.nodes import Nodes, PodsByNode
from vknode.node.schedule import ALONE, RenewalSchedule

_STARTED_AT_ONCE = 20


class OwnNodes(Nodes):
    """This runs a single node or a fleet, whose Nodes the agent registers itself."""

    def __init__(
        self,
        connection: Connection,
        recorder: Recorder,
        provider: HostedProvider,
        options: NodeOptions,
        timing: NodeTiming,
        instance: str,
        pods: PodsByNode,
    ) -> None:
        super().__init__(connection, recorder, provider, options, timing, instance, pods)
        self._predecessors_gone = anyio.Event()
        names = provider.spec.node_names
        for position, name in enumerate(names):
            schedule = self._schedule_for(position, len(names))
            handover = Handover(instance, partial(provider.nodes.get, name), schedule.log)
            self._controllers[name] = NodeController(name, self._shared, schedule, handover)

    async def delete(self, timeout: float) -> None:
        """Delete the Nodes, once `run` has ended. Raises FatalError if any may be left.

        A Node that is still another agent's stays.
        """
        shared = self._shared
        ours = [
            name
            for name, controller in self._controllers.items()
            if not controller.handover.is_waiting.value
        ]
        await shared.registrations.delete_all(
            shared.connection.requests, ours, shared.options.provider, timeout
        )

    def _schedule_for(self, position: int, count: int) -> RenewalSchedule:
        """Return the schedule that gives one of `count` nodes its even share of each interval."""
        if count == 1:
            return ALONE
        return RenewalSchedule(position / count, self._log)

    def _changed(self, name: str, node: Object | None) -> None:
        self._shared.provider.nodes[name] = node
        self._controllers[name].observe(node)

    async def _start(self, tasks: TaskGroup) -> None:
        for controller in self._controllers.values():
            controller.start_lease(tasks)
        tasks.start_soon(self._start_statuses, tasks)
        tasks.start_soon(self._take_nodes, tasks)

    async def _start_statuses(self, tasks: TaskGroup) -> None:
        """Start the status tasks only as fast as they can write: a queued request takes memory."""
        for started, controller in enumerate(self._controllers.values(), start=1):
            controller.start_status(tasks)
            if started % _STARTED_AT_ONCE == 0:
                await anyio.lowlevel.checkpoint()
                await self._shared.connection.requests.wait_for_turn()
                await self._shared.connection.give_way_to_heartbeats()

    async def _take_nodes(self, tasks: TaskGroup) -> None:
        """Have the pods of each node worked on, as soon as no other agent does that."""
        await self._wait_for_first_tries()
        handovers = [controller.handover for controller in self._controllers.values()]
        waiting = [handover for handover in handovers if handover.is_waiting.value]
        if not waiting:
            self._predecessors_gone.set()

        for name, controller in self._controllers.items():
            is_free = controller.handover.done.is_set() and not waiting
            if is_free or not controller.lease:  # with no Lease, another agent cannot be noticed
                self._pods.take(name, controller.tenure)
            else:
                tasks.start_soon(self._take_later, name, controller.handover, controller.tenure)
        self.surveyed.set()

        for handover in waiting:
            await handover.done.wait()
        self._predecessors_gone.set()

    async def _wait_for_first_tries(self) -> None:
        """Wait until each existing Node's Lease has been tried, which shows any predecessor."""
        for name in list(self._informer.objects):
            lease = self._controllers[name].lease
            if lease:
                await lease.first_try_over.wait()

    async def _take_later(self, name: str, handover: Handover, tenure: Tenure) -> None:
        await handover.done.wait()
        # In Leases of release 0.2.0, only the first node of a fleet names the agent that has all.
        if handover.found_no_instance:
            await self._predecessors_gone.wait()
        self._pods.take(name, tenure)
