"""The agent's nodes, with what they share: one watch and one ping."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import islice

import anyio
import structlog
from anyio.abc import TaskStatus

from vknode.concurrency.broadcast import Broadcast
from vknode.concurrency.supervise import supervise
from vknode.kube.connection import Connection
from vknode.kube.errors import ApiError
from vknode.kube.events import Recorder
from vknode.kube.informer import Informer
from vknode.kube.objects import Object, name_of, uid_of
from vknode.node.controller import NodeController, NodeTiming, Shared
from vknode.node.desired import NodeOptions
from vknode.node.handover import Handover
from vknode.node.ping import ping_forever
from vknode.node.readiness import NOT_LISTED, follow_pod_access
from vknode.node.schedule import ALONE, RenewalSchedule
from vknode.node.status import NODES
from vknode.provider_client import ProviderClient
from vknode.telemetry.failures import Throttled
from vknode.telemetry.metrics import LEASE_AGE

log = structlog.get_logger()

_SAFE_HEARTBEAT_INTERVAL = 20
_STARTED_AT_ONCE = 20
_PROBLEMS_SHOWN = 10


class Nodes:
    def __init__(
        self,
        connection: Connection,
        recorder: Recorder,
        provider: ProviderClient,
        options: NodeOptions,
        timing: NodeTiming,
        instance: str,
    ) -> None:
        names = provider.spec.node_names
        self._informer = Informer(
            connection.watches,
            NODES,
            {} if names[1:] else {"fieldSelector": f"metadata.name={names[0]}"},
            self._changed,
            keep=lambda node: name_of(node) in self._controllers,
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
        # The first node's lease stands for the whole fleet.
        self._handover = Handover(instance, partial(self.find, names[0]))
        self._controllers: dict[str, NodeController] = {
            name: NodeController(
                name,
                self._shared,
                RenewalSchedule(at / len(names), self._log) if names[1:] else ALONE,
                self._handover if at == 0 else None,
            )
            for at, name in enumerate(names)
        }
        provider.on_node_changed = self._describe_again

    async def run(
        self,
        pod_informers: Sequence[Informer],
        *,
        task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED,
    ) -> None:
        """Reports started once every Node is known to be ours or absent, before any write.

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
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(supervise, "ping", ping)
                tasks.start_soon(follow_pod_access, pod_informers, self._shared.pods)
                tasks.start_soon(supervise, "node watch", self._informer.run)
                await self._informer.wait_synced()
                for at, controller in enumerate(self._controllers.values(), start=1):
                    controller.start(tasks)
                    if at % _STARTED_AT_ONCE == 0:  # lets the first ones' requests out meanwhile
                        await anyio.lowlevel.checkpoint()
                task_status.started()
        finally:
            LEASE_AGE.set_function(lambda: 0)

    async def wait_for_handover(self) -> None:
        """Return once no other agent works on the pods. Without leases, that cannot be checked."""
        if self._shared.timing.lease:
            await self._handover.done.wait()

    async def release(self) -> None:
        """Spare a successor that wait, once `run` and all pod work have ended."""
        if lease := next(iter(self._controllers.values())).lease:
            with suppress(ApiError):  # then it waits
                await lease.release()

    def find(self, name: str) -> Object | None:
        """A Node as the server has it."""
        return self._informer.objects.get(name)

    def problems(self) -> list[str]:
        if not self._informer.synced.value:
            return [self._informer.failures.cause or "listing nodes"]
        found = ((name, controller.problem()) for name, controller in self._controllers.items())
        lines = (f"node {name}: {problem}" for name, problem in found if problem)
        return list(islice(lines, _PROBLEMS_SHOWN))

    async def delete(self) -> None:
        """Delete the Nodes, once `run` has ended."""
        async with anyio.create_task_group() as tasks:
            for name, node in self._informer.objects.items():
                tasks.start_soon(self._delete, name, uid_of(node))

    async def _delete(self, name: str, uid: str) -> None:
        try:
            await self._shared.connection.requests.delete(f"{NODES}/{name}", uid)
            self._log.info("node.deleted", node=name)
        except ApiError as error:
            hint = "a system:node identity cannot delete its Node; a ServiceAccount can"
            self._log.warning("node.delete_failed", node=name, error=str(error), hint=hint)

    def _changed(self, name: str, node: Object | None) -> None:
        self._controllers[name].observe(node)

    def _describe_again(self, name: str) -> None:
        if controller := self._controllers.get(name):
            controller.describe_again()

    def _oldest_lease_age(self) -> float:
        now = anyio.current_time()
        leases = (controller.lease for controller in self._controllers.values())
        return max((now - lease.renewed_at for lease in leases if lease), default=0)
