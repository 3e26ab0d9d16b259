"""The node's heartbeat. It says that the agent is reachable, and waits for nothing else."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

import anyio

from vknode import clock
from vknode.concurrency.backoff import Backoff
from vknode.concurrency.broadcast import Broadcast, Changes
from vknode.kube.client import Client
from vknode.kube.errors import ApiError, Conflict, NotFound
from vknode.kube.objects import Object
from vknode.node.duplicates import DuplicateAgentDetector
from vknode.node.handover import Handover
from vknode.node.schedule import ALONE, RenewalSchedule
from vknode.telemetry.failures import FailureLog
from vknode.telemetry.metrics import LEASE_LATENCY
from vknode.values import micro_timestamp

LEASES = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases"
_ATTEMPTS = 5


@dataclass(frozen=True)
class LeaseTiming:
    duration: float
    interval: float


def next_lease(
    base: Object | None, name: str, node_uid: str | None, duration: float, now: datetime
) -> Object:
    """`base` renewed, or a new lease. It is owned by the Node as it is now, if that is known."""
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
    return base | {"metadata": metadata, "spec": base.get("spec", {}) | renewal}


class LeaseRenewer:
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
        self._client = client
        self._name = name
        self._path = f"{LEASES}/{name}"
        self._node_uid = node_uid
        self._timing = timing
        self._on_repeated_failure = on_repeated_failure
        self._schedule = schedule
        self._duplicates = DuplicateAgentDetector(name)
        self._handover = handover
        self.cached: Object | None = None
        self.healthy = Broadcast(False)
        """Whether the latest renewal succeeded."""
        self.renewed_at = anyio.current_time()
        self.failures = FailureLog("lease.renew", schedule.log, node=name)

    async def run(self) -> None:
        timing, schedule = self._timing, self._schedule
        backoff, node = Backoff(0.2, min(7, timing.interval)), Changes(self._node_uid)
        new = not self._node_uid.value
        if new:
            await node.wait()
        while True:
            started = anyio.current_time()
            try:
                await self.sync(new=new)
            except ApiError as error:
                self.healthy.set(False)
                self.failures.failed(str(error))
                if self._handover:
                    self._handover.renewal_failed()
                await node.wait(backoff.delay())
                continue
            finally:
                new = False
            if self.cached:
                self.renewed_at = anyio.current_time()
                LEASE_LATENCY.observe(self.renewed_at - started)
                self.failures.succeeded()
            self.healthy.set(self.cached is not None)
            backoff.reset()
            slack = (timing.duration - timing.interval) / 2
            due = schedule.next_turn(started, schedule.jittered(timing.interval), slack)
            if self._handover and self._handover.deadline > started:
                due = min(due, self._handover.deadline)
            await node.wait(due - anyio.current_time())

    async def sync(self, *, new: bool = False) -> None:
        """Renew once. At rest this is a single PUT, and for a `new` Node a single POST."""
        base, self.cached = self.cached, None
        if new:
            with suppress(Conflict):
                self.cached = await self._client.create(LEASES, self._renewed(None))
        if not self.cached and (base := base or await self._read()):
            self.cached = await self.update(base)
        # With no Node to own it, a new lease would never be collected.
        if self.cached is None and self._node_uid.value:
            self.cached = await self._client.create(LEASES, self._renewed(None))
        if self.cached:
            self._duplicates.renewal_succeeded()
            if self._handover:
                self._handover.renewal_succeeded(self.cached)

    async def update(self, base: Object) -> Object | None:
        """Renew `base` in up to five attempts. None means that the lease no longer exists."""
        lease: Object | None = base
        attempt = 0
        while lease:
            attempt += 1
            try:
                return await self._client.replace(self._path, self._renewed(lease))
            except ApiError as error:
                if attempt == _ATTEMPTS:
                    raise
                if isinstance(error, Conflict | NotFound):
                    lease = await self._read()
                    continue
                if self._handover:
                    self._handover.renewal_failed()
                if error.code == 0 and attempt > 1:
                    self._on_repeated_failure()
                elif error.code in (401, 403, 429):  # asking again at once cannot help
                    raise
        return None

    async def release(self) -> None:
        """Let any successor work on pods at once. Call it only after our pod work has stopped."""
        if self._handover and self._handover.done.is_set():
            lease = await self._client.find(self._path)
            if lease and (released := self._handover.released(lease)):
                await self._client.replace(self._path, released)

    async def _read(self) -> Object | None:
        if lease := await self._client.find(self._path):
            renewed_by_another = self._duplicates.inspect(lease)
            if self._handover:
                self._handover.inspect(lease, renewed_by_another=renewed_by_another)
        return lease

    def _renewed(self, base: Object | None) -> Object:
        uid, now = self._node_uid.value, clock.now()
        lease = self._duplicates.signed(
            next_lease(base, self._name, uid, self._timing.duration, now)
        )
        return self._handover.signed(lease) if self._handover else lease
