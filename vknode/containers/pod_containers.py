"""All the containers of one pod, as one frozen value. No I/O.

It answers the pod worker's three questions after each change: how the containers move on
(`advanced`), which tasks should now be running (`tasks`), and what the pod shows (`report`).
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, NamedTuple, Self

from vknode.backend.capabilities import LEAST_CONTAINER_GRACE
from vknode.backend.rules.restarts import RESTART_ALL, restart_action
from vknode.containers import transitions
from vknode.containers.decide import Decision, Observed, Role, decide, needs_start
from vknode.containers.state import (
    CHECKS,
    Alive,
    ContainerState,
    Creating,
    Idle,
    Killable,
    KillRequest,
    Preparing,
    Suspected,
    attempt_of,
    idle_of,
    latest,
    shown,
    started_at,
)
from vknode.contract.state import RESTARTING_ALL, Ended, Present, Running, Waiting
from vknode.system.clock import Now

_LEAST_BEFORE_KILL = 2  # a kubelet leaves these seconds after a preStop hook, however long that was


class WorkerTask(NamedTuple):
    """This is something that should be running. One that differs in any field is another task."""

    kind: str
    """It is `start`, `stop`, `wake`, or a hook or probe as the pod spec spells it."""
    position: int = 0
    attempt: int = 0
    image: str = ""
    at: float = 0
    """This is the time of the kill for `stop`, and the time to wake for `wake`."""


@dataclass(frozen=True, kw_only=True, slots=True)
class PodContainers:
    """Holds a pod's containers. Each is known by its *position* in `all_containers_of`."""

    specs: Sequence[dict[str, Any]]
    roles: Sequence[Role]
    states: Sequence[ContainerState]
    policy: str
    grace: float
    probes: bool
    """If False, probes and hooks are not carried out."""
    may_start: bool = False
    """This is False until the pod is known to be wanted. Until then, containers only stop."""
    kill: KillRequest | None = None
    """This is set once the whole pod is stopping."""
    eviction: str = ""
    """This says why the pod is being evicted, if it is."""
    outdated: frozenset[tuple[int, int]] = frozenset()
    """These are the positions and attempts of the containers that ran in an earlier sandbox."""
    condemned: frozenset[tuple[int, int]] = frozenset()
    """These are the positions and attempts that `RestartAllContainers` ends and runs again."""

    def with_state(self, position: int, state: ContainerState) -> Self:
        states = list(self.states)
        states[position] = state
        return replace(self, states=states)

    def with_specs(self, specs: Sequence[dict[str, Any]]) -> Self:
        """Take in an edit. It may have changed images, and added ephemeral containers."""
        if specs == self.specs:
            return self
        added = len(specs) - len(self.specs)
        return replace(
            self,
            specs=[*specs, *self.specs[len(specs) :]],
            roles=[*self.roles, *[Role.EPHEMERAL] * added],
            states=[*self.states, *[Idle()] * added],
        )

    def in_sandbox(self, sandbox_began: datetime | None, *, moved: bool) -> Self:
        """Mark what ran before the present sandbox, which has other addresses if it has `moved`."""
        if self.policy == "Never":  # such a pod runs nothing twice
            return self
        older = set()
        for position, state in enumerate(self.states):
            facts = latest(state)
            if facts and _ran_before(facts, sandbox_began, moved=moved):
                older.add((position, attempt_of(state)))
        if not older:
            return self
        return replace(self, outdated=self.outdated | older)

    def checks(self, position: int) -> frozenset[str]:
        """Return the names of the probes and hooks that are carried out for a container."""
        if not self.probes:
            return frozenset()
        spec = self.specs[position]
        return CHECKS & {*spec, *spec.get("lifecycle", ())}

    def checked(self, position: int, check: str, passed: bool, now: Now) -> ContainerState:
        """Return a container's state after a result of its postStart hook or of a probe."""
        state = self.states[position]
        assert isinstance(state, Alive)
        if passed:
            return replace(state, unmet=state.unmet - {check})
        if check == "readinessProbe":
            return replace(state, unmet=state.unmet | {check})
        if self.kill:
            return state
        spec = self.specs[position]
        grace = spec.get(check, {}).get("terminationGracePeriodSeconds", self.grace)
        what = check.replace("Probe", " probe") if "Probe" in check else f"{check} hook"
        request = KillRequest(
            at=now.monotonic + grace,
            why=f"its {what} failed",
            rerun=spec.get("restartPolicy", self.policy) != "Never",
        )
        return transitions.killing(state, request)

    def advanced(self, now: Now) -> Self:
        """Move every container on as far as it can go without a call of the runtime."""
        current = self._with_current_images(now) if self.may_start else self
        current = current._with_all_restarting(now)
        decision = current._decide(now.monotonic)
        kill = self.kill
        if decision.over and not kill:
            kill = KillRequest(at=now.monotonic + max(self.grace, LEAST_CONTAINER_GRACE))
        positions = range(len(self.states))
        states = [current._moved_on(position, decision, kill, now) for position in positions]
        if states == current.states and kill is current.kill:
            return current
        return replace(current, states=states, kill=kill)

    def tasks(self, now: Now) -> Iterator[WorkerTask]:
        """Yield the tasks that the containers' states call for."""
        wake_at = self._next_back_off_end(now)
        for position, state in enumerate(self.states):
            if isinstance(state, Preparing | Creating):
                yield WorkerTask("start", position, state.idle.attempt + 1, state.idle.image)
            if isinstance(state, Alive) and isinstance(state.report, Running):
                for check in self._due_checks(position, state):
                    yield WorkerTask(check, position, state.attempt)
            if not isinstance(state, Alive | Suspected) or not state.kill:
                continue
            kill = state.kill
            if kill.signal_at is None:
                if self._needs_pre_stop(position, state):
                    yield WorkerTask("preStop", position, state.attempt)
                wake_at = min(wake_at, kill.at)
            elif kill.abrupt:
                yield WorkerTask("stop", position, state.attempt, at=kill.at)
            else:
                kill_at = max(kill.at, kill.signal_at + _LEAST_BEFORE_KILL)
                yield WorkerTask("stop", position, state.attempt, at=kill_at)
        if wake_at < math.inf:
            yield WorkerTask("wake", at=wake_at)

    def will_restart(self, position: int) -> bool:
        """Say whether a container that has no live attempt is going to have another."""
        return not self.kill and needs_start(self._observed(position), self.policy)

    def report(self, addresses: Sequence[str]) -> Present:
        """Return the state of the whole pod, with that of each container."""
        containers = {}
        for position, spec in enumerate(self.specs):
            name = spec["name"]
            restarting = self.will_restart(position)
            facts = shown(self.states[position], name, restarting=restarting)
            if isinstance(facts, Waiting) and facts.previous and self._is_restarting_all():
                facts = replace(facts, reason=RESTARTING_ALL, message="")
            containers[name] = facts

        is_over = self.kill and all(isinstance(state, Idle) for state in self.states)
        if not is_over:
            kind = Running if any(map(latest, self.states)) else Waiting
            return kind(containers=containers, addresses=addresses)
        if self.eviction:
            return Ended(containers=containers, failure="Evicted", message=self.eviction)
        fatal = self._fatal_end()
        if fatal:
            return Ended(
                containers=containers,
                preempted=fatal.preempted,
                failure=fatal.failure,
                message=fatal.message,
            )
        return Ended(containers=containers, addresses=addresses)

    def _next_back_off_end(self, now: Now) -> float:
        for state in self.states:
            if idle_of(state).not_before > now.monotonic:
                return self._decide(now.monotonic).wake_at or math.inf
        return math.inf

    def _with_current_images(self, now: Now) -> Self:
        kill_at = now.monotonic + self.grace
        states = [
            transitions.with_image(state, spec["image"], kill_at)
            for state, spec in zip(self.states, self.specs, strict=True)
        ]
        if states == self.states:
            return self
        return replace(self, states=states)

    def _with_all_restarting(self, now: Now) -> Self:
        """Have all containers stopped and started afresh, once a rule of one has asked for that."""
        if self.kill or not self.may_start:
            return self
        current = self
        if any(map(self._asks_to_restart_all, range(len(self.states)))):
            attempts = set()
            for position, state in enumerate(self.states):
                is_being_created = isinstance(state, Creating)
                attempts.add((position, attempt_of(state) + is_being_created))
            current = replace(
                self, condemned=frozenset(attempts), outdated=self.outdated | attempts
            )
        if not current.condemned:
            return current

        states = list(current.states)
        for position, state in enumerate(states):
            if (position, attempt_of(state)) in current.condemned:
                runs_again = current.roles[position] is not Role.EPHEMERAL
                states[position] = transitions.condemned(state, now, runs_again=runs_again)
        return replace(current, states=states)

    def _asks_to_restart_all(self, position: int) -> bool:
        state = self.states[position]
        if not (isinstance(state, Idle) and state.ended) or state.rerun:
            return False
        is_new = (position, state.attempt) not in self.condemned
        return is_new and restart_action(self.specs[position], state.ended.exit_code) == RESTART_ALL

    def _is_restarting_all(self) -> bool:
        """Say whether a condemned attempt has yet to end. Until then, none is started."""
        for position, attempt in self.condemned:
            state = self.states[position]
            if isinstance(state, Creating) and attempt_of(state) + 1 == attempt:
                return True
            if isinstance(state, Alive | Suspected) and state.attempt == attempt:
                return True
        return False

    def _moved_on(
        self, position: int, decision: Decision, pod_kill: KillRequest | None, now: Now
    ) -> ContainerState:
        state = self.states[position]
        if isinstance(state, Idle) and self.may_start and position in decision.start:
            return transitions.begun(state, now)
        if isinstance(state, Preparing) and position not in decision.start:
            return state.idle
        if not isinstance(state, Alive | Suspected):
            return state
        if pod_kill:
            state = transitions.killing(state, pod_kill)
        if not state.kill or state.kill.signal_at is not None:
            return state
        has_turn = position in decision.stop or state.kill.why  # alone, it waits for no other
        is_ready_for_signal = has_turn and not self._needs_pre_stop(position, state)
        if is_ready_for_signal or now.monotonic >= state.kill.at:
            return transitions.kill_went_on(state, signal_at=now.monotonic)
        return state

    def _needs_pre_stop(self, position: int, state: Killable) -> bool:
        if not state.kill or state.kill.hook_done:
            return False
        return "preStop" in self.checks(position) and isinstance(latest(state), Running)

    def _due_checks(self, position: int, state: Alive) -> frozenset[str]:
        """Return the postStart hook, then the startup probe, and then the other two probes."""
        if "postStart" in state.unmet:
            return frozenset({"postStart"})
        due = {"livenessProbe", "readinessProbe"} if state.started else {"startupProbe"}
        if self.kill or state.kill:  # a failure of the others could only stop it again
            due &= {"readinessProbe"}
        return self.checks(position) & due

    def _decide(self, now: float) -> Decision:
        observed = [self._observed(position) for position in range(len(self.states))]
        stopping = bool(self.kill or self._fatal_end())
        if not stopping and self._is_restarting_all():
            return Decision()
        return decide(observed, self.policy, now, stopping=stopping)

    def _observed(self, position: int) -> Observed:
        state = self.states[position]
        idle = idle_of(state)
        unmet = state.unmet if isinstance(state, Alive) else self.checks(position)
        return Observed(
            role=self.roles[position],
            spec=self.specs[position],
            state=latest(state),
            not_before=idle.not_before,
            rerun=idle.rerun,
            holding="postStart" in unmet,
            outdated=(position, attempt_of(state)) in self.outdated,
        )

    def _fatal_end(self) -> Ended | None:
        """Return the end of a container that fails the whole pod, if there is one."""
        for state in self.states:
            end = state.ended if isinstance(state, Idle) else None
            if end and (end.preempted or end.failure):
                return end
        return None


def _ran_before(facts: Present, sandbox_began: datetime | None, *, moved: bool) -> bool:
    """Say whether an attempt is older than the sandbox. Without times, only a move tells."""
    began = started_at(facts)
    if not began and isinstance(facts, Ended):
        began = facts.finished_at
    if not (began and sandbox_began):
        return moved
    if not began.microsecond:  # a time that was restored from the API has lost its fraction
        sandbox_began = sandbox_began.replace(microsecond=0)
    return began < sandbox_began
