"""The runner: one pod, from its first container to its end, inside its Slurm job.

It runs the pod with the same `ContainerRunner` as an agent would, and stands in for `pods/`: it
reads what the agent asks from the job's directory, and writes the pod's state there. So the job
goes on whether or not an agent is there. It also stops the pod in time when Slurm ends the job.
"""

import ctypes
import os
import signal
import socket
import sys
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import anyio
import structlog
from anyio.abc import TaskStatus
from anyio.to_thread import run_sync

from vknode.backend.capabilities import LEAST_CONTAINER_GRACE
from vknode.backend.client import ProviderClient
from vknode.backend.runner import callbacks_without_pods
from vknode.concurrency.broadcast import Changes, Notifier
from vknode.containers.pod_worker import PodWorker
from vknode.containers.runner import ContainerRunner
from vknode.contract.context import Context
from vknode.contract.pod import Pod
from vknode.contract.run import Run
from vknode.contract.state import Ended, Present
from vknode.errors import explain
from vknode.podspec.containers import containers_of
from vknode.providers.slurm.formats.pod_file import pod_from
from vknode.providers.slurm.formats.state_file import encode_report
from vknode.providers.slurm.job import sessions, time_limit
from vknode.providers.slurm.job.apptainer import kind_of_runtime
from vknode.providers.slurm.job.runtimes import JobFacts, JobRuntime, job_context
from vknode.providers.slurm.job.scratch import scratch_directory
from vknode.providers.slurm.job.step import StepRuntime
from vknode.providers.slurm.job.task import run_task
from vknode.providers.slurm.site.directory import JobDirectory

log = structlog.get_logger()

_LOOK_INTERVAL = 1
_USAGE_INTERVAL = 15
_EVENTS_KEPT = 50
_TIME_TO_CLEAN_UP = 2
_PR_SET_CHILD_SUBREAPER = 36


def run_job() -> int:
    """Run the pod of the current directory, and return an exit code for Slurm's own records.

    The arguments are `job`, or `tasks MPI` for a pod that has several. Each of those tasks is this
    program again, with `task` and the arguments of `run_task`.
    """
    if sys.argv[1:2] == ["task"]:
        return run_task(*sys.argv[2:])
    directory = JobDirectory(Path.cwd())
    if not directory.claim(os.environ["SLURM_JOB_ID"]):
        return 0
    try:
        if directory.read("stop"):
            return 0
        staged = directory.load("pod.json")
        if not staged:
            return 0
        host = {"node": os.environ["SLURMD_NODENAME"], "python": sys.executable}
        with suppress(OSError):  # with a full disk, the bridge goes by `state.json` later
            directory.store("host.json", host)
        os.umask(0o022)
        # Shims stay our descendants, by which some sites track a job's processes.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        with scratch_directory(staged.get("scratch")) as scratch:
            ended = anyio.run(JobRunner(JobFacts(directory, staged), scratch).run)
    finally:
        directory.remove_secrets()
    for spec in staged["manifest"]["spec"]["containers"]:
        end = ended.containers[spec["name"]]
        if not isinstance(end, Ended) or end.exit_code != 0:
            return 1
    return 0


