"""The only writer of the states of one pod's containers.

Every change goes through `_write`. That moves the containers on, starts the tasks that their new
states call for, cancels the rest, and tells the runner. A task only reports back, and one that has
been cancelled cannot. A pod with no probes has no task at rest.
"""

from collections import Counter
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import anyio
from anyio.lowlevel import checkpoint_if_cancelled

from vknode.backend.capabilities import LEAST_CONTAINER_GRACE
from vknode.backend.rules import events, settling, stopping
from vknode.backend.rules.retries import CONTAINER_STOP
from vknode.backend.runner import ProbeCounts, RunnerCallbacks
from vknode.concurrency.broadcast import Changes, Notifier
from vknode.containers import transitions
from vknode.containers.adoption import adopted
from vknode.containers.decide import Role
from vknode.containers.events import kill_reason, start_events
from vknode.containers.pod_containers import PodContainers, WorkerTask
from vknode.containers.probes.checker import Checker
from vknode.containers.resize import Resize
from vknode.containers.runtime_client import RuntimeClient
from vknode.containers.start import ContainerStart
from vknode.containers.state import (
    Alive,
    ContainerState,
    Creating,
    KillRequest,
    Preparing,
    Suspected,
    attempt_of,
    handle_of,
    latest,
    started_at,
)
from vknode.contract.pod import Pod
from vknode.contract.run import Run, container_key, parse_key
from vknode.contract.state import Present, Resized, Running, Sandbox, State
from vknode.errors import explain
from vknode.podspec.containers import all_containers_of, with_container
from vknode.podspec.edits import labels_or_annotations_differ
from vknode.podspec.resources import ResourcesByName, resources_in_status
from vknode.system import clock
from vknode.telemetry import traces
from vknode.telemetry.failures import FailureLog

_SAME_DEADLINE = 0.5  # two ends of a grace period that are this close come from one request


@dataclass(frozen=True, kw_only=True)
class Workplace:
    """This is what the runner gives to all of its workers."""

    runtime: RuntimeClient
    callbacks: RunnerCallbacks
    start_task: Callable[[Callable[[], Coroutine[None, None, None]]], None]
    on_change: Callable[["PodWorker"], None]


