"""Asking the provider about runs, in batches, and handing on what it says.

A run is observed when the provider hints at it, and otherwise at `poll_interval`. One whose end or
existence is awaited is observed at `min_poll_interval`. While the ping fails, nothing is asked.
"""

from typing import Protocol

import anyio

from vknode.concurrency.backoff import Backoff
from vknode.concurrency.broadcast import Broadcast, Changes, Notifier
from vknode.contract.answers import blocked_by
from vknode.contract.run import Run, parse_key
from vknode.contract.state import RetryLater, State
from vknode.errors import explain
from vknode.provider_client import ProviderClient
from vknode.telemetry.failures import FailureLog

_BATCHING = 0.02


class Target(Protocol):
    @property
    def run(self) -> Run: ...
    @property
    def busy(self) -> bool: ...
    def observed(self, report: State | None) -> None: ...


class Poller:
    def __init__(self, provider: ProviderClient) -> None:
        self._provider = provider
        self._targets: dict[str, Target] = {}
        self._awaited: set[str] = set()
        self._hinted: set[str] = set()
        self._requests = Notifier()
        self._failures = FailureLog("provider.observe")
        interval, least = provider.declared.poll_interval, provider.declared.min_poll_interval
        self._least = min(least, interval) if least == 1 else least
        self._interval = max(interval, self._least)
        self._backoff = Backoff(self._least, self._interval)
        self.has_polled = Broadcast(False)
        """Whether the provider has been asked about the runs that were there at the start."""

    def follow(self, key: str, target: Target, *, closely: bool) -> None:
        """Call it again when the target is no longer busy, for a hint may have had to wait."""
        self._targets[key] = target
        if key in self._hinted or (closely and key not in self._awaited):
            self._requests.notify()
        (self._awaited.add if closely else self._awaited.discard)(key)

    def forget(self, key: str, target: Target) -> None:
        if self._targets.get(key) is target:
            del self._targets[key]
            self._awaited.discard(key)
            self._hinted.discard(key)

    def hint(self, key: str) -> None:
        """`key` is a pod's or a container's."""
        if (parts := parse_key(key)) and parts.pod_key in self._targets:
            self._hinted.add(parts.pod_key)
            self._requests.notify()

    async def run(self) -> None:
        health = self._provider.health
        changes, poll_all_at, poll_at = Changes(self._requests, health), 0.0, 0.0
        failed: set[str] = set()
        while True:
            if not health.value.healthy:
                await changes.wait()
                continue
            now, keys = anyio.current_time(), self._hinted | failed
            if now >= poll_at and (now >= poll_all_at or self._awaited or failed):
                keys |= self._targets.keys() if now >= poll_all_at else self._awaited
                poll_at = now + self._least
                poll_all_at = now + self._interval if now >= poll_all_at else poll_all_at
            pause = await self._observe(keys)
            self.has_polled.set(True)
            failed = keys if pause else set()
            await anyio.sleep(max(pause, _BATCHING))
            due = poll_at if self._awaited else max(poll_at, poll_all_at)
            await changes.wait(0 if pause else due - anyio.current_time())

    async def _observe(self, keys: set[str]) -> float:
        """Returns how long to pause after a failure, or 0."""
        known = keys & self._targets.keys()
        targets = {key: self._targets[key] for key in known if not self._targets[key].busy}
        self._hinted -= targets.keys()
        try:
            runs = [target.run for target in targets.values()]
            reports = await self._provider.observe(runs) if runs else {}
        except Exception as error:
            self._failures.failed(explain(error))
            asked = blocked_by(error)[1] if isinstance(error, RetryLater) else None
            return max(asked or self._backoff.delay(), self._least, _BATCHING)
        self._failures.succeeded()
        self._backoff.reset()
        for key, report in reports.items():
            if self._targets.get(key) is targets[key]:
                targets[key].observed(report)
        return 0
