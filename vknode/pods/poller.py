"""Asking the provider about runs, in batches.

A run is observed when the provider hints at it, every second while a reconcile waits on it, and
otherwise at the provider's poll interval. While the ping fails, nothing is asked or believed.
"""

from collections.abc import Callable, Iterable

import anyio

from vknode.concurrency.backoff import Backoff
from vknode.concurrency.broadcast import Broadcast, Changes, Notifier
from vknode.contract.state import RetryLater
from vknode.errors import explain
from vknode.pods.entry import PodEntry
from vknode.provider_client import ProviderClient
from vknode.telemetry.failures import FailureLog

_CLOSE_INTERVAL = 1
_LEAST_INTERVAL = 0.02


class Poller:
    def __init__(
        self,
        provider: ProviderClient,
        everything: Callable[[], Iterable[PodEntry]],
        wake: Callable[[str], None],
    ) -> None:
        self._provider = provider
        self._everything = everything
        self._wake = wake
        self._hinted: set[PodEntry] = set()
        self._awaited: set[PodEntry] = set()
        self._requests = Notifier()
        self._failures = FailureLog("provider.observe")
        self._backoff = Backoff(_CLOSE_INTERVAL, provider.declared.poll_interval)
        self._not_before = 0.0
        self.adopted = Broadcast(False)
        """Whether the provider has been asked about the runs that were there at the start."""

    def hint(self, pod: PodEntry) -> None:
        self._hinted.add(pod)
        self._requests.notify()

    def look_soon(self, pod: PodEntry) -> None:
        """Observe within a second, and then wake the pod even if nothing has changed."""
        self._awaited.add(pod)
        self._requests.notify()

    async def run(self) -> None:
        health, now = self._provider.health, anyio.current_time()
        changes, next_poll, next_look = Changes(self._requests, health), now, now
        while True:
            while not health.value.healthy:
                await Changes(health).wait()
            now = anyio.current_time()
            batch, awaited = self._hinted, set()
            # A hint that comes during another call has to wait for its end.
            self._hinted = {p for p in batch if p.attempt.launching or self._provider.busy(p.key)}
            if now >= next_look and self._awaited:
                awaited, self._awaited, next_look = self._awaited, set(), now + _CLOSE_INTERVAL
            if now >= next_poll:
                batch.update(self._everything())
                next_poll = now + self._provider.declared.poll_interval

            if not await self._observe(batch | awaited):
                self._awaited |= batch
            self.adopted.set(True)
            for pod in awaited:
                self._wake(pod.id)
            await anyio.sleep(max(_LEAST_INTERVAL, self._not_before - anyio.current_time()))
            if not self._hinted:
                due = min(next_poll, next_look) if self._awaited else next_poll
                await changes.wait(due - anyio.current_time())

    async def _observe(self, batch: set[PodEntry]) -> bool:
        pods = {pod.key: pod for pod in batch if pod.observable}
        try:
            runs = {key: pod.run for key, pod in pods.items()}
            states = await self._provider.observe(runs) if runs else {}
        except Exception as error:
            self._failures.failed(explain(error))
            asked = error.after if isinstance(error, RetryLater) else None
            self._not_before = anyio.current_time() + (asked or self._backoff.delay())
            return False
        self._failures.succeeded()
        self._backoff.reset()
        for key, state in states.items():
            pod = pods[key]
            if pod.key == key and pod.saw(state, self._provider.declared.settling_time):
                self._wake(pod.id)
        return True
