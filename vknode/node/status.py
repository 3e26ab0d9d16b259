"""This module registers a Node, writes its status, and repairs outside changes to our fields.

The writer keeps no picture of the Node. Whenever one of its inputs changes, and at each interval,
it asks `desired.py` what the Node should be and `patch.py` what differs. So a Node that somebody
deletes is registered again, and one that somebody edits is put right, by the same few lines.
"""

from dataclasses import dataclass

import anyio
import structlog

from vknode.backend.hosted import PingResult
from vknode.concurrency.backoff import Backoff
from vknode.concurrency.broadcast import Broadcast, Changes
from vknode.contract.node import NodeDescription
from vknode.kube.client import Client
from vknode.kube.errors import ApiError, Conflict, NotFound
from vknode.kube.events import Recorder, Subject
from vknode.kube.informer import Informer
from vknode.kube.objects import Object, uid_of
from vknode.node.desired import DesiredNode, NodeOptions, desired_node
from vknode.node.ownership import provider_id_conflict
from vknode.node.patch import new_node, status_patch
from vknode.node.polling import Undescribed
from vknode.node.readiness import STARTING, Health, PodAccess, published_ready
from vknode.node.registrations import NODES, Registrations
from vknode.node.schedule import RenewalSchedule
from vknode.podspec.values import timestamp
from vknode.system import clock
from vknode.telemetry.failures import FailureLog
from vknode.telemetry.metrics import STATUS_WRITE_ERRORS

log = structlog.get_logger()

_LEAST_WRITE_INTERVAL = 0.5  # limits the rate if another writer keeps undoing ours
_LONGEST_RETRY_DELAY = 7
_FIRST_INPUT_WAIT = 1


@dataclass(frozen=True, kw_only=True)
class StatusInputs:
    """A Node's status follows from these values, which other tasks keep up to date."""

    node: Broadcast[Object | None]
    description: Broadcast[NodeDescription | Undescribed]
    ping: Broadcast[PingResult]
    pods: Broadcast[PodAccess]
    lease_healthy: Broadcast[bool]
    is_anothers: Broadcast[bool]
    """This says whether another agent still has the node, and so writes its status."""
    has_kindnet: Broadcast[bool]
    survives_outage: bool

    @property
    def health(self) -> Health:
        return Health(
            ping=self.ping.value, pods=self.pods.value, survives_outage=self.survives_outage
        )

    def changes(self) -> Changes:
        """Begin to follow every input that can change."""
        return Changes(
            self.node,
            self.description,
            self.ping,
            self.pods,
            self.lease_healthy,
            self.is_anothers,
            self.has_kindnet,
        )


def node_subject(name: str) -> Subject:
    """Return the subject of a Node's Events. `kubectl describe node` wants the name as its UID."""
    return Subject("Node", "", name, uid=name, node=name)