class PodWorker:
    """Keeps the containers of one pod as its manifest says."""

    def __init__(self, run: Run, found: Iterable[Run], workplace: Workplace) -> None:
        """Carry on from the pod's published status, and from the containers that were `found`."""
        status = (run.manifest or {}).get("status", {})
        self.run = run
        self.addresses: Sequence[str] = tuple(entry["ip"] for entry in status.get("podIPs", ()))
        self.probe_counts: ProbeCounts = Counter()
        self._published: Sequence[str] = self.addresses
        self._workplace = workplace
        self._runtime = workplace.runtime
        self._capabilities = workplace.runtime.capabilities
        self._tasks: dict[WorkerTask, anyio.CancelScope] = {}
        self.progress = Notifier()
        self._has_moved = False  # to other addresses, since a container last entered the sandbox
        self._resize: Resize | None = None
        self._is_abandoned = False
        self._has_unobserved_edit = False
        settling_time = self._capabilities.settling_time
        probes = self._has_probes()
        self._containers = adopted(run, found, settling_time, clock.read(), probes=probes)

    # What the runner asks for.

    def run_containers(self, run: Run, resolved: Pod | None = None) -> None:
        """Keep the containers running as this manifest says. Until then, none is started.

        If the caller has that manifest `resolved`, the containers that start at once use that.
        """
        is_edited = labels_or_annotations_differ(self.run.manifest, run.manifest)
        self.run = run
        self._has_unobserved_edit |= is_edited
        before = self._containers
        specs = all_containers_of(run.manifest)
        probes = before.probes or (is_edited and self._has_probes())
        has_same_specs = specs == before.specs[: len(specs)]
        if before.may_start and has_same_specs and probes == before.probes:
            return
        after = replace(before.with_specs(specs), may_start=True, probes=probes)
        self._write(after, resolved=resolved)

    def resize(self, granted: ResourcesByName) -> None:
        """Have the containers get these resources. A repeated request changes nothing."""
        if granted == self.granted:
            return
        if not self._resize:
            present = resources_in_status(self.run.manifest or {})
            self._resize = Resize(self, self._runtime, self._workplace.callbacks, present)
        self._resize.granted = granted
        self.progress.notify()
        if not self._resize.scope:
            self._resize.scope = anyio.CancelScope()
            self._workplace.start_task(self._resize.run)

    def stop_within(self, grace: float) -> None:
        """Stop the pod. Its grace period only shrinks, and a repeated request changes nothing."""
        kill = KillRequest(at=anyio.current_time() + grace, abrupt=not grace)
        earlier = self._containers.kill
        if not earlier or kill.at < earlier.at - _SAME_DEADLINE:
            self._write(replace(self._containers, kill=kill))

    def evict(self, why: str) -> None:
        """Stop the pod with next to no grace, and fail it. One that is stopping is left alone."""
        if not self._containers.kill:
            kill = KillRequest(at=anyio.current_time() + LEAST_CONTAINER_GRACE)
            self._write(replace(self._containers, kill=kill, eviction=why))

    def abandon(self) -> None:
        """Do nothing more, and leave the containers as they are."""
        self._is_abandoned = True
        for scope in self._tasks.values():
            scope.cancel()
        if self._resize and self._resize.scope:
            self._resize.scope.cancel()

    def take_addresses(self, sandbox: Sandbox) -> None:
        if self.addresses and self.addresses not in (sandbox.addresses, sandbox._published):
            self._has_moved = True
        self.addresses = sandbox.addresses
        # Kubernetes would make an address that the cluster cannot reach an endpoint of Services.
        reachable = () if sandbox._name_server else sandbox.addresses
        self._published = sandbox._published or reachable

    def runs_to_observe(self) -> list[Run]:
        """Return the containers that may exist, for a caller that is about to observe them."""
        self._has_unobserved_edit = False
        return self.alive()

    def observed(self, run: Run, report: State | None) -> None:
        """Take in the runtime's answer about a container, unless that has ended meanwhile."""
        parts = parse_key(run.key)
        assert parts and parts.container  # noqa: PT018
        position, attempt = parts.container
        state = self._containers.states[position]
        if not isinstance(state, Alive | Suspected) or state.attempt != attempt:
            return
        take_in = transitions.reported
        if self._capabilities.settling_time:
            take_in = transitions.reported_with_lag
        after = take_in(state, report, self.checks(position), clock.read())
        if after != state:
            self.set_state(position, after)

    async def settle(self) -> None:
        """Return once no container is being started or stopped."""
        progress = Changes(self.progress)
        while any(task.kind in ("start", "preStop", "stop") for task in self._tasks):
            await progress.wait()

    # What the runner reads.

    def report(self) -> Present:
        report = self._containers.report(self._published)
        if not (self._resize and isinstance(report, Running)):
            return report
        return Resized(
            containers=report.containers,
            addresses=report.addresses,
            resources=self._resize.present,
            error=self._resize.error,
        )

    @property
    def has_run(self) -> bool:
        """Say whether a container has had an attempt, and the pod is not over."""
        return any(map(latest, self._containers.states)) and not self._containers.kill

    @property
    def is_starting(self) -> bool:
        """Say whether a call of the runtime's `start` is under way."""
        return any(isinstance(state, Creating) for state in self._containers.states)

    @property
    def awaits_news(self) -> bool:
        """Say whether a container's existence or end is awaited, or its answer to an edit."""
        return self._has_unobserved_edit or any(map(self._is_awaited, self._containers.states))

    def alive(self) -> list[Run]:
        """Return the run of each container that may have a live attempt."""
        return [
            self.run_of(position, state.attempt)
            for position, state in enumerate(self._containers.states)
            if isinstance(state, Alive | Suspected)
        ]

    def attempts(self) -> Iterator[Run]:
        """Yield every run that the runtime may still have: each latest one, and its neighbours."""
        for position, state in enumerate(self._containers.states):
            newest = attempt_of(state)
            for attempt in range(max(0, newest - 1), newest + 2):
                yield self.run_of(position, attempt)

    def container(self, name: str, *, previous: bool = False) -> Run:
        """Return the run of a container's latest attempt, or of its `previous` one."""
        position = [spec["name"] for spec in self._containers.specs].index(name)
        attempt = attempt_of(self._containers.states[position])
        # During a back-off, the latest attempt is the one that counts as previous.
        if previous and not self._containers.will_restart(position):
            attempt -= 1
        return self.run_of(position, max(0, attempt))

    # What `start.py` and `resize.py` use too.

    @property
    def containers(self) -> PodContainers:
        return self._containers

    @property
    def granted(self) -> ResourcesByName | None:
        """Return the resources of the pod's latest resize, if it has had one."""
        return self._resize.granted if self._resize else None

    def announce(self) -> None:
        """Report a change that is not one of the containers' states."""
        if not self._is_abandoned:
            self._workplace.on_change(self)

    def run_of(self, position: int, attempt: int) -> Run:
        spec = self._containers.specs[position]
        manifest = self.run.manifest
        if manifest and self._containers.roles[position] is Role.EPHEMERAL:
            manifest = with_container(manifest, spec)
        return replace(
            self.run,
            key=container_key(self.run.key, position, attempt),
            container=spec["name"],
            manifest=manifest,
            handle=handle_of(self._containers.states[position], attempt),
        )

    def checks(self, position: int) -> frozenset[str]:
        return self._containers.checks(position)

    def set_state(self, position: int, state: ContainerState) -> None:
        self._write(self._containers.with_state(position, state))

    def enter_sandbox(self, sandbox: Sandbox) -> None:
        """Take in the sandbox of a start. In a new one, init containers run again first."""
        self.take_addresses(sandbox)
        after = self._containers.in_sandbox(sandbox.started_at, moved=self._has_moved)
        self._has_moved = False
        if after.outdated != self._containers.outdated:
            message = "The pod has a new sandbox, so its init containers run again"
            self._runtime.runtime.context.event(self.run.key, "SandboxChanged", message)
            self._write(after)

    # The one place where the containers change.

    def _write(
        self, containers: PodContainers, now: clock.Now | None = None, resolved: Pod | None = None
    ) -> None:
        if self._is_abandoned:
            return
        now = now or clock.read()
        before = self._containers
        self._containers = containers.advanced(now)
        self._record_events(before, containers)

        unwanted = self._tasks
        self._tasks = {}
        for task in self._containers.tasks(now):
            scope = unwanted.pop(task, None)
            if scope is None:
                scope = anyio.CancelScope()
                self._workplace.start_task(partial(self._perform, task, scope, resolved))
            self._tasks[task] = scope
        for scope in unwanted.values():
            scope.cancel()

        self.progress.notify()
        self._workplace.on_change(self)

    def _record_events(self, before: PodContainers, written: PodContainers) -> None:
        """Record the Events of a change. `written` is the change before the containers moved on."""
        records_all = self._capabilities.records_container_events
        context = self._runtime.runtime.context
        for position, old in enumerate(before.states):
            new = written.states[position]
            name = written.specs[position]["name"]
            to_record = list(start_events(old, new, name)) if records_all else []
            why = kill_reason(old, self._containers.states[position])
            if why or (why is not None and records_all):
                to_record.append(events.killing(name, why))
            for event in to_record:
                key = container_key(self.run.key, position, attempt_of(new))
                context.event(key, event.reason, event.message, warning=event.warning)

    # The tasks.

    async def _perform(
        self, task: WorkerTask, scope: anyio.CancelScope, resolved: Pod | None
    ) -> None:
        uid = ""
        if task.kind in ("start", "postStart") and self.run.manifest:  # these belong in its trace
            uid = self.run.manifest["metadata"].get("uid", "")
        with scope, traces.within(uid):
            state = await self._state_of(task)
            match task.kind, state:
                case "wake", _:
                    await self._wake_at(task.at)
                case "start", Preparing(idle):
                    if self._containers.roles[task.position] is Role.EPHEMERAL:
                        resolved = None  # it is resolved as one more container of the pod
                    start = ContainerStart(
                        self,
                        self._runtime,
                        self._workplace.callbacks,
                        position=task.position,
                        idle=idle,
                        scope=scope,
                        resolved=resolved,
                    )
                    after = await start.outcome()
                    await checkpoint_if_cancelled()
                    self.set_state(task.position, after)
                case "stop", _:
                    await self._stop_until_cancelled(task)
                case "preStop", _:
                    await self._run_pre_stop(task)
                case "postStart", _:
                    passed = await self._checker(task).hook("postStart")
                    await self._take_verdict(task, passed)
                case probe, Alive(report=report):
                    began = started_at(report) or clock.now()
                    age = clock.now().timestamp() - began.timestamp()
                    on_verdict = partial(self._take_verdict, task)
                    await self._checker(task).probe_forever(probe, age, on_verdict)

    async def _state_of(self, task: WorkerTask) -> ContainerState:
        """Return the present state of a task's container. A cancelled task gets no further."""
        await checkpoint_if_cancelled()
        return self._containers.states[task.position]

    async def _wake_at(self, time: float) -> None:
        await anyio.sleep_until(time)
        due = max(time, anyio.current_time())  # a sleep may end a little early
        self._write(self._containers, clock.Now(due, clock.now()))

    async def _stop_until_cancelled(self, task: WorkerTask) -> None:
        """Stop a container as `backend/rules/stopping.py` says. Its end cancels this task."""
        run = self.run_of(task.position, task.attempt)
        kill_at = task.at
        failures = FailureLog("container.stop", key=run.key)
        failure_count = 0
        while True:
            grace = stopping.grace_left(kill_at, anyio.current_time())
            try:
                await self._stop_once(task, run, grace)
            except Exception as error:
                failures.failed(explain(error))
                back_off_end = CONTAINER_STOP.next_try(failure_count, anyio.current_time())
                failure_count += 1
                again = stopping.retry_stop_at(grace, kill_at, back_off_end)
            else:
                now = anyio.current_time()
                again = stopping.next_stop_at(grace, kill_at, now, self._capabilities)
            await anyio.sleep_until(again)

    async def _stop_once(self, task: WorkerTask, run: Run, grace: float) -> None:
        report = await self._runtime.client.stop(run, grace)
        if report:
            report = await self._runtime.with_message(run, report)
        state = await self._state_of(task)
        if isinstance(state, Alive | Suspected) and not grace:
            self.set_state(task.position, transitions.kill_went_on(state, killed=True))
        if report:
            self.observed(run, report)

    async def _run_pre_stop(self, task: WorkerTask) -> None:
        await self._checker(task).hook("preStop")
        state = await self._state_of(task)
        if isinstance(state, Alive):
            self.set_state(task.position, transitions.kill_went_on(state, hook_done=True))

    async def _take_verdict(self, task: WorkerTask, passed: bool) -> None:
        before = await self._state_of(task)
        after = self._containers.checked(task.position, task.kind, passed, clock.read())
        if after != before:
            self.set_state(task.position, after)

    def _checker(self, task: WorkerTask) -> Checker:
        return Checker(
            runtime=self._runtime.runtime,
            calls=self._runtime.client.calls,
            run=self.run_of(task.position, task.attempt),
            spec=self._containers.specs[task.position],
            addresses=lambda: self.addresses,
            probe_counts=self.probe_counts,
            has_own_perform=self._capabilities.has_own_perform,
        )

    def _has_probes(self) -> bool:
        manifest = self.run.manifest
        return bool(manifest and not self._runtime.runtime.skips_probes_of(manifest))

    def _is_awaited(self, state: ContainerState) -> bool:
        if not isinstance(state, Alive):
            return isinstance(state, Suspected)
        if state.kill:
            return True
        return settling.is_followed_up(state.doubt_until, clock.monotonic(), self._capabilities)
