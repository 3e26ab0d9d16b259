"""The `PodRunner` of a `Provider`, which runs whole pods by itself.

There is nothing to add to such a back end, so each call goes straight on to `client.py`.
"""

from collections import Counter
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext

from anyio.abc import ByteStream

from vknode.backend.client import ProviderClient
from vknode.backend.runner import PodRunner, ProbeCounts
from vknode.contract.access import LogChunk, LogOptions, Stats, Streams
from vknode.contract.node import NodeDescription
from vknode.contract.pod import Pod
from vknode.contract.run import Run
from vknode.contract.state import State
from vknode.podspec.resources import ResourcesByName


class WholePodRunner(PodRunner):
    """Hands each pod to the provider as one run. It keeps no state and has no task."""

    def __init__(self, client: ProviderClient) -> None:
        self._client = client

    def lifespan(self) -> AbstractAsyncContextManager[object]:
        return nullcontext()

    async def describe_node(self, name: str) -> NodeDescription:
        return await self._client.describe_node(name)

    async def prepare(self, run: Run) -> None:
        pass

    async def undo_prepare(self, run: Run) -> None:
        pass

    async def start(self, run: Run, pod: Pod) -> State:
        return await self._client.start(run, pod)

    def keep_running(self, run: Run) -> None:
        pass

    def resize(self, run: Run, granted: ResourcesByName) -> None:
        raise NotImplementedError

    async def update(self, run: Run, pod: Pod) -> None:
        await self._client.update(run, pod)

    async def stop(self, run: Run, grace: float) -> State | None:
        return await self._client.stop(run, grace)

    async def remove(self, run: Run) -> None:
        await self._client.remove(run)

    def release(self, key: str) -> None:
        pass

    async def observe(self, runs: Sequence[Run]) -> Mapping[str, State | None]:
        return await self._client.observe(runs)

    async def discover(self) -> list[Run]:
        return await self._client.discover()

    def is_starting(self, key: str) -> bool:
        return False

    def awaits_news(self, key: str) -> bool:
        return False

    def logs(self, run: Run, options: LogOptions) -> AsyncGenerator[LogChunk, None]:
        return self._client.logs(run, options)

    async def exec(self, run: Run, command: Sequence[str], streams: Streams) -> int:
        return await self._client.exec(run, command, streams)

    async def attach(self, run: Run, streams: Streams) -> None:
        await self._client.attach(run, streams)

    async def port_forward(self, run: Run, port: int) -> ByteStream:
        return await self._client.port_forward(run, port)

    async def stats(self, node: str, runs: Sequence[Run]) -> Stats:
        return await self._client.stats(node, runs)

    def probe_counts(self, key: str) -> ProbeCounts:
        return Counter()