class JobRunner:
    """Runs the pod of one job."""

    def __init__(self, job: JobFacts, scratch: Path) -> None:
        self._job = job
        self._directory = job.directory
        self._pod_file_version: tuple[int, int] | None = None  # its inode and its time
        self._written: dict[str, Any] = {}
        self._usage: dict[str, tuple[float, int]] = {}
        self._measure_at = 0.0
        self._forestalled = ""  # the state in which Slurm would have ended the job
        self._changed = Notifier()
        self._events: deque[tuple[object, ...]] = deque(maxlen=_EVENTS_KEPT)
        event_numbers = count(1)

        def keep_event(*event: object) -> None:
            self._events.append((next(event_numbers), *event))

        context = job_context(job, scratch, _own_address(), self._changed, keep_event)
        self._runtime = _runtime_for(context)
        self._client = ProviderClient(self._runtime, "slurm", lambda key, problem: None)
        callbacks = callbacks_without_pods(report=lambda key, state: self._changed.notify())
        callbacks = replace(callbacks, resolve=self._resolve)
        self._runner = ContainerRunner(self._runtime, self._client, callbacks)

    async def run(self) -> Ended:
        async with (
            self._client.lifespan(self._runner.lifespan()),
            anyio.create_task_group() as tasks,
        ):
            await tasks.start(self._heed_sigterm)
            await tasks.start(self._heed_time_limit)
            async with sessions.serving(self._runner, self._run):
                ended = await self._run_pod()
            await self._runtime.close_sandbox(self._run)
            tasks.cancel_scope.cancel()
        return ended

    @property
    def _run(self) -> Run:
        return Run(key=self._directory.path.name, manifest=self._job.staged["manifest"])

    @property
    def _grace(self) -> float:
        return float(self._job.staged["manifest"]["spec"]["terminationGracePeriodSeconds"])

    @property
    def _worker(self) -> PodWorker:
        """Return the pod's worker, which exists once the pod has been started."""
        return self._runner.workers[self._run.key]

    async def _run_pod(self) -> Ended:
        changes = Changes(self._changed)
        await self._runner.start(self._run, await self._resolve(self._run, ()))
        while True:
            await self._heed_agent()
            states = await self._runner.observe([self._run])
            state = states[self._run.key]
            assert isinstance(state, Present)
            is_recorded = await self._record(state)
            if is_recorded and isinstance(state, Ended):
                return state
            await changes.wait(_LOOK_INTERVAL)

    async def _resolve(self, run: Run, addresses: Sequence[str]) -> Pod:
        return pod_from(self._job.staged, addresses)

    async def _heed_sigterm(self, task_status: TaskStatus[None]) -> None:
        """Stop the pod when Slurm ends the job. A container that then exits 0 has not succeeded."""
        with anyio.open_signal_receiver(signal.SIGTERM) as signals:
            task_status.started()
            async for _ in signals:
                self._job.is_interrupted = True
                self._changed.notify()
                await self._end_before_sigkill()

    async def _end_before_sigkill(self) -> None:
        """Keep a moment to record the end and remove the Secrets, before Slurm kills the job."""
        signalled_at = anyio.current_time()
        kill_at = signalled_at + await run_sync(time_limit.kill_wait, abandon_on_cancel=True)
        time_left = kill_at - _TIME_TO_CLEAN_UP - anyio.current_time()
        if self._runner.workers:
            self._stop_within(min(time_left, self._grace))

    async def _heed_time_limit(self, task_status: TaskStatus[None]) -> None:
        """Stop the pod one grace period before Slurm would end the job."""
        with anyio.open_signal_receiver(time_limit.WARNING) as warnings:
            task_status.started()
            ending = await time_limit.wait_for_the_end(self._grace, warnings)
        if self._runner.workers and self._worker.has_run:  # or else it is over, or has not begun
            self._forestalled = ending
            self._stop_within(self._grace)

    async def _heed_agent(self) -> None:
        """Carry out what the agent has left in the job's directory: a stop, or a changed pod."""
        try:
            grace, staged = await run_sync(self._read_requests)
            if grace:
                self._stop_within(float(grace))
            elif staged:
                self._job.staged = staged
                await self._runner.update(self._run, await self._resolve(self._run, ()))
                self._runner.keep_running(self._run)
        except Exception as error:  # the shared file system may come back
            self._pod_file_version = None
            log.warning("pod.update_failed", error=explain(error))
        if self._job.is_interrupted:
            self._worker.stop_within(self._grace)

    def _stop_within(self, grace: float) -> None:
        self._worker.stop_within(max(grace, LEAST_CONTAINER_GRACE))

    def _read_requests(self) -> tuple[str, dict[str, Any] | None]:
        """Return the grace of a stop, if there is one, and else `pod.json` if it has changed."""
        # A listing makes an NFS client drop what it has cached of the directory.
        files = {entry.name: entry for entry in os.scandir(self._directory.path)}
        if "stop" in files:
            return self._directory.read("stop"), None
        found = files["pod.json"].stat()
        version = (found.st_ino, found.st_mtime_ns)
        if version == self._pod_file_version:
            return "", None
        self._pod_file_version = version
        return "", self._directory.load("pod.json")

    async def _record(self, state: Present) -> bool:
        """Write `state.json` if it has changed, and say whether it is now up to date."""
        alive = {run.container: run for run in self._worker.alive()}
        if anyio.current_time() >= self._measure_at or alive.keys() != self._usage.keys():
            self._measure_at = anyio.current_time() + _USAGE_INTERVAL
            self._usage = await run_sync(self._runtime.usage, alive)
        log_keys = {}
        for spec in containers_of(self._run.manifest):
            latest = self._worker.container(spec["name"])
            previous = self._worker.container(spec["name"], previous=True)
            log_keys[spec["name"]] = [latest.key, previous.key]
        report = encode_report(
            state,
            python=sys.executable,
            runner=sys.argv[0],
            interrupted=self._job.is_interrupted,
            forestalled=self._forestalled,
            events=self._events,
            usage=self._usage,
            log_keys=log_keys,
        )
        if report != self._written:
            with suppress(OSError):  # with a full disk, the job waits to record its end
                await run_sync(self._directory.store, "state.json", report)
                self._written = report
        return report == self._written


def _runtime_for(context: Context) -> JobRuntime:
    """Return the job's runtime. A pod that runs once though it has several nodes is told so."""
    job: JobFacts = context.config
    kind = kind_of_runtime(job.staged)
    if sys.argv[1:2] == ["tasks"]:
        return StepRuntime(context, kind, mpi=sys.argv[2])
    nodes = os.environ.get("SLURM_JOB_NUM_NODES", "1")
    if nodes != "1":
        message = (
            f"The job has {nodes} nodes. Since it sets --ntasks, the command runs once, and must"
            " start its tasks with srun or mpirun. With slurm.vknode/tasks-per-node, vknode does"
        )
        context.event(job.directory.path.name, "RunsOnce", message)
    return kind(context)


def _own_address() -> str:
    try:
        return socket.gethostbyname(socket.gethostname())
    except OSError:
        return "127.0.0.1"
