"""Calling a provider as vknode would, with no cluster, and saying in words what it did wrong.

A check in the conformance suite gets a `Rig`, which holds the provider. It makes a `Trial` for each
pod that it needs, and drives that with the rig's verbs: `start`, `observe`, `stop` and `remove`.
The rig does what the agent would do between those calls, such as keeping the run's handle.

Every call to the provider goes with a rule, which is a sentence of the contract. If the call
raises, hangs or gives a bad answer, the test fails with that sentence. `checks.py` has the first
checks to read.
"""

import math
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from traceback import StackSummary
from typing import Any, TypeVar

import anyio
import structlog

from vknode.backend.answers import checked
from vknode.backend.capabilities import capabilities_of
from vknode.backend.loading import check_provider, provider_config
from vknode.contract.context import Context
from vknode.contract.pod import Pod
from vknode.contract.provider import BaseProvider
from vknode.contract.run import Run, container_key, pod_stem
from vknode.contract.runtime import ContainerRuntime
from vknode.contract.state import Ended, Gone, Present, RetryLater, Running, State
from vknode.errors import explain, ungrouped
from vknode.kube.objects import Object
from vknode.pods.resolve.inputs import plain_pod
from vknode.pods.status.containers import StatusContext
from vknode.pods.status.pod import pod_status
from vknode.podspec.values import timestamp
from vknode.system import clock
from vknode.telemetry.watchdog import watch_event_loop
from vknode.testing.blocking import has_frame_of, reporting_blocking_calls

T = TypeVar("T")

NODE = "conformance"
MAIN = "main"
"""This is the name of the one container in each of the suite's pods."""
OVER = (Ended, Gone)
"""A run in one of these states is over."""

_POLL_INTERVAL = 0.1
_START_RETRY_DELAY = 0.2


class NotApplicable(Exception):
    """The check is about something that the provider does not claim to do."""


@dataclass
class Trial:
    """This is one pod that a check gives the provider, with its run as it stands."""

    pod: Pod
    run: Run
    """This is the pod's run for a Provider, and its container's for a ContainerRuntime."""
    doubt_until: float = -math.inf
    """As in vknode, `Gone` is not believed until this time, unless the run has been observed."""

    @property
    def pod_run(self) -> Run:
        """Return the run as a method gets it that is about the whole pod."""
        return replace(self.run, key=self.run.pod_key, container="")

    @property
    def container_run(self) -> Run:
        """Return the run as a method gets it that is about one container."""
        return replace(self.run, container=MAIN)

    def is_over(self, state: State | None) -> bool:
        """Say whether vknode would take this state to mean that the run is over."""
        if isinstance(state, Gone):
            return anyio.current_time() >= self.doubt_until
        return isinstance(state, Ended)

    def accept(self, answer: object) -> State:
        """Return the provider's answer as a state, or raise TypeError if it is not a valid one.

        The run gets the state's handle, and its manifest the status that vknode would publish.
        """
        problems: list[str] = []
        state = checked(answer, problems.append)
        if not state or problems:
            raise TypeError("; ".join(problems))
        if isinstance(state, Gone):
            return state
        self.run = replace(self.run, handle=state.handle or self.run.handle)
        if self.run.manifest:
            self.run = replace(self.run, manifest=_with_status(dict(self.run.manifest), state))
        return state


