"""Registers the Node, writes its status, and repairs outside changes to our fields."""

from dataclasses import dataclass

import anyio
import structlog

from vknode import clock
from vknode.concurrency.backoff import Backoff
from vknode.concurrency.broadcast import Broadcast, Changes
from vknode.contract.node import NodeDescription
from vknode.kube.client import Client
from vknode.kube.errors import ApiError, Conflict, NotFound
from vknode.kube.events import Recorder, Subject
from vknode.kube.informer import Informer
from vknode.kube.objects import Object, conditions_of, uid_of
from vknode.node.describe import Undescribed
from vknode.node.desired import DesiredNode, NodeOptions, desired_node
from vknode.node.patch import new_node, status_patch
from vknode.node.readiness import STARTING, Health, PodAccess
from vknode.node.schedule import RenewalSchedule
from vknode.provider_client import PingResult
from vknode.telemetry.failures import FailureLog
from vknode.telemetry.metrics import STATUS_WRITE_ERRORS
from vknode.values import timestamp

log = structlog.get_logger()

NODES = "/api/v1/nodes"
_LEAST_WRITE_INTERVAL = 0.5  # limits the rate if another writer keeps undoing ours
_FIRST_INPUT_WAIT = 1


@dataclass(frozen=True, kw_only=True)
class StatusInputs:
    node: Broadcast[Object | None]
    description: Broadcast[NodeDescription | Undescribed]
    ping: Broadcast[PingResult]
    pods: Broadcast[PodAccess]
    lease_healthy: Broadcast[bool]
    survives_outage: bool

    @property
    def health(self) -> Health:
        return Health(
            ping=self.ping.value, pods=self.pods.value, survives_outage=self.survives_outage
        )


class StatusWriter:
    def __init__(
        self,
        client: Client,
        informer: Informer,
        recorder: Recorder,
        name: str,
        options: NodeOptions,
        inputs: StatusInputs,
        interval: float,
        schedule: RenewalSchedule,
    ) -> None:
        self._client = client
        self._informer = informer
        self._recorder = recorder
        self._name = name
        self._options = options
        self._inputs = inputs
        self._interval = interval
        self._schedule = schedule
        self._log = schedule.log or log
        self.failures = FailureLog("node.write", schedule.log, node=name)

    async def run(self) -> None:
        inputs, backoff = self._inputs, Backoff(_LEAST_WRITE_INTERVAL, min(7, self._interval))
        # Waiting briefly for each input makes the first write complete, which saves a second.
        if isinstance(inputs.description.value, Undescribed):
            await Changes(inputs.description).wait(_FIRST_INPUT_WAIT)
        if inputs.ping.value.healthy is None and not inputs.node.value:
            await Changes(inputs.ping).wait(_FIRST_INPUT_WAIT)
        if inputs.pods.value.allowed is None:
            await Changes(inputs.pods).wait(_FIRST_INPUT_WAIT)
        changes = Changes(
            inputs.node, inputs.description, inputs.ping, inputs.pods, inputs.lease_healthy
        )
        due = anyio.current_time()
        if self._schedule.phase is not None:  # a restarted fleet must not write every Node at once
            due = self._schedule.next_turn(due, self._interval, slack=0)
        while True:
            started = anyio.current_time()
            try:
                wrote = await self._sync(heartbeat=started >= due)
            except ApiError as error:
                if not isinstance(error, Conflict):  # the watch will bring the newer Node
                    self.failures.failed(str(error))
                if not isinstance(error, Conflict | NotFound):
                    STATUS_WRITE_ERRORS.labels("Node").inc()
                await anyio.sleep(backoff.delay())
                continue
            self.failures.succeeded()
            backoff.reset()
            if wrote or started >= due:
                due = self._schedule.next_turn(started, self._interval)
                await anyio.sleep_until(min(due, started + _LEAST_WRITE_INTERVAL))
            await changes.wait(due - anyio.current_time())

    async def _sync(self, *, heartbeat: bool) -> bool:
        """Write what differs, and say whether there was anything."""
        inputs, now = self._inputs, timestamp(clock.now())
        desired = desired_node(self._name, self._options, inputs.description.value, inputs.health)
        if (node := inputs.node.value) is None:
            created = await self._client.create(NODES, new_node(desired, now))
            self._log.info("node.registered", node=self._name)
            self._wrote(None, created)
            return True
        patch = status_patch(
            node, desired, now, heartbeat=heartbeat, lease_healthy=inputs.lease_healthy.value
        )
        if patch:
            self._wrote(node, await self._client.patch(f"{NODES}/{self._name}/status", patch))
        return await self._set_provider_id(node, desired) or bool(patch)

    async def _set_provider_id(self, node: Object, desired: DesiredNode) -> bool:
        """`spec.providerID` can be set only once, and not through the status."""
        if not desired.provider_id or node["spec"].get("providerID"):
            return False
        patch = {"metadata": {"uid": uid_of(node)}, "spec": {"providerID": desired.provider_id}}
        self._informer.wrote(await self._client.patch(f"{NODES}/{self._name}", patch))
        return True

    def _wrote(self, old: Object | None, new: Object) -> None:
        self._informer.wrote(new)
        before, after = (conditions_of(node or {}).get("Ready", {}) for node in (old, new))
        if after.get("status") == before.get("status") or after["reason"] == STARTING:
            return
        if not old and self._schedule.phase is not None:
            return  # registering a fleet would record thousands of Events
        # `kubectl describe node` looks for Events whose UID is the node's name.
        subject = Subject("Node", "", self._name, uid=self._name, node=self._name)
        if after["status"] == "True":
            self._log.info("node.ready", node=self._name)
            self._recorder.record(subject, "NodeReady", after["message"])
        else:
            self._log.warning("node.not_ready", node=self._name, cause=after["message"])
            self._recorder.record(subject, "NodeNotReady", after["message"], warning=True)
