"""Runs of our nodes that belong to no pod. They are killed and removed."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

import anyio
import structlog

from vknode.concurrency.backoff import Backoff
from vknode.concurrency.broadcast import Changes
from vknode.contract.provider import stop_interval
from vknode.contract.run import KeyParts, Run, node_prefix, parse_key
from vknode.contract.state import Ended, Gone, Running, State, Waiting
from vknode.errors import explain
from vknode.pods.poller import Poller
from vknode.provider_client import PingResult, ProviderClient
from vknode.telemetry.failures import FailureLog
from vknode.telemetry.metrics import ORPHANS_REMOVED

log = structlog.get_logger()


@dataclass
class _Orphan:
    run: Run
    ended: anyio.Event = field(default_factory=anyio.Event)
    busy = False

    def observed(self, report: State | None) -> None:
        if not isinstance(report, Waiting | Running):
            self.ended.set()


class Orphans:
    def __init__(
        self,
        provider: ProviderClient,
        poller: Poller,
        nodes: Collection[str],
        claimed: Callable[[KeyParts], bool],
    ) -> None:
        """`nodes` may change. It has those whose pods are all known to `claimed`."""
        self._provider = provider
        self._poller = poller
        self._claimed = claimed
        self._nodes = nodes
        self._removing: set[str] = set()

    async def sweep_forever(self, period: float) -> None:
        health, failures = Changes(self._provider.health), FailureLog("provider.discover")
        async with anyio.create_task_group() as tasks:
            while True:
                if self._provider.health.value.healthy:
                    try:
                        for run in self.among(await self._provider.discover()):
                            log.info("pod.orphan_found", key=run.key)
                            tasks.start_soon(self.remove, run)
                        failures.succeeded()
                    except Exception as error:
                        failures.failed(explain(error))
                await health.wait(period)

    def among(self, found: list[Run]) -> Iterator[Run]:
        """The orphans that nobody is removing yet. The caller must `remove` each."""
        nodes = {node_prefix(self._provider.owner, name): name for name in self._nodes}
        for run in found:
            parts = parse_key(run.key)
            if not parts or parts.node_prefix not in nodes or self._claimed(parts):
                continue
            if parts.pod_key not in self._removing:
                self._removing.add(parts.pod_key)
                yield Run(key=parts.pod_key, handle=run.handle, node=nodes[parts.node_prefix])

    async def remove(self, run: Run) -> None:
        failures, backoff = FailureLog("orphan.remove", key=run.key), Backoff(0.1, 30)
        while run.key in self._removing:
            try:
                await self._kill(_Orphan(run))
                await self._provider.remove(run)
                self._removing.remove(run.key)
                ORPHANS_REMOVED.inc()
            except Exception as error:
                failures.failed(explain(error))
                await anyio.sleep(backoff.delay())

    async def _kill(self, orphan: _Orphan) -> None:
        """Like a pod's run, it gets one more `stop` after it was seen to end."""
        run = orphan.run
        try:
            while not isinstance(await self._provider.stop(run, 0), Ended | Gone):
                if orphan.ended.is_set():
                    return
                self._poller.follow(run.key, orphan, closely=True)
                with anyio.move_on_after(stop_interval(self._provider.declared)):
                    await orphan.ended.wait()
        finally:
            self._poller.forget(run.key, orphan)


async def clear(provider: ProviderClient, nodes: Collection[str], timeout: float) -> None:
    """End every run of a cluster that is about to be thrown away. Failures are only logged."""
    poller = Poller(provider)
    orphans, provider.on_changed = Orphans(provider, poller, nodes, lambda _: False), poller.hint
    provider.health.set(PingResult(True))  # nothing pings it any more
    try:
        with anyio.fail_after(timeout):
            async with provider.running(), anyio.create_task_group() as polling:
                polling.start_soon(poller.run)
                async with anyio.create_task_group() as removals:
                    for run in orphans.among(await provider.discover()):
                        removals.start_soon(orphans.remove, run)
                polling.cancel_scope.cancel()
    except Exception as error:
        log.warning("workloads.left_behind", error=explain(error))
