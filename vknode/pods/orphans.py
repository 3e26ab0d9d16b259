"""The runs of our nodes that belong to no pod. They are found by a sweep, killed and removed.

A run becomes an *orphan* when its pod is deleted while no agent is looking, or when it turns up
after it was given up for lost. `roster.py` remembers the nodes that have gone in the same way.
"""

from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field

import anyio
import structlog

from vknode.backend.hosted import HostedProvider, PingResult, measured
from vknode.backend.poller import Poller
from vknode.backend.rules.stopping import kill_interval
from vknode.backend.runner import PodRunner, RunnerFactory, callbacks_without_pods
from vknode.concurrency.backoff import Backoff
from vknode.concurrency.broadcast import Changes, Notifier
from vknode.contract.run import KeyParts, Run, node_prefix, parse_key
from vknode.contract.state import Ended, Gone, Running, State, Waiting
from vknode.errors import explain
from vknode.telemetry.failures import FailureLog
from vknode.telemetry.metrics import ORPHANS_REMOVED

log = structlog.get_logger()

_LEAST_INTERVAL = 1  # between sweeps, while a fleet's nodes are being taken


@dataclass
class _Orphan:
    """This is the poller's `Follower` of an orphan that has been killed."""

    run: Run
    ended: anyio.Event = field(default_factory=anyio.Event)
    is_busy = False

    def observed(self, report: State | None) -> None:
        if not isinstance(report, Waiting | Running):
            self.ended.set()


class Orphans:
    """Finds and removes orphans."""

    def __init__(
        self,
        provider: HostedProvider,
        runner: PodRunner,
        poller: Poller,
        is_claimed: Callable[[KeyParts], bool],
    ) -> None:
        self._provider = provider
        self._runner = runner
        self._poller = poller
        self._is_claimed = is_claimed
        self._being_removed: set[str] = set()

    async def sweep_forever(
        self,
        period: float,
        node_taken: Notifier,
        sweepable: Callable[[Sequence[Run]], Awaitable[Collection[str]]],
    ) -> None:
        """Sweep each period, and when a node is taken.

        Given the runs that were found, `sweepable` names the nodes whose pods are all known.
        """
        changes = Changes(self._provider.health, node_taken)
        failures = FailureLog("provider.discover")
        pause = min(period, _LEAST_INTERVAL)
        async with anyio.create_task_group() as tasks:
            while True:
                if not self._provider.health.value.healthy:
                    await changes.wait()
                    continue
                try:
                    found = await self.discover()
                    for run in self.among(found, await sweepable(found)):
                        log.info("pod.orphan_found", key=run.key)
                        tasks.start_soon(self.remove, run)
                    failures.succeeded()
                except Exception as error:
                    failures.failed(explain(error))
                await anyio.sleep(pause)
                await changes.wait(period - pause)

    async def discover(self) -> list[Run]:
        with measured("discover"):
            return await self._runner.discover()

    def among(self, found: list[Run], nodes: Collection[str]) -> Iterator[Run]:
        """Yield these nodes' orphans that nobody is removing yet. The caller must `remove` each."""
        by_prefix = {node_prefix(self._provider.owner, name): name for name in nodes}
        for run in found:
            parts = parse_key(run.key)
            if not parts or parts.node_prefix not in by_prefix or self._is_claimed(parts):
                continue
            if parts.pod_key not in self._being_removed:
                self._being_removed.add(parts.pod_key)
                yield Run(key=parts.pod_key, handle=run.handle, node=by_prefix[parts.node_prefix])

    async def remove(self, run: Run) -> None:
        """Kill and remove an orphan, and keep trying until that is done."""
        failures = FailureLog("orphan.remove", key=run.key)
        backoff = Backoff(0.1, 30)
        while run.key in self._being_removed:
            try:
                await self._kill(_Orphan(run))
                with measured("remove"):
                    await self._runner.remove(run)
                self._being_removed.remove(run.key)
                ORPHANS_REMOVED.inc()
            except Exception as error:
                failures.failed(explain(error))
                await anyio.sleep(backoff.delay())

    async def _kill(self, orphan: _Orphan) -> None:
        """Kill until the end is known. Like a pod's run, it is killed once more after that."""
        run = orphan.run
        try:
            while True:
                with measured("stop"):
                    state = await self._runner.stop(run, 0)
                if isinstance(state, Ended | Gone) or orphan.ended.is_set():
                    return
                self._poller.follow(run.key, orphan, closely=True)
                with anyio.move_on_after(kill_interval(self._provider.capabilities)):
                    await orphan.ended.wait()
        finally:
            self._poller.forget(run.key, orphan)


async def clear(
    provider: HostedProvider, make_runner: RunnerFactory, nodes: Collection[str], timeout: float
) -> None:
    """End every run of nodes that are being thrown away. Failures are only logged."""

    def report(key: str, state: State) -> None:
        poller.report(key, state)

    runner = make_runner(provider.client, callbacks_without_pods(report))
    poller = Poller(provider, runner)
    orphans = Orphans(provider, runner, poller, is_claimed=lambda _: False)
    provider.health.set(PingResult(True))  # nothing pings it any more
    try:
        with anyio.fail_after(timeout):
            async with provider.running(runner), anyio.create_task_group() as polling:
                polling.start_soon(poller.run)
                async with anyio.create_task_group() as removals:
                    for run in orphans.among(await orphans.discover(), nodes):
                        removals.start_soon(orphans.remove, run)
                polling.cancel_scope.cancel()
    except Exception as error:
        log.warning("workloads.left_behind", error=explain(error))
