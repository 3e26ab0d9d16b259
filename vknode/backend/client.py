"""Calling a provider: inside its lifespan, under a deadline, and with every answer checked.

Both runners call their provider through this, so a run here may be a whole pod or one container.
Calls about one run never overlap, because the run's key is their lane in `concurrency/calls.py`.
`answers.py` does the checking.
"""

from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Awaitable,
    Callable,
    Hashable,
    Mapping,
    Sequence,
)
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from datetime import datetime
from functools import partial
from typing import Any, TypeVar

import anyio
from anyio.abc import ByteStream

from vknode.backend.answers import (
    Warn,
    answers_for,
    blocked_by,
    checked,
    checked_runs,
    checked_usage,
    require,
)
from vknode.backend.capabilities import Capabilities, capabilities_of
from vknode.concurrency import leader_deadline
from vknode.concurrency.broadcast import Broadcast
from vknode.concurrency.calls import Calls, exit_as_error
from vknode.concurrency.generators import closing
from vknode.contract.access import LogChunk, LogOptions, Stats, Streams
from vknode.contract.node import NodeDescription
from vknode.contract.pod import Pod
from vknode.contract.provider import BaseProvider
from vknode.contract.run import Run
from vknode.contract.state import RetryLater, State
from vknode.errors import explain
from vknode.telemetry import traces

T = TypeVar("T")


class Unsupported(Exception):
    """A user has asked for something that needs an optional method which the provider lacks."""


