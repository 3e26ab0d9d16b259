"""The life of a pod, from admission to deletion, as a pure function. It reads top to bottom.

    Pending ► Queued ► Recording ► Starting ► (Unconfirmed) ► Active ► Restarting ► Pending
    any of those ► (Stopping) ► Finished ► Removing

`state.py` defines each state; those in parentheses may be skipped. A *slot* is one of the
provider's `max_concurrent_starts`. To *record* a start is to store it in the pod's status first.
`settling.py` says when a run that is reported as `Gone` counts as lost.

Each state's function first takes in the news, and then asks for whatever it still needs. So a step
can be repeated without harm, and an action that was lost is asked for again. A function that moves
to another state ends with `_go`, which takes that state's first step at once.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from vknode.backend.answers import blocked_by
from vknode.backend.rules import events, stopping
from vknode.backend.rules.events import PodEvent
from vknode.backend.rules.restarts import backing_off, restarts_pod, start_error
from vknode.backend.rules.settling import lost
from vknode.contract.state import (
    Blocked,
    Ended,
    Gone,
    Held,
    Lost,
    PermanentError,
    Present,
    RetryLater,
    Waiting,
)
from vknode.errors import explain
from vknode.kube.errors import Conflict
from vknode.pods import actions as do
from vknode.pods.actions import Action, Done, Failed, News, Reported
from vknode.pods.checkpoint import Checkpoint, Stage, read_checkpoint
from vknode.pods.resolve.sources import reason_for
from vknode.pods.settling import doubt_after_start, with_bounded_doubt, with_report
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
from vknode.pods.status.pod import PREEMPTING, PodFailure, Rejection, between_attempts, failure_of
from vknode.podspec.values import as_text
from vknode.system.clock import Now

_SHOW_WAITING_AFTER = 1.5  # so that a quick start or stop needs no status write of its own
_QUICK_RETRY = 1  # a refused start that is tried again sooner keeps its record and its slot
_QUICK_RETRIES_FOR = 5  # but only for so long in all
_TAKE_BACK_RETRY = 0.2
_KILL = do.Stop(0)
_DEADLINE = PodFailure(
    "DeadlineExceeded", "the pod was active for longer than activeDeadlineSeconds"
)

_Tidying = TypeVar("_Tidying", Restarting, Finished, Removing)


class Step(NamedTuple):
    """This is the pod's new state, what to do now, and when to take a step again at the latest."""

    state: PodState
    actions: Sequence[Action] = ()
    """They are done in order. Only the last may have a result."""
    wake_at: float = math.inf


def adopt(checkpoint: Checkpoint) -> PodState:
    """Return where a pod begins, whether it is new or an earlier agent has worked on it."""
    if checkpoint.stage is Stage.NEW:
        return Pending(checkpoint)
    if checkpoint.stage is Stage.STARTED:
        return Active(checkpoint, doubt_until=math.inf)
    return Unconfirmed(checkpoint)


def step(state: PodState, situation: Situation, news: News, now: Now) -> Step:
    """Move a pod on as far as it can go without waiting for anything."""
    if isinstance(state, Pending | Queued):  # another agent may have started it meanwhile
        ours = state.checkpoint.at(Stage.STARTING) if state.retry.recorded else state.checkpoint
        stored = read_checkpoint(situation.manifest)
        if stored.is_ahead_of(ours):
            state = adopt(stored)
            news = None
    taken = _STEPS[type(state)](state, situation, news, now)
    deadline = now.monotonic + situation.time_left(now)
    if now.monotonic < deadline < taken.wake_at:
        return taken._replace(wake_at=deadline)
    return taken


def _go(state: PodState, situation: Situation, now: Now) -> Step:
    return step(state, situation, None, now)


