"""Agents that hold their nodes' leases, and that can crash, stop gracefully or be paused."""

import asyncio
import contextvars
from functools import partial

import anyio

from tests.support.model.world import agent
from tests.support.virtual_time import VirtualTimeLoop
from vknode import Broadcast, FatalError
from vknode.errors import ungrouped
from vknode.node.lease import LeaseRenewer, LeaseTiming
from vknode.node.lease.handover import Handover

LEASE = LeaseTiming(duration=40, interval=10)
DRAIN_TIMEOUT = 20
_current = contextvars.ContextVar("agent", default=None)


class PausingLoop(VirtualTimeLoop):
    """Holds back every callback of a paused agent, as SIGSTOP does."""

    def call_soon(self, callback, *arguments, context=None):
        context = contextvars.copy_context() if context is None else context
        return super().call_soon(_unless_paused, context, callback, *arguments, context=context)

    def call_at(self, when, callback, *arguments, context=None):
        context = contextvars.copy_context() if context is None else context
        return super().call_at(when, _unless_paused, context, callback, *arguments, context=context)


def _unless_paused(context, callback, *arguments):
    owner = _current.get()
    if owner and owner.held_back is not None:
        owner.held_back.append((callback, arguments, context))
    else:
        callback(*arguments)


class Agent:
    """One life of an agent that manages whichever Nodes the store has."""

    def __init__(self, loop, store, kind, instance, *, healthy):
        self.instance = instance
        self.held_back = None
        self.parts = None
        self._loop = loop
        self._store = store
        self._leases = {}
        self._serving = {}
        context = contextvars.copy_context()
        context.run(_current.set, self)
        self.task = loop.create_task(self._run(kind, healthy), context=context)

    async def _run(self, kind, healthy):
        try:
            with ungrouped():
                async with (
                    agent(self._store, kind, healthy=healthy, managing=True) as self.parts,
                    anyio.create_task_group() as tasks,
                ):
                    for node in self._store.nodes:
                        self._serving[node] = anyio.CancelScope()
                        tasks.start_soon(self._serve, node)
                    await anyio.sleep_forever()
        except FatalError as error:
            return error

    async def _serve(self, node):
        handover = Handover(self.instance, lambda: None)
        lease = LeaseRenewer(
            self._store.leases, node, Broadcast("uid"), LEASE, lambda: None, handover=handover
        )
        self._leases[node] = lease
        with self._serving[node]:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(lease.run)
                await handover.done.wait()
                self.parts.pods.take(node, lease.tenure)

    def crash(self):
        self.parts.scope.cancel()

    async def stop_gracefully(self):
        """Returns whether the drain was finished in time."""
        with anyio.move_on_after(DRAIN_TIMEOUT) as waiting:
            await self.parts.pods.drain()
        self.crash()
        await asyncio.wait([self.task])
        for lease in self._leases.values():
            await lease.release()
        return not waiting.cancelled_caught

    def node_deleted(self, node):
        self._loop.call_soon(self._serving[node].cancel)
        self._loop.call_soon(self.parts.pods.release_when_empty, node)

    def pause(self):
        self.held_back = []

    def resume(self):
        callbacks, self.held_back = self.held_back, None
        for callback, arguments, context in callbacks:
            self._loop.call_soon(partial(callback, *arguments), context=context)
