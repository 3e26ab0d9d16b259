"""Containers from images, with Apptainer or SingularityCE.

The shim's child is the engine's starter. Its children are the container's first process, and the
programs that serve the container's root. `enter.py` runs commands beside the first, and
`shield.py` keeps the others alive when Slurm ends the job. Where host volumes are limited to
certain directories, `pin.py` runs before the engine.

A container's variables travel in the engine's environment, where no `ps` shows them and no shell
reads them.
"""

import csv
import io
import json
import os
import re
import signal
import socket
import sys
import threading
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from anyio.to_thread import run_sync

from vknode.concurrency.generators import closing
from vknode.containers.volumes.files import make_directories_below
from vknode.containers.volumes.tmpfs import HOST_TMPFS
from vknode.contract.access import LogOptions, Streams
from vknode.contract.pod import Container, Mount, Pod
from vknode.contract.run import Run
from vknode.contract.state import Ended, PermanentError, Running, State
from vknode.host.shim_config import make_shim_config
from vknode.providers.slurm.formats.pod_file import StagedPod, has_own_network, image_of
from vknode.providers.slurm.job import enter, pin
from vknode.providers.slurm.job.runtimes import DESCRIBES_THE_JOB, Direct, JobRuntime
from vknode.providers.slurm.job.shield import withhold_sigterm
from vknode.providers.slurm.site.engine import ApptainerEngine
from vknode.providers.slurm.site.failures import Failure

# Apptainer may be setuid, and drops privileges by itself.
_AS_THE_JOB = {"capabilities": None, "no_new_privileges": False}
_GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
_GPU_FLAGS = {"nvidia.com/gpu": "--nv", "amd.com/gpu": "--rocm"}
_INFINIBAND = Path("/dev/infiniband")
_COMPLAINT = re.compile(r"(?:(?:ERROR|WARNING) ?: .*)?FATAL: +.+", re.DOTALL)
"""This matches all that the engine prints when it cannot start a container."""
_COMPLAINT_LIMIT = 4000
_CANNOT_START = 255
"""The engine exits with this code when it cannot start a container, but so may the container."""
_START_ERROR = 128
"""A kubelet shows this exit code for a container that could not be started."""
_NAMESPACES_OF_A_TASK = ("--contain", "--cleanenv", "--ipc")
"""A task has no PID namespace, since Open MPI takes two ranks with one PID for the same process."""
_PLAIN_PYTHON = (sys.executable, "-I", "-S")


