"""One node's tasks, and the broadcasts that join them."""

from dataclasses import dataclass
from functools import partial

from anyio.abc import TaskGroup

from vknode.backend import Backend
from vknode.concurrency.broadcast import Bell, Broadcast
from vknode.concurrency.supervise import supervise
from vknode.contract.node import NodeDescription
from vknode.errors import FatalError
from vknode.kube.cache import Cache
from vknode.kube.connection import Connection
from vknode.kube.events import Recorder
from vknode.kube.objects import Object, annotations_of, conditions_of, name_of, uid_of
from vknode.node.describe import Undescribed, keep_describing
from vknode.node.lease import LeaseRenewer, LeaseTiming
from vknode.node.seat import Seat
from vknode.node.status import StatusInputs, StatusWriter
from vknode.node.wanted import PROVIDER_ANNOTATION, NodeOptions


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
    cache: Cache
    recorder: Recorder
    backend: Backend
    options: NodeOptions
    timing: NodeTiming


class NodeKeeper:
    def __init__(self, name: str, shared: Shared, seat: Seat) -> None:
        self._name = name
        self._seat = seat
        self._shared = shared
        self._node = Broadcast[Object | None](None)
        self._uid = Broadcast[str | None](None)
        self._hints = Bell()
        self._description = Broadcast[NodeDescription | Undescribed](Undescribed())
        connection, timing = shared.connection, shared.timing
        self.lease = (
            LeaseRenewer(
                connection.heartbeats, name, self._uid, timing.lease, connection.suspect, seat
            )
            if timing.lease
            else None
        )
        self._status = StatusWriter(
            connection.requests if self.lease else connection.heartbeats,
            shared.cache,
            shared.recorder,
            name,
            shared.options,
            StatusInputs(
                node=self._node,
                description=self._description,
                ping=shared.backend.health,
                reachable=self.lease.held if self.lease else Broadcast(True),
            ),
            timing.status_interval if self.lease else timing.heartbeat_interval,
            seat,
        )

    def start(self, tasks: TaskGroup) -> None:
        describe = partial(
            keep_describing,
            self._name,
            partial(self._shared.backend.describe_node, self._name),
            self._shared.timing.status_interval,
            self._hints,
            self._description,
            self._seat,
        )
        tasks.start_soon(supervise, "describe", describe)
        tasks.start_soon(supervise, "status", self._status.run)
        if self.lease:
            tasks.start_soon(supervise, "lease", self.lease.run)

    def observe(self, node: Object | None) -> None:
        """Pass on the Node as the server has it, unless it is somebody else's."""
        if node:
            refuse_foreign(node, self._shared.options, known=uid_of(node) == self._uid.value)
        self._node.set(node)
        self._uid.set(uid_of(node) if node else None)

    def describe_again(self) -> None:
        self._hints.ring()

    def problem(self) -> str:
        """Why the node is not in service, or nothing."""
        if not (node := self._node.value):
            return self._status.trouble.cause or "not registered yet"
        if self.lease and not self.lease.held.value:
            return self.lease.trouble.cause or "no lease yet"
        if not (ping := self._shared.backend.health.value).healthy:
            return ping.cause
        ready = conditions_of(node).get("Ready", {})
        return self._status.trouble.cause or (
            "" if ready.get("status") == "True" else ready.get("message") or "not Ready"
        )


def refuse_foreign(node: Object, options: NodeOptions, *, known: bool = False) -> None:
    """If the annotation is stripped from a Node that is `known` to be ours, we put it back."""
    theirs = annotations_of(node).get(PROVIDER_ANNOTATION, options.provider if known else None)
    if theirs != options.provider and not options.adopt:
        whose = f"belongs to provider {theirs!r}" if theirs else "was not created by vknode"
        raise FatalError(
            f"Node {name_of(node)!r} exists and {whose}:"
            " choose another --node-name, or take it over with --adopt-node"
        )
