"""The mock with real pods among its simulated ones, for rules that have `run`.

A pod is *real* if a rule gives any of its containers a command. It then has the volumes and the
network of the `process` provider, which also runs those containers. The mock keeps its other
containers, every other pod, the nodes, and the addresses of all pods. So this runtime only decides
which of the two gets each call.

The rules are matched until a pod gets its sandbox. From then on the pod stays what it is, whatever
happens to its labels and images.
"""

from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

from anyio.abc import ByteStream
from anyio.to_thread import run_sync

from vknode.concurrency.broadcast import Notifier
from vknode.contract.access import LogChunk, LogOptions, Stats, Streams
from vknode.contract.context import Context
from vknode.contract.node import NodeCondition, NodeDescription
from vknode.contract.pod import Pod
from vknode.contract.run import Run
from vknode.contract.runtime import ContainerRuntime
from vknode.contract.state import Sandbox, State
from vknode.dev.local_processes import LocalBuilds
from vknode.dev.pod_tools import PodTools
from vknode.dev.storage import PLACEHOLDER_ROOT
from vknode.podspec.containers import lasting_containers_of
from vknode.providers.mock import MockProvider
from vknode.providers.mock.behaviour import commands_of
from vknode.providers.mock.config import MockConfig
from vknode.providers.mock.faults import check_user
from vknode.providers.mock.rule_index import RuleIndex
from vknode.providers.process.config import ProcessConfig

Commands: TypeAlias = Mapping[str, Sequence[str]]

_NO_DISK_PRESSURE = NodeCondition(
    type="DiskPressure", status=False, reason="ProviderHasNoDiskPressure"
)


