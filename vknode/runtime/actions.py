"""The calls of a runtime that start, stop and remove one container. They change no state."""

import math
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import anyio

from vknode.concurrency.backoff import Backoff
from vknode.concurrency.calls import Calls, exit_as_error
from vknode.contract.access import LogOptions
from vknode.contract.answers import Warn, checked, checked_sandbox
from vknode.contract.pod import Pod, containers_of
from vknode.contract.provider import overrides, stop_interval
from vknode.contract.run import Run
from vknode.contract.state import FAILED_MOUNT, Ended, RetryLater, Sandbox, State
from vknode.errors import explain
from vknode.runtime.base import ContainerRuntime
from vknode.runtime.volumes import LocalVolumes
from vknode.telemetry import traces
from vknode.telemetry.failures import FailureLog

T = TypeVar("T")

_PULL_DEADLINE = 3600
_LAST_LINES, _LAST_BYTES, _LAST_LINES_DEADLINE = 80, 2048, 2


async def _no_pod(run: Run, addresses: Sequence[str]) -> Pod:
    raise RetryLater("nothing works on pods")


@dataclass
class Host:
    """What pod workers need from the program that runs them. As it is, they can only stop pods."""

    admit: Callable[[Run], None] = lambda run: None
    """Raises RetryLater if no container of this pod may start."""
    resolve: Callable[[Run, Sequence[str]], Awaitable[Pod]] = _no_pod
    """The run's pod at these addresses, with fresh variables for `run.container`, if any. Raises
    RetryLater."""
    worker_changed: Callable[[str], None] = lambda key: None
    bad_answer: Callable[[str, str], None] = lambda key, problem: None


class PullFailed(Exception):
    """The image could not be pulled."""


class Actions:
    def __init__(self, runtime: ContainerRuntime, calls: Calls, host: Host) -> None:
        self.runtime = runtime
        self.host = host
        self.volumes = LocalVolumes(runtime) if runtime.local_volumes else None
        limit = runtime.max_concurrent_starts
        self.start_slot: AbstractAsyncContextManager[Any] = (
            anyio.Semaphore(limit) if limit else nullcontext()
        )
        self.calls = calls

    async def call(
        self, method: Callable[..., Awaitable[T]], run: Run, *arguments: object, timeout: float = 0
    ) -> T:
        call = partial(method, run, *arguments)
        name = getattr(method, "__qualname__", "call")
        with traces.span(name, {"k8s.container.name": run.container} if run.container else None):
            return await self.calls.call(run.key, call, timeout or self.runtime.call_timeout)

    def warner(self, run: Run) -> Warn:
        return partial(self.host.bad_answer, run.key)

    async def open_sandbox(self, whole: Run) -> Sandbox:
        answer = await self.call(self.runtime.open_sandbox, whole)
        return checked_sandbox(answer, self.warner(whole))

    async def write_volumes(self, whole: Run, pod: Pod) -> None:
        try:
            if self.volumes:
                await self.call(self.volumes.update, whole, pod)
        except (OSError, ValueError) as error:
            raise RetryLater(explain(error), reason=FAILED_MOUNT) from error

    async def prepare(self, whole: Run, run: Run, addresses: Sequence[str]) -> Pod:
        """Pull the image, and only then read the variables, which a long pull would outdate."""
        if type(self.runtime).pull is not ContainerRuntime.pull:
            pod = await self.host.resolve(replace(run, container=""), addresses)
            try:
                await self.call(self.runtime.pull, run, pod, timeout=_PULL_DEADLINE)
            except RetryLater:
                raise
            except Exception as error:
                image = pod.container(run.container).image
                raise PullFailed(f"cannot pull {image}: {explain(error)}") from error
        pod = await self.host.resolve(run, addresses)
        return await self.call(self.volumes.mount, whole, pod, run) if self.volumes else pod

    async def start(self, run: Run, pod: Pod) -> State:
        if not (state := await self.accept(run, await self.call(self.runtime.start, run, pod))):
            raise TypeError("the provider's start returned no state")
        return state

    async def stop_until_cancelled(
        self, run: Run, kill_at: float, report: Callable[[State | None, float], Awaitable[None]]
    ) -> None:
        """Ask the container to stop, and from `kill_at` on kill it. Each answer is reported."""
        failures, backoff = FailureLog("container.stop", key=run.key), Backoff(1, 5)
        while True:
            grace, delay = max(0, round(kill_at - anyio.current_time(), 1)), math.inf
            try:
                answer = await self.call(self.runtime.stop, run, grace)
                await report(None if answer is None else await self.accept(run, answer), grace)
                if self.runtime.repeats_stop or not grace:
                    delay = stop_interval(self.runtime)
            except Exception as error:
                failures.failed(explain(error))
                delay = backoff.delay()
            again = anyio.current_time() + delay
            await anyio.sleep_until(min(again, kill_at) if grace else again)

    async def remove(self, run: Run) -> None:
        await self.call(self.runtime.remove, run)
        if self.volumes:
            await self.volumes.drop_message(run)

    async def accept(self, run: Run, answer: object) -> State | None:
        """The checked answer. An end gets the container's termination message."""
        state = checked(answer, self.warner(run))
        if not isinstance(state, Ended) or state.message:
            return state
        message = await self.volumes.message(run) if self.volumes else b""
        if not message and state.exit_code and overrides(self.runtime, "logs"):
            specs = (spec for spec in containers_of(run.manifest) if spec["name"] == run.container)
            if next(specs, {}).get("terminationMessagePolicy") == "FallbackToLogsOnError":
                message = await self._last_lines(run)
        return replace(state, message=message.decode(errors="replace"))

    async def _last_lines(self, run: Run) -> bytes:
        text = b""
        with suppress(Exception), exit_as_error(), anyio.move_on_after(_LAST_LINES_DEADLINE):
            async for chunk in self.runtime.logs(run, LogOptions(tail=_LAST_LINES)):
                text = (text + chunk.data)[-_LAST_BYTES:]
            return b"".join(text.splitlines(keepends=True)[-_LAST_LINES:])
        return b""
