"""One reconcile of one pod: from where it stands to the next step."""

import math
from collections.abc import Mapping
from datetime import datetime
from typing import Any

import anyio

from vknode import clock
from vknode.concurrency.controller import Outcome, Recheck, Result
from vknode.contract.restarts import wants_restart
from vknode.contract.state import Ended, Waiting
from vknode.errors import explain
from vknode.kube.errors import ApiError, Conflict, NotFound
from vknode.kube.objects import Object, is_terminal
from vknode.pods.checkpoint import Checkpoint, Stage
from vknode.pods.ending import end, release
from vknode.pods.entry import Attempt, PodEntry
from vknode.pods.resolve.sources import Unresolvable
from vknode.pods.starting import start
from vknode.pods.status.pod import PodFailure, succeeded
from vknode.pods.tools import Tools

_DEADLINE = PodFailure(
    "DeadlineExceeded", "the pod was active for longer than activeDeadlineSeconds"
)


async def reconcile(tools: Tools, pod: PodEntry) -> Outcome:
    try:
        outcome = await _step(tools, pod)
    except (NotFound, Conflict):
        return Result.NOT_SYNCED  # the watch is about to bring the news
    except Exception as error:
        reason = "FailedSync" if isinstance(error, ApiError | Unresolvable) else "ProviderError"
        tools.publisher.record_warning(pod, reason, explain(error))
        return Result.ERROR
    if pod.kill_at == math.inf and pod.manifest and (left := _time_left(pod.manifest)) < math.inf:
        return _earlier(outcome, left)
    return outcome


async def _step(tools: Tools, pod: PodEntry) -> Outcome:
    if not (manifest := pod.manifest) or not pod.in_api:
        return await end(tools, pod, grace=0)
    if not pod.written and pod.record.stage is Stage.NEW:
        pod.record = Checkpoint.of(manifest)
    if _time_left(manifest) <= 0 and pod.kill_at == math.inf and not _is_over(pod):
        pod.verdict = _DEADLINE
    if pod.leaving or pod.verdict or is_terminal(manifest):
        return await end(tools, pod, _grace(manifest))

    health = tools.provider.health.value
    if not health.healthy or not tools.observer.adopted.value:  # every pod is woken when that ends
        if health.healthy is False and pod.record == Checkpoint():
            why = Waiting(reason="ProviderNotReady", message=health.cause)
            await tools.publisher.publish(pod, why)
        return Result.DONE

    if pod.record.stage is Stage.NEW and (outcome := await start(tools, pod)):
        return outcome
    if _is_over(pod) or pod.leaving:
        return await end(tools, pod, _grace(pod.manifest or manifest))
    if isinstance(state := pod.attempt.state, Ended):
        return await _restart(tools, pod, state)
    if not state or pod.record.stage is Stage.STARTING:
        tools.observer.look_soon(pod)
    if state:
        await tools.publisher.publish(pod, state)
    if state and pod.record.stage is Stage.STARTED and tools.provider.takes_updates:
        return await _update(tools, pod)
    return Result.DONE


def _is_over(pod: PodEntry) -> bool:
    """Whether the run has ended and no other will follow."""
    if not (isinstance(state := pod.attempt.state, Ended) and pod.manifest):
        return False
    if state.preempted:
        pod.verdict = PodFailure("Preempted", state.message or "the provider took the pod away")
    policy = pod.manifest["spec"]["restartPolicy"]
    return bool(pod.verdict) or not wants_restart(policy, succeeded=succeeded(pod.manifest, state))


async def _restart(tools: Tools, pod: PodEntry, ended: Ended) -> Outcome:
    """Show how the run ended, clear up, and move on to the next attempt."""
    if pod.record.stage is Stage.STARTED:
        containers = {
            name: Waiting(previous=each)
            for name, each in ended.containers.items()
            if isinstance(each, Ended)
        }
        await tools.publisher.publish(pod, Waiting(previous=ended, containers=containers))
    await release(tools, pod)
    if previous := pod.previous_run:
        async with tools.controller.release_worker():
            await tools.provider.remove(previous)
    now, vanished = clock.now().timestamp(), pod.attempt.vanished
    pod.record = pod.record.successor(ended, now, vanished=vanished)
    pod.attempt, pod.written = Attempt(), True
    pod.needs.refresh()
    return Recheck(0)


async def _update(tools: Tools, pod: PodEntry) -> Outcome:
    assert pod.manifest
    given = pod.attempt.pod
    edited = not given or _intent(given.manifest) != _intent(pod.manifest)
    if edited or anyio.current_time() >= pod.needs.due:
        if not (node := tools.find_node(pod.node)):
            return Result.NOT_SYNCED
        resolved = await tools.resolver.resolve(pod.manifest, node, pod.needs)
        if edited or resolved != given:
            pod.attempt.pod = None  # until it has arrived
            async with tools.controller.release_worker():
                await tools.provider.update(pod.run, resolved)
            pod.attempt.pod = resolved
    return _earlier(Result.DONE, pod.needs.due - anyio.current_time())


def _intent(manifest: Mapping[str, Any]) -> tuple[object, ...]:
    metadata = manifest["metadata"]
    return manifest["spec"], metadata.get("labels"), metadata.get("annotations")


def _grace(manifest: Object) -> float:
    default = manifest["spec"].get("terminationGracePeriodSeconds", 30)
    return float(manifest["metadata"].get("deletionGracePeriodSeconds", default))


def _time_left(manifest: Object) -> float:
    """Until `activeDeadlineSeconds` is reached."""
    limit = manifest["spec"].get("activeDeadlineSeconds")
    started = manifest["status"].get("startTime")
    if not (limit and started) or is_terminal(manifest):
        return math.inf
    return float(limit) - (clock.now() - datetime.fromisoformat(started)).total_seconds()


def _earlier(outcome: Outcome, delay: float) -> Outcome:
    sooner = outcome is Result.DONE or (isinstance(outcome, Recheck) and delay < outcome.after)
    return Recheck(delay) if sooner and delay < math.inf else outcome