class MockWithRealPods(ContainerRuntime):
    """This is the provider `mock` when a rule has `run`. Its declarations are for the real pods."""

    Config = MockConfig
    volume_kinds = LocalBuilds.volume_kinds
    local_volumes = True
    mounter_pid = LocalBuilds.mounter_pid
    settling_time = 0
    max_concurrent_starts = MockProvider.max_concurrent_starts
    poll_interval = MockProvider.poll_interval
    _hint_for_missing = MockProvider._hint_for_missing
    _may_resize = False  # which goes for real pods
    _service_namespaces = ("*",)

    def __init__(self, context: Context, tools: PodTools) -> None:
        super().__init__(context)
        self._rules = RuleIndex(context.config.rules)
        self._mock = MockProvider(context)
        self._delegate = self._mock
        self.enforces_capacity = self._mock.enforces_capacity
        self.records_events = self._mock.records_events
        # The user has chosen what runs, so no guard stands in its way.
        config = ProcessConfig(
            isolation="none",
            network="pod" if tools.has_pod_network else "host",
            bubblewrap=tools.bubblewrap,
            namespaces=["*"],
            allow_host_path=True,
            allow_privileged=True,
            allow_host_namespaces=True,
            allowed_capabilities=["ALL"],
        )
        self._builds = LocalBuilds(replace(context, config=config), tools.directories)
        self._begun: dict[str, Commands] = {}  # by UID
        self.real_pod_arrivals = Notifier()
        """This is notified when a real pod is offered to a node, whether or not it can start."""

    def may_answer(self, manifest: Mapping[str, Any]) -> bool:
        """Say whether a pod has a real container that lasts, and so could be a server."""
        commands = self._commands(manifest)
        lasting = lasting_containers_of(manifest) if commands else ()
        return any(spec["name"] in commands for spec in lasting)

    # Which of the two

    def _commands(self, manifest: Mapping[str, Any]) -> Commands:
        commands = self._begun.get(manifest["metadata"]["uid"])
        if commands is None:
            return commands_of(manifest, self._rules.concerning(manifest))
        return commands

    def _delegates(self, manifest: Mapping[str, Any]) -> bool:
        return not self._commands(manifest)

    def _is_real_pod(self, run: Run) -> bool:
        """Say whether a run's pod is real. An orphan is, since the mock leaves none."""
        return not run.manifest or bool(self._commands(run.manifest))

    def _is_real_container(self, run: Run) -> bool:
        return not run.manifest or run.container in self._commands(run.manifest)

    def _runtime_of(self, run: Run) -> ContainerRuntime:
        return self._builds if self._is_real_container(run) else self._mock

    def _real_and_simulated(self, runs: Sequence[Run]) -> tuple[list[Run], list[Run]]:
        real = [run for run in runs if self._is_real_container(run)]
        simulated = [run for run in runs if not self._is_real_container(run)]
        return real, simulated

    # The nodes

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        async with self._builds.lifespan():
            yield

    async def ping(self) -> None:
        await self._builds.ping()

    async def describe_node(self, name: str) -> NodeDescription:
        """Describe a simulated node, whose disk is not that of this machine."""
        description = await self._mock.describe_node(name)
        if any(condition.type == _NO_DISK_PRESSURE.type for condition in description.conditions):
            return description
        return replace(description, conditions=[*description.conditions, _NO_DISK_PRESSURE])

    async def stats(self, node: str, runs: Sequence[Run]) -> Stats:
        real, simulated = self._real_and_simulated(runs)
        stats = await self._mock.stats(node, simulated)
        if not real:
            return stats
        measured = await self._builds.stats(node, real)
        return replace(stats, containers={**stats.containers, **measured.containers})

    async def discover(self) -> Iterable[Run]:
        return await self._builds.discover()

    # Pods

    def refusal(self, manifest: Mapping[str, Any]) -> str | None:
        commands = self._commands(manifest)
        if not commands:
            return None
        self.real_pod_arrivals.notify()
        for volume in manifest["spec"].get("volumes", ()):
            path = Path(volume.get("hostPath", {}).get("path", ""))
            if path.parent == PLACEHOLDER_ROOT:
                return f"volume {volume['name']} can hold no files: create its claim again"
        return self._builds._why_refused(self._builds.with_commands(manifest, commands))

    def skips_probes_of(self, manifest: Mapping[str, Any]) -> bool:
        return self._delegates(manifest) and self._mock.skips_probes_of(manifest)

    def _ignores_missing(self, manifest: Mapping[str, Any]) -> bool:
        return self._mock._ignores_missing(manifest)

    async def open_sandbox(self, run: Run) -> Sequence[str] | Sandbox:
        assert run.manifest
        uid = run.manifest["metadata"]["uid"]
        self._begun[uid] = self._commands(run.manifest)
        addresses = await self._mock.open_sandbox(run)
        if not self._begun[uid]:
            return addresses
        sandbox = await self._builds.open_sandbox(run)
        return replace(sandbox, _published=tuple(addresses))

    async def close_sandbox(self, run: Run) -> None:
        if self._is_real_pod(run):
            await self._builds.close_sandbox(run)
        await self._mock.close_sandbox(run)

    async def remove_sandbox(self, run: Run) -> None:
        if self._is_real_pod(run):
            await self._builds.remove_sandbox(run)
        if run.manifest:
            self._begun.pop(run.manifest["metadata"]["uid"], None)

    async def port_forward(self, run: Run, port: int) -> ByteStream:
        runtime = self._builds if self._is_real_pod(run) else self._mock
        return await runtime.port_forward(run, port)

    def _has_own_network(self, manifest: Mapping[str, Any]) -> bool:
        return not self._delegates(manifest) and self._builds._has_own_network(manifest)

    async def _wait_for_network(self, run: Run) -> None:
        await self._builds._wait_for_network(run)

    async def _open_gateway(self, run: Run) -> ByteStream:
        return await self._builds._open_gateway(run)

    # Containers

    async def pull(self, run: Run, pod: Pod) -> None:
        await self._mock.pull(run, pod)

    async def start(self, run: Run, pod: Pod) -> State:
        command = self._commands(pod.manifest).get(run.container)
        if not command:
            return await self._mock.start(run, pod)
        check_user(pod, run.container)
        local = await run_sync(self._builds.with_command, pod, run.container, command)
        return await self._builds.start(run, local)

    async def resize(self, run: Run, pod: Pod) -> None:
        await self._mock.resize(run, pod)

    async def observe(self, runs: Sequence[Run]) -> Mapping[str, State]:
        real, simulated = self._real_and_simulated(runs)
        states = dict(await self._builds.observe(real)) if real else {}
        states.update(await self._mock.observe(simulated))
        return states

    async def stop(self, run: Run, grace: float) -> State | None:
        return await self._runtime_of(run).stop(run, grace)

    async def remove(self, run: Run) -> None:
        await self._runtime_of(run).remove(run)

    async def perform(self, run: Run, handler: Mapping[str, Any]) -> str | None:
        return await self._runtime_of(run).perform(run, handler)

    async def disk_usage(self, run: Run) -> int:
        return await self._runtime_of(run).disk_usage(run)

    def logs(self, run: Run, options: LogOptions) -> AsyncIterator[LogChunk]:
        return self._runtime_of(run).logs(run, options)

    async def exec(self, run: Run, command: Sequence[str], streams: Streams) -> int:
        return await self._runtime_of(run).exec(run, command, streams)

    async def attach(self, run: Run, streams: Streams) -> None:
        await self._runtime_of(run).attach(run, streams)