def _pending(state: Pending, situation: Situation, news: News, now: Now) -> Step:
    checkpoint = state.checkpoint
    if situation.must_end(now):
        return _abandon(state, situation, now)
    if situation.draining:
        return _take_back(state, news, now)
    match news:
        case Done(do.Admit(), None):
            announce_at = now.monotonic + _SHOW_WAITING_AFTER
            return _go(Queued(checkpoint, state.retry, announce_at), situation, now)
        case Done(do.Admit(), Rejection() as rejection):
            return _go(Finished(checkpoint, Lost(), rejection, todo=()), situation, now)
        case Done(do.Admit(), refusal):
            return Step(state, [do.Publish(refusal)])
        case Failed(do.Admit()):
            state = replace(state, retry=state.retry.later(now.monotonic))

    never_started = checkpoint == Checkpoint()
    if situation.outage and never_started:
        return Step(state, _show(Held(reason="ProviderNotReady", message=situation.outage)))
    if not situation.provider_ready:
        return Step(state)
    back_off_left = checkpoint.not_before - now.wall.timestamp()
    if back_off_left > 0:
        waiting = backing_off(checkpoint.streak, "the pod's containers")
        return Step(state, _show(waiting), now.monotonic + back_off_left)
    if now.monotonic < state.retry.at:
        return Step(state, _show(state.retry.why), state.retry.at)
    return Step(state, [do.Admit()])


def _take_back(state: Pending, news: News, now: Now) -> Step:
    """Undo the record of a start that created nothing, so that the next agent begins afresh."""
    match news:
        case Done(do.Record()):
            return Step(replace(state, retry=replace(state.retry, recorded=False)))
        case Failed(do.Record()):
            return Step(state, wake_at=now.monotonic + _TAKE_BACK_RETRY)
    if not state.retry.recorded:
        return Step(state)
    return Step(state, [do.Record(state.retry.why or Waiting())])


def _queued(state: Queued, situation: Situation, news: News, now: Now) -> Step:
    checkpoint = state.checkpoint
    if situation.must_end(now) or situation.draining or not situation.provider_ready:
        return _go(Pending(checkpoint, state.retry), situation, now)
    match news:
        case Done(do.TakeSlot(), True):
            return Step(state, [do.Resolve(starting=True)])
        case Done(do.TakeSlot()) if now.monotonic < state.announce_at:
            return Step(state, wake_at=state.announce_at)
        case Done(do.TakeSlot()):
            limit = situation.capabilities.max_concurrent_starts
            queued = PodEvent("Queued", f"The provider starts at most {limit} pods at a time")
            return Step(replace(state, announce_at=math.inf), [do.Announce(queued)])
        case Failed(do.Resolve(), error):
            return _put_off(state, situation, now, _blocked(reason_for(error), error))
        case Done(do.Resolve(), pod) if situation.capabilities.idempotent_start:
            show_at = now.monotonic + _SHOW_WAITING_AFTER
            return _go(Starting(checkpoint, state.retry, pod, show_at), situation, now)
        case Done(do.Resolve(), pod):
            return _go(Recording(checkpoint.at(Stage.STARTING), state.retry, pod), situation, now)
    return Step(state, [do.TakeSlot()])


def _recording(state: Recording, situation: Situation, news: News, now: Now) -> Step:
    retry = replace(state.retry, recorded=True)
    match news:
        case Done(do.Record()):  # which has already written the Waiting status
            return _go(Starting(state.checkpoint, retry, state.resolved, show_at=0), situation, now)
        case Failed(do.Record(), Conflict()):
            return _put_off(state, situation, now, retry.why)
        case Failed(do.Record()):  # it may have been stored all the same
            return _put_off(replace(state, retry=retry), situation, now, retry.why)
    return Step(state, [do.Record(retry.why or Waiting())])


