"""The stages of one container, and the pure functions that move it from one to the next.

    Idle ► Preparing ► Starting ► (Unconfirmed) ► Alive ► Idle

Times are the event loop's.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, TypeVar

from vknode.clock import Now
from vknode.contract.published import ended_from, handle_from, time_from
from vknode.contract.restarts import lost, next_streak, restart_delay
from vknode.contract.state import Blocked, Ended, Gone, Present, Running, State, Waiting

_RETRY_DELAYS = (1, 2, 5, 10, 20, 40, 80, 160, 300)
_LEAST_DELAY = 0.1
_PULL_ERROR_SHOWN = 3
_GATES = frozenset({"postStart", "startupProbe", "readinessProbe"})
CHECKS = _GATES | {"livenessProbe", "preStop"}
START_ERROR = "StartError"

_Report = TypeVar("_Report", Waiting | Running, Ended)


@dataclass(frozen=True, kw_only=True, slots=True)
class KillRequest:
    at: float
    """The end of the grace period."""
    why: str = ""
    """Set if this container alone is stopped."""
    rerun: bool = False
    """It is started again afterwards, whatever its exit code."""
    abrupt: bool = False
    """It gets neither its preStop hook nor a last two seconds."""
    hook_done: bool = False
    signal_at: float | None = None
    """When its preStop hook was over and its turn had come, so that it could be signalled."""
    killed: bool = False


@dataclass(frozen=True, kw_only=True, slots=True)
class Idle:
    """No attempt is alive. There has been none, or the latest has `ended`."""

    attempt: int = -1
    ended: Ended | None = None
    previous: Ended | None = None
    streak: int = 0
    image: str = ""
    rerun: bool = False
    not_before: float = 0
    waiting_reason: Blocked | None = None
    failed_starts: int = 0
    failed_pulls: int = 0
    pull_at: float = 0


@dataclass(frozen=True, slots=True)
class Preparing:
    """The sandbox, image, variables and mounts of the next attempt. It can be cancelled."""

    idle: Idle


@dataclass(frozen=True, slots=True)
class Starting:
    """The runtime's `start` is running. It is never cancelled: its outcome would be unknown."""

    idle: Idle


@dataclass(frozen=True, slots=True)
class Unconfirmed:
    """An attempt that may exist. If it turns out to be gone, it does not count."""

    idle: Idle
    attempt: int
    handle: str = ""
    kill: KillRequest | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class Alive:
    attempt: int
    report: Waiting | Running
    """As the runtime gives it."""
    previous: Ended | None
    streak: int
    image: str
    unmet: frozenset[str]
    """Which of its postStart hook, startup probe and readiness probe have yet to pass."""
    kill: KillRequest | None = None

    @property
    def started(self) -> bool:
        return self.unmet <= {"readinessProbe"}


ContainerState: TypeAlias = Idle | Preparing | Starting | Unconfirmed | Alive
Killable: TypeAlias = Unconfirmed | Alive


def restored(status: Mapping[str, Any], checks: frozenset[str], now: Now) -> ContainerState:
    """Carry on from a published container status."""
    state, last = status.get("state", {}), status.get("lastState", {}).get("terminated")
    attempt, running = status.get("restartCount", 0), state.get("running")
    ended = state.get("terminated") or last
    if not (running or ended):
        return Idle(attempt=attempt - 1)
    unmet = checks & _GATES
    if status.get("started", True):
        unmet &= set() if status.get("ready") else {"readinessProbe"}
    alive = Alive(
        attempt=attempt,
        report=Running(
            handle=handle_from(status),
            image_id=status.get("imageID", ""),
            started_at=time_from((running or {}).get("startedAt")),
        ),
        previous=ended_from(last) if last and "waiting" not in state else None,
        streak=attempt,
        image=status.get("image", ""),
        unmet=unmet,
    )
    return alive if running else _ended(alive, ended_from(ended), now)


def suspected(state: ContainerState, attempt: int, handle: str) -> ContainerState:
    """The runtime has this attempt, which the published status may not show yet."""
    if attempt <= attempt_of(state):
        return state
    return Unconfirmed(replace(idle_of(state), attempt=attempt - 1, image=""), attempt, handle)


def begun(idle: Idle, now: Now) -> Idle | Preparing:
    if idle.waiting_reason and now.monotonic < idle.pull_at:
        backing_off = replace(idle.waiting_reason, reason="ImagePullBackOff")
        return replace(idle, waiting_reason=backing_off, not_before=idle.pull_at)
    return Preparing(idle)


def put_off(idle: Idle, why: Blocked, delay: float | None, now: Now) -> Idle:
    if delay is None:
        delay = _RETRY_DELAYS[min(idle.failed_starts, len(_RETRY_DELAYS) - 1)]
    not_before = now.monotonic + max(delay, _LEAST_DELAY)
    return replace(
        idle, waiting_reason=why, not_before=not_before, failed_starts=idle.failed_starts + 1
    )


def pull_failed(idle: Idle, message: str, now: Now) -> Idle:
    idle = put_off(idle, Blocked(reason="ErrImagePull", message=message), _PULL_ERROR_SHOWN, now)
    pull_at = now.monotonic + restart_delay(idle.failed_pulls + 2)
    return replace(idle, failed_pulls=idle.failed_pulls + 1, pull_at=pull_at)


