"""A pod with several tasks, from the runner's side. `task.py` is the other side.

To the pod worker, all the tasks together are the main container. Its shim runs `srun`, whose output
is the log, and whose end is the container's. Each task has a shim of its own, in its node's scratch
directory. Rank 0 is on the runner's node, so exec, probes and hooks reach its shim directly. All
else goes through `formats/step_files.py`, since `srun` answers a SIGTERM by killing the tasks.

Init containers and sidecars are left to the job's ordinary runtime.
"""

import os
import socket
import sys
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import replace
from ipaddress import ip_address
from itertools import chain
from pathlib import Path
from typing import Any

import anyio
from anyio.to_thread import run_sync

from vknode.contract.access import Streams
from vknode.contract.context import Context
from vknode.contract.pod import Pod
from vknode.contract.run import Run
from vknode.contract.state import Ended, PermanentError, State
from vknode.host.container import HostContainer
from vknode.host.marks import kill_marked
from vknode.host.shim import linux
from vknode.providers.slurm.formats.step_files import (
    INTERRUPTED,
    KILL,
    TERM,
    NodeShare,
    StepDirectory,
    StepPlan,
)
from vknode.providers.slurm.job.runtimes import OF_EVERY_SHIM, JobRuntime
from vknode.providers.slurm.job.usage import usage_below
from vknode.system.trees import remove_tree

# Slurm may kill the tasks before they have cleaned up, as it does on MPI_Abort. A second step then
# removes what they have left.
_RUN_AND_SWEEP = '"$@" run || { code=$?; "$@" sweep >/dev/null 2>&1; exit $code; }'
_STEP_OPTIONS = (
    *("--overlap", "--distribution=block", "--export=ALL", "--input=none", "--label", "--quiet"),
    *("--kill-on-bad-exit=1", "--wait=0"),
)
_MASTER_PORTS = range(20000, 30000)
"""These are below the ports that Linux gives to outgoing connections."""
# These are in seconds.
_LOOK_INTERVAL = 0.05
_START_WAIT = 15
_EXEC_WAIT = 120
_KILL_WAIT = 8


def run_of_task(run: Run, rank: int) -> Run:
    """Return the run of one task, given that of the main container."""
    return replace(run, key=f"{run.key}-rank{rank}")