class Apptainer(JobRuntime):
    """This runs each container from its image, which the login helper has converted."""

    def shim_config(self, pod: Pod, name: str, work: Path) -> dict[str, Any]:
        container = pod.container(name)
        image = image_of(self.job.staged, name)
        work = self._move_to_scratch(work)
        config = make_shim_config(pod, container, work, None, None)
        variables = _variables_of_the_job() | {"HOSTNAME": config["env"]["HOSTNAME"]}
        variables |= container.env
        home = variables.pop("HOME", "/tmp")  # the engine takes this one only as an option
        cwd = container.manifest.get("workingDir") or image["config"].get("WorkingDir") or "/"
        _make_in_volume(cwd, container)

        mounts, pins = self._mount_sources(container.mounts, work.parent)
        command = _command(container, image["config"])
        if command:
            verb = "exec"
            arguments = command
        else:
            verb = "run"  # this starts the image's runscript
            arguments = list(container.args)
        launch = self._engine.words(
            verb,
            *(_NAMESPACES_OF_A_TASK if self.job.is_task else ["--containall"]),
            *_options(pod, container, work, home),
            *self._root_options(container, work.parent),
            *_mount_options(mounts),
            f"--pwd={cwd}",
            image["path"],
            *arguments,
        )
        if pins:
            launch = [*_PLAIN_PYTHON, pin.__file__, json.dumps(pins), *launch]
        ours = {"command": launch, "env": self._environment(variables), "cwd": str(work)}
        return config | self._of_every_shim() | _AS_THE_JOB | ours

    async def start(self, run: Run, pod: Pod) -> State:
        state = await super().start(run, pod)
        if isinstance(state, Running):
            threading.Thread(target=self._shield, args=[run], daemon=True).start()
        return state

    async def observe(self, runs: Sequence[Run]) -> Mapping[str, State]:
        states = dict(await super().observe(runs))
        for run in runs:
            end = states.get(run.key)
            if isinstance(end, Ended) and end.exit_code == _CANNOT_START:
                states[run.key] = await self._start_error(run, end) or end
        return states

    async def exec(self, run: Run, command: Sequence[str], streams: Streams) -> int:
        container = self._container(run)
        state = await run_sync(container.state)
        if not isinstance(state, Running):
            raise ProcessLookupError("the container is not running")
        starter = await run_sync(self._starter, run)
        report = self._scratch(run.key) / f"exec-{uuid.uuid4().hex}"
        entering = [*_PLAIN_PYTHON, enter.__file__, str(report), starter]
        code = await super().exec(run, [*entering, *command], streams)
        if code == enter.NOT_RUN and report.exists():
            problem = report.read_text()
            report.unlink()
            raise OSError(f"the command cannot be run: {problem}")
        return code

    async def _terminate(self, run: Run, grace: float) -> None:
        """Signal the container itself. The starter is shielded, and heeds no signal on a tty."""

        def signal_first_process() -> bool:
            if not self._container(run).alive():
                return False
            first = enter.first_process(self._starter(run))
            if not first:
                return False
            with suppress(ProcessLookupError):
                os.kill(int(first.name), signal.SIGTERM)
            return True

        is_signalled = await run_sync(signal_first_process)
        if not is_signalled:
            await super()._terminate(run, grace)

    def _shares_memory(self, pod: Pod) -> bool:
        return self.job.is_task or len(pod.init_containers) + len(pod.containers) > 1

    @cached_property
    def _engine(self) -> ApptainerEngine:
        engine = ApptainerEngine.find()
        if not engine:
            raise PermanentError(f"{socket.gethostname()} has no apptainer on its PATH")
        return engine

    @cached_property
    def _is_setuid(self) -> bool:
        if has_own_network(self.job.staged):
            return False  # setuid has no effect in the user namespace of the pod's network
        try:
            return self._engine.is_setuid()
        except Failure as error:
            raise PermanentError(str(error)) from None

    def _starter(self, run: Run) -> str:
        """Return the PID of the engine's starter, as /proc spells it. This blocks."""
        return str(self._container(run).status().pid)

    def _shield(self, run: Run) -> None:
        """Keep SIGTERM from the engine's own processes. This takes a thread until they end."""

        def warn(why: str) -> None:
            if "/step_" in Path("/proc/self/cgroup").read_text():
                return  # a Slurm that tracks processes with cgroups signals only the runner
            message = (
                f"Apptainer's own processes cannot be traced ({why}). If Slurm cancels or pre-empts"
                " the job, the container may lose its root before it has stopped"
            )
            self.context.event(run.key, "RootUnprotected", message, warning=True)

        with suppress(OSError):  # the container has ended already
            starter = self._starter(run)
            first = enter.wait_for_first_process(starter)
            helpers = [child for child in enter.children(starter) if child != first]
            withhold_sigterm([*helpers, Path("/proc", starter)], warn)

    def _environment(self, variables: Mapping[str, str]) -> dict[str, str]:
        """Return the engine's environment, from which it gives the container these variables."""
        own = {name: value for name, value in os.environ.items() if not _is_for_containers(name)}
        prefix = f"{self._engine.prefix}ENV_"
        passed = {prefix + name: text for name, text in variables.items() if name.isidentifier()}
        return own | passed

    def _root_options(self, container: Container, scratch: Path) -> list[str]:
        """Return the options that make the container's root writable, or keep it read-only."""
        security = container.manifest.get("securityContext", {})
        if security.get("readOnlyRootFilesystem"):
            return ["--no-mount=tmp", "--no-home"]
        if self._is_setuid:  # then only root may have a directory as an overlay
            return ["--writable-tmpfs"]
        overlay = scratch / "root"
        overlay.mkdir(exist_ok=True)
        return [f"--overlay={overlay}"]

    def _mount_sources(
        self, mounts: Sequence[Mount], scratch: Path
    ) -> tuple[list[Mount], list[tuple[str, str]]]:
        """Return the mounts as Apptainer is to get them, and the pairs of paths for `pin.py`."""
        given = []
        pins = []
        for number, mount in enumerate(mounts):
            source = mount.local_path
            assert source
            private = scratch / f"mount-{number}"
            if mount._is_resolved and self._host_roots():
                pins.append((str(source), str(private)))
                mount = replace(mount, local_path=private)
            elif source.is_relative_to(HOST_TMPFS):
                # Apptainer binds nothing from /dev to another path in /dev, but follows a link.
                private.unlink(missing_ok=True)
                private.symlink_to(source)
                mount = replace(mount, local_path=private)
            given.append(mount)
        return given, pins

    async def _start_error(self, run: Run, end: Ended) -> Ended | None:
        """Return the end of a container whose whole log is Apptainer's reason not to start it."""
        output = b""
        async with closing(self.logs(run, LogOptions())) as chunks:
            async for chunk in chunks:
                output += chunk.data
                if len(output) > _COMPLAINT_LIMIT:
                    return None
        text = output.decode(errors="replace")
        if not _COMPLAINT.fullmatch(text):
            return None
        message = " ".join(text.split()).removeprefix("FATAL: ")
        return replace(end, exit_code=_START_ERROR, reason="StartError", message=message)


