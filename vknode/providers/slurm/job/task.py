"""One task of a pod that has several, as `srun` starts it for `step.py`.

A task runs the main container once, with the job's ordinary runtime, and `ranks.py` says how that
differs. It looks in the step's directory for a request to stop, and for another task's failure. It
exits 0 once it has recorded its container's end. Any other exit makes `srun` kill all the tasks.

The runner keeps the pod's volumes on the first node. On each other node the first task does, and it
stays until its neighbours are done.
"""

import math
import os
import signal
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import anyio
from anyio.abc import TaskStatus
from anyio.to_thread import run_sync

from vknode.backend.capabilities import LEAST_CONTAINER_GRACE
from vknode.concurrency.broadcast import Changes, Notifier
from vknode.concurrency.generators import closing
from vknode.containers.volumes.local import LocalVolumes
from vknode.contract.access import LogOptions
from vknode.contract.pod import Mount
from vknode.contract.run import Run
from vknode.contract.state import Ended, Gone, PermanentError, RetryLater
from vknode.errors import explain
from vknode.host.shim import linux
from vknode.host.shim.main import START_ERROR_CODE
from vknode.providers.slurm.formats.pod_file import pod_from
from vknode.providers.slurm.formats.step_files import (
    FAILED,
    INTERRUPTED,
    KILL,
    TERM,
    NodeShare,
    StepDirectory,
)
from vknode.providers.slurm.job.apptainer import kind_of_runtime
from vknode.providers.slurm.job.ranks import pod_of_task
from vknode.providers.slurm.job.runtimes import JobFacts, JobRuntime, job_context
from vknode.providers.slurm.job.scratch import scratch_directory
from vknode.providers.slurm.job.step import run_of_task
from vknode.providers.slurm.site.directory import JobDirectory

_LOOK_INTERVAL = 0.5
_SHARE_INTERVAL = 0.1
_UPDATE_INTERVAL = 1
_SLURM_LAG = 4
"""Slurm's SIGTERM may reach a job's last task so many seconds after its first process."""
_REASONS_TO_STOP = frozenset({TERM, KILL, FAILED})
_TERMINATED = 128 + signal.SIGTERM
_KILLED = 128 + signal.SIGKILL
_MESSAGE_LIMIT = 2048


def run_task(key: str, verb: str) -> int:
    """Run a task of the main container's attempt with this key, or `sweep` up after one."""
    directory = JobDirectory(Path.cwd())
    staged = directory.load("pod.json")
    if not staged:
        sys.exit(f"{socket.gethostname()} cannot read the pod in {directory.path}")
    if verb == "sweep":
        with scratch_directory(staged.get("scratch")):  # this removes those that are abandoned
            return 0
    os.umask(0o022)
    linux.prctl(linux.PR_SET_CHILD_SUBREAPER, 1)  # so that Slurm finds the container's processes
    anyio.run(TaskRunner(JobFacts(directory, staged, is_task=True), key).run)
    return 0


