"""`PodRunner`, the one protocol through which `pods/` runs pods, and what a runner gets in return.

There are two runners. `whole_pods.py` hands each pod to a `Provider`, and `containers/runner.py`
runs a pod's containers one by one on a `ContainerRuntime`. To their callers they are alike: every
`Run` here stands for a whole pod, and every state is that of a whole pod.
"""

from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from anyio.abc import ByteStream

from vknode.backend.client import ProviderClient
from vknode.contract.access import LogChunk, LogOptions, Stats, Streams
from vknode.contract.node import NodeDescription
from vknode.contract.pod import Pod
from vknode.contract.run import Run
from vknode.contract.state import RetryLater, State
from vknode.podspec.resources import ResourcesByName

ProbeCounts: TypeAlias = Counter[tuple[str, str, bool | None]]
"""This counts probes by container, kind of probe and result. None stands for no verdict."""


class PodRunner(Protocol):
    """Runs pods on a back end.

    Its async methods raise whatever the provider raises, or TimeoutError. A method that has no
    docstring means what it means on a `Provider`.
    """

    def lifespan(self) -> AbstractAsyncContextManager[object]:
        """Hold the runner's own tasks. This is entered inside the provider's lifespan."""

    async def describe_node(self, name: str) -> NodeDescription: ...

    # The life of a run, in order.

    async def prepare(self, run: Run) -> None:
        """Do what must come before the record of a start. It takes no time worth mentioning."""

    async def undo_prepare(self, run: Run) -> None:
        """Remove what `prepare` may have made for a run that was never started."""

    async def start(self, run: Run, pod: Pod) -> State: ...

    def keep_running(self, run: Run) -> None:
        """Take note that the pod is meant to run, as its manifest now is. Call it after edits."""

    def resize(self, run: Run, granted: ResourcesByName) -> None:
        """Give the containers these resources, if `resizes` is set. `Resized` reports follow."""

    async def update(self, run: Run, pod: Pod) -> None: ...

    async def stop(self, run: Run, grace: float) -> State | None: ...

    async def remove(self, run: Run) -> None: ...

    def release(self, key: str) -> None:
        """Stop looking after a run and leave it as it is, since its node is no longer ours."""

    # What the back end has.

    async def observe(self, runs: Sequence[Run]) -> Mapping[str, State | None]:
        """Return the states of these runs by key. None stands for an answer that was no state."""

    async def discover(self) -> list[Run]: ...

    def is_starting(self, key: str) -> bool:
        """Say whether a part of the run is being started, although `start` may have returned."""

    def awaits_news(self, key: str) -> bool:
        """Say whether a part of the run is about to change, so that it should be polled closely."""

    # What users ask for. Except in `port_forward`, each run has its `container` set.

    def logs(self, run: Run, options: LogOptions) -> AsyncGenerator[LogChunk, None]: ...

    async def exec(self, run: Run, command: Sequence[str], streams: Streams) -> int: ...

    async def attach(self, run: Run, streams: Streams) -> None: ...

    async def port_forward(self, run: Run, port: int) -> ByteStream: ...

    async def stats(self, node: str, runs: Sequence[Run]) -> Stats: ...

    def probe_counts(self, key: str) -> ProbeCounts:
        """Return the results of the probes that the runner itself has made of this run."""


@dataclass(frozen=True, kw_only=True)
class RunnerCallbacks:
    """These are what a runner that starts containers by itself needs from whoever drives it."""

    admit: Callable[[Run], None]
    """This raises RetryLater if no container of the run's pod may start."""
    resolve: Callable[[Run, Sequence[str]], Awaitable[Pod]]
    """This resolves the run's pod at the given addresses, or raises RetryLater. If `run.container`
    is set, that container's variables are fresh and complete."""
    wait_to_start: Callable[[Run], Awaitable[None]]
    """This returns when a container of the run's pod may be started, which may be never."""
    report: Callable[[str, State], None]
    """This takes the key and the state of a run that has changed without being asked about."""


RunnerFactory: TypeAlias = Callable[[ProviderClient, RunnerCallbacks], PodRunner]


def callbacks_without_pods(report: Callable[[str, State], None]) -> RunnerCallbacks:
    """Return callbacks with which a runner can stop containers, but not start them."""

    async def resolve(run: Run, addresses: Sequence[str]) -> Pod:
        raise RetryLater("nothing works on pods")

    async def wait_to_start(run: Run) -> None:
        pass

    return RunnerCallbacks(
        admit=lambda run: None, resolve=resolve, wait_to_start=wait_to_start, report=report
    )
