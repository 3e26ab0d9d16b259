"""The mock provider, which keeps a `SimulatedContainer` for each run.

No task runs for a container. Its state follows from the time (`container.py`), and a timer asks
for it to be observed at each moment when that state changes. Nothing is stored either: after a
restart of the agent, each container is made again from its pod's published status.

Benchmarks run thousands of pods through this file, so what it does for each should stay cheap.
"""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from itertools import islice
from typing import Any

import anyio

from vknode.containers.checks import check_memory_is_above_usage, missing_pull_secrets
from vknode.contract.access import LogChunk, LogOptions, Stats
from vknode.contract.context import Context
from vknode.contract.node import NodeDescription
from vknode.contract.pod import Pod
from vknode.contract.run import Run
from vknode.contract.runtime import ContainerRuntime
from vknode.contract.state import Ended, Gone, RetryLater, State
from vknode.kube.objects import container_statuses_of
from vknode.podspec.containers import containers_of
from vknode.podspec.resources import resources_in_spec, without_resize
from vknode.podspec.values import parse_quantity
from vknode.providers.mock import faults
from vknode.providers.mock.behaviour import PLAIN, Behaviour, behaviour_of
from vknode.providers.mock.config import MockConfig
from vknode.providers.mock.container import SimulatedContainer
from vknode.providers.mock.kwok import stage_warning
from vknode.providers.mock.nodes import AddressPool, Meter, with_trouble
from vknode.providers.mock.rule_index import RuleIndex
from vknode.providers.mock.script import Script, script_of

_INVALID = "InvalidAnnotation"
_INVALID_RETRY_DELAY = 2
_FOLLOW_INTERVAL = 1
_TIMER_MARGIN = 0.001
"""A timer is set this much late, so that the change has happened when it is observed."""


