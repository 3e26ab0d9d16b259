"""How a job runs containers: with Apptainer, or as plain processes. Both use the shim."""

import csv
import io
import os
import re
import shutil
import socket
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from anyio.to_thread import run_sync

from vknode.concurrency.generators import closing
from vknode.contract.access import LogOptions, Streams
from vknode.contract.pod import Container, Mount, Pod
from vknode.contract.run import Run
from vknode.contract.state import Ended, PermanentError, Running, State
from vknode.providers.process.runtime import ShimRuntime
from vknode.providers.process.sandbox import usable_bubblewrap
from vknode.providers.process.shim_config import make_shim_config
from vknode.slurm_runner import enter
from vknode.slurm_runner.usage import usage_below

_LOGS = {"log_size": 10 * 2**20, "log_files": 5}
_OF_THE_JOB = re.compile("SLURM_(?!JWT|CONF)|(CUDA|ROCR)_VISIBLE_DEVICES$|GPU_DEVICE_ORDINAL$")
_GPU_FLAGS = {"nvidia.com/gpu": "--nv", "amd.com/gpu": "--rocm"}
_FATAL, _FATAL_LIMIT = re.compile(r"FATAL: +(.+)\n"), 1000


class JobRuntime(ShimRuntime):
    """The context's `config` is a function that gives the latest `pod.json`."""

    async def open_sandbox(self, run: Run) -> Sequence[str]:
        """A pod has the compute node's network."""
        return self.context.node_addresses

    async def remove(self, run: Run) -> None:
        if shim := (await run_sync(self._container(run).status)).shim:
            with suppress(ChildProcessError):
                await run_sync(os.waitpid, shim, os.WNOHANG)
        await super().remove(run)

    def usage(self, runs: Mapping[str, Run]) -> dict[str, tuple[float, int]]:
        """CPU seconds and bytes of memory, by container. This blocks."""
        return usage_below({name: self._container(run).status().shim for name, run in runs.items()})


class Direct(JobRuntime):
    """Commands get the job's environment, so that the modules of `setup` apply."""

    _bubblewrap: str | None = None

    async def start(self, run: Run, pod: Pod) -> State:
        self._bubblewrap = self._bubblewrap or await usable_bubblewrap("bwrap")
        return await super().start(run, pod)

    def shim_config(self, pod: Pod, name: str, work: Path) -> dict[str, Any]:
        container = pod.container(name)
        volumes = (mount.volume for mount in container.mounts if mount.volume)
        if not self._bubblewrap and not all(v.startswith("kube-api-access-") for v in volumes):
            raise PermanentError(f"volumes need bubblewrap, which {socket.gethostname()} lacks")
        config = make_shim_config(pod, container, work, self._bubblewrap, None)
        job = {name: value for name, value in os.environ.items() if name != "SLURM_JWT"}
        del config["env"]["PATH"]
        return config | _LOGS | {"env": job | config["env"] | dict(container.env)}


class Apptainer(JobRuntime):
    """Variables travel in Apptainer's environment, where no `ps` shows and no shell reads them."""

    def shim_config(self, pod: Pod, name: str, work: Path) -> dict[str, Any]:
        container, image = pod.container(name), self.context.config()["images"][name]
        config = make_shim_config(pod, container, work, None, None)
        if not (apptainer := shutil.which("apptainer")):
            raise PermanentError(f"{socket.gethostname()} has no apptainer on its PATH")
        job = {name: value for name, value in os.environ.items() if _OF_THE_JOB.match(name)}
        variables = job | {"HOSTNAME": config["env"]["HOSTNAME"], **container.env}
        home = variables.pop("HOME", "/tmp")
        env = {name: value for name, value in os.environ.items() if "ERENV_" not in name}
        env |= {f"APPTAINERENV_{k}": v for k, v in variables.items() if k.isidentifier()}
        command = _command(container, image["config"])
        cwd = container.manifest.get("workingDir") or image["config"].get("WorkingDir") or "/"
        options = [*_options(pod, container, work, home), f"--cwd={cwd}", image["path"]]
        verb = ["--silent", "--nocolor", "exec" if command else "run"]
        launch = [apptainer, *verb, *options, *(command or container.args)]
        return config | _LOGS | {"command": launch, "env": env, "cwd": str(work)}

    async def observe(self, runs: Sequence[Run]) -> Mapping[str, State]:
        states = dict(await super().observe(runs))
        for run in runs:
            if isinstance(end := states.get(run.key), Ended) and end.exit_code == 255:
                states[run.key] = await self._start_error(run, end) or end
        return states

    async def exec(self, run: Run, command: Sequence[str], streams: Streams) -> int:
        if not isinstance(await run_sync((container := self._container(run)).state), Running):
            raise ProcessLookupError("the container is not running")
        starter = str((await run_sync(container.status)).pid)
        entering = [sys.executable, "-I", "-S", enter.__file__, starter]
        return await super().exec(run, [*entering, *command], streams)

    async def _start_error(self, run: Run, end: Ended) -> Ended | None:
        """Apptainer exits 255 and prints one message if it cannot start the command."""
        output = b""
        async with closing(self.logs(run, LogOptions())) as chunks:
            async for chunk in chunks:
                if len(output := output + chunk.data) > _FATAL_LIMIT:
                    return None
        found = _FATAL.fullmatch(output.decode(errors="replace"))
        return found and replace(end, exit_code=128, reason="StartError", message=found[1])


def _command(container: Container, image: Mapping[str, Any]) -> list[str]:
    """By Kubernetes' rule. Empty for an image with no OCI config, which has a runscript instead."""
    if container.command:
        return [*container.command, *container.args]
    if not (image.get("Entrypoint") or image.get("Cmd")):
        return []
    return [*(image.get("Entrypoint") or ()), *(container.args or image.get("Cmd") or ())]


def _options(pod: Pod, container: Container, work: Path, home: str) -> Iterator[str]:
    yield from ("--containall", "--no-init", "--no-umask", "--no-eval", f"--workdir={work}")
    yield from ("--no-mount=home,cwd,hostfs,bind-paths", f"--home={work}:{home}")
    read_only = container.manifest.get("securityContext", {}).get("readOnlyRootFilesystem")
    yield from ("--no-mount=tmp", "--no-home") if read_only else ("--writable-tmpfs",)
    if pod.hostname:
        yield f"--hostname={pod.hostname}"
    yield from (flag for resource, flag in _GPU_FLAGS.items() if container.limits.get(resource))
    for mount in sorted(container.mounts, key=lambda mount: Path("/", mount.path)):
        if mount.volume or not mount.path.startswith("/dev/"):  # no mount point can be made there
            yield f"--mount={_bind(mount)}"


def _bind(mount: Mount) -> str:
    """Apptainer reads it as CSV."""
    parts = [f"source={mount.local_path}", f"destination={Path('/', mount.path)}"]
    csv.writer(text := io.StringIO()).writerow(["type=bind", *parts, *["ro"] * mount.read_only])
    return text.getvalue().removesuffix("\r\n")
