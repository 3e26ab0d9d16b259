"""A ContainerRuntime as a Provider.

A pod at rest is a PodWorker in a dict. Whenever one changes, a single loop decides what comes next
and spawns a task for each container that must be started or stopped. Nothing is stored: a new
agent rebuilds each PodWorker from the pod's published status and from what the runtime has.
"""

import math
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import anyio
from anyio.abc import ByteStream, TaskGroup

from vknode import clock
from vknode.concurrency.broadcast import Changes
from vknode.concurrency.calls import Calls
from vknode.concurrency.generators import closing
from vknode.concurrency.queue import WorkQueue
from vknode.contract.access import LogChunk, LogOptions, Stats, Streams
from vknode.contract.context import Context
from vknode.contract.node import NodeDescription
from vknode.contract.pod import Pod
from vknode.contract.provider import Provider, overrides
from vknode.contract.run import Run, parse_key
from vknode.contract.state import Ended, Gone, Running, State
from vknode.errors import explain
from vknode.runtime.actions import Actions
from vknode.runtime.base import ContainerRuntime
from vknode.runtime.lacks import lack
from vknode.runtime.pod_worker import PodWorker
from vknode.runtime.prober import Prober
from vknode.runtime.state import ContainerState

_SETTLE = 1  # how long start and stop wait for quick work, so that one status write covers it