class TaskRunner:
    """Runs one task. `key` is that of the main container's attempt."""

    def __init__(self, job: JobFacts, key: str) -> None:
        self._job = job
        self._rank = int(os.environ["SLURM_PROCID"])
        node_number = int(os.environ["SLURM_NODEID"])
        self._keeps_volumes = node_number > 0 and os.environ["SLURM_LOCALID"] == "0"
        self._step = StepDirectory(job.directory.path / "processes" / key / "tasks")
        self._plan = self._step.plan()
        if node_number == 0 and os.environ["SLURMD_NODENAME"] != self._plan.runner_node:
            sys.exit(f"rank 0 must run on {self._plan.runner_node}, which runs the batch script")
        self._node = self._step.node(node_number)
        self._pod = pod_from(job.staged, [self._plan.address])
        self._main = self._pod.containers[0]
        self._attempt = Run(key=key, container=self._main.name, manifest=self._pod.manifest)
        self._whole = Run(key=self._attempt.pod_key, manifest=self._pod.manifest)
        self._run = run_of_task(self._attempt, self._rank)
        self._changed = Notifier()

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            await tasks.start(self._heed_sigterm)
            if self._keeps_volumes:
                await self._run_beside_volumes()
            else:
                await self._run_and_record()
            tasks.cancel_scope.cancel()

    async def _heed_sigterm(self, task_status: TaskStatus[None]) -> None:
        with anyio.open_signal_receiver(signal.SIGTERM) as signals:
            task_status.started()
            async for _ in signals:
                self._job.is_interrupted = True
                self._changed.notify()

    def _runtime(self, scratch: Path) -> JobRuntime:
        def print_event(key: str, reason: str, message: str, *_: object) -> None:
            print(f"vknode: {reason}: {message}", file=sys.stderr, flush=True)

        context = job_context(self._job, scratch, self._plan.address, self._changed, print_event)
        return kind_of_runtime(self._job.staged)(context)

    # The volumes of a node other than the first

    async def _run_beside_volumes(self) -> None:
        with scratch_directory(self._job.staged.get("scratch")) as scratch:
            runtime = self._runtime(scratch)
            volumes = LocalVolumes(runtime, runtime.call_timeout)
            try:
                await volumes.create(self._whole)
                mounted = await volumes.mount(self._whole, self._pod, self._attempt)
            except (OSError, RetryLater) as error:
                await self._record(_start_error(error))
                return
            await run_sync(self._node.store_share, NodeShare(scratch, mounted.containers[0].mounts))
            async with anyio.create_task_group() as updates:
                updates.start_soon(self._keep_fresh, volumes)
                await self._run_and_record()
                while await run_sync(self._node.count_done) < self._plan.per_node:  # noqa: ASYNC110
                    await anyio.sleep(_SHARE_INTERVAL)
                updates.cancel_scope.cancel()

    async def _keep_fresh(self, volumes: LocalVolumes) -> None:
        """Write each new `pod.json` to the volumes. What fails is tried again."""
        written = None
        while True:
            with suppress(OSError, ValueError, RetryLater):
                version = await run_sync(self._pod_file_version)
                if version != written:
                    staged = await run_sync(self._job.directory.load, "pod.json")
                    if staged:
                        await volumes.update(self._whole, pod_from(staged, [self._plan.address]))
                        written = version
            await anyio.sleep(_UPDATE_INTERVAL)

    def _pod_file_version(self) -> tuple[int, int]:
        self._job.directory.names()  # a listing makes an NFS client drop what it has cached
        found = (self._job.directory.path / "pod.json").stat()
        return found.st_ino, found.st_mtime_ns

    # The container

    async def _run_and_record(self) -> None:
        share = await self._wait_for_share()
        if share:
            runtime = self._runtime(share.scratch)
            async with runtime.lifespan():
                await self._record(await self._run_container(runtime, share))
        else:
            await self._record(Ended(exit_code=_TERMINATED, message="it was never started"))
        await run_sync(self._node.mark_done, self._rank)

    async def _wait_for_share(self) -> NodeShare | None:
        """Return what this node's tasks share, or None if they are to stop before they begin."""
        while not await self._requests():
            share = await run_sync(self._node.share)
            if share:
                return share
            await anyio.sleep(_SHARE_INTERVAL)
        return None

    async def _requests(self) -> set[str]:
        """Return the reasons to stop that there are by now."""
        found = {TERM} if self._job.is_interrupted else set()
        with suppress(OSError):  # the shared file system may come back
            found.update(await run_sync(self._step.names))
        return found & _REASONS_TO_STOP

    async def _run_container(self, runtime: JobRuntime, share: NodeShare) -> Ended:
        message_file = share.scratch / f"{self._run.key}.message"
        try:
            mounts = await run_sync(self._with_own_message, share.mounts, message_file)
            pod = pod_of_task(self._pod, self._plan, mounts, os.environ)
            state = await runtime.start(self._run, pod)
        except (OSError, ValueError, RuntimeError, RetryLater, PermanentError) as error:
            return _start_error(error)
        end = state if isinstance(state, Ended) else await self._wait_for_end(runtime)
        message = end.message or await run_sync(_take_message, message_file)
        falls_back = self._main.manifest.get("terminationMessagePolicy") == "FallbackToLogsOnError"
        if not message and end.exit_code and falls_back:
            message = await self._end_of_log(runtime)
        return replace(end, message=message)

    def _with_own_message(self, mounts: Sequence[Mount], file: Path) -> list[Mount]:
        """Return the node's mounts, with a termination message of this task's own. This blocks."""
        file.touch()
        path = self._main.manifest.get("terminationMessagePath")
        return [
            replace(mount, local_path=file) if not mount.volume and mount.path == path else mount
            for mount in mounts
        ]

    async def _wait_for_end(self, runtime: JobRuntime) -> Ended:
        """Wait for the container's end. If it is to stop, it gets one SIGTERM and later the kill.

        The runner times the kill of a stop that it has asked for, since it may grant another grace.
        """
        of_pod = self._pod.manifest["spec"]["terminationGracePeriodSeconds"]
        grace = max(of_pod, LEAST_CONTAINER_GRACE)
        changes = Changes(self._changed)
        is_signalled = False
        first_asked_at = math.inf
        kill_at = math.inf
        while True:
            states = await runtime.observe([self._run])
            state = states.get(self._run.key)
            if isinstance(state, Ended):
                return state
            if isinstance(state, Gone):
                return Ended(message="its files were removed")

            requests = await self._requests()
            now = anyio.current_time()
            if FAILED in requests or self._job.is_interrupted:
                kill_at = min(kill_at, now + grace)
            if KILL in requests or now >= kill_at:
                await runtime.stop(self._run, 0)
            elif requests and not is_signalled:
                first_asked_at = min(first_asked_at, now)
                has_waited_enough = now >= first_asked_at + min(_SLURM_LAG, grace / 2)
                if has_waited_enough or not await self._expects_slurms_sigterm():
                    is_signalled = True
                    await runtime.stop(self._run, grace)
            await changes.wait(_LOOK_INTERVAL)

    async def _expects_slurms_sigterm(self) -> bool:
        """Say whether Slurm has signalled another part of the job, but not yet this task.

        If this task signalled its container now, Slurm's signal could follow as a second one.
        """
        if self._job.is_interrupted:
            return False
        with suppress(OSError):  # the shared file system may come back
            return INTERRUPTED in await run_sync(self._step.names)
        return False

    async def _end_of_log(self, runtime: JobRuntime) -> str:
        text = b""
        async with closing(runtime.logs(self._run, LogOptions())) as chunks:
            async for chunk in chunks:
                text = (text + chunk.data)[-_MESSAGE_LIMIT:]
        return text.decode(errors="replace")

    async def _record(self, end: Ended) -> None:
        if self._job.is_interrupted:
            await run_sync(self._step.write, INTERRUPTED, "")
        if end.exit_code == 0:
            if self._rank == 0 and end.message:
                await run_sync(self._step.write, "message", end.message)
            return
        code = end.exit_code or _KILLED
        message = f"rank {self._rank} on {socket.gethostname()} failed with exit code {code}"
        if end.message:
            message += f": {end.message}"
        await run_sync(self._step.record_failure, replace(end, exit_code=code, message=message))


def _start_error(error: Exception) -> Ended:
    return Ended(exit_code=START_ERROR_CODE, reason="StartError", message=explain(error))


def _take_message(file: Path) -> str:
    """Return the end of a termination message, and remove its file. This blocks."""
    with file.open("rb") as opened:
        size = opened.seek(0, os.SEEK_END)
        opened.seek(max(0, size - _MESSAGE_LIMIT))
        text = opened.read(_MESSAGE_LIMIT)
    file.unlink()
    return text.decode(errors="replace")
