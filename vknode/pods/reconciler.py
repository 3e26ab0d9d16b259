"""The only writer of a pod's state. It takes the lifecycle's steps, and performs their actions.

One turn at a time runs for a pod. Requests to the API server are made within the turn. A call of
the provider runs in the background, so that a slow one holds no worker; it leaves its result in the
pod's entry, as the poller leaves its reports, and queues the pod for another turn.
"""

import math
from collections.abc import Awaitable, Callable, Collection, Iterable
from dataclasses import dataclass

import anyio
import structlog
from anyio.abc import TaskGroup

from vknode import clock
from vknode.concurrency.controller import Outcome, Recheck, Result
from vknode.concurrency.slots import Slots
from vknode.contract.edits import without_resize
from vknode.contract.state import FAILED_MOUNT, Blocked, RetryLater, State
from vknode.errors import explain
from vknode.kube.errors import ApiError, Conflict, NotFound
from vknode.kube.objects import Object, is_terminal, phase_of
from vknode.pods import actions as do
from vknode.pods import admission, lifecycle
from vknode.pods.actions import Done, Event, Failed, Reported
from vknode.pods.checkpoint import Checkpoint
from vknode.pods.entry import PodEntry
from vknode.pods.fit import Footprint
from vknode.pods.poller import Poller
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
    Removing,
    Starting,
    Stopping,
    Unconfirmed,
)
from vknode.pods.status.pod import Rejection
from vknode.pods.status.publisher import Publisher
from vknode.provider_client import ProviderClient
from vknode.telemetry import traces

log = structlog.get_logger()

_TIMER_SLACK = 0.001  # a timer may fire a little early


