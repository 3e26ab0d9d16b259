"""This module runs what all the nodes of an agent share: one watch of Nodes, and one ping.

`Nodes` is what the agent sees of this package. Its subclasses decide which nodes there are:
`own.py` for Nodes that the agent creates, and `managed.py` for Nodes that others create. Each node
gets a `NodeController` (`controller.py`), and goes to `PodsByNode` once no other agent has it.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Protocol

import anyio
import structlog
from anyio.abc import TaskGroup, TaskStatus

from vknode.backend.hosted import HostedProvider, measured
from vknode.backend.runner import PodRunner
from vknode.concurrency.broadcast import Broadcast
from vknode.concurrency.supervise import supervise
from vknode.concurrency.tenure import Tenure
from vknode.contract.node import NodeDescription
from vknode.kube.connection import Connection
from vknode.kube.errors import ApiError
from vknode.kube.events import Recorder
from vknode.kube.informer import Informer
from vknode.kube.objects import Object, name_of
from vknode.node.controller import NodeController, NodeTiming, Shared
from vknode.node.desired import NodeOptions
from vknode.node.polling import ping_forever
from vknode.node.readiness import NOT_LISTED, follow_pod_access
from vknode.node.registrations import NODES, Registrations
from vknode.node.status import node_subject
from vknode.telemetry.failures import Throttled
from vknode.telemetry.metrics import LEASE_AGE, NODES_BY_READINESS

log = structlog.get_logger()

_SAFE_HEARTBEAT_INTERVAL = 20
_PROBLEMS_SHOWN = 10
_LEAST_RELEASE_TIME = 0.3
_RELEASES_PER_SECOND = 200
_MOST_RELEASE_TIME = 5


class PodsByNode(Protocol):
    """Through this, nodes tell the pod controller whose pods it may work on."""

    runner: PodRunner
    """This describes the nodes, since it may know more about them than the provider does."""

    def take(self, node: str, tenure: Tenure) -> None:
        """Begin to work on a node's pods, but never while `tenure` is overdue."""

    def release(self, node: str) -> None:
        """Do nothing more about a node's pods, and leave their runs as they are."""

    def release_when_empty(self, node: str) -> None:
        """Look after the pods of a deleted Node until they are gone too."""


def release_time(nodes: int) -> float:
    """Return how many seconds `Nodes.release` may take for so many nodes."""
    return min(_LEAST_RELEASE_TIME + nodes / _RELEASES_PER_SECOND, _MOST_RELEASE_TIME)


class Nodes(ABC):
    """This runs all the nodes of an agent. A subclass fills and starts `_controllers`."""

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
        self._instance = instance
        self._pods = pods
        self.surveyed = anyio.Event()
        """This is set once the nodes that were there at the start, and are free, have been taken.

        Work on pods begins then, so that what runs is adopted before anything is started.
        """
        names = provider.spec.node_names
        query = {}
        if len(names) == 1:  # a field selector can name only one Node
            query["fieldSelector"] = f"metadata.name={names[0]}"
        self._informer = Informer(
            connection.watches,
            NODES,
            query,
            self._changed,
            keep=lambda node: not names or name_of(node) in provider.nodes,
        )
        self._shared = Shared(
            connection=connection,
            informer=self._informer,
            recorder=recorder,
            registrations=Registrations(deleted_on_exit=options.deleted_on_exit),
            provider=provider,
            describe_node=self._describe,
            pods=Broadcast(NOT_LISTED),
            has_kindnet=Broadcast(False),
            options=options,
            timing=timing,
        )
        self._log = Throttled()
        self._controllers: dict[str, NodeController] = {}

    @abstractmethod
    def _changed(self, name: str, node: Object | None) -> None:
        """Take in a change from the watch. None means that the Node has been deleted."""

    @abstractmethod
    async def _start(self, tasks: TaskGroup) -> None:
        """Start the nodes' tasks. The Nodes have been listed."""

    async def run(
        self,
        pod_informers: Sequence[Informer],
        *,
        task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED,
    ) -> None:
        """Run the nodes until cancelled. This has started once they are listed, before any write.

        No Node turns Ready until `pod_informers`, which the caller runs, have listed.
        """
        timing = self._shared.timing
        if timing.heartbeat_interval > _SAFE_HEARTBEAT_INTERVAL:
            log.warning(
                "heartbeat.too_slow",
                interval=timing.heartbeat_interval,
                hint="Kubernetes marks a node Unknown after 40 to 50s; stay within 20s",
            )
        ping = partial(
            ping_forever,
            partial(self._shared.provider.ping, timing.ping_timeout),
            timing.ping_interval,
            timing.ping_failure_threshold,
            self._shared.provider.health,
        )
        LEASE_AGE.set_function(self._oldest_lease_age)
        try:
            with NODES_BY_READINESS.counted_by(self._count_by_readiness):
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(supervise, "ping", ping)
                    tasks.start_soon(self._take_hints)
                    tasks.start_soon(follow_pod_access, pod_informers, self._shared.pods)
                    tasks.start_soon(supervise, "node watch", self._informer.run)
                    await self._informer.wait_synced()
                    await self._start(tasks)
                    task_status.started()
        finally:
            LEASE_AGE.set_function(lambda: 0)

    async def release(self) -> None:
        """Spare a successor the wait for a handover, once `run` and all pod work have ended."""
        with anyio.move_on_after(release_time(len(self._controllers)), shield=True):
            async with anyio.create_task_group() as tasks:
                for controller in self._controllers.values():
                    tasks.start_soon(self._release, controller)

    def problems(self) -> list[str]:
        """Return the first few reasons why the agent's nodes are not all in service."""
        if not self._informer.synced.value:
            return [self._informer.failures.cause or "listing nodes"]
        problems = []
        for name, controller in self._controllers.items():
            problem = controller.problem()
            if problem:
                problems.append(f"node {name}: {problem}")
                if len(problems) == _PROBLEMS_SHOWN:
                    break
        return problems

    def notice_kindnet(self) -> None:
        """From now on, publish addresses that kind's network plugin leaves alone."""
        self._shared.has_kindnet.set(True)

    def warn(self, reason: str, message: str) -> None:
        """Record a Warning about the whole agent. The first of its Nodes stands for all."""
        first = next(iter(self._controllers), None)
        if first is not None:
            self._shared.recorder.record(node_subject(first), reason, message, warning=True)

    async def _release(self, controller: NodeController) -> None:
        if controller.lease:
            with suppress(ApiError):  # then the successor waits
                await controller.lease.release()

    async def _describe(self, name: str) -> NodeDescription:
        with measured("describe_node"):
            return await self._pods.runner.describe_node(name)

    async def _take_hints(self) -> None:
        """Have a node described again whenever the provider asks for that."""
        async for name in self._shared.provider.node_hints:
            controller = self._controllers.get(name)
            if controller:
                controller.describe_again()

    def _count_by_readiness(self) -> dict[str, int]:
        ready = sum(controller.is_ready for controller in self._controllers.values())
        return {"true": ready, "false": len(self._controllers) - ready}

    def _oldest_lease_age(self) -> float:
        now = anyio.current_time()
        leases = (controller.lease for controller in self._controllers.values())
        ages = (now - lease.renewed_at for lease in leases if lease)
        return max(ages, default=0)
