"""Calling a provider as vknode would, with no cluster, and saying in words what it did wrong."""

import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import anyio
import structlog

from vknode import clock
from vknode.contract.answers import checked
from vknode.contract.context import Context
from vknode.contract.pod import Pod
from vknode.contract.provider import BaseProvider
from vknode.contract.run import Run, container_key, pod_stem
from vknode.contract.state import Ended, Gone, RetryLater, Running, State
from vknode.errors import explain, ungrouped
from vknode.kube.objects import Object
from vknode.pods.resolve.inputs import plain_pod
from vknode.pods.status.containers import StatusContext
from vknode.pods.status.pod import pod_status
from vknode.providers.loading import check_provider, provider_config
from vknode.runtime.base import ContainerRuntime
from vknode.telemetry.watchdog import watch_event_loop
from vknode.testing.blocking import reporting_blocking_calls
from vknode.values import timestamp

T = TypeVar("T")

NODE = "conformance"
OVER = (Ended, Gone)


class NotApplicable(Exception):
    """The check is about something that the provider does not claim to do."""


@dataclass
class Subject:
    """A pod with one container, and its run as it stands."""

    pod: Pod
    run: Run

    @property
    def whole(self) -> Run:
        return replace(self.run, key=self.run.pod_key, container="")

    @property
    def container(self) -> Run:
        return replace(self.run, container="main")


