"""The life of a pod, from admission to deletion, as a pure function. It reads top to bottom.

    Pending ► Queued ► Recording ► Starting ► (Unconfirmed) ► Active ► Restarting ► Pending
    any of those ► (Stopping) ► Finished ► Removing

`state.py` defines each state; those in parentheses may be skipped. A *slot* is one of the
provider's `max_concurrent_starts`. To *record* a start is to store it in the pod's status first.

Each state's function first takes in the event, and then asks for whatever it still needs. So a step
can be repeated without harm, and an action that was lost is asked for again.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from vknode.clock import Now
from vknode.contract.answers import as_text, blocked_by
from vknode.contract.provider import stop_interval
from vknode.contract.restarts import lost, restart_delay, restarts_pod
from vknode.contract.state import (
    Blocked,
    Ended,
    Gone,
    Lost,
    PermanentError,
    Present,
    RetryLater,
    State,
    Waiting,
)
from vknode.errors import explain
from vknode.kube.errors import Conflict
from vknode.pods import actions as do
from vknode.pods.actions import Action, Done, Event, Failed, Reported
from vknode.pods.checkpoint import Checkpoint, Stage, read_checkpoint
from vknode.pods.resolve.sources import reason_for
from vknode.pods.situation import Situation
from vknode.pods.state import (
    Active,
    Finished,
    Pending,
    PodState,
    Queued,
    Recording,
    Removing,
    Restarting,
    Retry,
    Starting,
    Stopping,
    Unconfirmed,
    Unstarted,
)
from vknode.pods.status.pod import PodFailure, Rejection, between_attempts, failure_of

_SHOW_WAITING_AFTER = 1.5  # so that a quick start needs no status write of its own
_QUICK_RETRY = 1  # a refused start that is tried again sooner keeps its record and its slot
_QUICK_RETRIES_FOR = 5  # but only for so long in all
_DEADLINE = PodFailure(
    "DeadlineExceeded", "the pod was active for longer than activeDeadlineSeconds"
)

_Watched = TypeVar("_Watched", Unconfirmed, Stopping)
_Tidying = TypeVar("_Tidying", Restarting, Finished, Removing)


class Step(NamedTuple):
    state: PodState
    actions: Sequence[Action] = ()
    """In order. Only the last may have a result."""
    wake_at: float = math.inf


def adopt(checkpoint: Checkpoint) -> PodState:
    """Where a pod begins, whether it is new or an earlier agent has worked on it."""
    if checkpoint.stage is Stage.NEW:
        return Pending(checkpoint)
    return Active(checkpoint) if checkpoint.stage is Stage.STARTED else Unconfirmed(checkpoint)


def step(state: PodState, pod: Situation, event: Event, now: Now) -> Step:
    if isinstance(state, Pending | Queued):  # another agent may have started it meanwhile
        ours = state.checkpoint.at(Stage.STARTING) if state.retry.recorded else state.checkpoint
        if (stored := read_checkpoint(pod.manifest)).is_ahead_of(ours):
            state, event = adopt(stored), None
    taken = _STEPS[type(state)](state, pod, event, now)
    if 0 < (left := pod.time_left(now)) < taken.wake_at - now.monotonic:
        return taken._replace(wake_at=now.monotonic + left)
    return taken


def _pending(state: Pending, pod: Situation, event: Event, now: Now) -> Step:
    checkpoint = state.checkpoint
    if pod.must_end(now):
        return _abandon(state, pod, now)
    match event:
        case Done(do.Admit(), None):
            return step(
                Queued(checkpoint, state.retry, now.monotonic + _SHOW_WAITING_AFTER), pod, None, now
            )
        case Done(do.Admit(), Rejection() as rejection):
            return step(Finished(checkpoint, Lost(), rejection, ()), pod, None, now)
        case Done(do.Admit(), refusal):
            return Step(state, [do.Publish(refusal)])
        case Failed(do.Admit()):
            state = replace(state, retry=state.retry.later(now.monotonic))

    never_started = checkpoint == Checkpoint()
    if pod.outage and never_started:
        return Step(state, [do.Publish(Blocked(reason="ProviderNotReady", message=pod.outage))])
    if not pod.provider_ready:
        return Step(state)
    if (wait := checkpoint.not_before - now.wall.timestamp()) > 0:
        message = f"back-off {restart_delay(checkpoint.streak)}s restarting the pod's containers"
        backing_off = Blocked(reason="CrashLoopBackOff", message=message)
        return Step(state, [do.Publish(backing_off)], now.monotonic + wait)
    if now.monotonic < state.retry.at:
        return Step(state, _show(state.retry.why), state.retry.at)
    return Step(state, [do.Admit()])


def _queued(state: Queued, pod: Situation, event: Event, now: Now) -> Step:
    checkpoint, retry = state.checkpoint, state.retry
    if pod.must_end(now) or not pod.provider_ready:
        return step(Pending(checkpoint, retry), pod, None, now)
    match event:
        case Done(do.TakeSlot(), True):
            return Step(state, [do.Resolve(starting=True)])
        case Done(do.TakeSlot()) if now.monotonic < state.announce_at:
            return Step(state, wake_at=state.announce_at)
        case Done(do.TakeSlot()):
            limit = pod.provider.max_concurrent_starts
            queued = do.Announce("Queued", f"The provider starts at most {limit} pods at a time")
            return Step(replace(state, announce_at=math.inf), [queued])
        case Failed(do.Resolve(), error):
            return _put_off(state, pod, now, _blocked(reason_for(error), error))
        case Done(do.Resolve(), resolved) if pod.provider.idempotent_start:
            starting = Starting(checkpoint, retry, resolved, now.monotonic + _SHOW_WAITING_AFTER)
            return step(starting, pod, None, now)
        case Done(do.Resolve(), resolved):
            return step(Recording(checkpoint.at(Stage.STARTING), retry, resolved), pod, None, now)
    return Step(state, [do.TakeSlot()])


def _recording(state: Recording, pod: Situation, event: Event, now: Now) -> Step:
    retry = replace(state.retry, recorded=True)
    match event:
        case Done(do.Record()):
            starting = Starting(state.checkpoint, retry, state.resolved, show_at=0)  # it is shown
            return step(starting, pod, None, now)
        case Failed(do.Record(), Conflict()):
            return _put_off(state, pod, now, retry.why)
        case Failed(do.Record()):  # it may have been stored all the same
            return _put_off(replace(state, retry=retry), pod, now, retry.why)
    return Step(state, [do.Record(retry.why or Waiting())])


def _starting(state: Starting, pod: Situation, event: Event, now: Now) -> Step:
    checkpoint = state.checkpoint
    match event:
        case Done(do.Start(), Gone() as gone):
            return step(Unconfirmed(checkpoint), pod, Reported(gone), now)
        case Done(do.Start(), report):
            given = state.resolved if pod.takes_updates else None
            return step(Active(checkpoint, given=given), pod, Reported(report), now)
        case Failed(do.Start(), PermanentError() as error):
            ended = Lost(exit_code=128, reason="StartError", message=explain(error))
            failure = PodFailure("ProviderRejected", explain(error))
            return step(Finished(checkpoint.at(Stage.NEW), ended, failure, ()), pod, None, now)
        case Failed(do.Start(), RetryLater() as error):
            why, delay = blocked_by(error)
            retry = replace(state.retry.later(now.monotonic, delay), why=why)
            if (wait := retry.at - now.monotonic) >= _QUICK_RETRY or pod.provider.idempotent_start:
                return _put_off(state, pod, now, why, delay)
            waited = wait * retry.failures
            if waited > _QUICK_RETRIES_FOR:  # each further try costs two writes
                return _put_off(state, pod, now, why, _QUICK_RETRIES_FOR)
            state = replace(state, retry=retry)
        case Failed(do.Start(), error) if pod.provider.idempotent_start:
            return _put_off(state, pod, now, _blocked("ProviderError", error))
        case Failed(do.Start(), error):
            return step(Unconfirmed(checkpoint, _blocked("ProviderError", error)), pod, None, now)

    show = [do.Publish(state.retry.why or Waiting())]
    if pod.busy:  # a start is never interrupted: its outcome would be unknown
        early = now.monotonic < state.show_at
        return Step(state, wake_at=state.show_at) if early else Step(state, show)
    if pod.must_end(now):
        return _abandon(state, pod, now)
    if now.monotonic < state.retry.at:
        return Step(state, show, state.retry.at)
    return Step(state, [do.Start(state.resolved)], state.show_at or math.inf)


def _put_off(
    state: Unstarted, pod: Situation, now: Now, why: Blocked | None, delay: float | None = None
) -> Step:
    """Nothing was created. Going back to Pending takes back the record, and frees the slot."""
    retry = replace(state.retry.later(now.monotonic, delay), why=why)
    taken = step(Pending(state.checkpoint.at(Stage.NEW), retry), pod, None, now)
    # A new reason changes the status, which makes an Event. A repeated one has to be announced.
    if why and why == state.retry.why and retry.at >= now.monotonic + _QUICK_RETRY:
        return _announcing(do.Announce(why.reason, why.message, warning=True), taken)
    return taken


def _abandon(state: Unstarted, pod: Situation, now: Now) -> Step:
    checkpoint = state.checkpoint.at(Stage.NEW)
    if pod.provider.idempotent_start:  # with no record of starts, any run may exist
        return _begin_stopping(checkpoint, None, pod, now)
    ended = Lost(message="it was never started")
    return step(Finished(checkpoint, ended, _overdue(pod, now), ()), pod, None, now)


def _unconfirmed(state: Unconfirmed, pod: Situation, event: Event, now: Now) -> Step:
    if isinstance(event, Reported) and event.report:
        state = _with_report(state, event.report, pod, now)
    if isinstance(state.report, Ended):
        return _ended(state.checkpoint, state.report, pod, now)
    if state.checkpoint.stage is Stage.STARTED:
        return step(Active(state.checkpoint, state.report), pod, None, now)
    if pod.must_end(now):
        return _begin_stopping(state.checkpoint, state.report, pod, now)
    return Step(state, _show(state.report) if pod.provider_ready else ())


def _active(state: Active, pod: Situation, event: Event, now: Now) -> Step:
    match event:
        case Reported(Gone() as gone):
            return _ended(state.checkpoint, lost(gone), pod, now)
        case Reported(report) if report and not isinstance(report, Gone):
            checkpoint = state.checkpoint.at(Stage.STARTED, report.handle)
            if isinstance(report, Ended):
                return _ended(checkpoint, report, pod, now)
            state = replace(state, checkpoint=checkpoint, report=report)
        case Done(do.Resolve(), resolved) if not pod.must_end(now):
            if pod.edited_since(state.given) or resolved != state.given:
                return Step(replace(state, given=None), [do.Update(resolved)])
        case Done(do.Update(resolved)):
            state = replace(state, given=resolved, retry=Retry())
        case Failed(do.Resolve() | do.Update()):
            state = replace(state, retry=state.retry.later(now.monotonic))

    if pod.must_end(now):
        return _begin_stopping(state.checkpoint, state.report, pod, now)
    if not (state.report and pod.provider_ready):
        return Step(state)
    show = do.Publish(state.report)
    if pod.busy or not pod.takes_updates:
        return Step(state, [show])
    update_at = max(state.retry.at, 0 if pod.edited_since(state.given) else pod.refresh_at)
    if now.monotonic < update_at:
        return Step(state, [show], update_at)
    return Step(state, [show, do.Resolve(starting=False)])


def _ended(checkpoint: Checkpoint, ended: Ended, pod: Situation, now: Now) -> Step:
    """The run has ended by itself. It is stopped all the same, so that nothing more is billed."""
    final_stop = () if isinstance(ended, Lost) else (do.Stop(0),)
    if (failure := failure_of(ended)) or not restarts_pod(pod.manifest["spec"], ended):
        return step(Finished(checkpoint, ended, failure, final_stop), pod, None, now)
    show = (do.Record(between_attempts(ended)),) if checkpoint.stage is Stage.STARTED else ()
    todo = (*show, *final_stop, *_remove_previous(checkpoint))
    return step(Restarting(checkpoint, ended, todo), pod, None, now)


def _restarting(state: Restarting, pod: Situation, event: Event, now: Now) -> Step:
    state = _with_result(state, event, now)
    if pod.must_end(now):
        final_stop = tuple(action for action in state.todo if isinstance(action, do.Stop))
        finished = Finished(state.checkpoint, state.report, _overdue(pod, now), final_stop)
        return step(finished, pod, None, now)
    if state.todo:
        return _next_todo(state, pod, now)
    successor = state.checkpoint.successor(state.report, now.wall.timestamp())
    return step(Pending(successor), pod, None, now)


def _begin_stopping(
    checkpoint: Checkpoint, report: Present | None, pod: Situation, now: Now
) -> Step:
    taken = step(Stopping(checkpoint, report, _overdue(pod, now)), pod, None, now)
    by_container = pod.runtime and pod.runtime.records_events
    if checkpoint.stage is Stage.STARTED and not (pod.terminal or by_container):
        return _announcing(do.Announce("Killing", "Stopping the pod"), taken)
    return taken


def _stopping(state: Stopping, pod: Situation, event: Event, now: Now) -> Step:
    just_stopped = False
    match event:
        case Done(do.Stop(grace), report):
            again = now.monotonic + stop_interval(pod.provider)
            if grace:
                again = min(again, state.kill_at) if pod.provider.repeats_stop else state.kill_at
            state = replace(state, killed=not grace, retry=Retry(at=again))
            state = _with_report(state, report, pod, now) if report else state
            just_stopped = True
        case Failed(do.Stop(grace)):
            retry = state.retry.later(now.monotonic)
            if grace:  # no back-off delays the kill
                retry = replace(retry, at=min(retry.at, state.kill_at))
            state = replace(state, retry=retry)
        case Reported(None) if state.killed:  # or a broken `observe` would keep the pod for ever
            state = replace(state, report=Ended(message="the provider did not say how it ended"))
        case Reported(report) if report:
            state = _with_report(state, report, pod, now)

    if isinstance(ended := state.report, Ended):
        final_stop = () if just_stopped or isinstance(ended, Lost) else (do.Stop(0),)
        finished = Finished(state.checkpoint, ended, state.failure or failure_of(ended), final_stop)
        return step(finished, pod, None, now)
    if (kill_at := now.monotonic + pod.grace) < state.kill_at:  # the grace period only shrinks
        state = replace(state, kill_at=kill_at, retry=Retry())
    elif pod.busy:
        return Step(state)
    if now.monotonic < state.retry.at:
        return Step(state, _show(state.report), state.retry.at)
    return Step(state, [do.Stop(max(0, round(state.kill_at - now.monotonic, 1)))])


def _finished(state: Finished, pod: Situation, event: Event, now: Now) -> Step:
    """The end is published first, because a back end may forget a run once it is stopped."""
    state, checkpoint = _with_result(state, event, now), state.checkpoint
    if pod.in_api and not pod.terminal:
        return Step(state, [do.Publish(state.report, state.failure)])
    if state.todo or not pod.deleted:
        return _next_todo(state, pod, now)
    may_exist = checkpoint.stage is not Stage.NEW or pod.provider.idempotent_start
    remove = (do.Remove(),) if may_exist else ()
    todo = (*_remove_previous(checkpoint), *remove, do.Delete())
    return step(Removing(checkpoint, todo), pod, None, now)


def _removing(state: Removing, pod: Situation, event: Event, now: Now) -> Step:
    return _next_todo(_with_result(state, event, now), pod, now)


def _with_report(state: _Watched, report: State, pod: Situation, now: Now) -> _Watched:
    """After a start with an unknown outcome, `Gone` is believed only once it has lasted."""
    if not isinstance(report, Gone):
        return replace(
            state, checkpoint=state.checkpoint.at(Stage.STARTED, report.handle), report=report
        )
    since = min(state.gone_since, now.monotonic)
    settling = pod.provider.settling_time if state.checkpoint.stage is Stage.STARTING else 0
    if now.monotonic < since + settling:
        return replace(state, gone_since=since)
    return replace(state, report=lost(report))


def _with_result(state: _Tidying, event: Event, now: Now) -> _Tidying:
    if not isinstance(event, Done | Failed) or event.action not in state.todo[:1]:
        return state
    if isinstance(event, Failed):
        return replace(state, retry=state.retry.later(now.monotonic))
    return replace(state, todo=state.todo[1:], retry=Retry())


def _next_todo(state: Restarting | Finished | Removing, pod: Situation, now: Now) -> Step:
    if now.monotonic < state.retry.at:
        return Step(state, wake_at=state.retry.at)
    return Step(state, () if pod.busy else state.todo[:1])


def _show(report: Present | None) -> list[Action]:
    return [do.Publish(report)] if report else []


def _remove_previous(checkpoint: Checkpoint) -> tuple[Action, ...]:
    return () if checkpoint.previous is None else (do.Remove(previous=True),)


def _overdue(pod: Situation, now: Now) -> PodFailure | None:
    return _DEADLINE if pod.time_left(now) <= 0 else None


def _blocked(reason: str, error: Exception) -> Blocked:
    return Blocked(reason=reason, message=as_text(explain(error)))


def _announcing(event: do.Announce, taken: Step) -> Step:
    return taken._replace(actions=[event, *taken.actions])


_STEPS: dict[type, Callable[[Any, Situation, Event, Now], Step]] = {
    Pending: _pending,
    Queued: _queued,
    Recording: _recording,
    Starting: _starting,
    Unconfirmed: _unconfirmed,
    Active: _active,
    Restarting: _restarting,
    Stopping: _stopping,
    Finished: _finished,
    Removing: _removing,
}