def _starting(state: Starting, situation: Situation, news: News, now: Now) -> Step:
    checkpoint = state.checkpoint
    is_idempotent = situation.capabilities.idempotent_start
    match news:
        case Done(do.Start(), Gone() as gone):
            return step(Unconfirmed(checkpoint), situation, Reported(gone), now)
        case Done(do.Start(), Ended() as ended):
            return _ended(checkpoint.at(Stage.STARTED, ended.handle), ended, situation, now)
        case Done(do.Start(), report):
            active = Active(
                checkpoint.at(Stage.STARTED, report.handle),
                report,
                given=state.resolved if situation.capabilities.takes_updates else None,
                doubt_until=doubt_after_start(situation, now),
            )
            return _go(active, situation, now)
        case Failed(do.Start(), PermanentError() as error):
            failure = PodFailure("ProviderRejected", explain(error))
            finished = Finished(checkpoint.at(Stage.NEW), start_error(Lost, error), failure, ())
            return _go(finished, situation, now)
        case Failed(do.Start(), RetryLater() as error):
            why, delay = blocked_by(error)
            retry = replace(state.retry.later(now.monotonic, delay), why=why)
            wait = retry.at - now.monotonic
            if wait >= _QUICK_RETRY or is_idempotent:
                return _put_off(state, situation, now, why, delay)
            if wait * retry.failures > _QUICK_RETRIES_FOR:  # each further try costs two writes
                return _put_off(state, situation, now, why, _QUICK_RETRIES_FOR)
            state = replace(state, retry=retry)
        case Failed(do.Start(), error) if is_idempotent:
            return _put_off(state, situation, now, _blocked("ProviderError", error))
        case Failed(do.Start(), error):
            return _go(Unconfirmed(checkpoint, _blocked("ProviderError", error)), situation, now)

    waiting = state.retry.why or Waiting()
    if situation.busy:  # a start is never interrupted: its outcome would be unknown
        if now.monotonic < state.show_at:
            return Step(state, wake_at=state.show_at)
        return Step(state, _show(waiting))
    if situation.must_end(now):
        return _abandon(state, situation, now)
    if situation.draining:
        return _go(Pending(checkpoint.at(Stage.NEW), state.retry), situation, now)
    if now.monotonic < state.retry.at:
        return Step(state, _show(waiting), state.retry.at)
    return Step(state, [do.Start(state.resolved)], state.show_at or math.inf)


def _put_off(
    state: Unstarted,
    situation: Situation,
    now: Now,
    why: Blocked | None,
    delay: float | None = None,
) -> Step:
    """Go back to Pending with nothing created, which takes back the record and frees the slot."""
    retry = replace(state.retry.later(now.monotonic, delay), why=why)
    taken = _go(Pending(state.checkpoint.at(Stage.NEW), retry), situation, now)
    # A new reason changes the status, which makes an Event. A repeated one has to be announced.
    if why and why == state.retry.why and retry.at >= now.monotonic + _QUICK_RETRY:
        return _announcing(PodEvent(why.reason, why.message, warning=True), taken)
    return taken


def _abandon(state: Unstarted, situation: Situation, now: Now) -> Step:
    """End a pod whose current attempt has not been started."""
    checkpoint = state.checkpoint.at(Stage.NEW)
    if situation.capabilities.idempotent_start:  # with no record of starts, any run may exist
        return _begin_stopping(checkpoint, None, situation, now)
    ended = Lost(message="it was never started")
    return _go(Finished(checkpoint, ended, _imposed_failure(situation, now), ()), situation, now)


def _unconfirmed(state: Unconfirmed, situation: Situation, news: News, now: Now) -> Step:
    if isinstance(news, Reported) and news.report:
        state = with_report(state, news.report, situation, now)
    if isinstance(state.report, Ended):
        return _ended(state.checkpoint, state.report, situation, now)
    if state.checkpoint.stage is Stage.STARTED:
        return _go(Active(state.checkpoint, state.report), situation, now)
    if situation.must_end(now):
        return _begin_stopping(state.checkpoint, state.report, situation, now)
    return Step(state, _show(state.report) if situation.provider_ready else ())


