"""The mock: containers that are only a start time and a script."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import islice
from typing import Any

import anyio

from vknode.contract.access import LogChunk, LogOptions, Stats
from vknode.contract.context import Context
from vknode.contract.node import NodeDescription
from vknode.contract.pod import Pod
from vknode.contract.run import Run
from vknode.contract.state import Ended, Gone, RetryLater, State
from vknode.providers.mock.addresses import AddressPool
from vknode.providers.mock.behaviour import PLAIN, behaviour_of
from vknode.providers.mock.config import MockConfig
from vknode.providers.mock.container import SimulatedContainer
from vknode.providers.mock.nodes import with_trouble
from vknode.providers.mock.script import Script, script_of
from vknode.providers.mock.usage import Meter
from vknode.runtime.base import ContainerRuntime

_INVALID = "InvalidAnnotation"
_INVALID_RETRY_DELAY = 2
_STATUS_LISTS = ("initContainerStatuses", "containerStatuses", "ephemeralContainerStatuses")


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
        self.__config: MockConfig = context.config
        self.__addresses = AddressPool(self.__config.pod_cidr)
        self.__meter = Meter()
        self.__containers: dict[str, SimulatedContainer] = {}
        self.__timers: dict[str, list[asyncio.TimerHandle]] = {}
        self.__warnings: dict[str, str] = {}
        if self.__config.strict:
            self.enforces_capacity = self.records_events = True
            self.needs_files = self.waits_for_claims = True

    async def describe_node(self, name: str) -> NodeDescription:
        config: MockConfig = self.context.config
        return with_trouble(config.nodes.get(name, config).description(), self.context.node(name))

    async def open_sandbox(self, run: Run) -> Sequence[str]:
        if not run.manifest or run.manifest["spec"].get("hostNetwork"):
            return ()
        return [self.__addresses.take(run.key, run.manifest["status"].get("podIP"))]

    async def close_sandbox(self, run: Run) -> None:
        self.__addresses.release(run.key)

    async def pull(self, run: Run, pod: Pod) -> None:
        container, error = pod.container(run.container), self.__script(run, pod.manifest).pull_error
        if self.__config.strict:
            self.context.event(run.key, "Pulling", f'Pulling image "{container.image}"')
        if error:
            raise RuntimeError(error)
        if self.__config.strict:
            self.context.event(run.key, "Pulled", f'Successfully pulled image "{container.image}"')

    async def start(self, run: Run, pod: Pod) -> State:
        if run.key not in self.__containers:
            script, image = self.__script(run, pod.manifest), pod.container(run.container).image
            begins = _now() + timedelta(seconds=script.delay)
            self.__keep(run, SimulatedContainer(run.container, image, script, begins))
        return self.__containers[run.key].state(_now())

    async def observe(self, runs: Sequence[Run]) -> Mapping[str, State]:
        return {
            run.key: self.__edited(run, found) if (found := self.__find(run)) else Gone()
            for run in runs
        }

    async def stop(self, run: Run, grace: float) -> State | None:
        if not (container := self.__find(run)):
            return Gone()
        if not isinstance(self.__edited(run, container), Ended):
            container.stop(grace, _now())
            self.__keep(run, container)
        return container.state(_now())

    async def remove(self, run: Run) -> None:
        self.__containers.pop(run.key, None)
        self.__warnings.pop(run.key, None)
        self.__cancel_timers(run)

    def skips_probes_of(self, manifest: Mapping[str, Any]) -> bool:
        with suppress(ValueError):
            if behaviour_of(manifest, self.__config.rules).failing_probes:
                return False
        return self.skips_probes

    async def perform(self, run: Run, handler: Mapping[str, Any]) -> str | None:
        container = self.__containers.get(run.key)
        if container and handler.get("probe") in container.script.failing_probes:
            return "the mock was told to fail it"
        return None if self.skips_probes else await super().perform(run, handler)

    async def logs(self, run: Run, options: LogOptions) -> AsyncIterator[LogChunk]:
        if not (container := self.__find(run)):  # it ended under an earlier agent
            yield LogChunk(data=f"mock: {run.container} has started\n".encode())
        sent = 0
        while container:
            now = _now()
            for chunk in list(islice(container.log(now), sent, None)):
                sent += 1
                yield chunk
            if not options.follow or isinstance(container.state(now), Ended):
                break
            await anyio.sleep(1)

    async def stats(self, node: str, runs: Sequence[Run]) -> Stats:
        now, found = _now(), ((run, self.__find(run)) for run in runs)
        usages = {(run.key, run.container): known.usage(now) for run, known in found if known}
        return Stats(node=self.__meter.read(node, usages.values(), now), containers=usages)

    def __script(self, run: Run, pod: Mapping[str, Any]) -> Script:
        try:
            behaviour = behaviour_of(pod, self.__config.rules)
        except ValueError as error:
            raise RetryLater(str(error), reason=_INVALID, after=_INVALID_RETRY_DELAY) from None
        return script_of(run, pod, behaviour, self.__config.seed)

    def __edited(self, run: Run, container: SimulatedContainer) -> State:
        """Its state, once it follows the pod as that is now. A bad edit changes nothing."""
        now = _now()
        if run.manifest and not isinstance(container.state(now), Ended):
            try:
                if (script := self.__script(run, run.manifest)) != container.script:
                    container.edit(script, now)
                    self.__keep(run, container)
            except RetryLater as error:
                if self.__warnings.get(run.key) != str(error):
                    self.__warnings[run.key] = str(error)
                    self.context.event(run.key, _INVALID, str(error), warning=True)
        return container.state(_now())

    def __find(self, run: Run) -> SimulatedContainer | None:
        """A container that is published as running has outlived an earlier agent."""
        if run.key in self.__containers or not run.manifest:
            return self.__containers.get(run.key)
        status = run.manifest["status"]
        for published in (entry for key in _STATUS_LISTS for entry in status.get(key, ())):
            if published["name"] == run.container and "running" in published["state"]:
                try:
                    script = self.__script(run, run.manifest)
                except RetryLater:
                    script = script_of(run, run.manifest, PLAIN, 0)
                began = datetime.fromisoformat(published["state"]["running"]["startedAt"])
                self.__keep(
                    run, SimulatedContainer(run.container, published["image"], script, began)
                )
        return self.__containers.get(run.key)

    def __keep(self, run: Run, container: SimulatedContainer) -> None:
        """Store it, and have it observed at each of its changes that lie ahead."""
        self.__containers[run.key] = container
        self.__cancel_timers(run)
        now, loop = _now(), asyncio.get_running_loop()
        if waits := [
            (at - now).total_seconds() for at in container.changes_at() if at and at > now
        ]:
            self.__timers[run.key] = [
                loop.call_later(wait + 0.001, self.context.changed, run.key) for wait in waits
            ]

    def __cancel_timers(self, run: Run) -> None:
        for timer in self.__timers.pop(run.key, ()):
            timer.cancel()


def _now() -> datetime:
    return datetime.now(UTC)
