"""A ContainerRuntime as a Provider, with one pod worker for each pod.

Nothing is stored: a new agent rebuilds each worker from the pod's published status and from what
the runtime has.
"""

from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

import anyio
from anyio.abc import ByteStream

from vknode.concurrency.calls import Calls
from vknode.concurrency.generators import closing
from vknode.contract.access import LogChunk, LogOptions, Stats, Streams
from vknode.contract.answers import answers_for, checked_runs, require
from vknode.contract.context import Context
from vknode.contract.node import NodeDescription
from vknode.contract.pod import Pod
from vknode.contract.provider import Provider, overrides
from vknode.contract.run import RUN_CONDITION, Run, parse_key
from vknode.contract.state import Ended, Gone, RetryLater, State
from vknode.errors import explain
from vknode.kube.objects import conditions_of, container_statuses_of
from vknode.runtime.actions import Actions, Host
from vknode.runtime.base import ContainerRuntime
from vknode.runtime.pod_worker import PodWorker

_SETTLE = 1  # how long start and stop wait for quick work, so that one status write covers it
_PASSED_ON = (
    *("volume_kinds", "needs_files", "idempotent_start", "survives_outage", "call_timeout"),
    *("poll_interval", "min_poll_interval", "max_concurrent_starts", "enforces_capacity"),
)