def _active(state: Active, situation: Situation, news: News, now: Now) -> Step:
    state = with_bounded_doubt(state, situation, now)
    match news:
        case Reported(Gone() as gone) if now.monotonic >= state.doubt_until:
            return _ended(state.checkpoint, lost(gone), situation, now)
        case Reported(report) if report and not isinstance(report, Gone):
            checkpoint = state.checkpoint.at(Stage.STARTED, report.handle)
            if isinstance(report, Ended):
                return _ended(checkpoint, report, situation, now)
            state = replace(state, checkpoint=checkpoint, report=report, doubt_until=0)
        case Done(do.Resolve(), pod) if not situation.must_end(now):
            if situation.edited_since(state.given) or pod != state.given:
                return Step(replace(state, given=None), [do.Update(pod)])
        case Done(do.Update(pod)):
            state = replace(state, given=pod, retry=Retry())
        case Failed(do.Resolve() | do.Update()):
            state = replace(state, retry=state.retry.later(now.monotonic))

    if situation.must_end(now):
        return _begin_stopping(state.checkpoint, state.report, situation, now, state.doubt_until)
    if not (state.report and situation.provider_ready):
        return Step(state)
    show = do.Publish(state.report)
    if situation.busy or not situation.capabilities.takes_updates:
        return Step(state, [show])
    update_at = state.retry.at
    if not situation.edited_since(state.given):
        update_at = max(update_at, situation.refresh_at)
    if now.monotonic < update_at:
        return Step(state, [show], update_at)
    return Step(state, [show, do.Resolve(starting=False)])


def _ended(checkpoint: Checkpoint, ended: Ended, situation: Situation, now: Now) -> Step:
    """Finish or restart a run that has ended or is lost. It is killed too, so that billing ends."""
    failure = failure_of(ended)
    if failure or not restarts_pod(situation.manifest["spec"], ended):
        return _go(Finished(checkpoint, ended, failure, (_KILL,)), situation, now)
    todo: list[Action] = [_KILL]
    if checkpoint.stage is Stage.STARTED:
        todo.insert(0, do.Record(between_attempts(ended)))
    if isinstance(ended, Lost):  # it has no log to keep
        todo.append(do.Remove())
    todo += _remove_previous(checkpoint)
    # A long run ends the back-off, even if the provider gives no times.
    began = ended.started_at or situation.running_since
    timed = replace(ended, started_at=began, finished_at=ended.finished_at or now.wall)
    return _go(Restarting(checkpoint, timed, tuple(todo)), situation, now)


def _restarting(state: Restarting, situation: Situation, news: News, now: Now) -> Step:
    state = _with_result(state, news, now)
    if situation.must_end(now):
        failure = _imposed_failure(situation, now)
        todo = (_KILL,) if _KILL in state.todo else ()
        return _go(Finished(state.checkpoint, state.report, failure, todo), situation, now)
    if state.todo:
        return _next_todo(state, situation, now)
    successor = state.checkpoint.successor(state.report, now.wall.timestamp())
    return _go(Pending(successor), situation, now)


def _begin_stopping(
    checkpoint: Checkpoint,
    report: Present | None,
    situation: Situation,
    now: Now,
    doubt_until: float = 0,
) -> Step:
    failure = _imposed_failure(situation, now)
    taken = _go(Stopping(checkpoint, report, failure, doubt_until=doubt_until), situation, now)
    has_run = checkpoint.stage is Stage.STARTED and not situation.terminal
    if has_run and not situation.capabilities.records_container_events:
        return _announcing(events.killing(), taken)
    return taken


