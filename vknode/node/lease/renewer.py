"""This module renews a Node's Lease, which tells Kubernetes that the agent is reachable.

A renewal waits for nothing else: a provider that hangs shows in the Node's status, and not here.
The renewer keeps the Lease as it last wrote it, and reads it only when it has no copy or a write is
refused. Another writer therefore shows as a conflict. The Lease that is read next goes to the
schemes that this package's `__init__.py` compares.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

import anyio

from vknode.concurrency.backoff import Backoff
from vknode.concurrency.broadcast import Broadcast, Changes
from vknode.concurrency.tenure import Tenure
from vknode.kube.client import Client
from vknode.kube.errors import ApiError, Conflict, NotFound
from vknode.kube.objects import Object
from vknode.node.lease.duplicates import DuplicateAgentDetector
from vknode.node.lease.handover import Handover
from vknode.node.schedule import ALONE, RenewalSchedule
from vknode.podspec.values import micro_timestamp
from vknode.system import clock
from vknode.telemetry.failures import FailureLog
from vknode.telemetry.metrics import LEASE_LATENCY

LEASES = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases"

# These three are a kubelet's.
_ATTEMPTS = 5
_FIRST_RETRY_DELAY = 0.2
_LONGEST_RETRY_DELAY = 7

_INTERVALS_OF_TENURE = 3
_LEAST_TENURE = 10

_NO_ANSWER = 0  # the code of an ApiError for a request that got no response
_POINTLESS_TO_REPEAT = (401, 403, 429)  # asking again at once cannot help


@dataclass(frozen=True)
class LeaseTiming:
    """A Lease lasts for `duration` seconds, and is renewed every `interval` seconds."""

    duration: float
    interval: float

    @property
    def tenure(self) -> float:
        """Return how long after a renewal the next one counts as overdue.

        A successor waits for the duration, or until the Node is Unknown, which may be sooner.
        """
        a_few_intervals = max(_INTERVALS_OF_TENURE * self.interval, _LEAST_TENURE)
        return min(self.duration, a_few_intervals)


def next_lease(
    base: Object | None, name: str, node_uid: str | None, duration: float, now: datetime
) -> Object:
    """Return a renewed copy of `base`, or a new Lease. The Node of `node_uid`, if any, owns it."""
    base = base or {"metadata": {"name": name}}
    metadata = dict(base["metadata"])
    if "managedFields" in metadata:  # once they are cleared, the server stops tracking them
        metadata["managedFields"] = [{}]
    if node_uid:
        owner = {"apiVersion": "v1", "kind": "Node", "name": name, "uid": node_uid}
        metadata["ownerReferences"] = [owner]
    renewal = {
        "holderIdentity": name,
        "leaseDurationSeconds": math.ceil(duration),
        "renewTime": micro_timestamp(now),
    }
    spec = base.get("spec", {}) | renewal
    return base | {"metadata": metadata, "spec": spec}


class LeaseRenewer:
    """This keeps the Lease of one Node renewed, and tells other tasks how that is going."""

    def __init__(
        self,
        client: Client,
        name: str,
        node_uid: Broadcast[str | None],
        timing: LeaseTiming,
        on_repeated_failure: Callable[[], None],
        schedule: RenewalSchedule = ALONE,
        handover: Handover | None = None,
    ) -> None:
        """`on_repeated_failure` is called when a retry gets no answer, as on a dead connection."""
        self._client = client
        self._name = name
        self._path = f"{LEASES}/{name}"
        self._node_uid = node_uid
        self._timing = timing
        self._on_repeated_failure = on_repeated_failure
        self._schedule = schedule
        self._duplicates = DuplicateAgentDetector(name)
        self._handover = handover
        self._is_paused = Broadcast(False)
        self.cached: Object | None = None
        """This is the Lease as we last wrote it. It is None during a renewal, or if that failed."""
        self.healthy = Broadcast(False)
        """This says whether the latest renewal succeeded."""
        self.tenure = Tenure(timing.tenure)
        self.first_try_over = anyio.Event()
        """This is set once an attempt to renew has succeeded or failed."""
        self.renewed_at = clock.monotonic()
        self.failures = FailureLog("lease.renew", schedule.log, node=name)

    async def run(self) -> None:
        """Renew at each interval, and at once when the Node's UID changes.

        Raises FatalError if the node turns out to be somebody else's.
        """
        backoff = Backoff(_FIRST_RETRY_DELAY, min(_LONGEST_RETRY_DELAY, self._timing.interval))
        uid_changes = Changes(self._node_uid, self._is_paused)
        node_is_new = not self._node_uid.value
        if node_is_new:
            await uid_changes.wait()
        while True:
            while self._is_paused.value:
                await uid_changes.wait()
            begun = clock.read()
            try:
                await self.sync(new=node_is_new)
            except ApiError as error:
                self.healthy.set(False)
                self.failures.failed(str(error))
                self._attempt_failed(begun)
                await uid_changes.wait(backoff.delay())
            else:
                self._synced(begun)
                backoff.reset()
                due = self._next_renewal(begun.monotonic)
                await uid_changes.wait(due - clock.monotonic())
            node_is_new = False

    def set_paused(self, is_paused: bool) -> None:
        """Stop renewing, as a machine that is lost does, or renew again at once."""
        self._is_paused.set(is_paused)
        if is_paused:
            self.first_try_over.set()

    async def sync(self, *, new: bool = False) -> None:
        """Renew once. At rest this is a single PUT, and for a `new` Node a single POST."""
        base = self.cached
        self.cached = None
        if new:
            with suppress(Conflict):
                self.cached = await self._create()
        if not self.cached:
            base = base or await self._read()
            if base:
                self.cached = await self.update(base)
        # With no Node to own it, a new Lease would never be collected.
        if self.cached is None and self._node_uid.value:
            self.cached = await self._create()
        if self.cached:
            self._duplicates.renewal_succeeded()
            if self._handover:
                self._handover.renewal_succeeded(self.cached)

    async def update(self, base: Object) -> Object | None:
        """Renew `base` in up to five attempts. Return None if the Lease no longer exists."""
        lease: Object | None = base
        attempt = 0
        while lease:
            attempt += 1
            begun = clock.read()
            try:
                return await self._client.replace(self._path, self._renewed(lease))
            except ApiError as error:
                if attempt == _ATTEMPTS:
                    raise
                if isinstance(error, Conflict | NotFound):
                    lease = await self._read()
                    continue
                self._attempt_failed(begun)
                if error.code in _POINTLESS_TO_REPEAT:
                    raise
                if error.code == _NO_ANSWER and attempt > 1:
                    self._on_repeated_failure()
        return None

    async def release(self) -> None:
        """Let any successor work on pods at once. Call it only after our pod work has stopped."""
        handover = self._handover
        if not handover or not handover.done.is_set():
            return
        if self.cached:
            with suppress(Conflict):
                await self._remove_instance(self.cached, handover)
                return
        lease = await self._client.find(self._path)
        if lease:
            await self._remove_instance(lease, handover)

    async def _remove_instance(self, lease: Object, handover: Handover) -> None:
        released = handover.released(lease)
        if released:
            await self._client.replace(self._path, released)

    def _synced(self, begun: clock.Now) -> None:
        """Publish the outcome of a `sync` that raised nothing. It may have found no Lease."""
        self.first_try_over.set()
        self.tenure.tried(begun)
        if self.cached:
            self.tenure.renewed(begun)
            self.renewed_at = clock.monotonic()
            LEASE_LATENCY.observe(self.renewed_at - begun.monotonic)
            self.failures.succeeded()
        self.healthy.set(self.cached is not None)

    def _attempt_failed(self, begun: clock.Now) -> None:
        self.first_try_over.set()
        self.tenure.tried(begun)
        if self._handover:
            self._handover.renewal_failed()

    def _next_renewal(self, last: float) -> float:
        """Return the time of the node's next turn, or the end of a handover if that is sooner."""
        # Moving to the node's phase may use up only half of the time that the Lease has to spare.
        slack = (self._timing.duration - self._timing.interval) / 2
        interval = self._schedule.jittered(self._timing.interval)
        due = self._schedule.next_turn(last, interval, slack)
        if self._handover and self._handover.deadline > last:
            return min(due, self._handover.deadline)
        return due

    async def _create(self) -> Object:
        return await self._client.create(LEASES, self._renewed(None))

    async def _read(self) -> Object | None:
        """Read the Lease, and have each scheme inspect it. Any of them may raise FatalError."""
        lease = await self._client.find(self._path)
        if lease:
            renewed_by_another = self._duplicates.inspect(lease)
            if self._handover:
                self._handover.inspect(lease, renewed_by_another=renewed_by_another)
        return lease

    def _renewed(self, base: Object | None) -> Object:
        """Return the Lease to write next, signed by each scheme."""
        node_uid = self._node_uid.value
        lease = next_lease(base, self._name, node_uid, self._timing.duration, clock.now())
        lease = self._duplicates.signed(lease)
        if self._handover:
            lease = self._handover.signed(lease)
        return lease
