"""All the containers of one pod, as one frozen value: what comes next, and what the pod shows."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, NamedTuple, Self

from vknode.clock import Now
from vknode.contract.state import Ended, Present, Running, Waiting
from vknode.runtime import state as to
from vknode.runtime.decide import Decision, Observed, Role, decide, needs_start
from vknode.runtime.state import (
    Alive,
    ContainerState,
    Idle,
    Killable,
    KillRequest,
    Preparing,
    Starting,
    Unconfirmed,
)

LEAST_GRACE = 1
_LEAST_BEFORE_KILL = 2


class Task(NamedTuple):
    """Something that should be running. A task that differs in any field is another task."""

    kind: str
    """`start`, `stop`, `wake`, or a hook or probe as the pod spec spells it."""
    position: int = 0
    attempt: int = 0
    image: str = ""
    at: float = 0


@dataclass(frozen=True, kw_only=True, slots=True)
class Containers:
    """In the order of the spec, init containers first."""

    specs: Sequence[dict[str, Any]]
    roles: Sequence[Role]
    states: Sequence[ContainerState]
    policy: str
    grace: float
    probes: bool
    """Whether probes and hooks are carried out."""
    may_start: bool = False
    kill: KillRequest | None = None
    """Set once the whole pod is stopping."""
    outdated: frozenset[tuple[int, int]] = frozenset()
    """The positions and attempts of the containers that ran in an earlier sandbox."""

    def with_specs(self, specs: Sequence[dict[str, Any]]) -> Self:
        """Images may have changed, and ephemeral containers may have been added."""
        added = len(specs) - len(self.specs)
        return replace(
            self,
            specs=[*specs, *self.specs[len(specs) :]],
            roles=[*self.roles, *[Role.EPHEMERAL] * added],
            states=[*self.states, *[Idle()] * added],
        )

    def in_sandbox(self, started_at: datetime | None, *, moved: bool) -> Self:
        """Mark what ran before this sandbox. A pod that may not restart runs nothing twice."""

        def is_older(facts: Present | None) -> bool:
            began: datetime | None = getattr(facts, "started_at", None)
            began = began or getattr(facts, "finished_at", None)
            if not (began and started_at):
                return bool(facts) and moved
            # A time that was restored from the API has lost its fraction of a second.
            return began < (started_at if began.microsecond else started_at.replace(microsecond=0))

        older = {
            (position, to.attempt_of(state))
            for position, state in enumerate(self.states)
            if self.policy != "Never" and is_older(to.latest(state))
        }
        return replace(self, outdated=self.outdated | older)

    def with_state(self, position: int, state: ContainerState) -> Self:
        return replace(self, states=[*self.states[:position], state, *self.states[position + 1 :]])

    def checks(self, position: int) -> frozenset[str]:
        """Its probes and hooks."""
        spec = self.specs[position] if self.probes else {}
        return to.CHECKS & {*spec, *spec.get("lifecycle", ())}

    def advanced(self, now: Now) -> Self:
        if self.may_start:
            pairs, kill_at = zip(self.states, self.specs, strict=True), now.monotonic + self.grace
            self = replace(
                self, states=[to.with_image(s, spec["image"], kill_at) for s, spec in pairs]
            )
        decision, grace = self.decide(now.monotonic), max(self.grace, LEAST_GRACE)
        kill = self.kill or (KillRequest(at=now.monotonic + grace) if decision.over else None)
        states = [self._next(position, decision, kill, now) for position in range(len(self.states))]
        return replace(self, states=states, kill=kill)

    def _next(
        self, position: int, decision: Decision, kill: KillRequest | None, now: Now
    ) -> ContainerState:
        state = self.states[position]
        if isinstance(state, Idle) and self.may_start and position in decision.start:
            return to.begun(state, now)
        if isinstance(state, Preparing) and position not in decision.start:
            return state.idle
        if not isinstance(state, Alive | Unconfirmed):
            return state
        state = to.killing(state, kill) if kill else state
        if state.kill and state.kill.signal_at is None:
            its_turn = position in decision.stop or state.kill.why
            if now.monotonic >= state.kill.at or (
                its_turn and not self._needs_hook(position, state)
            ):
                return to.kill_went_on(state, signal_at=now.monotonic)
        return state

    def _needs_hook(self, position: int, state: Killable) -> bool:
        pending = bool(state.kill and not state.kill.hook_done)
        return (
            pending and "preStop" in self.checks(position) and isinstance(to.latest(state), Running)
        )

    def tasks(self, now: Now) -> Iterator[Task]:
        wake_at = self.decide(now.monotonic).wake_at or math.inf
        for position, state in enumerate(self.states):
            if isinstance(state, Preparing | Starting):
                yield Task("start", position, state.idle.attempt + 1, state.idle.image)
            if isinstance(state, Alive) and isinstance(state.report, Running):
                yield from (
                    Task(kind, position, state.attempt) for kind in self._due(position, state)
                )
            if not (isinstance(state, Alive | Unconfirmed) and (kill := state.kill)):
                continue
            if kill.signal_at is None:
                if self._needs_hook(position, state):
                    yield Task("preStop", position, state.attempt)
                wake_at = min(wake_at, kill.at)
            else:
                least = kill.at if kill.abrupt else kill.signal_at + _LEAST_BEFORE_KILL
                yield Task("stop", position, state.attempt, at=max(kill.at, least))
        if wake_at < math.inf:
            yield Task("wake", at=wake_at)

    def _due(self, position: int, state: Alive) -> frozenset[str]:
        """The postStart hook, then the startup probe, then the other two."""
        if "postStart" in state.unmet:
            return frozenset({"postStart"})
        due = {"livenessProbe", "readinessProbe"} if state.started else {"startupProbe"}
        return self.checks(position) & (
            due & {"readinessProbe"} if self.kill or state.kill else due
        )

    def checked(self, position: int, kind: str, passed: bool, now: Now) -> ContainerState:
        """The container's state after a result of its postStart hook or of a probe."""
        state = self.states[position]
        assert isinstance(state, Alive)
        if passed or kind == "readinessProbe":
            return replace(state, unmet=state.unmet - {kind} if passed else state.unmet | {kind})
        if self.kill:
            return state
        grace = self.specs[position].get(kind, {}).get("terminationGracePeriodSeconds", self.grace)
        what = kind.replace("Probe", " probe") if "Probe" in kind else f"{kind} hook"
        rerun = self.specs[position].get("restartPolicy", self.policy) != "Never"
        request = KillRequest(at=now.monotonic + grace, why=f"its {what} failed", rerun=rerun)
        return to.killing(state, request)

    def decide(self, now: float = 0) -> Decision:
        observed = [self._observed(position) for position in range(len(self.states))]
        return decide(observed, self.policy, now, stopping=bool(self.kill or self._fatal_end()))

    def restarts(self, position: int) -> bool:
        """Whether it has ended, and will be started again. `kill` is set if the pod is over."""
        return not self.kill and needs_start(self._observed(position), self.policy)

    def report(self, addresses: Sequence[str]) -> Present:
        containers = {
            spec["name"]: to.shown(
                self.states[position], spec["name"], restarting=self.restarts(position)
            )
            for position, spec in enumerate(self.specs)
        }
        if not (self.kill and all(isinstance(state, Idle) for state in self.states)):
            kind = Running if any(map(to.latest, self.states)) else Waiting
            return kind(containers=containers, addresses=addresses)
        if end := self._fatal_end():
            return Ended(
                containers=containers,
                preempted=end.preempted,
                failure=end.failure,
                message=end.message,
            )
        return Ended(containers=containers, addresses=addresses)

    def _observed(self, position: int) -> Observed:
        state = self.states[position]
        idle = to.idle_of(state)
        unmet = state.unmet if isinstance(state, Alive) else self.checks(position)
        return Observed(
            role=self.roles[position],
            spec=self.specs[position],
            state=to.latest(state),
            not_before=idle.not_before,
            rerun=idle.rerun,
            holding="postStart" in unmet,
            outdated=(position, to.attempt_of(state)) in self.outdated,
        )

    def _fatal_end(self) -> Ended | None:
        """A container's end that fails the whole pod."""
        ends = (state.ended for state in self.states if isinstance(state, Idle))
        return next((end for end in ends if end and (end.preempted or end.failure)), None)
