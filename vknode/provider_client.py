"""A provider as the rest of vknode sees it: inside its lifespan, each call under a deadline."""

import asyncio
import math
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Awaitable,
    Callable,
    Hashable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

import anyio
import structlog
from anyio.abc import ByteStream
from pydantic import BaseModel

from vknode.concurrency import leader_deadline
from vknode.concurrency.broadcast import Broadcast
from vknode.concurrency.calls import Calls, exit_as_error
from vknode.concurrency.generators import closing
from vknode.concurrency.supervise import supervise
from vknode.contract.access import LogChunk, LogOptions, Stats, Streams
from vknode.contract.answers import (
    Warn,
    answers_for,
    as_text,
    blocked_by,
    checked,
    checked_runs,
    checked_usage,
    require,
)
from vknode.contract.context import Context
from vknode.contract.node import NodeDescription
from vknode.contract.pod import Pod
from vknode.contract.provider import BaseProvider, Provider, overrides
from vknode.contract.run import Run
from vknode.contract.state import RetryLater, State
from vknode.errors import FatalError, explain
from vknode.kube.objects import Object
from vknode.runtime.actions import Host
from vknode.runtime.adapter import RuntimeProvider
from vknode.runtime.base import ContainerRuntime
from vknode.runtime.pod_worker import PodWorker
from vknode.state_directory import StateDirectory
from vknode.telemetry import traces
from vknode.telemetry.metrics import PROVIDER_CALLS, PROVIDER_ERRORS

T = TypeVar("T")

_TEARDOWN_DEADLINE = 0.7


@dataclass(frozen=True, kw_only=True)
class ProviderSpec:
    """All that is needed to create a provider, except the cluster."""

    cls: type[BaseProvider]
    name: str
    config: BaseModel
    node_names: tuple[str, ...]
    """Those that the agent creates. Empty if it manages Nodes that others create."""
    first_node: str
    """Stands for the agent where one name is needed. With no node of its own, `--node-name`."""
    state_dir: Path
    cluster_domain: str = "cluster.local"

    def state_directory(self, owner: str) -> StateDirectory:
        node = self.first_node
        return StateDirectory(self.state_dir, cluster=owner, node=node, provider=self.name)


@dataclass(frozen=True)
class PingResult:
    healthy: bool | None
    """None until the first success or the failure threshold, whichever comes first."""
    cause: str = ""


UNDECIDED = PingResult(None, "waiting for the provider's first successful ping")


class Unsupported(Exception):
    """The provider lacks an optional method."""


