"""The provider of an agent: creating it, keeping its lifespan entered, and hearing from it.

A provider speaks up through its `Context`, from any thread. What it says is left in an inbox here,
and the part that it concerns reads that inbox. So nothing has to be wired up after construction.
"""

import math
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import partial

import anyio
import structlog

from vknode.backend.client import ProviderClient
from vknode.backend.loading import ProviderSpec
from vknode.backend.rules.events import PodEvent
from vknode.backend.runner import PodRunner
from vknode.concurrency.broadcast import Broadcast
from vknode.concurrency.calls import Calls
from vknode.concurrency.inbox import Inbox
from vknode.concurrency.supervise import supervise
from vknode.contract.context import Context
from vknode.errors import FatalError, explain
from vknode.kube.objects import Object
from vknode.podspec.values import as_text
from vknode.telemetry import traces
from vknode.telemetry.metrics import PROVIDER_CALLS, PROVIDER_ERRORS

_TEARDOWN_DEADLINE = 0.7


@dataclass(frozen=True)
class PingResult:
    """This is what the pings of the provider have shown so far."""

    healthy: bool | None
    """It is None until the first success or the failure threshold, whichever comes first."""
    cause: str = ""


UNDECIDED = PingResult(None, "waiting for the provider's first successful ping")


@dataclass(frozen=True)
class BadAnswer:
    """The provider has given an answer that is not valid."""

    problem: str


class HostedProvider:
    """Holds the agent's instance of its provider, and what the agent's parts share about it."""

    def __init__(self, spec: ProviderSpec, owner: str, addresses: Sequence[str]) -> None:
        """Create the provider, or raise FatalError. `owner` identifies the cluster."""
        self.spec = spec
        self.owner = owner
        self.health = Broadcast(UNDECIDED)
        self.nodes: dict[str, Object | None] = dict.fromkeys(spec.node_names)
        """These are the agent's nodes at present, each as the API server has it."""
        self.run_hints = Inbox[str]()
        """These are the keys of the runs that the provider wants observed soon."""
        self.node_hints = Inbox[str]()
        """These are the names of the nodes that the provider wants described again."""
        self.notices = Inbox[tuple[str, PodEvent | BadAnswer]]()
        """These are to be shown on the pod of the run whose key comes with each."""
        self._state_directory = spec.state_directory(owner)
        try:
            create = spec.create or spec.cls
            provider = create(self._context(addresses))
            self.client = ProviderClient(provider, spec.name, self._note_bad_answer)
        except Exception as error:
            raise FatalError(f"provider {spec.name} cannot be created: {explain(error)}") from error
        self.capabilities = self.client.capabilities

    async def ping(self, timeout: float) -> None:
        with measured("ping"):
            await self.client.ping(timeout)

    @asynccontextmanager
    async def running(self, runner: PodRunner) -> AsyncIterator[None]:
        """Keep the lifespans of the provider and its runner entered, and enter them again if lost.

        They are left after the block has ended, and are not cancelled if they are quick about it.
        """
        leaving = anyio.Event()
        shield = anyio.CancelScope(shield=True)
        calls = Calls()

        async def keep_up() -> None:
            stay_up = partial(self._stay_up, runner, leaving)
            with shield:
                await supervise("provider", partial(calls.call, "lifespan", stay_up, math.inf))

        try:
            async with calls.draining(), anyio.create_task_group() as tasks:
                tasks.start_soon(keep_up)
                try:
                    yield
                finally:
                    leaving.set()
                    shield.deadline = anyio.current_time() + _TEARDOWN_DEADLINE
        finally:
            self._state_directory.release()

    async def _stay_up(self, runner: PodRunner, leaving: anyio.Event) -> None:
        if leaving.is_set():
            return
        async with self.client.lifespan(runner.lifespan()):
            await leaving.wait()
        if not leaving.is_set():  # as when a task in its task group is cancelled from outside
            error = RuntimeError("its lifespan has ended by itself")
            self.client.note_failure(error)
            raise error

    def _context(self, addresses: Sequence[str]) -> Context:
        return Context(
            config=self.spec.config,
            node_addresses=tuple(addresses),
            owner=self.owner,
            cluster_domain=self.spec.cluster_domain,
            log=structlog.get_logger(provider=self.spec.name),
            changed=lambda key: self.run_hints.put(str(key)),
            node_changed=self.node_hints.put,
            _event=self._note_event,
            _state_dir=self._state_directory.claim,
            _nodes=self.nodes,
            _manages_nodes=not self.spec.node_names,
            _credentials=self.spec.credentials,
        )

    def _note_event(self, key: str, reason: str, message: str, warning: bool) -> None:
        event = PodEvent(as_text(reason), as_text(message), bool(warning))
        self.notices.put((str(key), event))

    def _note_bad_answer(self, key: str, problem: str) -> None:
        self.notices.put((key, BadAnswer(problem)))


@contextmanager
def measured(method: str) -> Iterator[None]:
    """Count and time a call of the back end, for the metrics and the trace.

    This goes around calls of the runner. What a runner makes of one call, such as a container's
    failed pull, shows in the pod's status and is no error of the provider.
    """
    with PROVIDER_CALLS.labels(method).time(), traces.span(f"provider.{method}"):
        try:
            yield
        except Exception:
            PROVIDER_ERRORS.labels(method).inc()
            raise
