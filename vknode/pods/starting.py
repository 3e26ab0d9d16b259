"""Starting a pod's current run: record, then start, so that no crash can make it run twice."""

from contextlib import suppress
from dataclasses import replace

import anyio

from vknode import clock
from vknode.concurrency.controller import Outcome, Recheck, Result
from vknode.contract.pod import Pod
from vknode.contract.restarts import restart_delay
from vknode.contract.state import Ended, PermanentError, RetryLater, State, Waiting
from vknode.errors import explain, ungrouped
from vknode.kube.errors import ApiError
from vknode.kube.objects import is_terminal
from vknode.pods.admission import refusal
from vknode.pods.checkpoint import Stage
from vknode.pods.entry import PodEntry
from vknode.pods.resolve.sources import Unresolvable
from vknode.pods.status.pod import PodFailure
from vknode.pods.tools import Tools

_PATIENCE = 1.5  # before a pod shows that it is waiting


async def start(tools: Tools, pod: PodEntry) -> Outcome | None:
    """None once the run has been started, perhaps, or has failed for good."""
    assert pod.manifest
    provider, attempt = tools.provider, pod.attempt
    if (wait := pod.record.not_before - clock.now().timestamp()) > 0:
        message = f"back-off {restart_delay(pod.record.streak)}s restarting the pod's containers"
        await tools.publisher.publish(pod, Waiting(reason="CrashLoopBackOff", message=message))
        return Recheck(wait)
    if (wait := attempt.retry_at - anyio.current_time()) > 0:
        if attempt.state:
            await tools.publisher.publish(pod, attempt.state)
        return Recheck(wait)
    if not (node := tools.find_node(pod.node)):
        return Result.NOT_SYNCED
    taints = tools.options.taint_keys
    if why := refusal(pod.manifest, node, taints, provider.declared, provider.spec.name):
        await tools.publisher.publish(pod, why)
        return Result.DONE

    try:
        resolved = await tools.resolver.resolve(pod.manifest, node, pod.needs)
    except (Unresolvable, ApiError) as error:
        pod.needs.refresh()
        why = Waiting(reason="CreateContainerConfigError", message=str(error))
        # A node may read a pod's Secrets only a moment after the pod is bound to it.
        early = isinstance(error, ApiError) and anyio.current_time() < pod.needs.born + _PATIENCE
        return await _hold(tools, pod, None if early else why)
    attempt.launching = True
    try:
        return await _launch(tools, pod, resolved)
    finally:
        attempt.launching = False


async def _launch(tools: Tools, pod: PodEntry, resolved: Pod) -> Outcome | None:
    fresh, repeatable = pod.record, tools.provider.declared.idempotent_start
    if not repeatable:
        pod.record = replace(fresh, stage=Stage.STARTING)
        try:
            await tools.publisher.publish(pod, Waiting(), exclusive=True)
        except ApiError:
            pod.record = fresh
            raise
    if pod.leaving or is_terminal(pod.manifest or {}):  # since this reconcile began
        pod.record = fresh
        return Recheck(0)
    try:
        state = await _call_start(tools, pod, resolved)
    except RetryLater as error:
        pod.record = fresh
        why = Waiting(reason=error.reason, message=explain(error))
        return await _hold(tools, pod, why, error.after)
    except PermanentError as error:
        pod.record, pod.verdict = fresh, PodFailure("ProviderRejected", explain(error))
        pod.attempt.state = Ended(exit_code=128, reason="StartError", message=explain(error))
        pod.attempt.stopped = True
    except Exception as error:
        why = Waiting(reason="ProviderError", message=explain(error))
        if repeatable:
            return await _hold(tools, pod, why)
        pod.attempt.state = why
    else:
        tools.saw(pod, state)
        pod.attempt.pod = resolved if tools.provider.takes_updates else None
    return None


async def _call_start(tools: Tools, pod: PodEntry, resolved: Pod) -> State:
    async def show_if_slow() -> None:
        await anyio.sleep(_PATIENCE)
        with suppress(ApiError):
            await tools.publisher.publish(pod, pod.attempt.state or Waiting())

    with ungrouped():
        async with tools.controller.release_worker(), anyio.create_task_group() as tasks:
            tasks.start_soon(show_if_slow)
            state = await tools.provider.start(pod.run, resolved)
            tasks.cancel_scope.cancel()
    return state


async def _hold(
    tools: Tools, pod: PodEntry, why: Waiting | None, delay: float | None = None
) -> Outcome:
    """Try again later. Our own write wakes the pod, so the time is kept with it."""
    delay = pod.attempt.backoff.delay() if delay is None else max(delay, 0.1)
    pod.attempt.retry_at, pod.attempt.state = anyio.current_time() + delay, why
    if why:
        await tools.publisher.publish(pod, why)
    return Recheck(delay)