@dataclass(kw_only=True)
class Reconciler:
    provider: ProviderClient
    poller: Poller
    publisher: Publisher
    resolver: Resolver
    slots: Slots
    find_node: Callable[[str], Object]
    read_node: Callable[[str], Awaitable[Object]]
    pods_on: Callable[[str], Iterable[PodEntry]]
    taint_keys: Collection[str]

    async def reconcile(self, pod: PodEntry, calls: TaskGroup) -> Outcome:
        wake_at, failed, event = math.inf, False, self._take_news(pod)
        try:
            while True:
                step = lifecycle.step(pod.state, self._situation(pod), event, clock.read())
                wake_at = step.wake_at
                self.enter(pod, step.state)
                event = None
                for action in step.actions:
                    event = await self._perform(pod, action, calls)
                    if pod.released:
                        return Result.DONE
                if not (event := event or self._take_news(pod)):
                    break
        except Exception as error:
            self._warn(pod, error)
            failed = True
        if wake_at < math.inf:
            return Recheck(wake_at - anyio.current_time() + _TIMER_SLACK, failed)
        return Result.ERROR if failed else Result.DONE

    def enter(self, pod: PodEntry, state: PodState) -> None:
        """Set the state, and with it what the pod has: a start slot, polling, its containers."""
        before, pod.state = pod.key, state
        if not isinstance(state, Queued | Recording | Starting):
            self.slots.release(pod.uid)
        if isinstance(state, Finished | Removing) or is_terminal(pod.manifest):
            pod.footprint = None
        elif self.provider.declared.enforces_capacity and _is_admitted(pod):
            pod.footprint = pod.footprint or Footprint.of(pod.manifest)
        may_exist = isinstance(state, Starting | Unconfirmed | Active | Stopping)
        if before != pod.key or not may_exist:
            self.poller.forget(before, pod)
        if not may_exist:
            return
        awaited = not isinstance(state, Starting) and not (
            isinstance(state, Active) and state.report
        )
        if worker := self.provider.worker(pod.key):
            if isinstance(state, Active):
                worker.run_containers(pod.run)
            awaited |= worker.awaits_news
        self.poller.follow(pod.key, pod, closely=awaited)

    def release(self, pod: PodEntry) -> None:
        """Take from the pod what `enter` has given it, and leave its run as it is."""
        pod.released = True
        if pod.call:
            pod.call.cancel()
        self.slots.release(pod.uid)
        self.poller.forget(pod.key, pod)
        self.provider.release(pod.key)

    def _take_news(self, pod: PodEntry) -> Event:
        if result := pod.result:
            pod.result = pod.call = None
            return result
        news, pod.news, state = pod.news, None, pod.state
        # A pod worker knows more than the poller does: it also hears from probes and timers.
        listening = isinstance(state, Active) or (isinstance(state, Stopping) and not pod.call)
        if listening and (worker := self.provider.worker(pod.key)):
            report = worker.report()
            return Reported(report) if report != getattr(state, "report", None) else None
        return news

    def _situation(self, pod: PodEntry) -> Situation:
        health = self.provider.health.value
        return Situation(
            manifest=pod.manifest,
            in_api=pod.in_api,
            provider=self.provider.declared,
            runtime=self.provider.runtime,
            takes_updates=self.provider.takes_updates,
            provider_ready=bool(health.healthy) and self.poller.has_polled.value,
            outage=health.cause if health.healthy is False else "",
            busy=pod.call is not None,
            refresh_at=pod.needs.refresh_at,
        )

    async def _perform(self, pod: PodEntry, action: do.Action, calls: TaskGroup) -> Event:
        match action:
            case do.Announce(reason, message, warning):
                self.publisher.event(pod, reason, message, warning=warning)
            case do.Publish(report, failure):
                await self.publisher.publish(pod, report, failure)
            case do.Start() | do.Update() | do.Stop() | do.Remove():
                if pod.call:
                    pod.call.cancel()
                pod.call, pod.result = anyio.CancelScope(), None
                calls.start_soon(self._call_in_background, pod, action, pod.call)
            case _:
                try:
                    return Done(action, await self._ask(pod, action))
                except Exception as error:
                    if action != do.Resolve(starting=True) or not _is_expected(error):
                        self._warn(pod, error)  # else the pod's status shows it
                    return Failed(action, error)
        return None

    async def _ask(self, pod: PodEntry, action: do.Action) -> object:
        match action:
            case do.Admit():
                with traces.span("admit"):
                    return await self._admit(pod)
            case do.TakeSlot():
                return self.slots.take(pod.uid)
            case do.Resolve(starting):
                node = self.find_node(pod.node)
                manifest = without_resize(pod.manifest) if starting else pod.manifest
                with traces.span("resolve"):
                    return await self.resolver.for_pod(manifest, node, pod.needs, starting=starting)
            case do.Record(report):
                await self.publisher.record(pod, report)
            case do.Delete():
                await self.publisher.delete(pod)
        return None

    async def _admit(self, pod: PodEntry) -> Blocked | Rejection | None:
        """Nothing may be awaited between a pod's admission and its taking room on the node."""

        def refusal_on(node: Object) -> Blocked | Rejection | None:
            others = None
            if self.provider.declared.enforces_capacity and not pod.footprint:
                others = [other.footprint for other in self.pods_on(pod.node) if other.footprint]
            return admission.refusal(pod.manifest, node, self.taint_keys, self.provider, others)

        if isinstance(refusal := refusal_on(self.find_node(pod.node)), Rejection):
            # This is final, and the scheduler may have seen a later Node than our watch has.
            refusal = refusal_on(await self.read_node(pod.node))
        for warning in () if refusal else admission.ignored(pod.manifest, self.provider):
            self.publisher.record_warning(pod, *warning)
        return refusal

    async def _call_in_background(
        self, pod: PodEntry, call: do.Call, scope: anyio.CancelScope
    ) -> None:
        with scope:
            try:
                result: Done | Failed = Done(call, await self._call(pod, call))
            except Exception as error:
                if not isinstance(call, do.Start):  # else the pod's status shows it
                    failed_mount = isinstance(error, RetryLater) and error.reason == FAILED_MOUNT
                    reason = FAILED_MOUNT if failed_mount else "ProviderError"
                    self.publisher.record_warning(pod, reason, explain(error))
                result = Failed(call, error)
            if pod.call is scope:
                pod.result = result
                pod.wake(pod.uid)

    async def _call(self, pod: PodEntry, call: do.Call) -> State | None:
        match call:
            case do.Start(resolved):
                return await self.provider.start(pod.run, resolved)
            case do.Stop(grace):
                return await self.provider.stop(pod.run, grace)
            case do.Update(resolved):
                await self.provider.update(pod.run, resolved)
            case do.Remove(previous):
                await self.provider.remove((previous and pod.previous_run) or pod.run)
        return None

    def _warn(self, pod: PodEntry, error: Exception) -> None:
        if not _is_expected(error):
            log.error("task.crashed", task="reconcile", key=pod.key, exc_info=error)
            self.publisher.record_warning(
                pod, "InternalError", f"a bug in vknode: {explain(error)}"
            )
        elif not isinstance(error, Conflict | NotFound):  # for those, the watch brings the news
            self.publisher.record_warning(pod, "FailedSync", explain(error))


def _is_admitted(pod: PodEntry) -> bool:
    """By this agent or an earlier one. With `idempotent_start`, only the status may show it."""
    if not isinstance(pod.state, Pending) or pod.state.checkpoint != Checkpoint():
        return True
    return phase_of(pod.manifest) == "Running"


def _is_expected(error: Exception) -> bool:
    return isinstance(error, ApiError | Unresolvable)
