"""All the containers of one pod, as one frozen value: what comes next, and what the pod shows."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from vknode.clock import Now
from vknode.contract.state import Ended, Present, Running, Waiting
from vknode.runtime import state as to
from vknode.runtime.decide import Decision, Observed, Role, decide, needs_start
from vknode.runtime.state import (
    Alive,
    ContainerState,
    Idle,
    KillRequest,
    Preparing,
    Starting,
    Unconfirmed,
)

_LEAST_GRACE = 2


class Task(NamedTuple):
    """Something that should be running. A task that differs in any field is another task."""

    kind: str
    """`start`, `stop`, `announce`, `wake`, or a hook or probe as the pod spec spells it."""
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
        decision = self.decide(now.monotonic)
        kill = self.kill or (KillRequest(at=now.monotonic + self.grace) if decision.over else None)
        states = [self._next(position, decision, kill, now) for position in range(len(self.states))]
        return replace(self, states=states, kill=kill)

    def _next(
        self, position: int, decision: Decision, kill: KillRequest | None, now: Now
    ) -> ContainerState:
        state = self.states[position]
        if isinstance(state, Idle) and self.may_start and position in decision.start:
            return to.begun(state, now)
        if isinstance(state, Preparing) and decision.over:
            return state.idle
        if not isinstance(state, Alive | Unconfirmed):
            return state
        if kill and (position in decision.stop or state.kill):
            state = to.killing(state, kill)
        if state.kill and state.kill.signal_at is None:
            has_hook = isinstance(to.latest(state), Running) and "preStop" in self.checks(position)
            if not has_hook or now.monotonic >= state.kill.at:  # the hook may use up the grace
                return to.past_pre_stop(state, now)
        return state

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
            if kill.why:
                yield Task("announce", position, state.attempt)
            if kill.signal_at is None:
                yield Task("preStop", position, state.attempt)
                wake_at = min(wake_at, kill.at)
            else:
                least = kill.at if kill.abrupt else kill.signal_at + _LEAST_GRACE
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
        request = KillRequest(
            at=now.monotonic + grace, why=f"its {what} failed", rerun=self.policy != "Never"
        )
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
        state, role = self.states[position], self.roles[position]
        if isinstance(state, Alive | Unconfirmed):
            holding = "postStart" in (
                state.unmet if isinstance(state, Alive) else self.checks(position)
            )
            return Observed(role=role, state=to.latest(state), holding=holding)
        idle = state if isinstance(state, Idle) else state.idle
        holding = "postStart" in self.checks(position)
        return Observed(
            role=role,
            state=idle.ended,
            not_before=idle.not_before,
            rerun=idle.rerun,
            holding=holding,
        )

    def _fatal_end(self) -> Ended | None:
        """A container's end that fails the whole pod."""
        ends = (state.ended for state in self.states if isinstance(state, Idle))
        return next((end for end in ends if end and (end.preempted or end.failure)), None)
