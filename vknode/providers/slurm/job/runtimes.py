"""What a job's two ways of running containers share, and the one that needs no image.

Each container has a shim, as on the `process` provider. Its log and status are on the shared file
system, and all that it writes is in the job's scratch directory. `apptainer.py` has the other way.
"""

import os
import re
import socket
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import anyio
import structlog
from anyio.to_thread import run_sync

from vknode.concurrency.broadcast import Notifier
from vknode.contract.context import Context
from vknode.contract.pod import Container, Pod
from vknode.contract.run import Run
from vknode.contract.state import PermanentError, State
from vknode.host.host_view import usable_bubblewrap
from vknode.host.runtime import ShimRuntime
from vknode.host.shim.main import SIGTERM_NOTE
from vknode.host.shim_config import make_shim_config
from vknode.providers.slurm.formats.pod_file import StagedPod, has_own_network, host_roots_of
from vknode.providers.slurm.job.usage import usage_below
from vknode.providers.slurm.site.directory import JobDirectory
from vknode.system.disks import bytes_in
from vknode.system.trees import remove_tree

_SIGNALLING_TIME = 0.5
"""Where Slurm signals all of a job's processes, it has reached them after so many seconds."""
OF_EVERY_SHIM = {"log_size": 10 * 2**20, "log_files": 5, "notes_sigterm": True}
"""The config of every shim in a job has these values. A log is rotated as on a kubelet."""
_OF_A_TASKS_SHIM = {"log_size": 2**18, "log_files": 2}
"""The own log of a task serves only to explain its end."""
DESCRIBES_THE_JOB = re.compile(
    "SLURM_(JOB_(ID|ACCOUNT|PARTITION|QOS|GPUS|START_TIME|END_TIME)|CLUSTER_NAME"
    "|CPUS_PER_TASK|CPUS_ON_NODE|GPUS_ON_NODE|MEM_PER_CPU|MEM_PER_NODE)$"
)
"""Containers get the variables that this matches.

Slurm's other variables make `mpirun` and the like leave the starting of processes to Slurm.
"""


@dataclass
class JobFacts:
    """A job's runtime has this as its context's `config`. The runner keeps it up to date."""

    directory: JobDirectory
    staged: StagedPod
    """This is the latest `pod.json`."""
    is_interrupted: bool = False
    """This says whether the runner has had SIGTERM."""
    is_task: bool = False
    """This says whether the runtime's containers are tasks of the pod, as in `task.py`."""


def job_context(
    job: JobFacts, scratch: Path, address: str, changed: Notifier, on_event: Callable[..., None]
) -> Context:
    """Return the context for a runtime of the job, whose pod has this address."""
    return Context(
        config=job,
        node_addresses=(address,),
        owner="",
        cluster_domain=job.staged["domain"],
        log=structlog.get_logger(),
        changed=lambda key: changed.notify(),
        node_changed=lambda name: None,
        _event=on_event,
        _state_dir=lambda: scratch,
        _nodes={},
    )


