"""The only writer of the states of one pod's containers.

After every change it moves the containers on, starts the tasks that their states call for, and
cancels the rest. A task only reports back, and one that has been cancelled cannot. A pod with no
probes has no task at rest.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import anyio
from anyio.abc import TaskGroup
from anyio.lowlevel import checkpoint_if_cancelled

from vknode import clock
from vknode.concurrency.broadcast import Changes, Notifier
from vknode.contract.answers import blocked_by
from vknode.contract.edits import all_containers_of, with_container, without_resize
from vknode.contract.restarts import lost
from vknode.contract.run import Run, container_key, parse_key
from vknode.contract.state import (
    Blocked,
    Ended,
    Gone,
    PermanentError,
    Present,
    RetryLater,
    Sandbox,
    State,
)
from vknode.errors import explain
from vknode.kube.objects import container_statuses_of
from vknode.runtime import state as to
from vknode.runtime.actions import Actions, PullFailed
from vknode.runtime.containers import Containers, Task
from vknode.runtime.decide import Role, roles_of
from vknode.runtime.events import Event, kill_reason, start_events
from vknode.runtime.hooks import Checker
from vknode.runtime.prober import probe_forever
from vknode.runtime.state import (
    Alive,
    ContainerState,
    Idle,
    KillRequest,
    Preparing,
    Starting,
    Unconfirmed,
)
from vknode.telemetry import traces


class PodWorker:
    def __init__(self, run: Run, found: Iterable[Run], actions: Actions, group: TaskGroup) -> None:
        """Carry on from the pod's published status, and from the containers that were `found`."""
        status = (run.manifest or {}).get("status", {})
        self.run = run
        self.addresses: Sequence[str] = tuple(entry["ip"] for entry in status.get("podIPs", ()))
        self.probe_counts: Counter[tuple[str, str, bool | None]] = Counter()
        """By container, kind of probe and whether it passed."""
        self._moved = self._abandoned = self._edited = False
        self._actions = actions
        self._group = group
        self._tasks: dict[Task, anyio.CancelScope] = {}
        self._progress = Notifier()
        self._pod = _adopted(run, found, probes=self._has_probes())

    def run_containers(self, run: Run) -> None:
        """Keep the containers running as this manifest says. Until then, none is started."""
        pod, edited = self._pod, _labels_and_annotations(run) != _labels_and_annotations(self.run)
        self.run, specs = run, all_containers_of(run.manifest)
        self._edited |= edited
        probes = pod.probes or (edited and self._has_probes())
        if not pod.may_start or specs != pod.specs[: len(specs)] or probes != pod.probes:
            self._write(replace(pod.with_specs(specs), may_start=True, probes=probes))

    async def open_sandbox(self) -> Sandbox:
        sandbox = await self._actions.open_sandbox(self.run)
        self._moved |= bool(self.addresses) and sandbox.addresses != self.addresses
        self.addresses = sandbox.addresses
        return sandbox

    def stop_within(self, grace: float) -> None:
        """The grace period only shrinks. A repeat of the same request leaves it as it is."""
        kill = KillRequest(at=anyio.current_time() + grace, abrupt=not grace)
        if not self._pod.kill or kill.at < self._pod.kill.at - 0.5:
            self._write(replace(self._pod, kill=kill))

    def abandon(self) -> None:
        """Do nothing more, and leave the containers as they are."""
        self._abandoned = True
        for scope in self._tasks.values():
            scope.cancel()

    def observed(self, run: Run, report: State | None) -> None:
        """Take in the runtime's answer about one of `alive`, unless it has ended meanwhile."""
        parts = parse_key(run.key)
        assert parts and parts.container  # noqa: PT018
        position, attempt = parts.container
        state = self._pod.states[position]
        if isinstance(state, Alive | Unconfirmed) and state.attempt == attempt:
            after = to.reported(state, report, self._pod.checks(position), clock.read())
            if after != state:
                self._set(position, after)

    async def settle(self) -> None:
        """Return once no container is being started or stopped."""
        progress = Changes(self._progress)
        while any(task.kind in ("start", "preStop", "stop") for task in self._tasks):
            await progress.wait()

    def report(self) -> Present:
        return self._pod.report(self.addresses)

    @property
    def has_run(self) -> bool:
        """Whether a container has had an attempt, and the pod is not over."""
        return any(map(to.latest, self._pod.states)) and not self._pod.kill

    @property
    def awaits_news(self) -> bool:
        """Whether a container's existence or end is awaited, or its answer to an edit."""
        return self._edited or any(
            isinstance(state, Unconfirmed) or (isinstance(state, Alive) and state.kill)
            for state in self._pod.states
        )

    def being_observed(self) -> None:
        if self._edited:
            self._edited = False
            self._actions.host.worker_changed(self.run.key)

    def alive(self) -> list[Run]:
        states = enumerate(self._pod.states)
        return [self._run(at, s.attempt) for at, s in states if isinstance(s, Alive | Unconfirmed)]

    def attempts(self) -> Iterator[Run]:
        """Every container that the runtime may still have."""
        for position, state in enumerate(self._pod.states):
            latest = to.attempt_of(state)
            yield from (self._run(position, n) for n in range(max(0, latest - 1), latest + 2))

    def container(self, name: str, *, previous: bool = False) -> Run:
        position = [spec["name"] for spec in self._pod.specs].index(name)
        # During a back-off, the attempt that has just ended is the previous one.
        back = previous and not self._pod.restarts(position)
        return self._run(position, max(0, to.attempt_of(self._pod.states[position]) - back))

    def _has_probes(self) -> bool:
        manifest = self.run.manifest
        return bool(manifest and not self._actions.runtime.skips_probes_of(manifest))

    def _run(self, position: int, attempt: int) -> Run:
        spec, manifest = self._pod.specs[position], self.run.manifest
        if manifest and self._pod.roles[position] is Role.EPHEMERAL:
            manifest = with_container(manifest, spec)
        return replace(
            self.run,
            key=container_key(self.run.key, position, attempt),
            container=spec["name"],
            manifest=manifest,
            handle=to.handle_of(self._pod.states[position], attempt),
        )

    def _set(self, position: int, state: ContainerState) -> None:
        self._write(self._pod.with_state(position, state))

    def _write(self, pod: Containers, now: clock.Now | None = None) -> None:
        if self._abandoned:
            return
        now, before, running = now or clock.read(), self._pod, self._tasks
        self._pod, self._tasks = pod.advanced(now), {}
        self._record_events(before, pod)
        for task in self._pod.tasks(now):
            self._tasks[task] = scope = running.get(task) or anyio.CancelScope()
            if not running.pop(task, None):
                self._group.start_soon(self._perform, task, scope)
        for scope in running.values():
            scope.cancel()
        self._progress.notify()
        self._actions.host.worker_changed(self.run.key)

    def _record_events(self, before: Containers, reported: Containers) -> None:
        runtime = self._actions.runtime
        for position, old in enumerate(before.states):
            new, name = reported.states[position], reported.specs[position]["name"]
            events = [*start_events(old, new, name)] if runtime.records_events else []
            why = kill_reason(old, self._pod.states[position])
            if why or (why is not None and runtime.records_events):
                events.append(
                    Event("Killing", f"Stopping container {name}: {why}".removesuffix(": "))
                )
            for reason, message, warning in events:
                key = container_key(self.run.key, position, to.attempt_of(new))
                runtime.context.event(key, reason, message, warning=warning)

    async def _perform(self, task: Task, scope: anyio.CancelScope) -> None:
        position, run = task.position, self._run(task.position, task.attempt)

        async def current() -> ContainerState:
            await checkpoint_if_cancelled()
            return self._pod.states[position]

        async def checked(passed: bool) -> None:
            before = await current()
            if (after := self._pod.checked(position, task.kind, passed, clock.read())) != before:
                self._set(position, after)

        async def stopped(report: State | None, grace: float) -> None:
            if isinstance(state := await current(), Alive | Unconfirmed) and not grace:
                self._set(position, to.kill_went_on(state, killed=True))
            if report:
                self.observed(run, report)

        uid = (run.manifest or {}).get("metadata", {}).get("uid", "")
        with scope, traces.within(uid if task.kind in ("start", "postStart") else ""):
            state, actions, spec = await current(), self._actions, self._pod.specs[position]
            checker = Checker(
                actions.runtime, actions.calls, run, spec, lambda: self.addresses, self.probe_counts
            )
            match task.kind, state:
                case "wake", _:
                    await anyio.sleep_until(task.at)  # which may return a little early
                    due = max(task.at, anyio.current_time())
                    self._write(self._pod, clock.Now(due, clock.now()))
                case "start", Preparing(idle):
                    after = await self._start(position, run, idle)
                    await current()
                    self._set(position, after)
                case "stop", _:
                    await self._actions.stop_until_cancelled(run, task.at, stopped)
                case "preStop", _:
                    await checker.hook("preStop")
                    if isinstance(state := await current(), Alive):
                        self._set(position, to.kill_went_on(state, hook_done=True))
                case "postStart", _:
                    await checked(await checker.hook("postStart"))
                case probe, Alive(report=report):
                    began = getattr(report, "started_at", None) or clock.now()
                    await probe_forever(
                        checker, probe, clock.now().timestamp() - began.timestamp(), checked
                    )

    async def _start(self, position: int, run: Run, idle: Idle) -> ContainerState:
        actions, attempt, called = self._actions, idle.attempt + 1, False
        try:
            assert run.manifest
            run = replace(run, manifest=without_resize(run.manifest))
            actions.host.admit(run)
            if actions.volumes and not self.has_run:  # a kubelet makes no sandbox without them
                await actions.write_volumes(self.run, await actions.host.resolve(self.run, ()))
            await self._enter_sandbox()
            pod = await actions.prepare(self.run, run, self.addresses)
            if attempt > 1:  # the latest attempt stays, for its log
                await actions.remove(self._run(position, attempt - 2))
            async with actions.start_slot:
                await checkpoint_if_cancelled()
                self._set(position, Starting(idle))
                called = True
                report = await actions.start(run, pod)
        except PullFailed as error:
            return to.pull_failed(idle, str(error), clock.read())
        except RetryLater as error:
            return to.put_off(idle, *blocked_by(error, actions.warner(run)), clock.read())
        except PermanentError as error:
            report = Ended(exit_code=128, reason=to.START_ERROR, message=explain(error))
        except Exception as error:
            why = Blocked(reason="RunContainerError", message=explain(error))
            idle = to.put_off(idle, why, None, clock.read())
            return Unconfirmed(idle, attempt) if called else idle
        report = lost(report) if isinstance(report, Gone) else report
        return to.reported(
            Unconfirmed(idle, attempt), report, self._pod.checks(position), clock.read()
        )

    async def _enter_sandbox(self) -> None:
        """In a new sandbox, this cancels the start if init containers must run again first."""
        started_at = (await self.open_sandbox()).started_at
        await checkpoint_if_cancelled()
        pod, self._moved = self._pod.in_sandbox(started_at, moved=self._moved), False
        if pod.outdated != self._pod.outdated:
            message = "The pod has a new sandbox, so its init containers run again"
            self._actions.runtime.context.event(self.run.key, "SandboxChanged", message)
            self._write(pod)
            await checkpoint_if_cancelled()