def reported(
    state: Killable, report: State | None, checks: frozenset[str], now: Now
) -> ContainerState:
    """Take in what the runtime says."""
    if not report:  # not a state, which must not keep a container for ever
        if not (state.kill and state.kill.killed):
            return state
        report = Ended(message="the provider did not say how it ended")
    if isinstance(state, Unconfirmed):
        if isinstance(report, Gone):
            return state.idle
        idle = state.idle
        state = Alive(
            attempt=state.attempt,
            report=Waiting(handle=state.handle),
            previous=idle.ended,
            streak=idle.streak,
            image=idle.image,
            unmet=checks & _GATES,
            kill=state.kill,
        )
    if isinstance(report, Ended | Gone):
        return _ended(state, lost(report) if isinstance(report, Gone) else report, now)
    report = _filled_in(report, state.report)
    if isinstance(report, Running) and not report.started_at:
        report = replace(report, started_at=getattr(state.report, "started_at", None) or now.wall)
    return replace(state, report=report)


def _filled_in(report: _Report, earlier: Present) -> _Report:
    return replace(
        report,
        handle=report.handle or earlier.handle,
        image_id=report.image_id or earlier.image_id,
    )


def _ended(state: Alive, ended: Ended, now: Now) -> Idle:
    finished = ended.finished_at or now.wall
    ended = replace(
        _filled_in(ended, state.report),
        started_at=ended.started_at or getattr(state.report, "started_at", None),
        finished_at=finished,
    )
    streak, ago = next_streak(state.streak, ended), now.wall.timestamp() - finished.timestamp()
    return Idle(
        attempt=state.attempt,
        ended=ended,
        previous=state.previous,
        streak=streak,
        image=state.image,
        rerun=bool(state.kill and state.kill.rerun),
        not_before=now.monotonic - max(0, ago) + restart_delay(streak),
    )


def killing(state: Killable, request: KillRequest) -> Killable:
    """The first request stands, except that the grace period may shrink."""
    if state.kill and request.at < state.kill.at:
        return replace(state, kill=replace(state.kill, at=request.at, abrupt=request.abrupt))
    return state if state.kill else replace(state, kill=request)


def kill_went_on(state: Killable, **progress: Any) -> Killable:
    return replace(state, kill=state.kill and replace(state.kill, **progress))


def with_image(state: ContainerState, image: str, kill_at: float) -> ContainerState:
    """A container whose image has been changed is replaced, with no back-off."""
    match state:
        case Preparing(idle) if idle.image != image:
            return with_image(idle, image, kill_at)
        case Idle() | Alive() if not state.image:
            return replace(state, image=image)
        case Idle() if state.image != image:
            return replace(state, image=image, streak=0, not_before=0, failed_pulls=0, pull_at=0)
        case Alive(kill=None) if state.image != image:
            return killing(state, KillRequest(at=kill_at, why="its image has changed", rerun=True))
    return state


def latest(state: ContainerState) -> Present | None:
    """The state of its latest attempt, with the results of its probes. None if it has had none."""
    match state:
        case Alive(report=Running() as running) if state.unmet:
            return replace(running, started=running.started and state.started, ready=False)
        case Alive():
            return state.report
        case Unconfirmed(idle):
            return replace(idle.waiting_reason or Waiting(), handle=state.handle)
    return idle_of(state).ended


def shown(state: ContainerState, name: str, *, restarting: bool) -> Present:
    """Its state as the pod should show it."""
    if isinstance(state, Alive | Unconfirmed):
        previous = state.previous if isinstance(state, Alive) else state.idle.ended
        facts = latest(state) or Waiting()
        if isinstance(state, Alive) and isinstance(facts, Running) and "postStart" in state.unmet:
            facts = Waiting(handle=facts.handle)
        waits = isinstance(facts, Waiting) and previous is not None  # a restart counts once it runs
        return replace(facts, restarts=state.attempt - waits, previous=previous)
    idle = idle_of(state)
    if not idle.ended:
        return replace(idle.waiting_reason or Waiting(), restarts=idle.attempt + 1)
    if not restarting:
        return replace(idle.ended, restarts=idle.attempt, previous=idle.previous)
    delay = restart_delay(idle.streak)
    message = f"back-off {delay}s restarting failed container {name}"
    waiting = idle.waiting_reason or (
        Blocked(reason="CrashLoopBackOff", message=message) if delay else Waiting()
    )
    return replace(_filled_in(waiting, idle.ended), restarts=idle.attempt, previous=idle.ended)


def attempt_of(state: ContainerState) -> int:
    """The number of its latest attempt, or -1."""
    return state.idle.attempt if isinstance(state, Preparing | Starting) else state.attempt


def handle_of(state: ContainerState, attempt: int) -> str:
    facts = shown(state, "", restarting=False)
    by_attempt = {attempt_of(state): facts, attempt_of(state) - 1: facts.previous}
    return known.handle if (known := by_attempt.get(attempt)) else ""


def idle_of(state: ContainerState) -> Idle:
    """What it was before its start began. A live container no longer has that."""
    if isinstance(state, Alive):
        return Idle(streak=state.streak)
    return state if isinstance(state, Idle) else state.idle