class Rig:
    provider: BaseProvider

    def __init__(
        self, cls: type[BaseProvider], config: Object, directory: Path, timeout: float
    ) -> None:
        self._cls, self.directory, self.timeout = check_provider(cls), directory, timeout
        self._subjects: list[Subject] = []
        self._lifespan = AsyncExitStack()
        self._context = Context(
            config=provider_config(cls, config),
            node_addresses=("127.0.0.1",),
            owner=str(uuid.uuid4()),
            log=structlog.get_logger(),
            changed=lambda key: None,
            node_changed=lambda name: None,
            _event=lambda *_: None,
            _state_dir=lambda: directory,
            _nodes={NODE: None},
        )

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        stacks: list[str] = []
        with ungrouped(), reporting_blocking_calls(stacks.append):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(watch_event_loop, stacks.append)
                await anyio.lowlevel.checkpoint()
                try:
                    await self.restart()
                    yield
                finally:
                    for subject in self._subjects:
                        with suppress(Exception):  # what is wrong has been said
                            await self.stop(subject, 0)
                            await self.remove(subject)
                    await self._lifespan.aclose()
                    tasks.cancel_scope.cancel()
        assert not stacks, (
            "The provider blocked the event loop, which can cost the node its lease."
            f" Use anyio.to_thread.run_sync for:\n{stacks[0]}"
        )

    async def restart(self) -> None:
        """Leave the provider's lifespan, and go on with a new instance."""
        with demanding("lifespan must be left and entered without an error"):
            await self._lifespan.aclose()
            self.provider = self._cls(self._context)
            await self._lifespan.enter_async_context(self.provider.lifespan())
        await self.call("ping must succeed while the back end works", self.provider.ping)

    async def call(self, rule: str, method: Callable[..., Awaitable[T]], *arguments: object) -> T:
        with demanding(rule), anyio.fail_after(self.timeout):
            return await method(*arguments)

    async def poll(
        self, check: Callable[[], Awaitable[object]], problem: Callable[[], str]
    ) -> None:
        give_up = anyio.current_time() + self.timeout
        while not await check():
            assert anyio.current_time() < give_up, f"{problem()} (after {self.timeout:g}s)"
            await anyio.sleep(0.1)

    def subject(self, manifest: Object) -> Subject:
        manifest["metadata"]["uid"], manifest["spec"]["nodeName"] = str(uuid.uuid4()), NODE
        key = f"{pod_stem(self._context.owner, NODE, manifest['metadata']['uid'])}-0"
        run = Run(key=key, node=NODE, manifest=manifest)
        if isinstance(self.provider, ContainerRuntime):
            run = replace(run, key=container_key(key, 0, 0), container="main")
        why = self.provider.refusal(manifest)
        assert not why, (
            f"The provider refuses the suite's pod: {why}. Override `manifest` or `config`"
        )
        self._subjects.append(Subject(plain_pod(manifest), run))
        return self._subjects[-1]

    async def pause(self) -> None:
        """Long enough for a provider that polls its back end to have noticed a change."""
        await anyio.sleep(min(2 * max(1, self.provider.min_poll_interval), self.timeout))

    async def start(self, subject: Subject) -> State:
        provider = self.provider
        with (
            demanding("start must create the run and return its state"),
            anyio.fail_after(self.timeout),
        ):
            while True:
                with suppress(RetryLater):
                    if isinstance(provider, ContainerRuntime):
                        await provider.open_sandbox(subject.whole)
                        await provider.pull(subject.run, subject.pod)
                    return _noted(subject, await provider.start(subject.run, subject.pod))
                await anyio.sleep(0.2)

    async def observe(self, subject: Subject) -> State | None:
        rule = "observe must return states by key, whether it knows the run or not"
        states = await self.call(rule, self.provider.observe, [subject.run])
        with demanding(rule):
            state = states.get(subject.run.key)
            return None if state is None else _noted(subject, state)

    async def expect(self, subject: Subject, kinds: tuple[type, ...], rule: str) -> Any:
        seen: list[State | None] = []

        async def reached() -> bool:
            seen[:] = [await self.observe(subject)]
            return isinstance(seen[0], (*kinds, Ended))

        def problem() -> str:
            return f"{rule}, but observe gives {seen[0] or 'nothing for it'}"

        await self.poll(reached, problem)
        assert isinstance(seen[0], kinds), problem()
        return seen[0]

    async def launch(self, manifest: Object) -> Subject:
        await self.start(subject := self.subject(manifest))
        await self.expect(subject, (Running,), "A run that was started must come to be Running")
        return subject

    async def exit_code(self, subject: Subject, rule: str, container: str = "main") -> int | None:
        """Once the run has ended."""
        ended: Ended = await self.expect(subject, (Ended,), rule)
        return getattr(ended.containers.get(container, ended), "exit_code", None)

    async def stop(
        self,
        subject: Subject,
        grace: float,
        problem: str = "A run that is stopped must come to be Ended or Gone",
    ) -> None:
        """Repeat `stop` until the run is over."""

        async def over() -> bool:
            rule = "stop must accept a run that is running, stopping, over or unknown"
            if (state := await self.call(rule, self.provider.stop, subject.run, grace)) is not None:
                with demanding("stop must return a state or None"):
                    _noted(subject, state)
            return isinstance(state or await self.observe(subject), OVER)

        await self.poll(over, lambda: problem)

    async def remove(self, subject: Subject) -> None:
        rule, provider = "{} must accept what is stopped, removed or unknown", self.provider
        if isinstance(provider, ContainerRuntime):
            await self.call(rule.format("close_sandbox"), provider.close_sandbox, subject.whole)
        await self.call(rule.format("remove"), provider.remove, subject.run)
        if isinstance(provider, ContainerRuntime):
            await self.call(rule.format("remove_sandbox"), provider.remove_sandbox, subject.whole)


@contextmanager
def demanding(rule: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise AssertionError(f"{rule}, but: {type(error).__name__}: {explain(error)}") from error


def _noted(subject: Subject, answer: object) -> State:
    """The run gets its handle, and its pod the status that vknode would publish."""
    problems: list[str] = []
    if not (state := checked(answer, problems.append)) or problems:
        raise TypeError("; ".join(problems))
    if not isinstance(state, Gone):
        subject.run = replace(subject.run, handle=state.handle or subject.run.handle)
        if manifest := dict(subject.run.manifest or {}):
            context = StatusContext(NODE, timestamp(clock.now()), 0)
            status = pod_status(manifest, state, None, context, ["127.0.0.1"])
            manifest["status"] = {key: value for key, value in status.items() if value}
            subject.run = replace(subject.run, manifest=manifest)
    return state
