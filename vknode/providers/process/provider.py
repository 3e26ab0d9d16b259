"""Containers as processes of the host. This is no isolation."""

import platform
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from anyio.to_thread import run_sync
from pydantic import ByteSize, Field

from vknode.contract.access import Stats, Usage
from vknode.contract.context import Context
from vknode.contract.guards import Guards
from vknode.contract.node import NodeDescription
from vknode.contract.pod import Pod
from vknode.contract.run import Run
from vknode.contract.state import Ended, Sandbox, State
from vknode.providers.process.admission import unsupported_features
from vknode.providers.process.descendants import ProcessTree, kill_group
from vknode.providers.process.identity import Identity
from vknode.providers.process.runtime import ShimRuntime
from vknode.providers.process.sandbox import usable_bubblewrap
from vknode.providers.process.shim_config import make_shim_config


class ProcessConfig(Guards):
    bubblewrap: str = "bwrap"
    log_size: ByteSize = Field(default=ByteSize(10 * 2**20), gt=0)
    log_files: int = Field(default=5, ge=2)


class ProcessProvider(ShimRuntime):
    Config = ProcessConfig
    volume_kinds = (
        *("configMap", "downwardAPI", "emptyDir", "ephemeral", "hostPath"),
        *("persistentVolumeClaim", "projected", "secret"),
    )
    enforces_capacity = True
    mounter_pid = 1  # a tmpfs that it sees is also seen by the next agent, which must update it
    single_node = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._config: ProcessConfig = context.config
        self._bubblewrap: str | None = None

    async def ping(self) -> None:
        await run_sync(self._make_root)
        self._bubblewrap = self._bubblewrap or await usable_bubblewrap(self._config.bubblewrap)

    async def describe_node(self, name: str) -> NodeDescription:
        disk = psutil.disk_usage(str(self.context.state_dir))
        capacity = {
            "cpu": str(psutil.cpu_count()),
            "memory": f"{psutil.virtual_memory().total // 1024}Ki",
            "ephemeral-storage": f"{disk.total // 1024}Ki",
        }
        return NodeDescription(capacity=capacity, architecture=platform.machine())

    def refusal(self, manifest: Mapping[str, Any]) -> str | None:
        unsupported = "; ".join(unsupported_features(manifest, self._bubblewrap))
        return self._config.refusal(manifest) or unsupported or None

    async def open_sandbox(self, run: Run) -> Sandbox:
        booted = datetime.fromtimestamp(psutil.boot_time(), UTC)
        return Sandbox(addresses=self.context.node_addresses, started_at=booted)

    def shim_config(self, pod: Pod, name: str, work: Path) -> dict[str, Any]:
        identity = Identity.of(pod.manifest, (container := pod.container(name)).manifest)
        rotation = {"log_size": self._config.log_size, "log_files": self._config.log_files}
        return make_shim_config(pod, container, work, self._bubblewrap, identity) | rotation

    async def stats(self, node: str, runs: Sequence[Run]) -> Stats:
        return await run_sync(partial(self._stats, runs))

    def _states(self, runs: Sequence[Run]) -> dict[str, State]:
        states = super()._states(runs)
        for run in runs:
            if isinstance(state := states.get(run.key), Ended) and state.exit_code is None:
                kill_group(self._container(run))
        return states

    def _stats(self, runs: Sequence[Run]) -> Stats:
        times, memory = psutil.cpu_times(), psutil.virtual_memory()
        busy = times.user + times.nice + times.system
        tree = ProcessTree()
        usages = (((run.key, run.container), tree.usage(self._container(run))) for run in runs)
        return Stats(
            node=Usage(cpu_seconds=busy, memory_bytes=memory.total - memory.available),
            containers={key: usage for key, usage in usages if usage},
        )
