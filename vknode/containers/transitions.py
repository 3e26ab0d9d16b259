"""The pure functions that move one container from a stage of `state.py` to the next."""

from dataclasses import replace
from typing import Any

from vknode.backend.rules import settling
from vknode.backend.rules.restarts import back_off_after, restart_delay
from vknode.backend.rules.retries import FAILED_CONTAINER, REFUSED_CONTAINER, RetrySchedule
from vknode.backend.rules.stopping import UNEXPLAINED_END
from vknode.containers.state import (
    GATES,
    Alive,
    ContainerState,
    Idle,
    Killable,
    KillRequest,
    Preparing,
    Suspected,
    filled_in,
    started_at,
)
from vknode.contract.state import Blocked, Ended, Gone, Running, State, Waiting
from vknode.system.clock import Now

_PULL_ERROR_SHOWN = 3  # seconds until ErrImagePull gives way to ImagePullBackOff


def begun(idle: Idle, now: Now) -> Idle | Preparing:
    """Begin to start a container whose turn has come, unless its image is still backing off."""
    if idle.waiting_reason and now.monotonic < idle.pull_at:
        backing_off = replace(idle.waiting_reason, reason="ImagePullBackOff")
        return replace(idle, waiting_reason=backing_off, not_before=idle.pull_at)
    return Preparing(idle)


def start_refused(idle: Idle, why: Blocked, delay: float | None, now: Now) -> Idle:
    """Put off a start after RetryLater, which may have asked for a `delay`."""
    return _put_off(idle, why, REFUSED_CONTAINER, delay, now)


def start_failed(idle: Idle, message: str, now: Now) -> Idle:
    """Put off a start after an unexpected error."""
    why = Blocked(reason="RunContainerError", message=message)
    return _put_off(idle, why, FAILED_CONTAINER, None, now)


def pull_failed(idle: Idle, message: str, now: Now) -> Idle:
    """Put off a start after a failed pull. Pulls back off like restarts, but from 10 s on."""
    why = Blocked(reason="ErrImagePull", message=message)
    idle = _put_off(idle, why, REFUSED_CONTAINER, _PULL_ERROR_SHOWN, now)
    failed_pulls = idle.failed_pulls + 1
    pull_at = now.monotonic + restart_delay(failed_pulls + 1)
    return replace(idle, failed_pulls=failed_pulls, pull_at=pull_at)


def doubted(state: ContainerState, settling_time: float, now: Now) -> ContainerState:
    """Allow for a container that has just been started or adopted not to show in `observe` yet."""
    if not (settling_time and isinstance(state, Alive)):
        return state
    doubt_until = settling.doubt_until(started_at(state.report), settling_time, now)
    return replace(state, doubt_until=doubt_until)


def reported(
    state: Killable, report: State | None, checks: frozenset[str], now: Now
) -> ContainerState:
    """Take in what the runtime says about an attempt. None stands for a bad answer."""
    if report is None:
        if not (state.kill and state.kill.killed):
            return state
        report = UNEXPLAINED_END
    if isinstance(state, Suspected):
        if isinstance(report, Gone):
            return state.idle
        state = _confirmed(state, checks)
    if isinstance(report, Gone):
        return ended(state, settling.lost(report), now)
    if isinstance(report, Ended):
        return ended(state, report, now)
    report = filled_in(report, state.report)
    if isinstance(report, Running) and not report.started_at:
        report = replace(report, started_at=started_at(state.report) or now.wall)
    return replace(state, report=report)


def reported_with_lag(
    state: Killable, report: State | None, checks: frozenset[str], now: Now
) -> ContainerState:
    """Take in what a runtime says whose answers may be stale.

    A container that is given up for lost is killed first, in case it is there after all.
    """
    if isinstance(state, Alive) and isinstance(report, Gone):
        if now.monotonic < state.doubt_until:
            return state
        if not state.kill:
            return killing(state, KillRequest(at=now.monotonic, why="it is lost", abrupt=True))
    elif isinstance(state, Alive) and report:
        state = replace(state, doubt_until=0)
    return reported(state, report, checks, now)


def ended(state: Alive, end: Ended, now: Now) -> Idle:
    """End an attempt, and begin the back-off before the next."""
    end = replace(
        filled_in(end, state.report),
        started_at=end.started_at or started_at(state.report),
        finished_at=end.finished_at or now.wall,
    )
    unix_time = now.wall.timestamp()
    back_off = back_off_after(state.streak, end, unix_time)
    return Idle(
        attempt=state.attempt,
        ended=end,
        previous=state.previous,
        streak=back_off.streak,
        image=state.image,
        rerun=bool(state.kill and state.kill.rerun),
        not_before=now.monotonic + (back_off.until - unix_time),
    )


def killing(state: Killable, request: KillRequest) -> Killable:
    """Ask for an attempt to end. The first request stands, but its grace period may shrink."""
    if not state.kill:
        return replace(state, kill=request)
    if request.at < state.kill.at:
        return kill_went_on(state, at=request.at, abrupt=request.abrupt)
    return state


def condemned(state: ContainerState, now: Now, *, runs_again: bool) -> ContainerState:
    """Kill an attempt with no grace and no hook, since all containers of its pod restart."""
    if isinstance(state, Alive | Suspected):
        why = "all containers of the pod restart"
        return killing(state, KillRequest(at=now.monotonic, why=why, abrupt=True))
    if isinstance(state, Idle) and state.ended:
        return replace(state, rerun=runs_again)
    return state


def kill_went_on(state: Killable, **progress: Any) -> Killable:
    """Set these fields of the container's `KillRequest`, if it has one."""
    if not state.kill:
        return state
    return replace(state, kill=replace(state.kill, **progress))


def with_image(state: ContainerState, image: str, kill_at: float) -> ContainerState:
    """Take in the image that the spec now names. A change replaces the container, at once."""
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


def _put_off(
    idle: Idle, why: Blocked, schedule: RetrySchedule, delay: float | None, now: Now
) -> Idle:
    return replace(
        idle,
        waiting_reason=why,
        not_before=schedule.next_try(idle.failed_starts, now.monotonic, delay),
        failed_starts=idle.failed_starts + 1,
    )


def _confirmed(state: Suspected, checks: frozenset[str]) -> Alive:
    return Alive(
        attempt=state.attempt,
        report=Waiting(handle=state.handle),
        previous=state.idle.ended,
        streak=state.idle.streak,
        image=state.idle.image,
        unmet=checks & GATES,
        kill=state.kill,
    )
