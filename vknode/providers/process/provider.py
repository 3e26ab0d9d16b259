"""Containers as processes of the host, each in a sandbox unless `isolation` is `none`.

`host/runtime.py` starts, watches and stops the containers. This module adds what makes that a
node's provider: its settings, the node's description and statistics, and the pause container.

Two things are called a sandbox here. `open_sandbox` and its kin use Kubernetes' word for what the
containers of one pod share. `Sandboxes`, from `host/sandbox.py`, isolates each one from the host.
"""

import os
import platform
import shutil
import sys
import tempfile
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import anyio
import psutil
from anyio.to_thread import run_sync

from vknode.contract.access import Stats, Usage
from vknode.contract.context import Context
from vknode.contract.node import NodeDescription
from vknode.contract.pod import Pod
from vknode.contract.run import Run, parse_key
from vknode.contract.state import Ended, Gone, RetryLater, Running, Sandbox, State
from vknode.errors import ConfigError
from vknode.host.container import HostContainer
from vknode.host.host_view import usable_bubblewrap
from vknode.host.listeners import Listener
from vknode.host.pause import needs_pause, shared_with_host, sharing_of
from vknode.host.runtime import ShimRuntime
from vknode.host.sandbox import Sandboxes, Sharing
from vknode.host.security_context import Identity
from vknode.host.shim_config import (
    make_pause_config,
    make_shim_config,
    memory_limit_of,
    network_config,
)
from vknode.podspec.containers import containers_of
from vknode.providers.process.admission import unsupported_features
from vknode.providers.process.config import ProcessConfig
from vknode.providers.process.descendants import ProcessTree, kill_group, listeners_on
from vknode.providers.process.networks import PodNetworks

_END_POLL_INTERVAL = 0.01


