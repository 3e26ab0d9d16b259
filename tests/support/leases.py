"""These play the API server's leases, and the agents that compete for them, in virtual time."""

from contextlib import asynccontextmanager

import anyio

from vknode import Broadcast
from vknode.kube.errors import Conflict
from vknode.node.lease import LeaseRenewer, LeaseTiming
from vknode.node.lease.handover import Handover


class LeaseStore:
    """One lease behind compare-and-swap, on a server that can be down."""

    def __init__(self):
        self.lease, self.error, self.error_delay, self._version = None, None, 0, 0

    async def find(self, path):
        if error := self.error:
            await anyio.sleep(self.error_delay)
            raise error
        return self.lease

    async def create(self, path, body):
        if await self.find(path):
            raise Conflict(409, "")
        return self._store(body)

    async def replace(self, path, body):
        current = await self.find(path)
        if not current or body["metadata"]["resourceVersion"] != self._version:
            raise Conflict(409, "")
        return self._store(body)

    def _store(self, body):
        self._version += 1
        self.lease = body | {"metadata": body["metadata"] | {"resourceVersion": self._version}}
        return self.lease


class Agent:
    def __init__(self, store, instance, duration=40, interval=10, node=None):
        self.handover = Handover(instance, lambda: node)
        timing = LeaseTiming(duration, interval)
        self.lease = LeaseRenewer(
            store, "n", Broadcast("uid"), timing, lambda: None, handover=self.handover
        )

    @asynccontextmanager
    async def running(self):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self.lease.run)
            yield
            tasks.cancel_scope.cancel()

    async def waited(self, limit=1000):
        """Run until pod work may begin. Gives the time that took, or None at the limit."""
        began = anyio.current_time()
        async with self.running():
            with anyio.move_on_after(limit):
                await self.handover.done.wait()
        return anyio.current_time() - began if self.handover.done.is_set() else None
