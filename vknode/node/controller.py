"""One node's tasks, and the broadcasts that join them."""

from dataclasses import dataclass
from functools import partial

from anyio.abc import TaskGroup

from vknode.concurrency.broadcast import Broadcast, Notifier
from vknode.concurrency.supervise import supervise
from vknode.contract.node import NodeDescription
from vknode.errors import FatalError
from vknode.kube.connection import Connection
from vknode.kube.events import Recorder
from vknode.kube.informer import Informer
from vknode.kube.objects import Object, annotations_of, conditions_of, name_of, uid_of
from vknode.node.describe import Undescribed, describe_forever
from vknode.node.desired import PROVIDER_ANNOTATION, NodeOptions
from vknode.node.handover import Handover
from vknode.node.lease import LeaseRenewer, LeaseTiming
from vknode.node.readiness import NODE_PROBLEM, PodAccess
from vknode.node.schedule import RenewalSchedule
from vknode.node.status import StatusInputs, StatusWriter
from vknode.provider_client import ProviderClient


@dataclass(frozen=True, kw_only=True)
class NodeTiming:
    lease: LeaseTiming | None
    """None if the status is the heartbeat."""
    ping_interval: float
    ping_timeout: float
    ping_failure_threshold: int
    status_interval: float

    @property
    def heartbeat_interval(self) -> float:
        return self.lease.interval if self.lease else min(self.ping_interval, self.status_interval)


@dataclass(frozen=True, kw_only=True)
class Shared:
    """What all the nodes of an agent have in common."""

    connection: Connection
    informer: Informer
    recorder: Recorder
    provider: ProviderClient
    pods: Broadcast[PodAccess]
    options: NodeOptions
    timing: NodeTiming


class NodeController:
    def __init__(
        self, name: str, shared: Shared, schedule: RenewalSchedule, handover: Handover | None
    ) -> None:
        self.handover = handover
        self._name = name
        self._schedule = schedule
        self._shared = shared
        self._node: Broadcast[Object | None] = Broadcast(None)
        self._uid: Broadcast[str | None] = Broadcast(None)
        self._hints = Notifier()
        self._description: Broadcast[NodeDescription | Undescribed] = Broadcast(Undescribed())
        connection, timing = shared.connection, shared.timing
        self.lease = (
            LeaseRenewer(
                connection.heartbeats,
                name,
                self._uid,
                timing.lease,
                connection.reconnect_throttled,
                schedule,
                handover,
            )
            if timing.lease
            else None
        )
        self._status = StatusWriter(
            connection.requests if self.lease else connection.heartbeats,
            shared.informer,
            shared.recorder,
            name,
            shared.options,
            StatusInputs(
                node=self._node,
                description=self._description,
                ping=shared.provider.health,
                pods=shared.pods,
                lease_healthy=self.lease.healthy if self.lease else Broadcast(True),
                survives_outage=shared.provider.declared.survives_outage,
            ),
            timing.status_interval if self.lease else timing.heartbeat_interval,
            schedule,
        )

    def start_lease(self, tasks: TaskGroup) -> None:
        if self.lease:
            tasks.start_soon(supervise, "lease", self.lease.run)

    def start_status(self, tasks: TaskGroup) -> None:
        describe = partial(
            describe_forever,
            self._name,
            partial(self._shared.provider.describe_node, self._name),
            self._shared.timing.status_interval,
            self._hints,
            self._description,
            self._schedule,
        )
        tasks.start_soon(supervise, "describe", describe)
        tasks.start_soon(supervise, "status", self._status.run)

    def observe(self, node: Object | None) -> None:
        """Publish the current Node to this node's tasks. Raises FatalError if it is not ours."""
        options, before = self._shared.options, self._node.value
        if node and not options.as_written:
            check_ownership(node, options, known=uid_of(node) == self._uid.value)
        if node and not (before and annotations_of(before) == annotations_of(node)):
            self.describe_again()
        self._node.set(node)
        self._uid.set(uid_of(node) if node else None)

    def describe_again(self) -> None:
        self._hints.notify()

    @property
    def is_ready(self) -> bool:
        return conditions_of(self._node.value or {}).get("Ready", {}).get("status") == "True"

    def problem(self) -> str:
        """Why the node is not in service, or an empty string."""
        if not (node := self._node.value):
            return self._status.failures.cause or "not registered yet"
        if self.lease and not self.lease.healthy.value:
            return self.lease.failures.cause or "no lease yet"
        if not (ping := self._shared.provider.health.value).healthy:
            return ping.cause
        if not (pods := self._shared.pods.value).allowed:
            return pods.cause
        ready = conditions_of(node).get("Ready", {})
        port = node["status"].get("daemonEndpoints", {}).get("kubeletEndpoint", {}).get("Port")
        if ready.get("status") == "True" and port != self._shared.options.port:
            return self._status.failures.cause or "its status is still an earlier agent's"
        in_order = ready.get("status") == "True" or ready.get("reason") == NODE_PROBLEM
        return self._status.failures.cause or (
            "" if in_order else ready.get("message") or "not Ready"
        )


def check_ownership(node: Object, options: NodeOptions, *, known: bool = False) -> None:
    """Raise FatalError for another's Node. A `known` one is ours even without its annotation."""
    owner = annotations_of(node).get(PROVIDER_ANNOTATION, options.provider if known else None)
    if owner != options.provider and not options.adopt:
        whose = f"belongs to provider {owner!r}" if owner else "was not created by vknode"
        raise FatalError(
            f"Node {name_of(node)!r} exists and {whose}:"
            " choose another --node-name, or take it over with --adopt-node"
        )