def _stopping(state: Stopping, situation: Situation, news: News, now: Now) -> Step:
    match news:
        case Done(do.Stop(grace), report):
            at = stopping.next_stop_at(grace, state.kill_at, now.monotonic, situation.capabilities)
            state = replace(state, killed=not grace, retry=Retry(at=at))
            if report:
                state = with_report(state, report, situation, now)
        case Failed(do.Stop(grace)):
            retry = state.retry.later(now.monotonic)
            at = stopping.retry_stop_at(grace, state.kill_at, retry.at)
            state = replace(state, retry=replace(retry, at=at))
        case Reported(None) if state.killed:
            state = replace(state, report=stopping.UNEXPLAINED_END)
        case Reported(Gone() as gone):
            state = with_report(state, gone, situation, now)
        case Reported(report) if report:
            if state.gone_since < math.inf:  # it has only now turned up, and may have missed `stop`
                state = replace(state, gone_since=math.inf, retry=Retry())
            state = replace(with_report(state, report, situation, now), doubt_until=0)

    if isinstance(state.report, Ended):
        failure = state.failure or failure_of(state.report)
        has_just_stopped = isinstance(news, Done) and isinstance(news.action, do.Stop)
        todo = () if has_just_stopped else (_KILL,)
        return _go(Finished(state.checkpoint, state.report, failure, todo), situation, now)
    kill_at = now.monotonic + situation.grace
    if kill_at < state.kill_at:  # the grace period only shrinks
        state = replace(state, kill_at=kill_at, retry=Retry())
    elif situation.busy:  # the start may be unpublished, if the deletion came right after it
        return Step(state, _show(state.report))
    if now.monotonic < state.retry.at:
        return Step(state, _show(state.report), state.retry.at)
    stop = do.Stop(stopping.grace_left(state.kill_at, now.monotonic))
    return Step(state, [stop], now.monotonic + _SHOW_WAITING_AFTER)


def _finished(state: Finished, situation: Situation, news: News, now: Now) -> Step:
    """Publish the end first, because a back end may forget a run once it is stopped."""
    state = _with_result(state, news, now)
    if situation.in_api and not situation.terminal:
        return Step(state, [do.Publish(state.report, state.failure)])
    if state.todo or not situation.deleted:
        return _next_todo(state, situation, now)
    todo = _remove_previous(state.checkpoint)
    if state.checkpoint.stage is not Stage.NEW or situation.capabilities.idempotent_start:
        todo.append(do.Remove())
    return _go(Removing(state.checkpoint, (*todo, do.Delete())), situation, now)


def _removing(state: Removing, situation: Situation, news: News, now: Now) -> Step:
    return _next_todo(_with_result(state, news, now), situation, now)


def _with_result(state: _Tidying, news: News, now: Now) -> _Tidying:
    """Take in the result of the first action of a state's `todo`."""
    if not isinstance(news, Done | Failed) or news.action not in state.todo[:1]:
        return state
    if isinstance(news, Failed):
        return replace(state, retry=state.retry.later(now.monotonic))
    return replace(state, todo=state.todo[1:], retry=Retry())


def _next_todo(state: Restarting | Finished | Removing, situation: Situation, now: Now) -> Step:
    if now.monotonic < state.retry.at:
        return Step(state, wake_at=state.retry.at)
    return Step(state, () if situation.busy else state.todo[:1])


def _show(report: Present | None) -> list[Action]:
    return [do.Publish(report)] if report else []


def _remove_previous(checkpoint: Checkpoint) -> list[Action]:
    return [] if checkpoint.previous is None else [do.Remove(previous=True)]


def _imposed_failure(situation: Situation, now: Now) -> PodFailure | None:
    """Return why a pod that must end fails, whatever its containers' exit codes."""
    if situation.preempted:
        return PREEMPTING
    return _DEADLINE if situation.time_left(now) <= 0 else None


def _blocked(reason: str, error: Exception) -> Blocked:
    return Blocked(reason=reason, message=as_text(explain(error)))


def _announcing(event: PodEvent, taken: Step) -> Step:
    return taken._replace(actions=[do.Announce(event), *taken.actions])


_STEPS: dict[type, Callable[[Any, Situation, News, Now], Step]] = {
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