class Rig:
    """This stands in for the agent during one check. Its methods raise AssertionError."""

    provider: BaseProvider
    """This is the current instance, which each `restart` replaces."""

    def __init__(
        self, cls: type[BaseProvider], config: Object, directory: Path, timeout: float
    ) -> None:
        self._cls = check_provider(cls)
        self.directory = directory
        self.timeout = timeout
        self._trials: list[Trial] = []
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

    # The provider's life

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Run the provider during a block, and then remove what the block has started.

        The block fails at its end if the provider has blocked the event loop meanwhile.
        """
        stacks: list[str] = []

        def loop_is_late(stack: StackSummary) -> None:
            if has_frame_of(self._cls, stack):  # else the machine is busy
                stacks.append("".join(stack.format()))

        with ungrouped(), reporting_blocking_calls(stacks.append):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(watch_event_loop, loop_is_late)
                await anyio.lowlevel.checkpoint()  # for the watch to begin before the provider does
                try:
                    await self.restart()
                    yield
                finally:
                    await self._clear_away_trials()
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

    async def _clear_away_trials(self) -> None:
        for trial in self._trials:
            with suppress(Exception):  # the check has already said what is wrong
                await self.stop(trial, 0)
                await self.remove(trial)

    # Calling and waiting

    async def call(self, rule: str, method: Callable[..., Awaitable[T]], *arguments: object) -> T:
        """Return what a method returns. Fail with `rule` if it raises or takes too long."""
        with demanding(rule), anyio.fail_after(self.timeout):
            return await method(*arguments)

    async def poll(
        self, check: Callable[[], Awaitable[object]], problem: Callable[[], str], extra: float = 0
    ) -> None:
        """Repeat `check` until it is true. Fail with `problem` after the timeout and `extra`."""
        give_up = anyio.current_time() + self.timeout + extra
        while not await check():
            assert anyio.current_time() < give_up, f"{problem()} (after {self.timeout:g}s)"
            await anyio.sleep(_POLL_INTERVAL)

    async def pause(self) -> None:
        """Wait long enough for a provider that polls its back end to have noticed a change."""
        interval = max(1, capabilities_of(self.provider).min_poll_interval)
        await anyio.sleep(min(2 * interval, self.timeout))

    # A run's life

    def new_trial(self, manifest: Object) -> Trial:
        """Bind a manifest to the node under a new UID, and return its trial, not yet started."""
        uid = str(uuid.uuid4())
        manifest["metadata"]["uid"] = uid
        manifest["spec"]["nodeName"] = NODE
        key = f"{pod_stem(self._context.owner, NODE, uid)}-0"  # the pod's first attempt
        run = Run(key=key, node=NODE, manifest=manifest)
        if isinstance(self.provider, ContainerRuntime):
            run = replace(run, key=container_key(key, 0, 0), container=MAIN)
        why = self.provider._why_refused(manifest)
        assert not why, (
            f"The provider refuses the suite's pod: {why}. Override `manifest` or `config`"
        )
        trial = Trial(plain_pod(manifest), run)
        self._trials.append(trial)
        return trial

    async def start(self, trial: Trial) -> State:
        """Start a trial's run, again after each RetryLater, and return its first state."""
        with (
            demanding("start must create the run and return its state"),
            anyio.fail_after(self.timeout),
        ):
            while True:
                with suppress(RetryLater):
                    return await self._start_once(trial)
                await anyio.sleep(_START_RETRY_DELAY)

    async def _start_once(self, trial: Trial) -> State:
        provider = self.provider
        if isinstance(provider, ContainerRuntime):
            await provider.open_sandbox(trial.pod_run)
            await provider.pull(trial.run, trial.pod)
        answer = await provider.start(trial.run, trial.pod)
        state = trial.accept(answer)
        trial.doubt_until = anyio.current_time() + provider.settling_time
        return state

    async def submit(self, manifest: Object) -> Trial:
        """Start a new trial, and return it without waiting for its run to come up."""
        trial = self.new_trial(manifest)
        await self.start(trial)
        return trial

    async def launch(self, manifest: Object) -> Trial:
        """Start a new trial, and return it once its run is Running."""
        trial = await self.submit(manifest)
        await self.expect(trial, (Running,), "A run that was started must come to be Running")
        return trial

    async def observe(self, trial: Trial) -> State | None:
        """Return the state of a trial's run, or None if the provider leaves the run out."""
        rule = "observe must return states by key, whether it knows the run or not"
        answers = await self.call(rule, self.provider.observe, [trial.run])
        with demanding(rule):
            answer = answers.get(trial.run.key)
            if answer is None:
                return None
            state = trial.accept(answer)
        if not isinstance(state, Gone):
            trial.doubt_until = -math.inf
        return state

    async def expect(self, trial: Trial, kinds: tuple[type, ...], rule: str) -> Any:
        """Wait for a run to be in a state of one of these kinds, and return that state.

        A run that has ended changes no more, so the wait fails at once if that is the wrong kind.
        """
        last_seen: State | None = None

        async def settled() -> bool:
            nonlocal last_seen
            last_seen = await self.observe(trial)
            return isinstance(last_seen, (*kinds, Ended))

        def problem() -> str:
            return f"{rule}, but observe gives {last_seen or 'nothing for it'}"

        await self.poll(settled, problem)
        assert isinstance(last_seen, kinds), problem()
        return last_seen

    async def exit_code(self, trial: Trial, rule: str, container: str = MAIN) -> int | None:
        """Wait for a run to end, and return the exit code of one of its containers."""
        ended: Ended = await self.expect(trial, (Ended,), rule)
        return exit_code_in(ended, container)

    async def stop(
        self,
        trial: Trial,
        grace: float,
        problem: str = "A run that is stopped must come to be Ended or Gone",
    ) -> None:
        """Repeat the provider's `stop` until the run is over."""

        async def stopped() -> bool:
            rule = "stop must accept a run that is running, stopping, over or unknown"
            answer = await self.call(rule, self.provider.stop, trial.run, grace)
            if answer is not None:
                with demanding("stop must return a state or None"):
                    trial.accept(answer)
            if trial.is_over(answer):
                return True
            return trial.is_over(await self.observe(trial))

        remaining_doubt = max(0, trial.doubt_until - anyio.current_time())
        await self.poll(stopped, lambda: problem, extra=remaining_doubt)

    async def remove(self, trial: Trial) -> None:
        """Remove a trial's run, and its sandbox if the provider is a ContainerRuntime."""
        rule = "{} must accept what is stopped, removed or unknown"
        provider = self.provider
        if isinstance(provider, ContainerRuntime):
            await self.call(rule.format("close_sandbox"), provider.close_sandbox, trial.pod_run)
        await self.call(rule.format("remove"), provider.remove, trial.run)
        if isinstance(provider, ContainerRuntime):
            await self.call(rule.format("remove_sandbox"), provider.remove_sandbox, trial.pod_run)


@contextmanager
def demanding(rule: str) -> Iterator[None]:
    """Turn any exception in a block into a failure of the test that quotes the rule."""
    try:
        yield
    except Exception as error:
        raise AssertionError(f"{rule}, but: {type(error).__name__}: {explain(error)}") from error


def exit_code_in(ended: Ended, container: str = MAIN) -> int | None:
    """Return a container's exit code, which is the run's unless the container has its own state."""
    state = ended.containers.get(container, ended)
    return getattr(state, "exit_code", None)


def _with_status(manifest: Object, state: Present) -> Object:
    """Return a copy of a manifest with the status that vknode would publish for this state."""
    context = StatusContext(NODE, timestamp(clock.now()), 0)
    status = pod_status(manifest, state, None, context, ["127.0.0.1"])
    without_empty = {key: value for key, value in status.items() if value}
    return manifest | {"status": without_empty}