class ProviderClient:
    """Calls one provider. Each method raises whatever the provider raises, or TimeoutError."""

    def __init__(
        self, provider: BaseProvider, name: str, on_bad_answer: Callable[[str, str], None]
    ) -> None:
        """`on_bad_answer` is given the key of a run, or an empty one, and what was wrong."""
        self.provider = provider
        self.name = name
        self.capabilities = capabilities_of(provider)
        self._of_delegate = capabilities_of(provider._delegate) if provider._delegate else None
        self.calls = Calls()
        self._on_bad_answer = on_bad_answer
        self._is_up = Broadcast(False)
        self._failure = ""

    @asynccontextmanager
    async def lifespan(self, of_runner: AbstractAsyncContextManager[object]) -> AsyncIterator[None]:
        """Enter the provider's lifespan and then the runner's. Calls are made only within both."""
        try:
            async with self.provider.lifespan(), self.calls.draining(), of_runner:
                self._failure = ""
                self._is_up.set(True)
                try:
                    yield
                finally:
                    self._is_up.set(False)
        except Exception as error:
            self.note_failure(error)
            raise

    def note_failure(self, error: Exception) -> None:
        """Remember why the lifespan has ended, so that calls fail at once and say so."""
        self._failure = explain(error)

    async def wait_until_up(self, timeout: float | None = None) -> None:
        """Wait for the lifespan to be entered. Raise RetryLater if it has failed or is too slow."""
        if self._is_up.value:
            return
        if not self._failure:
            with anyio.move_on_after(timeout or self.capabilities.call_timeout):
                await self._is_up.wait(self._is_up.version)
        if not self._is_up.value:
            raise RetryLater(f"the provider has not started: {self._failure or 'it is slow'}")

    async def call(
        self, lane: Hashable, function: Callable[[], Awaitable[T]], timeout: float | None = None
    ) -> T:
        """Call any function as if it were the provider's. The usual timeout is `call_timeout`."""
        timeout = timeout or self.capabilities.call_timeout
        await self.wait_until_up(timeout)
        return await self.calls.call(lane, function, timeout)

    async def call_about(
        self,
        method: Callable[..., Awaitable[T]],
        run: Run,
        *arguments: object,
        timeout: float | None = None,
    ) -> T:
        """Call a method whose first argument is a run, in the lane of that run."""
        name = getattr(method, "__qualname__", "call")
        attributes = {"k8s.container.name": run.container} if run.container else None
        with traces.span(name, attributes):
            return await self.call(run.key, partial(method, run, *arguments), timeout)

    def warner(self, key: str) -> Warn:
        """Return a function that reports a bad answer about the run with this key."""
        return partial(self._on_bad_answer, key)

    def capabilities_for(self, manifest: Mapping[str, Any] | None) -> Capabilities:
        """Return the capabilities that apply to one pod. Only the mock with real pods has two."""
        if self._of_delegate and manifest and self.provider._delegates(manifest):
            return self._of_delegate
        return self.capabilities

    def refusal(self, manifest: Mapping[str, Any]) -> str | None:
        with exit_as_error():
            return self.provider._why_refused(manifest)

    async def ping(self, timeout: float) -> None:
        await self.call("ping", self.provider.ping, timeout)

    async def describe_node(self, name: str) -> NodeDescription:
        description = await self.call(("node", name), partial(self.provider.describe_node, name))
        require(description, NodeDescription, "description of the node")
        return description

    async def start(self, run: Run, pod: Pod) -> State:
        try:
            answer = await self.call_about(self.provider.start, run, pod)
        except RetryLater as error:
            blocked_by(error, self.warner(run.key))  # which warns of a bad delay
            raise
        state = checked(answer, self.warner(run.key))
        if state is None:
            raise TypeError("the provider's start returned no state")
        return state

    async def update(self, run: Run, pod: Pod) -> None:
        await self.call_about(self.provider.update, run, pod)

    async def stop(self, run: Run, grace: float) -> State | None:
        timeout = self.capabilities.call_timeout
        if self.capabilities.may_wait_in_stop:
            timeout += grace
        answer = await self.call_about(self.provider.stop, run, grace, timeout=timeout)
        if answer is None:
            return None
        return checked(answer, self.warner(run.key))

    async def remove(self, run: Run) -> None:
        await self.call_about(self.provider.remove, run)

    async def discover(self) -> list[Run]:
        found = await self.call("discover", self.provider.discover)
        return list(checked_runs(found, self.warner("")))

    async def observe(self, runs: Sequence[Run]) -> dict[str, State | None]:
        """Observe those of `runs` that are in no other call. None stands for a bad answer."""
        by_key = {run.key: run for run in runs}

        async def observe_free_runs(keys: list[str]) -> dict[str, State | None]:
            if not keys:
                return {}
            answer = await self.provider.observe([by_key[key] for key in keys])
            answers = answers_for(keys, answer)
            return {key: checked(answers[key], self.warner(key)) for key in answers}

        await self.wait_until_up()
        timeout = self.capabilities.call_timeout
        return await self.calls.call_batch("observe", by_key, observe_free_runs, timeout)

    async def logs(self, run: Run, options: LogOptions) -> AsyncGenerator[LogChunk, None]:
        async with self._for_a_user("logs"), closing(self.provider.logs(run, options)) as chunks:
            async for chunk in chunks:
                require(chunk, LogChunk, "piece of a log")
                require(chunk.data, bytes | bytearray, "LogChunk.data")
                require(chunk.time, datetime | None, "LogChunk.time")
                yield chunk
                await anyio.lowlevel.checkpoint()  # a provider that never waits must not starve us

    async def exec(self, run: Run, command: Sequence[str], streams: Streams) -> int:
        async with self._for_a_user("exec"):
            exit_code = await self.provider.exec(run, command, streams)
        require(exit_code, int, "exit code")
        return exit_code

    async def attach(self, run: Run, streams: Streams) -> None:
        async with self._for_a_user("attach"):
            await self.provider.attach(run, streams)

    async def port_forward(self, run: Run, port: int) -> ByteStream:
        async with self._for_a_user("port-forward"):
            with anyio.fail_after(self.capabilities.call_timeout):
                return await self.provider.port_forward(run, port)

    def has_own_network(self, manifest: Mapping[str, Any]) -> bool:
        return self.provider._has_own_network(manifest)

    async def why_no_pod_network(self) -> str | None:
        return await self.call(("network trial", ""), self.provider._why_no_pod_network)

    async def open_gateway(self, run: Run) -> ByteStream:
        async with self._for_a_user("a pod network"):
            return await self.provider._open_gateway(run)

    async def stats(self, node: str, runs: Sequence[Run]) -> Stats:
        """Return the provider's stats, without any usage that is not a valid one."""
        async with self._for_a_user("stats"):
            stats = await self.call(("stats", node), partial(self.provider.stats, node, runs))
        require(stats, Stats, "stats")
        containers = {}
        for key, answer in stats.containers.items():
            usage = checked_usage(answer, self.warner(key[0]))
            if usage:
                containers[key] = usage
        node_usage = checked_usage(stats.node, self.warner("")) if stats.node else None
        return Stats(containers=containers, node=node_usage)

    @asynccontextmanager
    async def _for_a_user(self, feature: str) -> AsyncIterator[None]:
        """Guard a call that has no lane and no deadline, since its user decides when it ends."""
        await self.wait_until_up()
        await leader_deadline.confirm()
        try:
            with exit_as_error():
                yield
        except NotImplementedError:
            raise Unsupported(f"provider {self.name} does not support {feature}") from None
