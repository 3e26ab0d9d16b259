"""Electing one of several agents to manage a node.

A lease has expired when we have not seen it change for its duration, by our own monotonic clock;
the times written in it are never compared. The leader gives up earlier than that, at its renew
deadline. This is not fencing: a request that is already on its way may still land.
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

from vknode import clock
from vknode.concurrency.broadcast import Broadcast, Changes
from vknode.concurrency.leader_deadline import confirm, leader_deadline
from vknode.concurrency.supervise import supervise
from vknode.kube.connection import Connection
from vknode.kube.errors import ApiError, Conflict, NotFound
from vknode.kube.informer import Informer
from vknode.kube.objects import Object
from vknode.telemetry.failures import FailureLog
from vknode.values import micro_timestamp

log = structlog.get_logger()

_RELEASE_DEADLINE = 0.5


@dataclass(frozen=True)
class LeaderLease:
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
    duration: float
    renew_deadline: float
    retry_period: float


def holder_of(lease: Object | None) -> str:
    return str((lease or {}).get("spec", {}).get("holderIdentity", ""))


class Election:
    def __init__(self, connection: Connection, lease: LeaderLease, timing: ElectionTiming) -> None:
        self._connection = connection
        self._client = connection.heartbeats
        self._lease = lease
        self._timing = timing
        self._identity = f"{os.environ.get('HOSTNAME') or socket.gethostname()}_{uuid.uuid4()}"
        self._observed = Broadcast[Object]({})  # the lease's spec
        self._observed_at = -math.inf
        self._failures = FailureLog("election.write", lease=lease.name)
        selector = {"fieldSelector": f"metadata.name={lease.name}"}
        self._informer = Informer(
            connection.watches, lease.collection, selector, lambda _, lease: self._observe(lease)
        )

    def problems(self) -> list[str]:
        """A standby is ready when it could take over."""
        if cause := self._informer.failures.cause or self._failures.cause:
            return [cause]
        return [] if self._informer.synced.value else ["reading the leader lease"]

    async def run(self, lead: Callable[[], Awaitable[None]]) -> None:
        """Run `lead` whenever we are the leader, and cancel it when we no longer are."""
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(supervise, "election watch", self._informer.run)
                await self._informer.wait_synced()
                while True:
                    lease, since = await self._acquire()
                    log.info("election.won", identity=self._identity)
                    with leader_deadline(since + self._timing.renew_deadline) as term:
                        async with anyio.create_task_group() as leading:
                            leading.start_soon(self._keep_renewing, lease, term)
                            await lead()
                    log.warning("election.lost", identity=self._identity)
        finally:
            with anyio.move_on_after(_RELEASE_DEADLINE, shield=True), suppress(ApiError):
                await self._release()

    def _observe(self, lease: Object | None) -> None:
        # The holder of a deleted lease still leads, so its duration must still run out.
        if lease and lease.get("spec", {}) != self._observed.value:
            if holder_of(lease) not in ("", self._identity, self._holder):
                log.info("election.standing_by", leader=holder_of(lease))
            self._observed_at = anyio.current_time()
            self._observed.set(lease.get("spec", {}))

    @property
    def _holder(self) -> str:
        return holder_of({"spec": self._observed.value})

    def _time_until_free(self) -> float:
        if self._holder in ("", self._identity):
            return 0
        duration = float(self._observed.value.get("leaseDurationSeconds", self._timing.duration))
        return self._observed_at + duration - anyio.current_time()

    async def _acquire(self) -> tuple[Object, float]:
        """The lease as we wrote it, and the time before that write."""
        changes = Changes(self._observed)
        while True:
            if (wait := self._time_until_free()) > 0:
                self._failures.succeeded()
                await changes.wait(wait)
                continue
            since = anyio.current_time()
            if lease := await self._try_acquire_or_renew(None):
                return lease, since
            await changes.wait(self._timing.retry_period)

    async def _keep_renewing(self, lease: Object | None, term: anyio.CancelScope) -> None:
        since = anyio.current_time()
        while self._holder == self._identity:
            await anyio.sleep_until(since + self._timing.retry_period)
            since = anyio.current_time()
            if lease := await self._try_acquire_or_renew(lease):
                await confirm()
                term.deadline = since + self._timing.renew_deadline
        term.cancel()

    async def _try_acquire_or_renew(self, cached: Object | None) -> Object | None:
        """Write our identity into the lease if it is ours or free. Returns None on failure."""
        with anyio.move_on_after(self._timing.renew_deadline / 3):  # leaves time for another try
            try:
                if cached:
                    with suppress(Conflict, NotFound):
                        return await self._write(cached)
                self._observe(lease := await self._client.find(self._lease.path))
                return await self._write(lease) if self._time_until_free() <= 0 else None
            except Conflict:
                return None
            except ApiError as error:
                self._failures.failed(str(error))
                return None
        self._failures.failed("the API server does not answer")
        self._connection.reconnect()
        return None

    async def _write(self, base: Object | None) -> Object:
        now, spec = micro_timestamp(clock.now()), (base or {}).get("spec", {})
        if holder_of(base) != self._identity:
            spec = {"acquireTime": now, "leaseTransitions": spec.get("leaseTransitions", -1) + 1}
        spec = spec | {
            "holderIdentity": self._identity,
            "leaseDurationSeconds": math.ceil(self._timing.duration),
            "renewTime": now,
        }
        if base:
            lease = await self._client.replace(self._lease.path, base | {"spec": spec})
        else:
            new = {"metadata": {"name": self._lease.name}, "spec": spec}
            lease = await self._client.create(self._lease.collection, new)
        self._informer.wrote(lease)
        self._observe(lease)
        self._failures.succeeded()
        return lease

    async def _release(self) -> None:
        if self._holder != self._identity:
            return
        lease = await self._client.find(self._lease.path)
        if lease and holder_of(lease) == self._identity:
            spec = lease["spec"] | {"holderIdentity": ""}
            await self._client.replace(self._lease.path, lease | {"spec": spec})
            log.info("election.released")
