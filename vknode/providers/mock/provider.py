"""The mock: containers that are only a start time and a script."""

import asyncio
import math
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import anyio

from vknode.contract.access import LogChunk, LogOptions, Stats
from vknode.contract.context import Context
from vknode.contract.node import NodeDescription
from vknode.contract.pod import Pod
from vknode.contract.run import Run
from vknode.contract.state import Ended, Gone, RetryLater, State
from vknode.providers.mock.addresses import AddressPool
from vknode.providers.mock.config import MockConfig
from vknode.providers.mock.script import Script
from vknode.providers.mock.usage import Meter
from vknode.runtime.base import ContainerRuntime


@dataclass(slots=True)
class _Simulated:
    script: Script
    begins: datetime
    timers: list[asyncio.TimerHandle]
    end: Ended | None = None

    def state(self) -> State:
        return self.end or self.script.state(self.begins, datetime.now(UTC))


class MockProvider(ContainerRuntime):
    """Behaves like a node, but runs no code and dials nothing. Subclass it to change a part."""

    Config = MockConfig
    volume_kinds = ("*",)
    needs_files = False
    skips_probes = True
    records_events = False
    idempotent_start = True  # it runs nothing. A subclass that does should set False
    max_concurrent_starts = None
    poll_interval = 60  # every change comes with a hint

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.__addresses = AddressPool(context.config.pod_cidr)
        self.__meter = Meter()
        self.__containers: dict[str, _Simulated] = {}

    async def describe_node(self, name: str) -> NodeDescription:
        config: MockConfig = self.context.config
        return config.nodes.get(name, config).description()

    async def open_sandbox(self, run: Run) -> Sequence[str]:
        if not run.manifest or run.manifest["spec"].get("hostNetwork"):
            return ()
        return [self.__addresses.take(run.key, run.manifest["status"].get("podIP"))]

    async def close_sandbox(self, run: Run) -> None:
        self.__addresses.release(run.key)

    async def start(self, run: Run, pod: Pod) -> State:
        if run.key not in self.__containers:
            script = Script.of(pod.manifest, run.container)
            self.__begin(run, script, datetime.now(UTC) + timedelta(seconds=script.delay))
        return self.__containers[run.key].state()

    async def observe(self, runs: Sequence[Run]) -> Mapping[str, State]:
        return {run.key: found.state() if (found := self.__find(run)) else Gone() for run in runs}

    async def stop(self, run: Run, grace: float) -> State | None:
        if not (container := self.__find(run)):
            return Gone()
        if not isinstance(container.state(), Ended):
            container.end = container.script.stopped()
        return container.state()

    async def remove(self, run: Run) -> None:
        if container := self.__containers.pop(run.key, None):
            for timer in container.timers:
                timer.cancel()

    async def logs(self, run: Run, options: LogOptions) -> AsyncIterator[LogChunk]:
        container = self.__find(run)
        began = container.begins if container else None
        yield LogChunk(data=f"mock: {run.container} has started\n".encode(), time=began)
        while options.follow and container:
            if isinstance(container.state(), Ended):
                break
            await anyio.sleep(1)
        if container and isinstance(end := container.state(), Ended):
            line = f"mock: {run.container} has exited with {end.exit_code}\n"
            yield LogChunk(data=line.encode(), time=end.finished_at)

    async def stats(self, node: str, runs: Sequence[Run]) -> Stats:
        running = [(run, found.begins) for run in runs if (found := self.__find(run))]
        return self.__meter.read(node, running, datetime.now(UTC))

    def __find(self, run: Run) -> _Simulated | None:
        """A container that is published as running has outlived an earlier agent."""
        if run.key in self.__containers or not run.manifest:
            return self.__containers.get(run.key)
        status = run.manifest["status"]
        lists = ("initContainerStatuses", "containerStatuses", "ephemeralContainerStatuses")
        for published in (entry for key in lists for entry in status.get(key, ())):
            if published["name"] == run.container and (
                running := published["state"].get("running")
            ):
                try:
                    script = Script.of(run.manifest, run.container)
                except RetryLater:  # its annotations were made invalid after it started
                    script = Script(0, math.inf, 0)
                self.__begin(run, script, datetime.fromisoformat(running["startedAt"]))
        return self.__containers.get(run.key)

    def __begin(self, run: Run, script: Script, begins: datetime) -> None:
        delay = (begins - datetime.now(UTC)).total_seconds()
        timers = [
            asyncio.get_running_loop().call_later(wait + 0.001, self.context.changed, run.key)
            for wait in (delay, delay + script.duration)
            if 0 < wait < math.inf
        ]
        self.__containers[run.key] = _Simulated(script, begins, timers)