class StatusWriter:
    """This is the task that writes one Node."""

    def __init__(
        self,
        client: Client,
        informer: Informer,
        recorder: Recorder,
        registrations: Registrations,
        name: str,
        options: NodeOptions,
        inputs: StatusInputs,
        interval: float,
        schedule: RenewalSchedule,
    ) -> None:
        self._client = client
        self._informer = informer
        self._recorder = recorder
        self._registrations = registrations
        self._name = name
        self._options = options
        self._inputs = inputs
        self._interval = interval
        self._schedule = schedule
        self._is_in_fleet = schedule.phase is not None
        self._log = schedule.log or log
        self._reported_conflict: str | None = None
        self.failures = FailureLog("node.write", schedule.log, node=name)

    async def run(self) -> None:
        """Write the Node whenever it differs, and its conditions at least once in each interval."""
        backoff = Backoff(_LEAST_WRITE_INTERVAL, min(_LONGEST_RETRY_DELAY, self._interval))
        await self._wait_for_first_inputs()
        changes = self._inputs.changes()
        due = clock.monotonic()
        if self._is_in_fleet:  # a restarted fleet must not write every Node at once
            due = self._schedule.next_turn(due, self._interval, slack=0)
        while True:
            started = clock.monotonic()
            is_due = started >= due
            try:
                wrote = await self._sync(heartbeat=is_due)
            except ApiError as error:
                self._write_failed(error)
                await anyio.sleep(backoff.delay())
                continue
            self.failures.succeeded()
            backoff.reset()
            if wrote or is_due:
                due = self._schedule.next_turn(started, self._interval)
                await anyio.sleep_until(min(due, started + _LEAST_WRITE_INTERVAL))
            await changes.wait(due - clock.monotonic())

    async def _wait_for_first_inputs(self) -> None:
        """Wait briefly for each input, so that the first write is complete and needs no second."""
        inputs = self._inputs
        if isinstance(inputs.description.value, Undescribed):
            await Changes(inputs.description).wait(_FIRST_INPUT_WAIT)
        if inputs.ping.value.healthy is None and not inputs.node.value:
            await Changes(inputs.ping).wait(_FIRST_INPUT_WAIT)
        if inputs.pods.value.allowed is None:
            await Changes(inputs.pods).wait(_FIRST_INPUT_WAIT)

    def _write_failed(self, error: ApiError) -> None:
        if isinstance(error, Conflict):
            return  # the watch will bring the newer Node
        self.failures.failed(str(error))
        if not isinstance(error, NotFound):
            STATUS_WRITE_ERRORS.labels("Node").inc()

    async def _sync(self, *, heartbeat: bool) -> bool:
        """Write what differs, and say whether there was anything."""
        inputs = self._inputs
        description = inputs.description.value
        if isinstance(description, NodeDescription) and description._is_unreachable:
            return False
        now = timestamp(clock.now())
        desired = desired_node(
            self._name,
            self._options,
            description,
            inputs.health,
            has_kindnet=inputs.has_kindnet.value,
        )
        node = inputs.node.value
        if node is None:
            await self._register(desired, now)
            return True
        if inputs.is_anothers.value:
            return False
        patch = status_patch(
            node, desired, now, heartbeat=heartbeat, lease_healthy=inputs.lease_healthy.value
        )
        if patch:
            patched = await self._client.patch(f"{NODES}/{self._name}/status", patch)
            self._informer.wrote(patched)
            self._announce_readiness(node, patched)
        wrote_provider_id = await self._set_provider_id(node, desired)
        return bool(patch) or wrote_provider_id

    async def _register(self, desired: DesiredNode, now: str) -> None:
        created = await self._registrations.create(self._client, new_node(desired, now))
        self._log.info("node.registered", node=self._name)
        self._informer.wrote(created)
        if not self._is_in_fleet:  # registering a fleet would record thousands of Events
            self._announce_readiness(None, created)

    async def _set_provider_id(self, node: Object, desired: DesiredNode) -> bool:
        """Set `spec.providerID` if that is due, and say whether it was.

        The field can be set only once, and not through the status.
        """
        if node["spec"].get("providerID"):
            self._report_conflict(provider_id_conflict(node, desired.chosen_provider_id))
            return False
        if not desired.provider_id:
            return False
        patch = {"metadata": {"uid": uid_of(node)}, "spec": {"providerID": desired.provider_id}}
        patched = await self._client.patch(f"{NODES}/{self._name}", patch)
        self._informer.wrote(patched)
        return True

    def _report_conflict(self, conflict: str | None) -> None:
        """Warn once of a `providerID` that differs. Exiting would leave the pods unattended."""
        if conflict and conflict != self._reported_conflict:
            self._log.warning("node.provider_id_differs", node=self._name, cause=conflict)
            subject = node_subject(self._name)
            self._recorder.record(subject, "ProviderIDDiffers", conflict, warning=True)
        self._reported_conflict = conflict

    def _announce_readiness(self, old: Object | None, new: Object) -> None:
        """Log and record an Event if a write of ours has changed whether the Node is Ready."""
        before = published_ready(old)
        after = published_ready(new)
        if after.get("status") == before.get("status") or after["reason"] == STARTING:
            return
        subject = node_subject(self._name)
        if after["status"] == "True":
            self._log.info("node.ready", node=self._name)
            self._recorder.record(subject, "NodeReady", after["message"])
        else:
            self._log.warning("node.not_ready", node=self._name, cause=after["message"])
            self._recorder.record(subject, "NodeNotReady", after["message"], warning=True)
