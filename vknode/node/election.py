"""This module elects one of several agents to run a node, through a Lease of the election's own.

That Lease has expired when we have not seen it change for its duration, by our own monotonic clock;
the times written in it are never compared. The leader gives up earlier than that, at its renew
deadline (`concurrency/leader_deadline.py`). This is not fencing: a request that is already on its
way may still land. `leader.py` finds the winner from outside.
"""

import math
import os
import socket
import uuid
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass

import anyio
import structlog

from vknode.concurrency.broadcast import Broadcast, Changes
from vknode.concurrency.leader_deadline import confirm, leader_deadline
from vknode.concurrency.supervise import supervise
from vknode.kube.connection import Connection
from vknode.kube.errors import ApiError, Conflict, NotFound
from vknode.kube.informer import Informer
from vknode.kube.objects import Object
from vknode.podspec.values import micro_timestamp
from vknode.system import clock
from vknode.telemetry.failures import FailureLog

log = structlog.get_logger()

_RELEASE_DEADLINE = 0.5
_TRIES_PER_DEADLINE = 3  # so that a request that hangs leaves the leader time for another
_NOBODY = ""


@dataclass(frozen=True)
class LeaderLease:
    """This says where the Lease of the election for one node is kept."""

    namespace: str
    node: str

    @property
    def name(self) -> str:
        return f"vknode-{self.node}"

    @property
    def collection(self) -> str:
        return f"/apis/coordination.k8s.io/v1/namespaces/{self.namespace}/leases"

    @property
    def path(self) -> str:
        return f"{self.collection}/{self.name}"


@dataclass(frozen=True)
class ElectionTiming:
    """These are the three times of an election, in seconds."""

    duration: float
    """A standby takes over once it has seen no renewal for this long."""
    renew_deadline: float
    """A leader gives up once it has not renewed for this long."""
    retry_period: float
    """A leader renews this often, and a standby waits this long after a failed try."""


def holder_of(lease: Object | None) -> str:
    """Return the identity of a Lease's holder, or an empty string if it has none."""
    if not lease:
        return _NOBODY
    return str(lease.get("spec", {}).get("holderIdentity", _NOBODY))


