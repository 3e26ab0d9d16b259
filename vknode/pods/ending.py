"""Ending a pod: stop its run, publish how it ended, and only then let the pod go."""

import math

import anyio

from vknode.concurrency.controller import Outcome, Recheck, Result
from vknode.contract.state import Ended, Gone
from vknode.kube.objects import is_terminal
from vknode.pods.checkpoint import Stage
from vknode.pods.entry import PodEntry
from vknode.pods.tools import Tools

_STOP_INTERVAL = 5


async def end(tools: Tools, pod: PodEntry, grace: float) -> Outcome:
    attempt = pod.attempt
    if (kill_at := anyio.current_time() + grace) < pod.kill_at:
        over = pod.ended or is_terminal(pod.manifest or {})
        if pod.kill_at == math.inf and pod.record.stage is Stage.STARTED and not over:
            tools.publisher.event(pod, "Killing", "Stopping the pod")
        pod.kill_at, attempt.stop_again_at = kill_at, 0

    untouched = pod.record.stage is Stage.NEW and not tools.provider.declared.idempotent_start
    if untouched:
        tools.saw(pod, Gone(message="it was never started"))
    if not pod.ended and anyio.current_time() >= attempt.stop_again_at:
        await _ask_to_stop(tools, pod)
    if attempt.state:
        await tools.publisher.publish(pod, attempt.state)
    if not pod.ended:
        tools.observer.look_soon(pod)
        return Recheck(attempt.stop_again_at - anyio.current_time())

    await release(tools, pod)
    if pod.leaving and not pod.removed:
        async with tools.controller.release_worker():
            for run in filter(None, (pod.previous_run, None if untouched else pod.run)):
                await tools.provider.remove(run)
        if pod.in_api:
            await tools.publisher.delete(pod)
        pod.removed = True
    return Result.DONE


async def release(tools: Tools, pod: PodEntry) -> None:
    """Stop a run that has ended, so that the back end holds, and bills, nothing more for it."""
    if not pod.attempt.stopped:
        async with tools.controller.release_worker():
            await tools.provider.stop(pod.run, 0)
        pod.attempt.stopped = True


async def _ask_to_stop(tools: Tools, pod: PodEntry) -> None:
    grace = max(0, round(pod.kill_at - anyio.current_time(), 1))
    async with tools.controller.release_worker():
        with anyio.CancelScope() as scope:
            pod.attempt.stopping = scope if grace else None
            state = await tools.provider.stop(pod.run, grace)
    if scope.cancelled_caught:
        return
    again = anyio.current_time() + _STOP_INTERVAL
    pod.attempt.stop_again_at = min(again, pod.kill_at) if grace else again
    if state:
        tools.saw(pod, state)
        pod.attempt.stopped |= isinstance(state, Ended)
