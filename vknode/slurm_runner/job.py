"""The runner: one pod, from its first container to its end, inside its Slurm job."""

import ctypes
import os
import signal
import socket
import sys
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import anyio
import structlog
from anyio.to_thread import run_sync

from vknode.concurrency.broadcast import Changes, Notifier
from vknode.contract.context import Context
from vknode.contract.pod import Pod, containers_of
from vknode.contract.run import Run
from vknode.contract.state import Ended, Present
from vknode.errors import explain
from vknode.runtime.actions import Host
from vknode.runtime.adapter import RuntimeProvider
from vknode.runtime.containers import LEAST_GRACE
from vknode.slurm_runner import sessions
from vknode.slurm_runner.directory import JobDirectory
from vknode.slurm_runner.formats import encoded, pod_from
from vknode.slurm_runner.runtimes import Apptainer, Direct, JobRuntime

_LOOK_INTERVAL = 1
_USAGE_INTERVAL = 15
_EVENTS_KEPT = 50
_PR_SET_CHILD_SUBREAPER = 36


def run_job() -> int:
    """The job's exit code, which is for Slurm's own records."""
    directory = JobDirectory(Path.cwd())
    if not directory.claim(os.environ["SLURM_JOB_ID"]):
        return 0
    try:
        if directory.read("stop") or not (staged := directory.load("pod.json")):
            return 0
        os.umask(0o022)
        # Shims stay our descendants, by which some sites track a job's processes.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        ended = anyio.run(Runner(directory, staged).run)
    finally:
        directory.remove_secrets()
    ends = (ended.containers[spec["name"]] for spec in staged["manifest"]["spec"]["containers"])
    return int(any(getattr(end, "exit_code", None) != 0 for end in ends))


def _own_address() -> str:
    try:
        return socket.gethostbyname(socket.gethostname())
    except OSError:
        return "127.0.0.1"


class Runner:
    def __init__(self, directory: JobDirectory, staged: dict[str, Any]) -> None:
        self._directory = directory
        self._staged = staged
        self._staged_at: tuple[int, int] | None = None
        self._written: dict[str, Any] = {}
        self._usage: dict[str, tuple[float, int]] = {}
        self._usage_at = 0.0
        self._interrupted = False
        self._changed = Notifier()
        self._events: deque[tuple[object, ...]] = deque(maxlen=_EVENTS_KEPT)
        numbers = count(1)
        context = Context(
            config=lambda: self._staged,
            node_addresses=(_own_address(),),
            owner="",
            cluster_domain=staged["domain"],
            log=structlog.get_logger(),
            changed=lambda _: self._changed.notify(),
            node_changed=lambda _: None,
            _event=lambda *event: self._events.append((next(numbers), *event)),
            _state_dir=lambda: directory.path,
            _nodes={},
        )
        host = Host(resolve=self._resolve, worker_changed=context.changed)
        runtime = Direct if staged["images"] is None else Apptainer
        self._provider = RuntimeProvider(context, runtime, host)

    @property
    def _run(self) -> Run:
        return Run(key=self._directory.path.name, manifest=self._staged["manifest"])

    async def run(self) -> Ended:
        provider = self._provider
        async with provider.lifespan(), anyio.create_task_group() as tasks:
            await tasks.start(self._heed_slurm)
            async with sessions.serving(provider, self._run):
                ended = await self._run_pod()
            tasks.cancel_scope.cancel()
        return ended

    async def _run_pod(self) -> Ended:
        changes = Changes(self._changed)
        await self._provider.start(self._run, await self._resolve(self._run, ()))
        while True:
            await self._heed_agent()
            state = (await self._provider.observe([self._run]))[self._run.key]
            assert isinstance(state, Present)
            if await self._report(state) and isinstance(state, Ended):
                return state
            await changes.wait(_LOOK_INTERVAL)

    async def _resolve(self, run: Run, addresses: Sequence[str]) -> Pod:
        return pod_from(self._staged, addresses)

    async def _heed_slurm(self, task_status: Any) -> None:
        """Slurm ends a job with SIGTERM. A container that then exits 0 has not succeeded."""
        with anyio.open_signal_receiver(signal.SIGTERM) as signals:
            task_status.started()
            async for _ in signals:
                self._interrupted = True
                self._changed.notify()

    async def _heed_agent(self) -> None:
        worker = self._provider.workers[self._run.key]
        try:
            grace, staged = await run_sync(self._read_requests)
            if grace:
                worker.stop_within(max(float(grace), LEAST_GRACE))
            elif staged:
                self._staged = staged
                await self._provider.update(self._run, await self._resolve(self._run, ()))
                worker.run_containers(self._run)
        except Exception as error:  # the shared file system may come back
            self._staged_at = None
            self._provider.context.log.warning("pod.update_failed", error=explain(error))
        if self._interrupted:
            worker.stop_within(self._staged["manifest"]["spec"]["terminationGracePeriodSeconds"])

    def _read_requests(self) -> tuple[str, dict[str, Any] | None]:
        """The listing makes an NFS client drop what it has cached of the directory."""
        files = {entry.name: entry for entry in os.scandir(self._directory.path)}
        if "stop" in files:
            return self._directory.read("stop"), None
        found = files["pod.json"].stat()
        seen, self._staged_at = self._staged_at, (found.st_ino, found.st_mtime_ns)
        return "", None if seen == self._staged_at else self._directory.load("pod.json")

    async def _report(self, state: Present) -> bool:
        """Whether `state.json` is up to date."""
        worker, runtime = self._provider.workers[self._run.key], self._provider.runtime
        assert isinstance(runtime, JobRuntime)
        alive = {run.container: run for run in worker.alive()}
        if anyio.current_time() >= self._usage_at or alive.keys() != self._usage.keys():
            self._usage_at = anyio.current_time() + _USAGE_INTERVAL
            self._usage = await run_sync(runtime.usage, alive)
        names = (spec["name"] for spec in containers_of(self._run.manifest))
        report = {
            "runner": [sys.executable, sys.argv[0]],
            "state": encoded(state),
            "final": isinstance(state, Ended),
            "interrupted": self._interrupted,
            "events": list(self._events),
            "usage": self._usage,
            "logs": {
                name: [worker.container(name, previous=old).key for old in (False, True)]
                for name in names
            },
        }
        with suppress(OSError):  # with a full disk, the job waits to record its end
            if report != self._written:
                await run_sync(self._directory.store, "state.json", report)
                self._written = report
        return report == self._written
