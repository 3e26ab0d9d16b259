"""The `PodRunner` of a `ContainerRuntime`. It keeps one worker for each pod, in `pod_worker.py`.

Nothing is stored. A worker is made when its pod is first asked about, and `adoption.py` rebuilds
what an earlier agent knew from the pod's published status and from what the runtime has.

A worker also changes without being asked, since it hears from probes and timers. Each such change
is reported upwards at once, unless a call of `start` or `stop` is about to answer with it.
"""

from collections import Counter, defaultdict
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Callable,
    Coroutine,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace

import anyio
from anyio.abc import ByteStream

from vknode.backend.client import ProviderClient
from vknode.backend.runner import PodRunner, ProbeCounts, RunnerCallbacks
from vknode.containers.pod_worker import PodWorker, Workplace
from vknode.containers.runtime_client import RuntimeClient
from vknode.containers.volumes.limits import StorageWatch
from vknode.contract.access import LogChunk, LogOptions, Stats, Streams
from vknode.contract.node import NodeDescription
from vknode.contract.pod import Pod
from vknode.contract.run import RUN_CONDITION, Run, parse_key
from vknode.contract.runtime import ContainerRuntime
from vknode.contract.state import Ended, Gone, Present, RetryLater, State
from vknode.errors import explain
from vknode.kube.objects import conditions_of, container_statuses_of
from vknode.podspec.edits import is_edited
from vknode.podspec.resources import ResourcesByName

_SETTLING_WAIT = 1  # `start` and `stop` wait so long for quick work, so that one write covers it


