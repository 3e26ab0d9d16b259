"""This module wires up the three tasks of one node: its Lease, its description and its status.

The tasks never call each other. They are joined by broadcasts, so one that is stuck holds up no
other. `own.py` and `managed.py` decide when they start, and pass in each change of the Node.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from anyio.abc import TaskGroup

from vknode.backend.hosted import HostedProvider
from vknode.concurrency.broadcast import Broadcast, Notifier
from vknode.concurrency.supervise import supervise
from vknode.concurrency.tenure import Tenure
from vknode.contract.node import NodeDescription
from vknode.kube.connection import Connection
from vknode.kube.events import Recorder
from vknode.kube.informer import Informer
from vknode.kube.objects import Object, annotations_of, uid_of
from vknode.node.desired import NodeOptions
from vknode.node.devices import DEVICES_ANNOTATION, DevicePublisher
from vknode.node.lease import LeaseRenewer, LeaseTiming
from vknode.node.lease.handover import Handover
from vknode.node.ownership import check_ownership, kubelet_port_of
from vknode.node.polling import Undescribed, describe_forever
from vknode.node.readiness import NODE_PROBLEM, PodAccess, published_ready
from vknode.node.registrations import Registrations
from vknode.node.schedule import RenewalSchedule
from vknode.node.status import StatusInputs, StatusWriter


@dataclass(frozen=True, kw_only=True)
class NodeTiming:
    """This says how often a node's periodic work is done. Times are in seconds."""

    lease: LeaseTiming | None
    """This is None if nodes have no Lease. Their status is then their heartbeat."""
    ping_interval: float
    ping_timeout: float
    ping_failure_threshold: int
    status_interval: float

    @property
    def heartbeat_interval(self) -> float:
        """Return how often Kubernetes hears from a node, through its Lease or its status."""
        if self.lease:
            return self.lease.interval
        return min(self.ping_interval, self.status_interval)


@dataclass(frozen=True, kw_only=True)
class Shared:
    """All the nodes of an agent have these things in common."""

    connection: Connection
    informer: Informer
    recorder: Recorder
    registrations: Registrations
    provider: HostedProvider
    describe_node: Callable[[str], Awaitable[NodeDescription]]
    pods: Broadcast[PodAccess]
    has_kindnet: Broadcast[bool]
    options: NodeOptions
    timing: NodeTiming


class NodeController:
    """This holds the tasks of one node, and says whether the node is in service."""

    def __init__(
        self, name: str, shared: Shared, schedule: RenewalSchedule, handover: Handover
    ) -> None:
        self.handover = handover
        self._name = name
        self._schedule = schedule
        self._shared = shared
        self._node: Broadcast[Object | None] = Broadcast(None)
        self._uid: Broadcast[str | None] = Broadcast(None)
        self._hints = Notifier()
        self._description: Broadcast[NodeDescription | Undescribed] = Broadcast(Undescribed())
        self.lease = self._make_lease_renewer()
        """This is None if nodes have no Lease."""
        self.tenure = self.lease.tenure if self.lease else Tenure()
        """This says how recent the last renewal is. A node with no Lease is never overdue."""
        self._status = self._make_status_writer()
        self._devices: DevicePublisher | None = None

    def _make_lease_renewer(self) -> LeaseRenewer | None:
        timing = self._shared.timing.lease
        if not timing:
            return None
        connection = self._shared.connection
        return LeaseRenewer(
            connection.heartbeats,
            self._name,
            self._uid,
            timing,
            connection.reconnect_throttled,
            self._schedule,
            self.handover,
        )

    def _make_status_writer(self) -> StatusWriter:
        shared = self._shared
        if self.lease:
            client = shared.connection.requests
            interval = shared.timing.status_interval
            lease_healthy = self.lease.healthy
        else:  # the status is the heartbeat
            client = shared.connection.heartbeats
            interval = shared.timing.heartbeat_interval
            lease_healthy = Broadcast(True)
        return StatusWriter(
            client,
            shared.informer,
            shared.recorder,
            shared.registrations,
            self._name,
            shared.options,
            StatusInputs(
                node=self._node,
                description=self._description,
                ping=shared.provider.health,
                pods=shared.pods,
                lease_healthy=lease_healthy,
                is_anothers=self.handover.is_waiting,
                has_kindnet=shared.has_kindnet,
                survives_outage=shared.provider.capabilities.survives_outage,
            ),
            interval,
            self._schedule,
        )

    def start_lease(self, tasks: TaskGroup) -> None:
        if self.lease:
            tasks.start_soon(supervise, "lease", self.lease.run)

    def start_status(self, tasks: TaskGroup) -> None:
        """Start the task that has the node described, and the one that writes its status."""
        describe = partial(
            describe_forever,
            self._name,
            self._describe,
            self._shared.timing.status_interval,
            self._hints,
            self._description,
            self._schedule,
        )
        tasks.start_soon(supervise, "describe", describe)
        tasks.start_soon(supervise, "status", self._status.run)
        self._start_devices(tasks)

    async def _describe(self) -> NodeDescription:
        description = await self._shared.describe_node(self._name)
        self.tenure.set_suspended(description._is_unreachable)
        if self.lease:
            self.lease.set_paused(description._is_unreachable)
        return description

    def _start_devices(self, tasks: TaskGroup) -> None:
        """Start the task for the node's devices, if it has any or an earlier agent left some."""
        shared = self._shared
        group = shared.options.groups.get(self._name)
        sets = group.devices if group else ()
        node = self._node.value
        if sets or (node and DEVICES_ANNOTATION in annotations_of(node)):
            self._devices = DevicePublisher(
                shared.connection.requests,
                self._name,
                sets,
                self._uid,
                self._description,
                shared.timing.status_interval,
            )
            tasks.start_soon(supervise, "devices", self._devices.run)

    def observe(self, node: Object | None) -> None:
        """Publish the current Node to this node's tasks. Raises FatalError if it is not ours."""
        uid = None
        if node:
            uid = uid_of(node)
            options = self._shared.options
            if not options.as_written:
                check_ownership(node, options, known=uid == self._uid.value)
            # A provider may describe a node by its annotations.
            before = self._node.value
            if not before or annotations_of(before) != annotations_of(node):
                self.describe_again()
        self._node.set(node)
        self._uid.set(uid)

    def describe_again(self) -> None:
        self._hints.notify()

    @property
    def is_ready(self) -> bool:
        return published_ready(self._node.value).get("status") == "True"

    def problem(self) -> str:
        """Return why the node is not in service, or an empty string if it is."""
        node = self._node.value
        if self.tenure.is_suspended:  # as it has been told to be
            return ""
        if not node:
            return self._status.failures.cause or "not registered yet"
        if self.lease and not self.lease.healthy.value:
            return self.lease.failures.cause or "no lease yet"
        if self.handover.is_waiting.value:  # in service, or a rolling update would never go on
            return ""
        if not (ping := self._shared.provider.health.value).healthy:
            return ping.cause
        pod_access = self._shared.pods.value
        if not pod_access.allowed:
            return pod_access.cause
        problem = self._status.failures.cause or self._problem_in_status(node)
        return problem or (self._devices.problem() if self._devices else "")

    def _problem_in_status(self, node: Object) -> str:
        """Return what the published status lacks, or an empty string if it is ours and in order."""
        ready = published_ready(node)
        if ready.get("status") == "True":
            if kubelet_port_of(node) != self._shared.options.port:
                return "its status is still an earlier agent's"
            return ""
        if ready.get("reason") == NODE_PROBLEM:
            return ""
        return ready.get("message") or "not Ready"