class RuntimeProvider(Provider):
    runs_init_containers = runs_probes = True
    settling_time = 0

    def __init__(self, context: Context, runtime: type[ContainerRuntime], host: Host) -> None:
        super().__init__(context)
        self.runtime = runtime(context)
        for name in _PASSED_ON:
            setattr(self, name, getattr(self.runtime, name))
        self.workers: dict[str, PodWorker] = {}
        self._calls = Calls()
        self._actions = Actions(self.runtime, self._calls, host)
        self._volumes = self._actions.volumes
        self._found: dict[str, list[Run]] | None = None
        self._released: set[str] = set()  # which an `observe` that is on its way must not revive

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        async with (
            self.runtime.lifespan(),
            self._calls.draining(),
            anyio.create_task_group() as self._group,
        ):
            if self._volumes:
                await self._volumes.keys()  # claims the state directory
            try:
                yield
            finally:  # if it is entered again, the workers are rebuilt as after a restart
                for key in self.workers:
                    self.context.changed(key)
                self.workers, self._found = {}, None
            self._group.cancel_scope.cancel()

    async def ping(self) -> None:
        await self.runtime.ping()

    async def describe_node(self, name: str) -> NodeDescription:
        return await self.runtime.describe_node(name)

    def refusal(self, manifest: Mapping[str, Any]) -> str | None:
        return self.runtime.refusal(manifest)

    async def start(self, run: Run, pod: Pod) -> State:
        try:
            worker = await self._worker(run)
            if self._volumes:  # its directory shows a later agent that the pod has begun
                await self._actions.call(self._volumes.create, run)
        except Exception as error:
            raise RetryLater(explain(error), reason="ProviderError") from error
        worker.run_containers(run)
        return await _settled(worker)

    async def update(self, run: Run, pod: Pod) -> None:
        pod = pod.with_addresses((await self._worker(run)).addresses)
        await self._actions.write_volumes(run, pod)
        if overrides(self.runtime, "update"):
            await self._actions.call(self.runtime.update, run, pod)

    async def observe(self, runs: Sequence[Run]) -> Mapping[str, State]:
        workers, states = [], dict[str, State]()
        for run in runs:
            if not await self._exists(run):
                states[run.key] = Gone()
            elif run.key not in self._released:
                workers.append(await self._worker(run))
        self._released.clear()
        for worker in workers:
            worker.being_observed()
        alive = {run.key: (run, worker) for worker in workers for run in worker.alive()}

        async def observe(free: list[str]) -> dict[str, object]:
            asked = [alive[key][0] for key in free]
            return answers_for(free, await self.runtime.observe(asked)) if free else {}

        answers = await self._calls.call_batch("observe", alive, observe, self.call_timeout)
        for key, answer in answers.items():
            run, worker = alive[key]
            worker.observed(run, await self._actions.accept(run, answer))
        return states | {worker.run.key: worker.report() for worker in workers}

    async def stop(self, run: Run, grace: float) -> State:
        (worker := await self._worker(run)).stop_within(grace)
        if isinstance(state := await _settled(worker), Ended):
            await self._actions.call(self.runtime.close_sandbox, run)
        return state

    async def remove(self, run: Run) -> None:
        for container in (await self._worker(run)).attempts():
            await self._actions.remove(container)
        await self._actions.call(self.runtime.remove_sandbox, run)
        if self._volumes:
            await self._actions.call(self._volumes.remove, run)
        self.workers.pop(run.key, None)

    def release(self, key: str) -> None:
        """If the pod is ours again later, its worker is rebuilt as after a restart."""
        self._released.add(key)
        if worker := self.workers.pop(key, None):
            worker.abandon()
            self._found = None

    async def discover(self) -> Iterable[Run]:
        found = defaultdict(list)
        directories = await self._volumes.keys() if self._volumes else {}
        containers = checked_runs(await self.runtime.discover(), self._actions.warner(Run(key="")))
        for run in (*containers, *(Run(key=key) for key in directories)):
            if parts := parse_key(run.key):
                found[parts.pod_key].append(run)
        wiped = {key for key, intact in directories.items() if not intact and not found[key][1:]}
        self._found = {key: found[key] for key in found.keys() - self.workers.keys() - wiped}
        return [Run(key=key) for key in found]

    async def logs(self, run: Run, options: LogOptions) -> AsyncIterator[LogChunk]:
        container = self._container(run, previous=options.previous)
        async with closing(
            self.runtime.logs(container, replace(options, previous=False))
        ) as chunks:
            async for chunk in chunks:
                yield chunk

    async def exec(self, run: Run, command: Sequence[str], streams: Streams) -> int:
        return await self.runtime.exec(self._container(run), command, streams)

    async def attach(self, run: Run, streams: Streams) -> None:
        await self.runtime.attach(self._container(run), streams)

    async def port_forward(self, run: Run, port: int) -> ByteStream:
        return await self.runtime.port_forward(run, port)

    async def stats(self, node: str, runs: Sequence[Run]) -> Stats:
        ours = {(run.key, run.container): self._container(run) for run in runs}
        require(stats := await self.runtime.stats(node, list(ours.values())), Stats, "stats")
        found = ((key, stats.containers.get((run.key, run.container))) for key, run in ours.items())
        return replace(stats, containers={key: usage for key, usage in found if usage})

    def _container(self, run: Run, *, previous: bool = False) -> Run:
        worker = self.workers.get(run.key) or PodWorker(run, (), self._actions, self._group)
        return worker.container(run.container, previous=previous)

    async def _left_by_others(self) -> dict[str, list[Run]]:
        """The containers that an earlier agent started, by the key of their pod."""

        async def discover_once() -> None:
            if self._found is None:
                await self.discover()

        while self._found is None:
            await self._calls.call("discover", discover_once, self.call_timeout)
        return self._found

    async def _exists(self, run: Run) -> bool:
        """A pod of which the runtime has no trace is carried on, unless that could run it twice."""
        if run.key in self.workers or run.key in await self._left_by_others():
            return True
        pod = dict(run.manifest or {})
        unconfirmed = conditions_of(pod).get(RUN_CONDITION, {}).get("reason") == "Starting"
        forgotten = self._volumes and pod.get("spec", {}).get("restartPolicy") == "Never"
        return bool(container_statuses_of(pod)) and not (unconfirmed or forgotten)

    async def _worker(self, run: Run) -> PodWorker:
        if worker := self.workers.get(run.key):
            return worker
        found = (await self._left_by_others()).get(run.key, ())
        worker = PodWorker(run, found, self._actions, self._group)
        if worker.has_run and worker.addresses:
            try:
                await worker.open_sandbox()
            except Exception as error:
                self.context.log.warning("sandbox.adopt_failed", key=run.key, error=explain(error))
        (await self._left_by_others()).pop(run.key, None)
        self.workers[run.key] = worker
        return worker


async def _settled(worker: PodWorker) -> State:
    with anyio.move_on_after(_SETTLE):
        await worker.settle()
    return worker.report()
