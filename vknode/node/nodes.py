"""What the agent's nodes share, whoever creates them: one watch and one ping."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import islice

import anyio
import structlog
from anyio.abc import TaskGroup, TaskStatus

from vknode.concurrency.broadcast import Broadcast
from vknode.concurrency.supervise import supervise
from vknode.kube.connection import Connection
from vknode.kube.errors import ApiError
from vknode.kube.events import Recorder
from vknode.kube.informer import Informer
from vknode.kube.objects import Object, name_of
from vknode.node.controller import NodeController, NodeTiming, Shared
from vknode.node.desired import NodeOptions
from vknode.node.ping import ping_forever
from vknode.node.readiness import NOT_LISTED, follow_pod_access
from vknode.node.status import NODES
from vknode.provider_client import ProviderClient
from vknode.telemetry.failures import Throttled
from vknode.telemetry.metrics import LEASE_AGE, NODES_BY_READINESS

log = structlog.get_logger()

_SAFE_HEARTBEAT_INTERVAL = 20
_PROBLEMS_SHOWN = 10


class Nodes(ABC):
    def __init__(
        self,
        connection: Connection,
        recorder: Recorder,
        provider: ProviderClient,
        options: NodeOptions,
        timing: NodeTiming,
    ) -> None:
        names = provider.spec.node_names
        self._informer = Informer(
            connection.watches,
            NODES,
            {"fieldSelector": f"metadata.name={names[0]}"} if len(names) == 1 else {},
            self._changed,
            keep=lambda node: not names or name_of(node) in provider.nodes,
        )
        self._shared = Shared(
            connection=connection,
            informer=self._informer,
            recorder=recorder,
            provider=provider,
            pods=Broadcast(NOT_LISTED),
            options=options,
            timing=timing,
        )
        self._log = Throttled()
        self._controllers: dict[str, NodeController] = {}
        provider.on_node_changed = self._describe_again

    @abstractmethod
    def _changed(self, name: str, node: Object | None) -> None:
        """Take in a change from the watch."""

    @abstractmethod
    async def _start(self, tasks: TaskGroup) -> None:
        """Start the nodes' tasks. The Nodes have been listed."""

    @abstractmethod
    async def wait_for_handover(self) -> None:
        """Return once work on pods may begin."""

    async def run(
        self,
        pod_informers: Sequence[Informer],
        *,
        task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED,
    ) -> None:
        """Reports started once the Nodes have been listed, before any write.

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
            with NODES_BY_READINESS.counted_by(self._by_readiness):
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(supervise, "ping", ping)
                    tasks.start_soon(follow_pod_access, pod_informers, self._shared.pods)
                    tasks.start_soon(supervise, "node watch", self._informer.run)
                    await self._informer.wait_synced()
                    await self._start(tasks)
                    task_status.started()
        finally:
            LEASE_AGE.set_function(lambda: 0)

    async def release(self) -> None:
        """Spare a successor the wait for a handover, once `run` and all pod work have ended."""
        async with anyio.create_task_group() as tasks:
            for controller in self._controllers.values():
                if controller.handover:
                    tasks.start_soon(self._release, controller)

    def problems(self) -> list[str]:
        if not self._informer.synced.value:
            return [self._informer.failures.cause or "listing nodes"]
        found = ((name, controller.problem()) for name, controller in self._controllers.items())
        lines = (f"node {name}: {problem}" for name, problem in found if problem)
        return list(islice(lines, _PROBLEMS_SHOWN))

    async def _release(self, controller: NodeController) -> None:
        if controller.lease:
            with suppress(ApiError):  # then the successor waits
                await controller.lease.release()

    def _describe_again(self, name: str) -> None:
        if controller := self._controllers.get(name):
            controller.describe_again()

    def _by_readiness(self) -> dict[str, int]:
        ready = sum(controller.is_ready for controller in self._controllers.values())
        return {"true": ready, "false": len(self._controllers) - ready}

    def _oldest_lease_age(self) -> float:
        now = anyio.current_time()
        leases = (controller.lease for controller in self._controllers.values())
        return max((now - lease.renewed_at for lease in leases if lease), default=0)