class ProviderClient:
    """Its methods raise whatever the provider raises, or TimeoutError."""

    def __init__(self, spec: ProviderSpec, owner: str, addresses: Sequence[str]) -> None:
        self.spec = spec
        self.owner = owner
        self.health = Broadcast(UNDECIDED)
        self.nodes: dict[str, Object | None] = dict.fromkeys(spec.node_names)
        """The agent's nodes at present, each as the API server has it."""
        self.on_changed: Callable[[str], None] = lambda key: None
        self.on_node_changed: Callable[[str], None] = lambda name: None
        self.on_event: Callable[[str, str, str, bool], None] = lambda *_: None
        self.host = Host()
        self._state = spec.state_directory(owner)
        self._loop = asyncio.get_running_loop()
        self._calls = Calls()
        self._up = Broadcast(False)
        self._failure = ""
        self.declared = self._create(addresses)
        """For reading what it declares. Its methods are called only from here."""
        self._adapter = self.declared if isinstance(self.declared, RuntimeProvider) else None
        self.runtime = self._adapter.runtime if self._adapter else None
        """The same, if it is a ContainerRuntime."""
        writes_volumes = bool(self.runtime and self.runtime.local_volumes)
        self.takes_updates = writes_volumes or overrides(self.runtime or self.declared, "update")

    def worker(self, key: str) -> PodWorker | None:
        return self._adapter.workers.get(key) if self._adapter else None

    def release(self, key: str) -> None:
        """Stop looking after a run, and leave it as it is."""
        if self._adapter:
            self._adapter.release(key)

    def refusal(self, manifest: Mapping[str, Any]) -> str | None:
        with exit_as_error():
            return self.declared.refusal(manifest)

    async def ping(self, timeout: float) -> None:
        await self._call("ping", self.declared.ping, timeout=timeout)

    async def describe_node(self, name: str) -> NodeDescription:
        description = await self._call(("node", name), self.declared.describe_node, name)
        require(description, NodeDescription, "description of the node")
        return description

    async def start(self, run: Run, pod: Pod) -> State:
        try:
            answer = await self._call(run.key, self.declared.start, run, pod)
        except RetryLater as error:
            blocked_by(error, self._warner(run.key))
            raise
        if not (state := self._checked(run.key, answer)):
            raise TypeError("the provider's start returned no state")
        return state

    async def update(self, run: Run, pod: Pod) -> None:
        await self._call(run.key, self.declared.update, run, pod)

    async def stop(self, run: Run, grace: float) -> State | None:
        # A provider may sit out the grace period inside the call.
        timeout = self.declared.call_timeout + grace
        state = await self._call(run.key, self.declared.stop, run, grace, timeout=timeout)
        return None if state is None else self._checked(run.key, state)

    async def remove(self, run: Run) -> None:
        await self._call(run.key, self.declared.remove, run)

    async def discover(self) -> list[Run]:
        return list(
            checked_runs(await self._call("discover", self.declared.discover), self._warner(""))
        )

    async def observe(self, runs: Sequence[Run]) -> dict[str, State | None]:
        """Observe those of `runs` that are in no other call. None stands for a bad answer."""
        by_key, timeout = {run.key: run for run in runs}, self.declared.call_timeout

        async def observe(free: list[str]) -> dict[str, State | None]:
            answer = await self.declared.observe([by_key[key] for key in free]) if free else {}
            return {
                key: self._checked(key, said) for key, said in answers_for(free, answer).items()
            }

        with _measured("observe"):
            await self._wait_up(timeout)
            return await self._calls.call_batch("observe", by_key, observe, timeout)

    async def logs(self, run: Run, options: LogOptions) -> AsyncGenerator[LogChunk, None]:
        async with self._for_a_user("logs"), closing(self.declared.logs(run, options)) as chunks:
            async for chunk in chunks:
                require(chunk, LogChunk, "piece of a log")
                require(chunk.data, bytes | bytearray, "LogChunk.data")
                require(chunk.time, datetime | None, "LogChunk.time")
                yield chunk
                await anyio.lowlevel.checkpoint()  # a provider that never waits must not starve us

    async def exec(self, run: Run, command: Sequence[str], streams: Streams) -> int:
        async with self._for_a_user("exec"):
            require(code := await self.declared.exec(run, command, streams), int, "exit code")
            return code

    async def attach(self, run: Run, streams: Streams) -> None:
        async with self._for_a_user("attach"):
            await self.declared.attach(run, streams)

    async def port_forward(self, run: Run, port: int) -> ByteStream:
        async with self._for_a_user("port-forward"):
            with anyio.fail_after(self.declared.call_timeout):
                return await self.declared.port_forward(run, port)

    async def stats(self, node: str, runs: Sequence[Run]) -> Stats:
        async with self._for_a_user("stats"):
            stats = await self._call(("stats", node), self.declared.stats, node, runs)
        require(stats, Stats, "stats")
        usages = (
            (key, checked_usage(usage, self._warner(key[0])))
            for key, usage in stats.containers.items()
        )
        return Stats(
            containers={key: usage for key, usage in usages if usage},
            node=stats.node and checked_usage(stats.node, self._warner("")),
        )

    def _checked(self, key: str, answer: Any) -> State | None:
        """The adapter has checked its runtime's answers itself."""
        return cast(State, answer) if self._adapter else checked(answer, self._warner(key))

    def _warner(self, key: str) -> Warn:
        return partial(self.host.bad_answer, key)

    @asynccontextmanager
    async def _for_a_user(self, feature: str) -> AsyncIterator[None]:
        await self._wait_up(self.declared.call_timeout)
        await leader_deadline.confirm()
        try:
            with exit_as_error():
                yield
        except NotImplementedError:
            raise Unsupported(f"provider {self.spec.name} does not support {feature}") from None

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Keep the provider's lifespan entered, and leave it last, uncancelled if it is quick."""
        leaving, scope = anyio.Event(), anyio.CancelScope(shield=True)

        async def keep() -> None:
            live = partial(self._live, leaving)
            with scope:
                await supervise("provider", partial(self._calls.call, "lifespan", live, math.inf))

        try:
            async with self._calls.draining(), anyio.create_task_group() as tasks:
                tasks.start_soon(keep)
                try:
                    yield
                finally:
                    leaving.set()
                    scope.deadline = anyio.current_time() + _TEARDOWN_DEADLINE
        finally:
            self._state.release()

    def _create(self, addresses: Sequence[str]) -> Provider:
        spec = self.spec
        context = Context(
            config=spec.config,
            node_addresses=tuple(addresses),
            owner=self.owner,
            cluster_domain=spec.cluster_domain,
            log=structlog.get_logger(provider=spec.name),
            changed=lambda key: self._hint(self.on_changed, str(key)),
            node_changed=lambda name: self._hint(self.on_node_changed, name),
            _event=lambda key, reason, message, warning: self._hint(
                self.on_event, str(key), as_text(reason), as_text(message), bool(warning)
            ),
            _state_dir=self._state.claim,
            _nodes=self.nodes,
        )
        try:
            if issubclass(spec.cls, ContainerRuntime):
                return RuntimeProvider(context, spec.cls, self.host)
            return cast(Provider, spec.cls(context))
        except Exception as error:
            raise FatalError(f"provider {spec.name} cannot be created: {explain(error)}") from error

    def _hint(self, listener: Callable[..., None], *arguments: object) -> None:
        with suppress(RuntimeError):  # a provider's thread may outlive the loop
            self._loop.call_soon_threadsafe(listener, *arguments)

    async def _live(self, leaving: anyio.Event) -> None:
        if leaving.is_set():
            return
        try:
            async with self.declared.lifespan():
                self._failure = ""
                self._up.set(True)
                try:
                    await leaving.wait()
                finally:
                    self._up.set(False)
            if not leaving.is_set():  # as when a task in its task group is cancelled from outside
                raise RuntimeError("its lifespan has ended by itself")
        except Exception as error:
            self._failure = explain(error)
            raise

    async def _wait_up(self, timeout: float) -> None:
        if not self._up.value:
            with anyio.move_on_after(0 if self._failure else timeout):
                await self._up.wait(self._up.version)
        if not self._up.value:
            raise RetryLater(f"the provider has not started: {self._failure or 'it is slow'}")

    async def _call(
        self,
        lane: Hashable,
        method: Callable[..., Awaitable[T]],
        *arguments: object,
        timeout: float | None = None,
    ) -> T:
        timeout = timeout or self.declared.call_timeout
        with _measured(method.__name__):
            await self._wait_up(timeout)
            return await self._calls.call(lane, partial(method, *arguments), timeout)


@contextmanager
def _measured(method: str) -> Iterator[None]:
    with PROVIDER_CALLS.labels(method).time(), traces.span(f"provider.{method}"):
        try:
            yield
        except Exception:
            PROVIDER_ERRORS.labels(method).inc()
            raise