class RuntimeProvider(Provider):
    runs_init_containers = True
    idempotent_start = True

    def __init__(self, context: Context, runtime: type[ContainerRuntime]) -> None:
        super().__init__(context)
        self._runtime = runtime(context)
        self.volume_kinds = self._runtime.volume_kinds
        self.needs_files = self._runtime.needs_files
        self.poll_interval = self._runtime.poll_interval
        self.call_timeout = self._runtime.call_timeout
        self.survives_outage = self._runtime.survives_outage
        self._calls = Calls()
        self._actions = Actions(self._runtime, self._calls)
        self._groups: dict[str, PodWorker] = {}
        self._found: dict[str, list[Run]] | None = None
        self._queue = WorkQueue[str]()

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        async with (
            self._runtime.lifespan(),
            self._calls.draining(),
            anyio.create_task_group() as tasks,
        ):
            if self._actions.volumes:
                await self._actions.volumes.keys()  # claims the state folder
            tasks.start_soon(self._advance_forever, tasks)
            yield
            tasks.cancel_scope.cancel()

    async def ping(self) -> None:
        await self._runtime.ping()

    async def describe_node(self, name: str) -> NodeDescription:
        return await self._runtime.describe_node(name)

    def refusal(self, manifest: Mapping[str, Any]) -> str | None:
        return lack(self._runtime, manifest) or self._runtime.refusal(manifest)

    async def start(self, run: Run, pod: Pod) -> State:
        group = await self._group(run)
        group.pod = pod
        return await self._settled(group)

    async def update(self, run: Run, pod: Pod) -> None:
        group = await self._group(run)
        group.pod = pod
        group.replace_outdated()
        self._queue.add(run.key)
        if volumes := self._actions.volumes:
            await self._actions.call(volumes.update, run, pod.with_addresses(group.addresses))
        if overrides(self._runtime, "update"):
            await self._actions.call(self._runtime.update, run, pod.with_addresses(group.addresses))

    async def observe(self, runs: Sequence[Run]) -> Mapping[str, State]:
        groups = [await self._group(run) for run in runs if await self._exists(run)]
        alive = {
            (run := group.run_of(slot)).key: (run, group, slot)
            for group in groups
            for slot in group.slots
            if slot.observed.alive
        }

        async def observe(free: list[str]) -> Mapping[str, State]:
            return await self._runtime.observe([alive[key][0] for key in free]) if free else {}

        states = await self._calls.call_batch("observe", alive, observe, self.call_timeout)
        for key, (run, group, slot) in alive.items():
            before = slot.state
            if key in states:
                await self._actions.saw(group, slot, run, states[key])
            if slot.state != before:
                self._changed(group)
        gone: dict[str, State] = dict.fromkeys((run.key for run in runs), Gone())
        return gone | {group.run.key: group.report() for group in groups}

    async def stop(self, run: Run, grace: float) -> State:
        group = await self._group(run)
        group.stop_within(grace)
        state = await self._settled(group)
        if isinstance(state, Ended):
            await self._actions.call(self._runtime.close_sandbox, group.run)
        return state

    async def remove(self, run: Run) -> None:
        group = await self._group(run)
        for slot in group.slots:
            for attempt in range(max(0, slot.attempt - 1), slot.next_attempt + 1):
                await self._actions.remove(group.run_of(slot, attempt))
        await self._actions.call(self._runtime.remove_sandbox, run)
        if volumes := self._actions.volumes:
            await self._actions.call(volumes.remove, run)
        del self._groups[run.key]

    async def discover(self) -> Iterable[Run]:
        found = defaultdict(list)
        folders = await self._actions.volumes.keys() if self._actions.volumes else ()
        for run in (*await self._runtime.discover(), *(Run(key=key) for key in folders)):
            if parts := parse_key(run.key):
                found[parts.pod_key].append(run)
        self._found = {key: runs for key, runs in found.items() if key not in self._groups}
        return [Run(key=key) for key in found]

    async def logs(self, run: Run, options: LogOptions) -> AsyncIterator[LogChunk]:
        group, slot = self._locate(run)
        # During a back-off, the attempt that has just ended is the previous one.
        back = options.previous and not (isinstance(slot.state, Ended) and group.restarts(slot))
        attempt = group.run_of(slot, slot.attempt - back)
        async with closing(self._runtime.logs(attempt, replace(options, previous=False))) as chunks:
            async for chunk in chunks:
                yield chunk

    async def exec(self, run: Run, command: Sequence[str], streams: Streams) -> int:
        group, slot = self._locate(run)
        return await self._runtime.exec(group.run_of(slot), command, streams)

    async def attach(self, run: Run, streams: Streams) -> None:
        group, slot = self._locate(run)
        await self._runtime.attach(group.run_of(slot), streams)

    async def port_forward(self, run: Run, port: int) -> ByteStream:
        return await self._runtime.port_forward(run, port)

    async def stats(self, node: str, runs: Sequence[Run]) -> Stats:
        ours = {
            (run.key, run.container): group.run_of(group.slot(run.container))
            for run in runs
            if (group := self._groups.get(run.key))
        }
        stats = await self._runtime.stats(node, list(ours.values()))
        found = ((key, stats.containers.get((run.key, run.container))) for key, run in ours.items())
        return replace(stats, containers={key: usage for key, usage in found if usage})

    def _locate(self, run: Run) -> tuple[PodWorker, ContainerState]:
        group = self._groups.get(run.key) or PodWorker(replace(run, container=""), (), probes=False)
        return group, group.slot(run.container)

    async def _left_by_others(self) -> dict[str, list[Run]]:
        """The containers that an earlier agent started, by the key of their pod."""
        while self._found is None:
            await self._calls.call("discover", self._discover_once, self.call_timeout)
        return self._found

    async def _discover_once(self) -> None:
        if self._found is None:
            await self.discover()

    async def _exists(self, run: Run) -> bool:
        published = (run.manifest or {}).get("status", {}).get("containerStatuses")
        return bool(run.key in self._groups or published or run.key in await self._left_by_others())

    async def _group(self, run: Run) -> PodWorker:
        if group := self._groups.get(run.key):
            group.run = run
            return group
        found = (await self._left_by_others()).pop(run.key, ())
        group = self._groups[run.key] = PodWorker(run, found, probes=not self._runtime.skips_probes)
        if any(slot.state for slot in group.slots) and group.addresses and not group.decide().over:
            try:
                group.addresses = await self._actions.call(self._runtime.open_sandbox, run)
            except Exception as error:
                self.context.log.warning("sandbox.adopt_failed", key=run.key, error=explain(error))
        if found:
            self.context.changed(run.key)
        self._queue.add(run.key)
        return group

    async def _settled(self, group: PodWorker) -> State:
        progress = Changes(group.progress)
        self._changed(group)
        with anyio.move_on_after(_SETTLE):
            while group.busy or (decision := group.decide()).start or decision.stop:
                await progress.wait()
        return group.report()

    def _changed(self, group: PodWorker) -> None:
        group.progress.notify()
        self._queue.add(group.run.key)

    async def _advance_forever(self, tasks: TaskGroup) -> None:
        for key in self._groups:
            self._queue.add(key)
        while True:
            key, _ = await self._queue.get()
            self._queue.done(key)
            if group := self._groups.get(key):
                self._advance(group, tasks)

    def _advance(self, group: PodWorker, tasks: TaskGroup) -> None:
        decision = group.decide()
        if decision.over and group.kill_at == math.inf:  # of its own accord
            group.stop_within(group.grace)
        for slot in group.slots:
            if decision.over and slot.work:
                slot.work.cancel()
            if slot.spec and isinstance(slot.state, Running) and not slot.watch:
                slot.watch = anyio.CancelScope()
                tasks.start_soon(self._watch, group, slot, slot.watch)
        starts = [(at, self._actions.start) for at in decision.start if group.pod]
        for at, action in (*starts, *((at, self._actions.stop) for at in decision.stop)):
            if not (slot := group.slots[at]).busy:
                slot.busy = True
                tasks.start_soon(self._act, action, group, slot)
        if decision.wake_at:
            self._queue.add_after(group.run.key, decision.wake_at - clock.now().timestamp())

    async def _act(
        self,
        action: Callable[[PodWorker, ContainerState], Awaitable[None]],
        group: PodWorker,
        slot: ContainerState,
    ) -> None:
        try:
            await action(group, slot)
        finally:
            slot.busy = False
        self._announce(group)

    async def _watch(
        self, group: PodWorker, slot: ContainerState, scope: anyio.CancelScope
    ) -> None:
        try:
            with scope:
                await Prober(self._runtime, group, slot, partial(self._announce, group)).watch()
        except anyio.get_cancelled_exc_class():
            slot.unwatch()  # to be watched again if the lifespan is
            raise

    def _announce(self, group: PodWorker) -> None:
        self._changed(group)
        self.context.changed(group.run.key)