def kind_of_runtime(staged: StagedPod) -> type[JobRuntime]:
    """Return the runtime that runs the single containers of this pod."""
    return Direct if staged["images"] is None else Apptainer


def _variables_of_the_job() -> dict[str, str]:
    """Return the variables that tell a container which job it is in, and which GPUs it has."""
    return {
        name: value
        for name, value in os.environ.items()
        if name in _GPU_VARIABLES or DESCRIBES_THE_JOB.match(name)
    }


def _is_for_containers(name: str) -> bool:
    """Say whether the engine would pass a variable of this name on to a container."""
    return name.startswith(("APPTAINERENV_", "SINGULARITYENV_"))


def _command(container: Container, image_config: Mapping[str, Any]) -> list[str]:
    """Return the command by Kubernetes' rule. It is empty if neither pod nor image names one."""
    if container.command:
        return [*container.command, *container.args]
    entrypoint = image_config.get("Entrypoint") or []
    default_args = image_config.get("Cmd") or []
    if not entrypoint and not default_args:
        return []
    args = container.args or default_args
    return [*entrypoint, *args]


def _make_in_volume(cwd: str, container: Container) -> None:
    """Make a working directory that is in a writable volume, since Apptainer would not."""
    path = Path(os.path.normpath(cwd))
    around = [mount for mount in container.mounts if path.is_relative_to(mount.path)]
    if not around:
        return
    innermost = max(around, key=lambda mount: len(mount.path))
    if innermost.local_path and not innermost.read_only:
        with suppress(OSError):  # Apptainer then says what is wrong
            make_directories_below(innermost.local_path, path.relative_to(innermost.path), 0o755)


def _options(pod: Pod, container: Container, work: Path, home: str) -> Iterator[str]:
    """Yield the options that give a container what a kubelet would, and nothing of the host's."""
    yield from ("--no-init", "--no-umask", "--no-eval", f"--workdir={work}")
    yield from ("--no-mount=home,cwd,hostfs,bind-paths", f"--home={work}:{home}")
    if pod.hostname:
        yield f"--hostname={pod.hostname}"
    for resource, flag in _GPU_FLAGS.items():
        if container.limits.get(resource):
            yield flag


def _mount_options(mounts: Sequence[Mount]) -> Iterator[str]:
    """Yield an option for each mount, outer ones first, and one for the host's InfiniBand."""
    if _INFINIBAND.exists() and all(Path(mount.path) != _INFINIBAND for mount in mounts):
        yield f"--bind={_INFINIBAND}"
    for mount in sorted(mounts, key=lambda mount: Path("/", mount.path)):
        if mount.volume or not mount.path.startswith("/dev/"):  # no mount point can be made there
            yield f"--mount={_as_csv(mount)}"


def _as_csv(mount: Mount) -> str:
    """Return the value of `--mount`, which is a row of CSV so that a path may have commas."""
    fields = ["type=bind", f"source={mount.local_path}", f"destination={Path('/', mount.path)}"]
    if mount.read_only:
        fields.append("ro")
    text = io.StringIO()
    csv.writer(text).writerow(fields)
    return text.getvalue().removesuffix("\r\n")