class MockProvider(ContainerRuntime):
    """The mock behaves like a node, but runs no code and dials nothing.

    Subclass it to change a part.
    """

    Config = MockConfig
    volume_kinds = ("*",)
    needs_files = False
    simulates = True
    settling_time = 0
    skips_probes = True
    records_events = False
    idempotent_start = True  # it runs nothing. A subclass that does should set False
    max_concurrent_starts = None
    poll_interval = 60  # every change comes with a hint
    _hint_for_missing = (
        ". If a simulated pod would have made it, add the rule `ignore-missing: true`"
        " to the mock's config"
    )

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        # Private names have two underscores, so that no name in a subclass can clash with them.
        self.__config: MockConfig = context.config
        self.__rules = RuleIndex(self.__config.rules)
        self.__addresses = AddressPool(self.__config.pod_cidr)
        self.__meter = Meter()
        self.__unreachable: set[str] = set()  # the names of nodes
        self._may_resize = self.simulates
        # These three are by the key of the run.
        self.__containers: dict[str, SimulatedContainer] = {}
        self.__timers: dict[str, list[asyncio.TimerHandle]] = {}
        self.__warnings: dict[str, str] = {}
        if self.__config.strict:
            self.enforces_capacity = True
            self.records_events = True
            self.needs_files = True
            self.waits_for_claims = True

    async def describe_node(self, name: str) -> NodeDescription:
        config: MockConfig = self.context.config
        node = self.context.node(name)
        description = with_trouble(config.nodes.get(name, config).description(), node)
        if description._is_unreachable:
            self.__unreachable.add(name)
        elif node:
            self.__unreachable.discard(name)
        elif name in self.__unreachable:  # a machine that is lost does not register again
            return replace(description, _is_unreachable=True)
        return description

    async def open_sandbox(self, run: Run) -> Sequence[str]:
        if not run.manifest:
            return ()
        faults.check_sandbox(run.manifest, self.context.cluster_domain)
        if run.manifest["spec"].get("hostNetwork"):
            return ()
        published = run.manifest["status"].get("podIP")
        node = self.context.node(run.node)
        # A cluster may give a Node of ours a range too, but one with no room for all of its pods.
        of_node = node["spec"].get("podCIDR") if node and self.context._manages_nodes else None
        return [self.__addresses.take(run.key, published, of_node)]

    async def close_sandbox(self, run: Run) -> None:
        self.__addresses.release(run.key)

    async def pull(self, run: Run, pod: Pod) -> None:
        container = pod.container(run.container)
        image = container.image
        faults.check_image(image)
        script = self.__script(run, pod.manifest, container.limits)
        if self.__config.strict:
            warning = missing_pull_secrets(pod)
            if warning:
                reason = "FailedToRetrieveImagePullSecret"
                self.context.event(run.key, reason, warning, warning=True)
            self.context.event(run.key, "Pulling", f'Pulling image "{image}"')
        if script.pull_error:
            raise RuntimeError(script.pull_error)
        if self.__config.strict:
            self.context.event(run.key, "Pulled", f'Successfully pulled image "{image}"')

    async def start(self, run: Run, pod: Pod) -> State:
        if run.key not in self.__containers:
            faults.check_user(pod, run.container)
            spec = pod.container(run.container)
            script = self.__script(run, pod.manifest, spec.limits)
            begins = _now() + timedelta(seconds=script.delay)
            container = SimulatedContainer(
                spec.name, spec.image, script, begins, limits=spec.limits
            )
            self.__keep(run, container)
            warning = stage_warning(pod.manifest)
            if warning:
                self.context.event(run.key, "IgnoredAnnotation", warning, warning=True)
        return self.__containers[run.key].state(_now())

    async def resize(self, run: Run, pod: Pod) -> None:
        container = self.__find(run)
        if container:
            limits = pod.container(run.container).limits
            check_memory_is_above_usage(limits.get("memory", 0), container.script.memory)
            container.limits = limits
            self.__state_after_edits(run, container)

    async def observe(self, runs: Sequence[Run]) -> Mapping[str, State]:
        states: dict[str, State] = {}
        for run in runs:
            container = self.__find(run)
            if container:
                states[run.key] = self.__state_after_edits(run, container)
            else:
                states[run.key] = Gone()
        return states

    async def stop(self, run: Run, grace: float) -> State | None:
        container = self.__find(run)
        if not container:
            return Gone()
        state = self.__state_after_edits(run, container)
        if not isinstance(state, Ended):
            container.stop(grace, _now())
            self.__keep(run, container)
        return container.state(_now())

    async def remove(self, run: Run) -> None:
        self.__containers.pop(run.key, None)
        self.__warnings.pop(run.key, None)
        self.__cancel_timers(run)

    def skips_probes_of(self, manifest: Mapping[str, Any]) -> bool:
        if self.__config.strict or faults.has_broken_handler(manifest):
            return False
        if any(behaviour.failing_probes for behaviour in self.__behaviours(manifest)):
            return False
        return self.skips_probes

    def _ignores_missing(self, manifest: Mapping[str, Any]) -> bool:
        return any(behaviour.ignore_missing for behaviour in self.__behaviours(manifest))

    async def perform(self, run: Run, handler: Mapping[str, Any]) -> str | None:
        container = self.__containers.get(run.key)
        if container and handler.get("probe") in container.script.failing_probes:
            return "the mock was told to fail it"
        if self.skips_probes and "sleep" not in handler:
            return None
        return await super().perform(run, handler)

    async def logs(self, run: Run, options: LogOptions) -> AsyncIterator[LogChunk]:
        container = self.__find(run)
        if not container:  # it ended under an earlier agent
            yield LogChunk(data=f"mock: {run.container} has started\n".encode())
            return
        sent = 0
        while True:
            now = _now()
            # This is a list because the container may be edited while the user reads.
            unsent = list(islice(container.log(now), sent, None))
            sent += len(unsent)
            for chunk in unsent:
                yield chunk
            if not options.follow or isinstance(container.state(now), Ended):
                return
            await anyio.sleep(_FOLLOW_INTERVAL)

    async def stats(self, node: str, runs: Sequence[Run]) -> Stats:
        now = _now()
        usages = {}
        for run in runs:
            container = self.__find(run)
            if container:
                usages[run.key, run.container] = container.usage(now)
        of_node = self.__meter.read(node, usages.values(), now)
        return Stats(node=of_node, containers=usages)

    def __behaviours(self, manifest: Mapping[str, Any]) -> list[Behaviour]:
        """Return the behaviour of each of a pod's containers, or none if an annotation is bad."""
        rules = self.__rules.concerning(manifest)
        try:
            return [behaviour_of(manifest, rules, spec["name"]) for spec in containers_of(manifest)]
        except ValueError:  # `start` and `observe` report that
            return []

    def __script(
        self, run: Run, manifest: Mapping[str, Any], limits: Mapping[str, float]
    ) -> Script:
        """Return the script of a run, or raise RetryLater if its pod has a bad annotation."""
        try:
            behaviour = behaviour_of(manifest, self.__rules.concerning(manifest), run.container)
        except ValueError as error:
            raise RetryLater(str(error), reason=_INVALID, after=_INVALID_RETRY_DELAY) from None
        return script_of(run, manifest, behaviour, self.__config.seed, limits)

    def __state_after_edits(self, run: Run, container: SimulatedContainer) -> State:
        """Have a container follow its pod as that is now, and return its state.

        A bad edit gets a Warning, and changes nothing.
        """
        now = _now()
        if run.manifest and not isinstance(container.state(now), Ended):
            try:
                script = self.__script(run, run.manifest, container.limits)
            except RetryLater as error:
                self.__warn_once(run, str(error))
            else:
                if script != container.script:
                    container.edit(script, now)
                    self.__keep(run, container)
        return container.state(_now())

    def __warn_once(self, run: Run, message: str) -> None:
        if self.__warnings.get(run.key) != message:
            self.__warnings[run.key] = message
            self.context.event(run.key, _INVALID, message, warning=True)

    def __find(self, run: Run) -> SimulatedContainer | None:
        """Return the container of a run, even if an earlier agent started it."""
        return self.__containers.get(run.key) or self.__adopt(run)

    def __adopt(self, run: Run) -> SimulatedContainer | None:
        """Make a container again if it is published as running, and so has outlived an agent."""
        if not run.manifest:
            return None
        published = container_statuses_of(run.manifest).get(run.container)
        if not published or "running" not in published["state"]:
            return None
        limits = _limits_of(run.container, run.manifest)
        try:
            script = self.__script(run, run.manifest, limits)
        except RetryLater:
            script = script_of(run, run.manifest, PLAIN, 0, limits)
        began = datetime.fromisoformat(published["state"]["running"]["startedAt"])
        container = SimulatedContainer(
            run.container, published["image"], script, began, limits=limits
        )
        self.__keep(run, container)
        return container

    def __keep(self, run: Run, container: SimulatedContainer) -> None:
        """Store a container, and have it observed at each of its changes that lie ahead."""
        self.__containers[run.key] = container
        if self.__config.strict:
            container.handle = run.key  # which shows as its `containerID`
        self.__cancel_timers(run)
        now = _now()
        for moment in container.changes_at():
            if moment > now:
                wait = (moment - now).total_seconds() + _TIMER_MARGIN
                timer = asyncio.get_running_loop().call_later(wait, self.context.changed, run.key)
                self.__timers.setdefault(run.key, []).append(timer)

    def __cancel_timers(self, run: Run) -> None:
        for timer in self.__timers.pop(run.key, ()):
            timer.cancel()


def _limits_of(name: str, manifest: Mapping[str, Any]) -> dict[str, float]:
    """Return the limits of a running container, which a pending resize has not changed."""
    resources = resources_in_spec(without_resize(manifest)).get(name, {})
    return {key: float(parse_quantity(text)) for key, text in resources.get("limits", {}).items()}


def _now() -> datetime:
    return datetime.now(UTC)