class ContainerRunner(PodRunner):
    """Runs each pod's containers one by one. All keys here are those of whole pods."""

    def __init__(
        self, runtime: ContainerRuntime, client: ProviderClient, callbacks: RunnerCallbacks
    ) -> None:
        self.workers: dict[str, PodWorker] = {}
        self._context = runtime.context
        self._client = client
        self._runtime = RuntimeClient(runtime, client)
        self._volumes = self._runtime.volumes
        self._report = callbacks.report
        self._workplace = Workplace(
            runtime=self._runtime,
            callbacks=callbacks,
            start_task=self._start_task,
            on_change=self._worker_changed,
        )
        self._storage = StorageWatch(self._runtime, self.workers)
        self._found: dict[str, list[Run]] | None = None
        """These are the runs of pods that have no worker yet. None means that we must look."""
        self._to_adopt: set[str] = set()
        """These are the pods that `observe` is about to adopt, unless they are let go first."""
        self._being_adopted: dict[str, anyio.Event] = {}
        self._answers_due = Counter[str]()
        """This counts the calls of `start` and `stop` that are under way, by pod."""
        self._kill_times: dict[str, float] = {}
        """A graceful stop comes only once, so its deadline must outlast the pod's worker."""

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        async with anyio.create_task_group() as self._tasks:
            if self._volumes:
                await self._volumes.keys()  # which claims the state directory
                self._tasks.start_soon(self._storage.watch_pods)
                self._tasks.start_soon(self._storage.watch_disks)
            try:
                yield
            finally:
                self._drop_workers()
            self._tasks.cancel_scope.cancel()

    async def describe_node(self, name: str) -> NodeDescription:
        description = await self._client.describe_node(name)
        if not self._volumes:
            return description
        return await self._client.call(
            ("disks", name), lambda: self._storage.with_pressure(description)
        )

    async def prepare(self, run: Run) -> None:
        """Make the pod's directory, if pods have one.

        A later agent that finds the directory with no container knows that none was started.
        """
        await self._runtime.make_directory(run)

    async def undo_prepare(self, run: Run) -> None:
        await self._runtime.remove_directory(run)

    async def start(self, run: Run, pod: Pod) -> State:
        await self._client.wait_until_up()
        try:
            worker = await self._worker(run)
            await self.prepare(run)
        except Exception as error:
            raise RetryLater(explain(error), reason="ProviderError") from error
        with self._answering(worker):
            is_current = not is_edited(pod.manifest, run.manifest)
            worker.run_containers(run, pod if is_current else None)
            return await _settled(worker)

    def keep_running(self, run: Run) -> None:
        worker = self.workers.get(run.key)
        if worker:
            worker.run_containers(run)

    def resize(self, run: Run, granted: ResourcesByName) -> None:
        worker = self.workers.get(run.key)
        if worker:
            worker.resize(granted)

    async def update(self, run: Run, pod: Pod) -> None:
        worker = await self._worker(run)
        pod = pod.with_addresses(worker.addresses)
        await self._runtime.write_volumes(run, pod)
        await self._client.update(run, pod)

    async def stop(self, run: Run, grace: float) -> State:
        worker = await self._worker(run)
        kill_at = anyio.current_time() + grace
        self._kill_times[run.key] = min(kill_at, self._kill_times.get(run.key, kill_at))
        with self._answering(worker):
            worker.stop_within(grace)
            state = await _settled(worker)
            if isinstance(state, Ended):
                await self._runtime.close_sandbox(run)
            return state

    async def remove(self, run: Run) -> None:
        worker = await self._worker(run)
        for container in worker.attempts():
            await self._runtime.remove(container)
        await self._runtime.remove_sandbox(run)
        self._let_go(run.key)

    def release(self, key: str) -> None:
        """Stop looking after a pod. If it is ours again later, it is adopted as after a restart."""
        if key in self.workers:
            self._found = None
        self._let_go(key)

    async def observe(self, runs: Sequence[Run]) -> Mapping[str, State]:
        gone = await self._adopt_those_that_exist(runs)
        workers = [self.workers[run.key] for run in runs if run.key in self.workers]
        containers = [(worker, run) for worker in workers for run in worker.runs_to_observe()]
        answers = await self._runtime.observe([run for _, run in containers])
        for worker, run in containers:
            if run.key in answers:
                worker.observed(run, answers[run.key])

        states: dict[str, State] = dict.fromkeys(gone, Gone())
        for worker in workers:
            if self.workers.get(worker.run.key) is worker:
                states[worker.run.key] = worker.report()
        return states

    async def discover(self) -> list[Run]:
        """Return a run for each pod of which the runtime has a container, or we a directory."""
        directories: dict[str, bool] = {}
        if self._volumes:
            directories = await self._client.call("directories", self._volumes.keys)
        traces = [*await self._client.discover(), *(Run(key=key) for key in directories)]
        by_pod = defaultdict(list)
        for run in traces:
            parts = parse_key(run.key)
            if parts:
                by_pod[parts.pod_key].append(run)

        def is_wiped(key: str) -> bool:
            """Say whether all that is left of a pod is a directory that has lost its contents."""
            return key in directories and not directories[key] and len(by_pod[key]) == 1

        self._found = {
            key: runs
            for key, runs in by_pod.items()
            if key not in self.workers and not is_wiped(key)
        }
        return [Run(key=key) for key in by_pod]

    def is_starting(self, key: str) -> bool:
        return key in self.workers and self.workers[key].is_starting

    def awaits_news(self, key: str) -> bool:
        return key in self.workers and self.workers[key].awaits_news

    def logs(self, run: Run, options: LogOptions) -> AsyncGenerator[LogChunk, None]:
        container = self._container(run, previous=options.previous)
        return self._client.logs(container, replace(options, previous=False))

    async def exec(self, run: Run, command: Sequence[str], streams: Streams) -> int:
        return await self._client.exec(self._container(run), command, streams)

    async def attach(self, run: Run, streams: Streams) -> None:
        await self._client.attach(self._container(run), streams)

    async def port_forward(self, run: Run, port: int) -> ByteStream:
        return await self._client.port_forward(run, port)

    async def stats(self, node: str, runs: Sequence[Run]) -> Stats:
        containers = [self._container(run) for run in runs]
        stats = await self._client.stats(node, containers)
        by_pod_key = {}
        for run, container in zip(runs, containers, strict=True):
            usage = stats.containers.get((container.key, container.container))
            if usage:
                by_pod_key[run.key, run.container] = usage
        return replace(stats, containers=by_pod_key)

    def probe_counts(self, key: str) -> ProbeCounts:
        return self.workers[key].probe_counts if key in self.workers else Counter()

    def _start_task(self, task: Callable[[], Coroutine[None, None, None]]) -> None:
        self._tasks.start_soon(task)

    def _worker_changed(self, worker: PodWorker) -> None:
        if worker.run.key not in self._answers_due:
            self._report(worker.run.key, worker.report())

    @contextmanager
    def _answering(self, worker: PodWorker) -> Iterator[None]:
        """Hold back a worker's reports while a call is going to answer with its state."""
        key = worker.run.key
        self._answers_due[key] += 1
        has_answered = False
        try:
            yield
            has_answered = True
        finally:
            self._answers_due[key] -= 1
            if not self._answers_due[key]:
                del self._answers_due[key]
            if not has_answered:
                self._worker_changed(worker)

    def _container(self, run: Run, *, previous: bool = False) -> Run:
        """Return the run of the container that a user names in a run of its pod."""
        worker = self.workers.get(run.key) or PodWorker(run, (), self._workplace)
        return worker.container(run.container, previous=previous)

    async def _worker(self, run: Run) -> PodWorker:
        """Return the pod's worker, which is made if it has none."""
        await self._adopt(run, is_wanted=lambda key: True)
        return self.workers[run.key]

    async def _adopt(self, run: Run, is_wanted: Callable[[str], bool]) -> None:
        """Give a pod a worker, unless it has one by the time that other calls have tried."""
        while run.key in self._being_adopted:
            await self._being_adopted[run.key].wait()
        if run.key in self.workers or not is_wanted(run.key):
            return
        self._being_adopted[run.key] = anyio.Event()
        try:
            worker = await self._new_worker(run)
            if is_wanted(run.key):
                self._employ(worker)
        finally:
            self._being_adopted.pop(run.key).set()

    async def _adopt_those_that_exist(self, runs: Sequence[Run]) -> list[str]:
        """Make the workers that these pods lack, and return the keys of those that do not exist."""
        unknown = [run for run in runs if run.key not in self.workers]
        self._to_adopt = {run.key for run in unknown}
        gone = []
        for run in unknown:
            if not await self._exists(run):
                gone.append(run.key)
            else:
                await self._adopt(run, is_wanted=lambda key: key in self._to_adopt)
        if gone and self._client.capabilities.settling_time:
            self._found = None  # a list that lags may show their containers next time
        return gone

    async def _exists(self, run: Run) -> bool:
        """Say whether a pod counts as existing.

        One of which the runtime has no trace is carried on, unless that could run it twice.
        """
        if run.key in self.workers or run.key in await self._left_by_others():
            return True
        manifest = dict(run.manifest or {})
        if not container_statuses_of(manifest):
            return False
        runs_once = manifest["spec"].get("restartPolicy") == "Never"
        stage = conditions_of(manifest).get(RUN_CONDITION, {}).get("reason")
        may_have_run_unseen = stage == "Starting" or self._runtime.volumes_of(run) is not None
        return not (runs_once and may_have_run_unseen)

    async def _new_worker(self, run: Run) -> PodWorker:
        """Make a worker, which does nothing until it is employed."""
        found = await self._left_by_others()
        worker = PodWorker(run, found.get(run.key, ()), self._workplace)
        has_own_network = run.manifest and self._runtime.runtime._has_own_network(run.manifest)
        if worker.has_run and (worker.addresses or has_own_network):
            try:
                worker.take_addresses(await self._runtime.open_sandbox(run))
            except Exception as error:
                self._context.log.warning("sandbox.adopt_failed", key=run.key, error=explain(error))
        await self._client.wait_until_up()  # a worker's tasks need the lifespan
        return worker

    def _employ(self, worker: PodWorker) -> None:
        key = worker.run.key
        self.workers[key] = worker
        if self._found:
            self._found.pop(key, None)
        if key in self._kill_times:
            worker.stop_within(max(0, self._kill_times[key] - anyio.current_time()))

    def _let_go(self, key: str) -> None:
        self._to_adopt.discard(key)
        self._kill_times.pop(key, None)
        worker = self.workers.pop(key, None)
        if worker:
            worker.abandon()

    def _drop_workers(self) -> None:
        """End all workers. In a new lifespan, they are rebuilt as after a restart."""
        for key, worker in self.workers.items():
            worker.abandon()
            self._context.changed(key)
        self.workers.clear()
        self._found = None

    async def _left_by_others(self) -> dict[str, list[Run]]:
        """Return the runs that an earlier agent has left, by the key of their pod."""

        async def discover_once() -> None:
            if self._found is None:  # or a call that was ahead in this lane has done it
                await self.discover()

        while self._found is None:
            await self._client.call("adoption", discover_once)
        return self._found


async def _settled(worker: PodWorker) -> Present:
    with anyio.move_on_after(_SETTLING_WAIT):
        await worker.settle()
    return worker.report()