class Election:
    """This is one agent's part in an election, as a standby and as the leader by turns."""

    def __init__(self, connection: Connection, lease: LeaderLease, timing: ElectionTiming) -> None:
        self._connection = connection
        self._client = connection.heartbeats
        self._lease = lease
        self._timing = timing
        host = os.environ.get("HOSTNAME") or socket.gethostname()  # in a pod, the pod's name
        self._identity = f"{host}_{uuid.uuid4()}"
        self._observed_spec = Broadcast[Object]({})
        self._observed_at = -math.inf  # when the spec was last seen to change
        self._failures = FailureLog("election.write", lease=lease.name)
        selector = {"fieldSelector": f"metadata.name={lease.name}"}
        self._informer = Informer(
            connection.watches, lease.collection, selector, lambda _, lease: self._observe(lease)
        )

    def problems(self) -> list[str]:
        """Return why this agent could not take over. A standby that could is ready."""
        cause = self._informer.failures.cause or self._failures.cause
        if cause:
            return [cause]
        if not self._informer.synced.value:
            return ["reading the leader lease"]
        return []

    async def run(self, lead: Callable[[], Awaitable[None]]) -> None:
        """Run `lead` whenever we are the leader, and cancel it when we no longer are."""
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(supervise, "election watch", self._informer.run)
                await self._informer.wait_synced()
                while True:
                    await self._serve_one_term(lead)
        finally:
            with anyio.move_on_after(_RELEASE_DEADLINE, shield=True), suppress(ApiError):
                await self._release()

    async def _serve_one_term(self, lead: Callable[[], Awaitable[None]]) -> None:
        """Wait until we have won, and then run `lead` until we have lost."""
        lease, begun = await self._acquire()
        log.info("election.won", identity=self._identity)
        with leader_deadline(begun + self._timing.renew_deadline) as term:
            async with anyio.create_task_group() as leading:
                leading.start_soon(self._keep_renewing, lease, term)
                await lead()
        log.warning("election.lost", identity=self._identity)

    def _observe(self, lease: Object | None) -> None:
        """Take note of the Lease, whether it came from the watch, a read or a write."""
        if not lease:
            return  # the holder of a deleted Lease still leads, so its duration must still run out
        spec = lease.get("spec", {})
        if spec == self._observed_spec.value:
            return
        holder = holder_of(lease)
        if holder not in (_NOBODY, self._identity, self._holder):
            log.info("election.standing_by", leader=holder)
        self._observed_at = anyio.current_time()
        self._observed_spec.set(spec)

    @property
    def _holder(self) -> str:
        return holder_of({"spec": self._observed_spec.value})

    def _time_until_free(self) -> float:
        """Return the seconds until we may write the Lease. Zero or less means that we may now."""
        if self._holder in (_NOBODY, self._identity):
            return 0
        spec = self._observed_spec.value
        duration = float(spec.get("leaseDurationSeconds", self._timing.duration))
        return self._observed_at + duration - anyio.current_time()

    async def _acquire(self) -> tuple[Object, float]:
        """Wait until the Lease is ours. Return it as written, and the time before that write."""
        changes = Changes(self._observed_spec)
        while True:
            remaining = self._time_until_free()
            if remaining > 0:
                self._failures.succeeded()
                await changes.wait(remaining)
                continue
            begun = anyio.current_time()
            lease = await self._try_acquire_or_renew(None)
            if lease:
                return lease, begun
            await changes.wait(self._timing.retry_period)

    async def _keep_renewing(self, lease: Object | None, term: anyio.CancelScope) -> None:
        """Extend `term` with each renewal, and end it if the Lease names somebody else."""
        begun = anyio.current_time()
        while self._holder == self._identity:
            await anyio.sleep_until(begun + self._timing.retry_period)
            begun = anyio.current_time()
            lease = await self._try_acquire_or_renew(lease)
            if lease:
                await confirm()  # a term that has run out meanwhile is not revived
                term.deadline = begun + self._timing.renew_deadline
        term.cancel()

    async def _try_acquire_or_renew(self, cached: Object | None) -> Object | None:
        """Write our identity into the Lease if it is ours or free. Return None on any failure."""
        with anyio.move_on_after(self._timing.renew_deadline / _TRIES_PER_DEADLINE):
            try:
                return await self._acquire_or_renew(cached)
            except Conflict:
                return None
            except ApiError as error:
                self._failures.failed(str(error))
                return None
        self._failures.failed("the API server does not answer")
        self._connection.reconnect()
        return None

    async def _acquire_or_renew(self, cached: Object | None) -> Object | None:
        """Return the Lease as written, or None if it is another's. Raises ApiError."""
        if cached:
            with suppress(Conflict, NotFound):
                return await self._write(cached)
        lease = await self._client.find(self._lease.path)
        self._observe(lease)
        if self._time_until_free() > 0:
            return None
        return await self._write(lease)

    async def _write(self, base: Object | None) -> Object:
        """Replace `base` with a Lease that we hold, or create one if there is none."""
        spec = self._next_spec(base)
        if base:
            lease = await self._client.replace(self._lease.path, base | {"spec": spec})
        else:
            new = {"metadata": {"name": self._lease.name}, "spec": spec}
            lease = await self._client.create(self._lease.collection, new)
        self._informer.wrote(lease)
        self._observe(lease)
        self._failures.succeeded()
        return lease

    def _next_spec(self, base: Object | None) -> Object:
        now = micro_timestamp(clock.now())
        spec: Object = base.get("spec", {}) if base else {}
        if holder_of(base) != self._identity:
            transitions = spec.get("leaseTransitions", -1) + 1  # the first holder makes it 0
            spec = {"acquireTime": now, "leaseTransitions": transitions}
        return spec | {
            "holderIdentity": self._identity,
            "leaseDurationSeconds": math.ceil(self._timing.duration),
            "renewTime": now,
        }

    async def _release(self) -> None:
        """Clear the holder if that is us, so that a standby takes over at once."""
        if self._holder != self._identity:
            return
        lease = await self._client.find(self._lease.path)
        if lease and holder_of(lease) == self._identity:
            spec = lease["spec"] | {"holderIdentity": _NOBODY}
            await self._client.replace(self._lease.path, lease | {"spec": spec})
            log.info("election.released")
