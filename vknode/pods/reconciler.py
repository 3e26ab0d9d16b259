"""One turn of one pod: take a step of `lifecycle.py`, perform its actions, and take the next.

The reconciler is the only writer of a pod's state. An action with a result is awaited, and the
result is the news for the next step. A call of the runner is the exception: it may take minutes, so
it runs in the background, and wakes the pod when it is answered. With no news, the turn ends.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import anyio
import structlog
from anyio.abc import TaskGroup

from vknode.backend.hosted import HostedProvider, measured
from vknode.backend.poller import Poller
from vknode.backend.runner import PodRunner
from vknode.concurrency.controller import Outcome, Recheck, Result
from vknode.concurrency.slots import Slots
from vknode.contract.pod import Pod
from vknode.contract.state import FAILED_MOUNT, Held, RetryLater, State
from vknode.errors import explain
from vknode.kube.errors import ApiError, Conflict, NotFound
from vknode.kube.objects import Object, is_terminal
from vknode.pods import actions as do
from vknode.pods import lifecycle
from vknode.pods.actions import Done, Failed, News
from vknode.pods.checkpoint import Stage, read_checkpoint
from vknode.pods.entry import PodEntry
from vknode.pods.gate import Gate
from vknode.pods.outages import WITHOUT_PERMISSION, EvictionGuard
from vknode.pods.resize import Allocator
from vknode.pods.resolve.resolver import Resolver
from vknode.pods.resolve.sources import Unresolvable
from vknode.pods.situation import Situation
from vknode.pods.state import (
    Active,
    Finished,
    Pending,
    PodState,
    Queued,
    Recording,
    Starting,
    Stopping,
    Unconfirmed,
)
from vknode.pods.status.events import PodEvents
from vknode.pods.status.publisher import Publisher
from vknode.pods.table import PodTable
from vknode.podspec.resources import without_resize
from vknode.system import clock
from vknode.telemetry import traces

log = structlog.get_logger()

_TIMER_SLACK = 0.001  # a timer may fire a little early
_OVERDUE_RECHECK = 0.25


@dataclass(kw_only=True)
class Reconciler:
    """Moves pods on, with the parts that their actions need."""

    provider: HostedProvider
    runner: PodRunner
    poller: Poller
    table: PodTable
    gate: Gate
    allocator: Allocator
    resolver: Resolver
    publisher: Publisher
    events: PodEvents
    slots: Slots
    find_node: Callable[[str], Object]
    guard: EvictionGuard | None
    """This is set if the provider survives outages."""

    async def reconcile(self, entry: PodEntry, calls: TaskGroup) -> Outcome:
        """Take the pod's turn. Calls of the runner go on in the task group `calls`."""
        wake_at = math.inf
        has_failed = False
        try:
            has_failed = not await self._protect_from_eviction(entry)
            news: News = None
            has_stepped = False
            while not entry.released:
                if self.table.is_overdue(entry.node):  # dropped news only repeats an action
                    return Recheck(_OVERDUE_RECHECK)
                news = news or entry.take_news()
                if has_stepped and not news:
                    break
                step = lifecycle.step(entry.state, self._situation(entry), news, clock.read())
                has_stepped = True
                wake_at = step.wake_at
                self.enter(entry, step.state)
                news = None
                for action in step.actions:
                    news = await self._perform(entry, action, calls)
                    if entry.released:
                        return Result.DONE
        except Exception as error:
            self._warn(entry, error)
            has_failed = True
        if wake_at < math.inf:
            return Recheck(wake_at - anyio.current_time() + _TIMER_SLACK, has_failed)
        return Result.ERROR if has_failed else Result.DONE

    def enter(self, entry: PodEntry, state: PodState) -> None:
        """Set the pod's state, and with it what the pod has: a start slot, room and polling."""
        old_key = entry.key
        entry.state = state
        if not isinstance(state, Queued | Recording | Starting):
            self.slots.release(entry.uid)
        self.gate.account_for(entry)

        may_free_room = isinstance(state, Finished)
        may_exist = isinstance(state, Starting | Unconfirmed | Active | Stopping)
        if old_key != entry.key or not may_exist:
            self.poller.forget(old_key, entry)
            entry.reported = None
        if isinstance(state, Active):  # after an edit, the runner may then await news
            self.runner.keep_running(entry.run)
        if self.provider.client.capabilities_for(entry.manifest).resizes or may_free_room:
            self.allocator.consider(entry)
        if may_exist:
            self.poller.follow(entry.key, entry, closely=_awaits_news(state))

    def release(self, entry: PodEntry) -> None:
        """Take from the pod what `enter` has given it, and leave its run as it is."""
        entry.released = True
        if entry.call:
            entry.call.cancel()
        self.slots.release(entry.uid)
        self.allocator.forget(entry)
        self.poller.forget(entry.key, entry)
        self.runner.release(entry.key)

    def is_starting(self, entry: PodEntry) -> bool:
        """Say whether a call of `start` is under way, for the pod or for one of its containers."""
        if isinstance(entry.state, Starting) and entry.call and not entry.result:
            return True
        return self.runner.is_starting(entry.key)

    def is_at_rest(self, entry: PodEntry) -> bool:
        """Say whether a new agent would learn all that this one knows about the pod's start."""
        match entry.state:
            case Recording() | Starting():
                return False
            case Pending(retry=retry) | Queued(retry=retry):
                return not retry.recorded
            case Active() | Finished() if entry.in_api and not is_terminal(entry.manifest):
                is_unpublished = read_checkpoint(entry.manifest).stage is Stage.STARTING
                if is_unpublished or isinstance(entry.state, Finished):
                    return False
        return not self.is_starting(entry)

    def _situation(self, entry: PodEntry) -> Situation:
        health = self.provider.health.value
        return Situation(
            manifest=entry.manifest,
            in_api=entry.in_api,
            capabilities=self.provider.client.capabilities_for(entry.manifest),
            provider_ready=bool(health.healthy) and self.poller.has_polled.value,
            outage=health.cause if health.healthy is False else "",
            draining=self.table.draining,
            preempted=entry.preempted,
            busy=entry.call is not None,
            refresh_at=entry.needs.refresh_at,
        )

    async def _protect_from_eviction(self, entry: PodEntry) -> bool:
        """Let the pod outlast outages. A failure returns False, and holds up nothing else."""
        if not (self.guard and entry.in_api) or self.table.is_overdue(entry.node):
            return True
        try:
            await self.guard.protect(entry.manifest)
        except NotFound:
            pass
        except ApiError as error:
            message = f"the pod's tolerations cannot be changed, so {WITHOUT_PERMISSION}: {error}"
            self.events.warn_once(entry, "Evictable", message)
            return False
        return True

    async def _perform(self, entry: PodEntry, action: do.Action, calls: TaskGroup) -> News:
        """Perform an action, and return its result if it has one at once."""
        match action:
            case do.Announce(event):
                self.events.record(entry, event)
            case do.Publish(Held() as report) if self.gate.is_stray_daemon(entry):
                await self.publisher.decline(entry, report)
            case do.Publish(report, failure):
                await self.publisher.publish(entry, report, failure)
            case do.Start() | do.Update() | do.Stop() | do.Remove():
                if entry.call:
                    entry.call.cancel()
                entry.call = anyio.CancelScope()
                entry.result = None
                calls.start_soon(self._call_in_background, entry, action, entry.call)
            case _:
                try:
                    return Done(action, await self._result_of(entry, action))
                except Exception as error:
                    shows_in_status = action == do.Resolve(starting=True) and _is_expected(error)
                    if not shows_in_status:
                        self._warn(entry, error)
                    return Failed(action, error)
        return None

    async def _result_of(self, entry: PodEntry, action: do.Action) -> object:
        match action:
            case do.Admit():
                with traces.span("admit"):
                    return await self.gate.admit(entry)
            case do.TakeSlot():
                return self.slots.take(entry.uid, entry.wake)
            case do.Resolve(starting):
                return await self._resolve(entry, starting=starting)
            case do.Record(report):
                if isinstance(entry.state, Recording):
                    with suppress(Exception):  # then `start` fails too, and says why in the status
                        await self.runner.prepare(entry.run)
                await self.publisher.record(entry, report)
            case do.Delete():
                was_never_started = entry.state.checkpoint.stage is Stage.NEW
                if was_never_started and self.provider.health.value.healthy:
                    with suppress(Exception):  # then the sweep for orphans removes what is left
                        await self.runner.undo_prepare(entry.run)
                await self.publisher.delete(entry)
        return None

    async def _resolve(self, entry: PodEntry, *, starting: bool) -> Pod:
        node = self.find_node(entry.node)
        manifest = without_resize(entry.manifest) if starting else entry.manifest
        return await self.resolver.for_pod(manifest, node, entry.needs, starting=starting)

    async def _call_in_background(
        self, entry: PodEntry, call: do.Call, scope: anyio.CancelScope
    ) -> None:
        with scope:
            result: Done | Failed
            try:
                result = Done(call, await self._call(entry, call))
            except Exception as error:
                if not isinstance(call, do.Start):  # whose error shows in the pod's status
                    is_about_volumes = (
                        isinstance(error, RetryLater) and error.reason == FAILED_MOUNT
                    )
                    reason = FAILED_MOUNT if is_about_volumes else "ProviderError"
                    self.events.warn_once(entry, reason, explain(error))
                result = Failed(call, error)
            if entry.call is scope:
                entry.answered(result)

    async def _call(self, entry: PodEntry, call: do.Call) -> State | None:
        match call:
            case do.Start(pod):
                with measured("start"):
                    return await self.runner.start(entry.run, pod)
            case do.Stop(grace):
                with measured("stop"):
                    return await self.runner.stop(entry.run, grace)
            case do.Update(pod):
                with measured("update"):
                    await self.runner.update(entry.run, pod)
            case do.Remove(previous):
                run = entry.previous_run if previous else None
                with measured("remove"):
                    await self.runner.remove(run or entry.run)
        return None

    def _warn(self, entry: PodEntry, error: Exception) -> None:
        if not _is_expected(error):
            log.error("task.crashed", task="reconcile", key=entry.key, exc_info=error)
            self.events.warn_once(entry, "InternalError", f"a bug in vknode: {explain(error)}")
        elif not isinstance(error, Conflict | NotFound):  # for those, the watch brings the news
            self.events.warn_once(entry, "FailedSync", explain(error))


def _awaits_news(state: PodState) -> bool:
    """Say whether the existence or the end of a run that may exist is awaited."""
    if isinstance(state, Active):
        return not state.report or bool(state.doubt_until)
    return not isinstance(state, Starting)


def _is_expected(error: Exception) -> bool:
    return isinstance(error, ApiError | Unresolvable)