class JobRuntime(ShimRuntime):
    """This runs a pod's containers inside its job. A subclass says what each shim starts."""

    _names_peers = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.job: JobFacts = context.config
        self.mounter_pid = os.getpid()

    async def stop(self, run: Run, grace: float) -> State | None:
        """Stop a container, but send it no SIGTERM if Slurm has sent it one.

        A site that tracks processes with cgroups signals only the runner. Others signal them all.
        """
        if not grace:
            return await super().stop(run, grace)
        if self.job.is_interrupted:
            await anyio.sleep(_SIGNALLING_TIME)
        note = anyio.Path(self._container(run).directory, SIGTERM_NOTE)
        if not await note.exists():
            await self._terminate(run, grace)
        states = await self.observe([run])
        return states.get(run.key)

    async def remove(self, run: Run) -> None:
        status = await run_sync(self._container(run).status)
        if status.shim:
            # The runner is a subreaper, so a shim that has ended is its zombie.
            with suppress(ChildProcessError):
                await run_sync(os.waitpid, status.shim, os.WNOHANG)
        await run_sync(remove_tree, self._scratch(run.key))
        await super().remove(run)

    async def close_sandbox(self, run: Run) -> None:
        if self.job.is_interrupted:
            # There is no time to let connections finish. A gateway with no socket ends by itself.
            await anyio.Path(self._gateway(run).path).unlink(missing_ok=True)
        await super().close_sandbox(run)

    async def disk_usage(self, run: Run) -> int:
        written = await run_sync(bytes_in, self._scratch(run.key), abandon_on_cancel=True)
        return written + await run_sync(self._container(run).disk_usage)

    def usage(self, runs: Mapping[str, Run]) -> dict[str, tuple[float, int]]:
        """Return the CPU seconds and bytes of memory, by container. This blocks."""
        shims = {name: self._container(run).status().shim for name, run in runs.items()}
        return usage_below(shims)

    async def _terminate(self, run: Run, grace: float) -> None:
        """Send the container its SIGTERM."""
        await super().stop(run, grace)

    def _has_own_network(self, manifest: Mapping[str, Any]) -> bool:
        return has_own_network(self.job.staged)

    def _gateway_socket(self, pod_key: str) -> Path:
        """Return a path in the job's directory, which no other user may enter."""
        return self.job.directory.path / "gateway"

    def _host_roots(self) -> Sequence[Path] | None:
        return host_roots_of(self.job.staged)

    def _make_root(self) -> Path:
        base = self.context.state_dir if self.job.is_task else self.job.directory.path
        root = base / "processes"
        root.mkdir(mode=0o700, exist_ok=True)
        return root

    def _of_every_shim(self) -> dict[str, Any]:
        """Return the keys that each config has. A task's output also goes to `srun`."""
        if not self.job.is_task:
            return OF_EVERY_SHIM
        for_pmi = [int(os.environ["PMI_FD"])] if "PMI_FD" in os.environ else []
        # The shim's own standard streams are pipes to us, so ours need other numbers there.
        echo = [os.dup(sys.stdout.fileno()), os.dup(sys.stderr.fileno())]
        return OF_EVERY_SHIM | _OF_A_TASKS_SHIM | {"descriptors": for_pmi, "echo": echo}

    def _scratch(self, key: str) -> Path:
        """Return the directory on the compute node for all that a container writes."""
        return self.context.state_dir / "containers" / key

    def _move_to_scratch(self, work: Path) -> Path:
        """Return the path in scratch to use in place of `work`. This blocks.

        `work` would be beside the container's log, whose directory this makes.
        """
        work.parent.mkdir(exist_ok=True)
        return self._scratch(work.parent.name) / work.name


class Direct(JobRuntime):
    """This runs plain processes. They get the job's variables, so the modules of `setup` apply."""

    _bubblewrap: str | None = None

    async def start(self, run: Run, pod: Pod) -> State:
        if not self._bubblewrap:
            self._bubblewrap = await usable_bubblewrap("bwrap")
        return await super().start(run, pod)

    def shim_config(self, pod: Pod, name: str, work: Path) -> dict[str, Any]:
        container = pod.container(name)
        if not self._bubblewrap and _needs_mounts(container):
            raise PermanentError(f"volumes need bubblewrap, which {socket.gethostname()} lacks")
        work = self._move_to_scratch(work)
        config = make_shim_config(pod, container, work, self._bubblewrap, None)
        del config["env"]["PATH"]  # the job's own is to apply
        variables = _inherited_variables() | config["env"] | dict(container.env)
        return config | self._of_every_shim() | {"env": variables}


def _needs_mounts(container: Container) -> bool:
    """Say whether a container mounts a volume other than the token that nearly every pod gets."""
    volumes = [mount.volume for mount in container.mounts if mount.volume]
    return any(not volume.startswith("kube-api-access-") for volume in volumes)


def _inherited_variables() -> dict[str, str]:
    """Return the job's variables. Only a job with several tasks passes on all of Slurm's own."""
    has_tasks = os.environ.get("SLURM_NTASKS", "1") != "1"

    def is_kept(name: str) -> bool:
        if not name.startswith("SLURM_") or name.startswith("SLURM_CONF"):
            return True
        if name == "SLURM_JWT":  # this is the user's credential for Slurm
            return False
        return has_tasks or bool(DESCRIBES_THE_JOB.match(name))

    return {name: value for name, value in os.environ.items() if is_kept(name)}
