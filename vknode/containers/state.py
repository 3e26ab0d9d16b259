"""The stages of one container, and what can be read from each. `transitions.py` moves between them.

    Idle ► Preparing ► Creating ► (Suspected) ► Alive ► Idle

Times are the event loop's. An *attempt* is one run of the container, and they are counted from 0.
"""

from dataclasses import dataclass, replace
from datetime import datetime
from typing import TypeAlias, TypeVar

from vknode.backend.rules.restarts import backing_off, restart_delay
from vknode.contract.state import Blocked, Ended, Present, Running, Waiting

GATES = frozenset({"postStart", "startupProbe", "readinessProbe"})
"""These checks must have passed for a container to be ready."""
CHECKS = GATES | {"livenessProbe", "preStop"}
"""A *check* is a probe or a hook, by its name in the pod spec."""

_Report = TypeVar("_Report", Waiting | Running, Ended)


@dataclass(frozen=True, kw_only=True, slots=True)
class KillRequest:
    """This says that a container must end, and how far that has got."""

    at: float
    """This is the end of the grace period."""
    why: str = ""
    """This is set if the container is stopped alone, and empty if its whole pod stops."""
    rerun: bool = False
    """If True, the container is started again afterwards, whatever its exit code."""
    abrupt: bool = False
    """If True, the container gets neither its preStop hook nor a last two seconds."""
    hook_done: bool = False
    signal_at: float | None = None
    """This is when its preStop hook was over and its turn had come, so that it could be stopped."""
    killed: bool = False
    """This turns True once a call of `stop` with no grace has returned."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Idle:
    """No attempt is alive. There has been none, or the latest has `ended`."""

    attempt: int = -1
    ended: Ended | None = None
    previous: Ended | None = None
    """This is how the attempt before the latest ended."""
    streak: int = 0
    image: str = ""
    rerun: bool = False
    """If True, it was stopped in order to be started again, whatever its exit code."""
    not_before: float = 0
    waiting_reason: Blocked | None = None
    """This is why the last try to start the next attempt came to nothing."""
    failed_starts: int = 0
    failed_pulls: int = 0
    pull_at: float = 0
    """This is the end of the back-off after a failed pull."""


@dataclass(frozen=True, slots=True)
class Preparing:
    """The next attempt is getting its sandbox, image, variables and mounts. It can be cancelled."""

    idle: Idle


@dataclass(frozen=True, slots=True)
class Creating:
    """The runtime's `start` is running. It is never cancelled: its outcome would be unknown."""

    idle: Idle


@dataclass(frozen=True, slots=True)
class Suspected:
    """An attempt may exist. If it turns out to be gone, it does not count."""

    idle: Idle
    attempt: int
    handle: str = ""
    kill: KillRequest | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class Alive:
    """An attempt exists, and has not ended."""

    attempt: int
    report: Waiting | Running
    """This is its state as the runtime gives it, without the results of probes."""
    previous: Ended | None
    streak: int
    image: str
    unmet: frozenset[str]
    """These are the `GATES` that have yet to pass."""
    kill: KillRequest | None = None
    doubt_until: float = 0
    """Until this time, `Gone` is not believed. See `backend/rules/settling.py`."""

    @property
    def started(self) -> bool:
        """Say whether its postStart hook and its startup probe have passed."""
        return self.unmet <= {"readinessProbe"}


ContainerState: TypeAlias = Idle | Preparing | Creating | Suspected | Alive
Killable: TypeAlias = Suspected | Alive


def attempt_of(state: ContainerState) -> int:
    """Return the number of the container's latest attempt, or -1 if it has had none."""
    if isinstance(state, Preparing | Creating):
        return state.idle.attempt
    return state.attempt


def idle_of(state: ContainerState) -> Idle:
    """Return what the container was before its start began. A live one keeps only its streak."""
    if isinstance(state, Idle):
        return state
    if isinstance(state, Alive):
        return Idle(streak=state.streak)
    return state.idle


def latest(state: ContainerState) -> Present | None:
    """Return the state of the latest attempt with the results of its probes, if it has had one."""
    match state:
        case Alive(report=Running() as running) if state.unmet:
            return replace(running, started=running.started and state.started, ready=False)
        case Alive():
            return state.report
        case Suspected(idle):
            return replace(idle.waiting_reason or Waiting(), handle=state.handle)
    return idle_of(state).ended


def shown(state: ContainerState, name: str, *, restarting: bool) -> Present:
    """Return the container's state as its pod should show it."""
    if isinstance(state, Alive | Suspected):
        return _shown_attempt(state)
    idle = idle_of(state)
    if not idle.ended:
        return replace(idle.waiting_reason or Waiting(), restarts=idle.attempt + 1)
    if not restarting:
        return replace(idle.ended, restarts=idle.attempt, previous=idle.previous)

    waiting = Waiting()
    if idle.waiting_reason:
        waiting = idle.waiting_reason
    elif restart_delay(idle.streak):
        waiting = backing_off(idle.streak, f"failed container {name}")
    return replace(filled_in(waiting, idle.ended), restarts=idle.attempt, previous=idle.ended)


def handle_of(state: ContainerState, attempt: int) -> str:
    """Return the handle of the latest attempt or the one before it. Any other has none."""
    attempts_since = attempt_of(state) - attempt
    if attempts_since not in (0, 1):
        return ""
    of_latest = shown(state, "", restarting=False)
    facts = of_latest.previous if attempts_since else of_latest
    return facts.handle if facts else ""


def started_at(report: Present | None) -> datetime | None:
    """Return when an attempt began to run, if it has and that is known."""
    return report.started_at if isinstance(report, Running | Ended) else None


def filled_in(report: _Report, earlier: Present) -> _Report:
    """Return a report with the handle and image of an earlier one, where it has none itself."""
    return replace(
        report,
        handle=report.handle or earlier.handle,
        image_id=report.image_id or earlier.image_id,
    )


def _shown_attempt(state: Killable) -> Present:
    previous = state.previous if isinstance(state, Alive) else state.idle.ended
    facts = latest(state) or Waiting()
    if isinstance(state, Alive) and isinstance(facts, Running) and "postStart" in state.unmet:
        facts = Waiting(handle=facts.handle)
    restarts = state.attempt
    if isinstance(facts, Waiting) and previous is not None:  # a restart counts once it runs
        restarts -= 1
    return replace(facts, restarts=restarts, previous=previous)