class ProcessProvider(ShimRuntime):
    """This provider makes the agent's own host a node. It runs commands, and ignores images."""

    Config = ProcessConfig
    volume_kinds = (
        "configMap",
        "downwardAPI",
        "emptyDir",
        "ephemeral",
        "hostPath",
        "persistentVolumeClaim",
        "projected",
        "secret",
    )
    enforces_capacity = True
    mounter_pid = 1  # a tmpfs that it sees is also seen by the next agent, which must update it
    single_node = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._config: ProcessConfig = context.config
        self._bubblewrap: str | None = None  # this is its path, once it is known to work
        self._sandboxes: Sandboxes | None = None  # this stays None with `isolation: none`
        self._rotation = {"log_size": self._config.log_size, "log_files": self._config.log_files}
        self._networks = PodNetworks(self._config, context.owner, self._why_no_pod_network)
        self._service_namespaces = self._config.service_namespaces

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        async with super().lifespan():
            if self._config.isolation == "sandbox":
                self._sandboxes = await self._prepare_sandboxes()
                self._bubblewrap = self._sandboxes.bubblewrap
            of_containers, of_gateways = await run_sync(self._stored_keys)
            self._networks.record(of_containers, is_own=False)
            self._networks.record(of_gateways, is_own=True)
            await self._networks.try_once()
            self._tasks.start_soon(self._networks.try_until_it_works)
            yield

    async def _prepare_sandboxes(self) -> Sandboxes:
        """Return what sandboxes have in common, once one has worked. Raises ConfigError."""
        if sys.platform != "linux":
            raise _no_sandbox("it needs Linux")
        bubblewrap = shutil.which(self._config.bubblewrap)
        if not bubblewrap:
            raise _no_sandbox(f"{self._config.bubblewrap} was not found; install bubblewrap")
        absolute_bubblewrap = await anyio.Path(bubblewrap).absolute()
        state_directory = self._root.parent
        credentials = await run_sync(self.context._credentials)
        sandboxes = Sandboxes(
            bubblewrap=str(absolute_bubblewrap),
            visible=self._config.visible_paths,
            private=[state_directory, *credentials],
        )

        end = await self._run_trial(sandboxes)
        if not isinstance(end, Ended) or end.exit_code != 0:
            message = getattr(end, "message", "")
            raise _no_sandbox(message or "a command failed in it")
        return sandboxes

    async def _run_trial(self, sandboxes: Sandboxes) -> State:
        """Run a pause container that has no input to wait for, and return how it ended."""
        # The state directory's disk may be full, and the agent must start all the same.
        with tempfile.TemporaryDirectory(prefix="vknode-", dir=_room_for_trial()) as directory:
            trial = HostContainer(Path(directory))
            config = await run_sync(make_pause_config, sandboxes, trial.directory, Sharing())
            await trial.launch(config | self._rotation | {"stdin": False})
            return await _wait_for_end(trial)

    # The node

    async def ping(self) -> None:
        await run_sync(self._make_root)
        if not self._bubblewrap:  # it may be installed while the agent runs
            self._bubblewrap = await usable_bubblewrap(self._config.bubblewrap)

    async def describe_node(self, name: str) -> NodeDescription:
        disk = psutil.disk_usage(str(self.context.state_dir))
        capacity = {
            "cpu": str(psutil.cpu_count()),
            "memory": f"{psutil.virtual_memory().total // 1024}Ki",
            "ephemeral-storage": f"{disk.total // 1024}Ki",
        }
        return NodeDescription(capacity=capacity, architecture=platform.machine())

    async def stats(self, node: str, runs: Sequence[Run]) -> Stats:
        return await run_sync(self._measure, runs)

    def _measure(self, runs: Sequence[Run]) -> Stats:
        times = psutil.cpu_times()
        memory = psutil.virtual_memory()
        of_node = Usage(
            cpu_seconds=times.user + times.nice + times.system,
            memory_bytes=memory.total - memory.available,
        )
        tree = ProcessTree()
        of_containers = {}
        for run in runs:
            usage = tree.usage(self._container(run))
            if usage:
                of_containers[run.key, run.container] = usage
        return Stats(node=of_node, containers=of_containers)

    # Pods

    def refusal(self, manifest: Mapping[str, Any]) -> str | None:
        unsupported = "; ".join(unsupported_features(manifest, self._bubblewrap))
        return unsupported or self._networks.refusal(manifest)

    def _has_own_network(self, manifest: Mapping[str, Any]) -> bool:
        return self._networks.is_own(manifest)

    async def open_sandbox(self, run: Run) -> Sandbox:
        is_own = self._is_on_own_network(run)
        if is_own and not await self._gateway(run).started_at():
            await self._stop_pause(run)  # no container of a new gateway's could join it
        sandbox = await super().open_sandbox(run)
        self._networks.record([run.key], is_own=is_own)
        if self._sandboxes and run.manifest and needs_pause(run.manifest):
            await self._start_pause(self._sandboxes, run, shared_with_host(run.manifest))
        if is_own:
            return sandbox
        # The host's network is as old as the host's last boot.
        booted_at = datetime.fromtimestamp(psutil.boot_time(), UTC)
        return replace(sandbox, started_at=booted_at)

    async def close_sandbox(self, run: Run) -> None:
        """Remove all that an ended pod wrote except its logs, so that an eviction frees room."""
        await self._stop_pause(run)
        await super().close_sandbox(run)
        async for directory in anyio.Path(self._root).glob(f"{run.key}-*"):
            container = HostContainer(Path(directory))
            await run_sync(container.remove_files)

    async def remove_sandbox(self, run: Run) -> None:
        await self._stop_pause(run)
        await self.remove(run)
        await super().remove_sandbox(run)
        self._networks.forget(run.key)

    async def _start_pause(self, sandboxes: Sandboxes, run: Run, sharing: Sharing) -> None:
        """Start a pod's pause container, unless it runs. Raises RetryLater if it does not start."""
        pause = self._container(run)
        state = await run_sync(pause.state)
        if isinstance(state, Running):
            return
        await run_sync(self._make_root)
        await self.remove(run)  # an earlier one may have left its directory
        config = await run_sync(make_pause_config, sandboxes, pause.directory, sharing)
        if self._is_on_own_network(run):
            config["network"] = network_config(self._gateway(run).path)
        await pause.launch(config | self._rotation)
        state = await run_sync(pause.state)
        if isinstance(state, Ended | Gone):
            raise RetryLater(state.message, reason="FailedCreatePodSandBox")

    async def _stop_pause(self, run: Run) -> None:
        pause = self._container(run)
        if await run_sync(pause.alive):
            await self.stop(run, grace=0)
            await _wait_for_end(pause)

    def _shares_memory(self, pod: Pod) -> bool:
        """Say whether a pod's containers need a volume at `/dev/shm` to have the same one."""
        if not self._sandboxes or pod.manifest["spec"].get("hostIPC"):
            return False  # they all have the host's
        return len(containers_of(pod.manifest)) > 1

    # Containers

    def shim_config(self, pod: Pod, name: str, work: Path) -> dict[str, Any]:
        container = pod.container(name)
        identity = Identity.of(pod.manifest, container.manifest)
        sandbox = None
        if self._sandboxes:
            pause = self._pause_of(key=work.parent.name)
            sharing = sharing_of(pod.manifest, container.manifest, pause)
            sandbox = (self._sandboxes, sharing)
        config = make_shim_config(pod, container, work, self._bubblewrap, identity, sandbox)
        return config | self._rotation | {"memory_limit": memory_limit_of(pod, container)}

    def _pause_of(self, key: str) -> HostContainer:
        """Return the pause container of the pod whose container has this key. It may not exist."""
        parts = parse_key(key)
        assert parts
        return self._container(Run(key=parts.pod_key))

    async def disk_usage(self, run: Run) -> int:
        return await run_sync(self._container(run).disk_usage)

    def _states(self, runs: Sequence[Run]) -> dict[str, State]:
        """Read the states, and also kill the process group of each container that lost its shim."""
        states = super()._states(runs)
        for run in runs:
            state = states.get(run.key)
            if isinstance(state, Ended) and state.exit_code is None:
                kill_group(self._container(run))
        return states

    def _listeners(self, run: Run, port: int) -> list[Listener]:
        if sys.platform == "linux":
            return super()._listeners(run, port)
        return listeners_on(port, self._containers_of_pod(run))


async def _wait_for_end(container: HostContainer) -> State:
    while await run_sync(container.alive):  # noqa: ASYNC110 (no event tells of the end)
        await anyio.sleep(_END_POLL_INTERVAL)
    return await run_sync(container.state)


def _room_for_trial() -> str | None:
    """Return a directory that needs no disk, or None for the usual one for temporary files."""
    if os.access("/dev/shm", os.W_OK):
        return "/dev/shm"
    return None


def _no_sandbox(cause: str) -> ConfigError:
    return ConfigError(
        f"provider process cannot make its sandbox: {cause}. To run pods without one, which gives"
        " them all that the agent's user has, put `isolation: none` in --provider-config"
    )
