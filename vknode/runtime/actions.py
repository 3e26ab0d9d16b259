"""Starting and stopping one container. Each is a task, which records what happens in its slot."""

import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

import anyio

from vknode.concurrency.broadcast import Changes
from vknode.concurrency.calls import Calls
from vknode.contract.access import LogOptions
from vknode.contract.pod import Pod
from vknode.contract.provider import overrides
from vknode.contract.restarts import restart_delay
from vknode.contract.run import Run
from vknode.contract.state import (
    Ended,
    PermanentError,
    RetryLater,
    Running,
    State,
    Waiting,
    checked,
)
from vknode.errors import explain
from vknode.runtime.base import ContainerRuntime
from vknode.runtime.pod_worker import PodWorker
from vknode.runtime.prober import Prober
from vknode.runtime.state import ContainerState
from vknode.runtime.volumes import LocalVolumes
from vknode.telemetry.failures import FailureLog

T = TypeVar("T")

_STOP_INTERVAL = 1
_LEAST_GRACE = 2
_PULL_DEADLINE = 3600
_PULL_ERROR_SHOWN = 3
_LAST_LINES, _LAST_BYTES, _LAST_WORDS_DEADLINE = 80, 2048, 2


class Actions:
    def __init__(self, runtime: ContainerRuntime, calls: Calls) -> None:
        self._runtime = runtime
        self._calls = calls
        self.volumes = LocalVolumes(runtime.context) if runtime.local_volumes else None

    async def call(self, method: Callable[..., Awaitable[T]], run: Run, *arguments: object) -> T:
        call = partial(method, run, *arguments)
        return await self._calls.call(run.key, call, self._runtime.call_timeout)

    async def start(self, group: PodWorker, slot: ContainerState) -> None:
        run, called = group.run_of(slot, slot.next_attempt), False
        try:
            pod = None
            with anyio.CancelScope() as slot.work:
                pod = await self._prepare(group, slot, run)
            if pod and not group.stopping:
                called = True
                state = await self.call(self._runtime.start, run, pod)
                slot.begin(await self._with_message(group, run, checked(state)))
                group.replace_outdated()
        except RetryLater as error:
            slot.hinder(Waiting(reason=error.reason, message=str(error)), error.after)
        except PermanentError as error:
            slot.begin(Ended(exit_code=128, reason="StartError", message=explain(error)))
        except Exception as error:
            slot.hinder(Waiting(reason="RunContainerError", message=explain(error)))
            if called:
                slot.suspect(slot.next_attempt)
        finally:
            slot.work = None

    async def stop(self, group: PodWorker, slot: ContainerState) -> None:
        """Ask once, and again whenever the grace period shrinks; at its end, kill until dead."""
        run, progress = group.run_of(slot), Changes(group.progress)
        failures, asked_for = FailureLog("container.stop", key=run.key), math.inf
        if slot.sentence:
            message = f"Stopping container {slot.name}: {slot.sentence.why}"
            self._runtime.context.event(run.key, "Killing", message)
        if isinstance(slot.state, Running) and "preStop" in slot.spec.get("lifecycle", {}):
            await self._pre_stop(group, slot)
        floor = anyio.current_time() + _LEAST_GRACE
        while slot.observed.alive:
            kill_at = max(min(group.kill_at, slot.kill_at), -math.inf if group.abrupt else floor)
            grace = max(0, kill_at - anyio.current_time())
            if kill_at < asked_for or not grace:
                try:
                    state = await self.call(self._runtime.stop, run, grace)
                    asked_for = kill_at
                    if state:
                        await self.saw(group, slot, run, state)
                except Exception as error:
                    failures.failed(explain(error))
            if slot.observed.alive:
                self._runtime.context.changed(run.key)
                await progress.wait(min(grace or math.inf, _STOP_INTERVAL))

    async def saw(self, group: PodWorker, slot: ContainerState, run: Run, state: State) -> None:
        state = await self._with_message(group, run, checked(state))
        if run.key == group.run_of(slot).key:  # it may have been replaced meanwhile
            slot.saw(state)

    async def _prepare(self, group: PodWorker, slot: ContainerState, run: Run) -> Pod:
        assert group.pod
        if why := self._runtime.refusal(group.pod.manifest):  # under a stricter agent than began it
            raise RetryLater(why, reason="Refused")
        slot.image = group.pod.container(slot.name).image
        group.addresses = await self.call(self._runtime.open_sandbox, group.run)
        if type(self._runtime).pull is not ContainerRuntime.pull:
            await self._pull(slot, run, group.pod)
        if slot.attempt:  # the latest attempt stays, for its log
            await self.remove(group.run_of(slot, slot.attempt - 1))
        pod = group.pod.with_addresses(group.addresses)
        if pod.container(slot.name).image != slot.image:
            raise RetryLater(after=0, reason=Waiting().reason)  # changed during the pull
        return await self.call(self.volumes.mount, group.run, pod, run) if self.volumes else pod

    async def remove(self, run: Run) -> None:
        await self.call(self._runtime.remove, run)
        if self.volumes:
            await self.volumes.drop_message(run)

    async def _pull(self, slot: ContainerState, run: Run, pod: Pod) -> None:
        if (wait := slot.pull_at - anyio.current_time()) > 0:
            assert slot.waiting_reason
            raise RetryLater(slot.waiting_reason.message, after=wait, reason="ImagePullBackOff")
        try:
            await self._calls.call(run.key, partial(self._runtime.pull, run, pod), _PULL_DEADLINE)
        except RetryLater:
            raise
        except Exception as error:
            slot.failed_pulls += 1
            slot.pull_at = anyio.current_time() + restart_delay(slot.failed_pulls + 1)
            message = f"cannot pull {slot.image}: {explain(error)}"
            raise RetryLater(message, after=_PULL_ERROR_SHOWN, reason="ErrImagePull") from error
        slot.failed_pulls = 0

    async def _pre_stop(self, group: PodWorker, slot: ContainerState) -> None:
        """The hook may use up the grace period, which can shrink meanwhile, but no more."""

        async def hook() -> None:
            await Prober(self._runtime, group, slot, lambda: None).hook("preStop")
            tasks.cancel_scope.cancel()

        def left() -> float:
            return min(group.kill_at, slot.kill_at) - anyio.current_time()

        progress = Changes(group.progress)
        if left() > 0:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(hook)
                while slot.observed.alive and left() > 0:
                    await progress.wait(left())
                tasks.cancel_scope.cancel()

    async def _with_message(self, group: PodWorker, run: Run, state: State) -> State:
        """An end, with the container's termination message."""
        if not isinstance(state, Ended) or state.message:
            return state
        message = await self.volumes.message(run) if self.volumes else b""
        if not message and state.exit_code and overrides(self._runtime, "logs"):
            policy = group.spec_of(run.container).get("terminationMessagePolicy")
            if policy == "FallbackToLogsOnError":
                message = await self._last_words(run)
        return replace(state, message=message.decode(errors="replace"))

    async def _last_words(self, run: Run) -> bytes:
        text = b""
        with suppress(Exception), anyio.move_on_after(_LAST_WORDS_DEADLINE):  # a courtesy
            async for chunk in self._runtime.logs(run, LogOptions(tail=_LAST_LINES)):
                text = (text + chunk.data)[-_LAST_BYTES:]
            return b"".join(text.splitlines(keepends=True)[-_LAST_LINES:])
        return b""