def _labels_and_annotations(run: Run) -> tuple[object, object]:
    metadata = (run.manifest or {}).get("metadata", {})
    return metadata.get("labels"), metadata.get("annotations")


def _adopted(run: Run, found: Iterable[Run], *, probes: bool) -> Containers:
    attempts = [
        (parts.container, c.handle)
        for c in found
        if (parts := parse_key(c.key)) and parts.container
    ]
    spec, specs = (run.manifest or {}).get("spec", {}), all_containers_of(run.manifest)
    unknown = max((position + 1 - len(specs) for (position, _), _ in attempts), default=0)
    pod = Containers(
        specs=[*specs, *[{"name": "", "image": ""}] * unknown],  # an orphan has no spec
        roles=[*roles_of(spec), *[Role.MAIN] * unknown],
        states=(),
        policy=spec.get("restartPolicy", "Always"),
        grace=float(spec.get("terminationGracePeriodSeconds", 0)),
        probes=probes,
    )
    published, now = container_statuses_of(run.manifest), clock.read()
    states = [
        to.restored(published.get(c["name"], {}), pod.checks(at), now)
        for at, c in enumerate(pod.specs)
    ]
    for (position, attempt), handle in attempts:
        states[position] = to.suspected(states[position], attempt, handle)
    return replace(pod, states=states).advanced(now)