class StepRuntime(JobRuntime):
    """This runs a pod's main container as the tasks of one Slurm step."""

    def __init__(self, context: Context, kind: type[JobRuntime], mpi: str) -> None:
        """`kind` is the runtime of single containers, and `mpi` is empty for the site's default."""
        super().__init__(context)
        self._mpi = mpi
        self._main: str = self.job.staged["manifest"]["spec"]["containers"][0]["name"]
        self._per_node = int(os.environ["SLURM_NTASKS_PER_NODE"])
        self._others = kind(context)
        self._local_tasks = kind(replace(context, config=replace(self.job, is_task=True)))
        self._launching = anyio.Lock()
        self._port_lease = ExitStack()
        self._master_port = 0

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        with self._port_lease:
            async with super().lifespan(), self._others.lifespan(), self._local_tasks.lifespan():
                yield

    def shim_config(self, pod: Pod, name: str, work: Path) -> dict[str, Any]:
        """Write what the tasks must know, and return the config for the shim of `srun`."""
        step = StepDirectory(work.parent / "tasks")
        (step.path / "nodes").mkdir(parents=True, exist_ok=True)
        step.store_plan(self._plan())
        step.node(0).store_share(NodeShare(self.context.state_dir, pod.container(name).mounts))
        task = [sys.executable, sys.argv[0], "task", work.parent.name]
        return OF_EVERY_SHIM | {
            "command": ["/bin/sh", "-c", _RUN_AND_SWEEP, "sh", *self._srun(), *task],
            "env": dict(os.environ),
            "cwd": str(self.job.directory.path),
            "namespaces": None,
            "user": None,
            "capabilities": None,
            "no_new_privileges": False,
            "tty": False,
            "stdin": False,
            "stdin_once": False,
        }

    async def start(self, run: Run, pod: Pod) -> State:
        """Start a container. The shim of `srun` does not become a descendant of the runner.

        Some sites send SIGTERM to all of those when a job ends, which would leave the tasks no
        grace period. `srun` still ends with the job, because its step does.
        """
        async with self._launching:
            if run.container != self._main:
                return await self._others.start(run, pod)
            linux.prctl(linux.PR_SET_CHILD_SUBREAPER, 0)
            try:
                state = await super().start(run, pod)
            finally:
                linux.prctl(linux.PR_SET_CHILD_SUBREAPER, 1)
        await self._wait_for_rank_0(run, _START_WAIT)
        return state

    async def observe(self, runs: Sequence[Run]) -> Mapping[str, State]:
        steps = [run for run in runs if run.container == self._main]
        others = [run for run in runs if run.container != self._main]
        states = {**await self._others.observe(others), **await super().observe(steps)}
        for run in steps:
            end = states.get(run.key)
            if isinstance(end, Ended):
                await run_sync(self._remove_local_tasks, run)
                states[run.key] = await run_sync(self._end_of_tasks, run, end)
        return states

    async def stop(self, run: Run, grace: float) -> State | None:
        if run.container != self._main:
            return await self._others.stop(run, grace)
        if not grace:
            self._tasks.start_soon(self._kill_srun_later, run)
        step = anyio.Path(self._step(run).path)
        with suppress(FileNotFoundError):  # no task was ever started
            if self.job.is_interrupted:  # this comes first, so that the tasks expect Slurm's signal
                await (step / INTERRUPTED).touch()
            await (step / (TERM if grace else KILL)).touch()
        states = await self.observe([run])
        return states.get(run.key)

    async def exec(self, run: Run, command: Sequence[str], streams: Streams) -> int:
        if run.container != self._main:
            return await self._others.exec(run, command, streams)
        await self._wait_for_rank_0(run, _EXEC_WAIT)
        return await self._local_tasks.exec(run_of_task(run, 0), command, streams)

    async def disk_usage(self, run: Run) -> int:
        """Return what rank 0 has written, for the main container, since a limit is each task's."""
        if run.container != self._main:
            return await super().disk_usage(run)
        return await self._local_tasks.disk_usage(run_of_task(run, 0))

    def usage(self, runs: Mapping[str, Run]) -> dict[str, tuple[float, int]]:
        """Return each container's usage. The main one's is that of this node's tasks."""
        usage = super().usage(runs)
        if self._main in runs:
            tasks = self._runs_on_this_node(runs[self._main])
            shims = {task.key: self._local_tasks._container(task).status().shim for task in tasks}
            seconds, sizes = zip(*usage_below(shims).values(), strict=True)
            usage[self._main] = (sum(seconds), sum(sizes))
        return usage

    def _shares_memory(self, pod: Pod) -> bool:
        return self._local_tasks._shares_memory(pod)

    def _containers_of_pod(self, run: Run) -> Iterator[HostContainer]:
        yield from super()._containers_of_pod(run)
        yield from self._local_tasks._containers_of_pod(run)

    def _step(self, run: Run) -> StepDirectory:
        return StepDirectory(self._container(run).directory / "tasks")

    def _runs_on_this_node(self, run: Run) -> list[Run]:
        return [run_of_task(run, rank) for rank in range(self._per_node)]

    def _plan(self) -> StepPlan:
        if not self._master_port:
            self._master_port = _lease_port(self._port_lease)
        address = self.context.node_addresses[0]
        # A host may know its own name by a loopback address, which no other node can use.
        reachable = socket.gethostname() if ip_address(address).is_loopback else address
        node = os.environ["SLURMD_NODENAME"]
        return StepPlan(node, address, reachable, self._master_port, self._per_node)

    def _srun(self) -> list[str]:
        nodes = int(os.environ["SLURM_JOB_NUM_NODES"])
        words = [
            "srun",
            *_STEP_OPTIONS,
            f"--nodes={nodes}",
            f"--ntasks={nodes * self._per_node}",
            f"--ntasks-per-node={self._per_node}",
            f"--cpus-per-task={os.environ.get('SLURM_CPUS_PER_TASK', '1')}",
        ]
        if self._mpi:
            words.append(f"--mpi={self._mpi}")
        return words

    async def _wait_for_rank_0(self, run: Run, seconds: float) -> None:
        """Wait until rank 0 has been started, or the step is over, but no longer than this."""
        rank_0 = self._local_tasks._container(run_of_task(run, 0))

        def is_awaited() -> bool:
            status = rank_0.status()
            has_begun = status.pid or status.exit_code is not None
            return not has_begun and self._container(run).alive()

        with anyio.move_on_after(seconds):
            while await run_sync(is_awaited):  # noqa: ASYNC110
                await anyio.sleep(_LOOK_INTERVAL)

    async def _kill_srun_later(self, run: Run) -> None:
        """End a step whose tasks have not heeded the request to kill. Slurm then kills them."""
        await anyio.sleep(_KILL_WAIT)
        with suppress(OSError):
            await super().stop(run, 0)

    def _remove_local_tasks(self, run: Run) -> None:
        """Remove what this node's tasks have left, once their step has ended. This blocks."""
        tasks = self._runs_on_this_node(run)
        kill_marked(task.key for task in tasks)
        for task in tasks:
            remove_tree(self._scratch(task.key))
            remove_tree(self._local_tasks._container(task).directory)

    def _end_of_tasks(self, run: Run, of_srun: Ended) -> Ended:
        """Return the end of the main container, given that of `srun`. This blocks."""
        step = self._step(run)
        if INTERRUPTED in step.names():  # Slurm may signal only the tasks, as on pre-emption
            self.job.is_interrupted = True
        first = step.failure()
        if first:
            return replace(
                of_srun, exit_code=first.exit_code, reason=first.reason, message=first.message
            )
        if of_srun.exit_code == 0:
            return replace(of_srun, message=step.read("message"))
        unexplained = "Slurm has ended the tasks, as on MPI_Abort, or not started them: see the log"
        return replace(of_srun, message=of_srun.message or unexplained)


def _lease_port(lease: ExitStack) -> int:
    """Return a free port that no other pod on this node is given, until `lease` is closed.

    The lease is a name in Linux's abstract namespace, so the port itself stays free to be bound.
    """
    first = int(os.environ["SLURM_JOB_ID"]) % len(_MASTER_PORTS)
    for port in chain(_MASTER_PORTS[first:], _MASTER_PORTS[:first]):
        with suppress(OSError), ExitStack() as attempt, socket.socket() as trial:
            name = attempt.enter_context(socket.socket(socket.AF_UNIX))
            name.bind(f"\0vknode-master-port-{port}")
            trial.bind(("", port))
            lease.push(attempt.pop_all())
            return port
    raise PermanentError(f"{socket.gethostname()} has no free port for MASTER_PORT")
