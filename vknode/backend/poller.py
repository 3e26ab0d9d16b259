"""Asking a runner about its runs in batches, and carrying each report to whoever follows the run.

A run is observed when the provider hints at it, and otherwise at `poll_interval`. One whose end or
existence is awaited is polled *closely*, which is at `min_poll_interval`. While the ping fails,
nothing is asked.

Every report comes up through `Poller.report`, whether it answers a poll or the runner has made it
unasked.
"""

from dataclasses import dataclass
from typing import Protocol

import anyio

from vknode.backend.answers import blocked_by
from vknode.backend.hosted import HostedProvider, measured
from vknode.backend.runner import PodRunner
from vknode.concurrency.backoff import Backoff
from vknode.concurrency.broadcast import Broadcast, Changes, Notifier
from vknode.contract.run import Run, parse_key
from vknode.contract.state import RetryLater, State
from vknode.errors import explain
from vknode.telemetry.failures import FailureLog

_BATCHING_PAUSE = 0.02  # so that hints which come close together share one call


class Follower(Protocol):
    """A follower is a pod, or an orphan, that wants to hear about one run."""

    @property
    def run(self) -> Run: ...

    @property
    def is_busy(self) -> bool:
        """Say whether a call about the run is under way, whose answer may outdate a poll's."""

    def observed(self, report: State | None) -> None:
        """Take in a report. None stands for an answer that was no state."""


@dataclass(slots=True)
class _Followed:
    follower: Follower
    closely: bool


class Poller:
    """Polls the runs that are followed. All keys here are those of whole pods."""

    def __init__(self, provider: HostedProvider, runner: PodRunner) -> None:
        self._provider = provider
        self._runner = runner
        self._followed: dict[str, _Followed] = {}
        self._awaited: set[str] = set()  # these are polled closely
        self._hinted: set[str] = set()
        self._hinted_too_early: set[str] = set()  # a start or a stop was under way
        self._requests = Notifier()
        self._failures = FailureLog("provider.observe")
        self._interval = provider.capabilities.poll_interval
        self._least_interval = provider.capabilities.min_poll_interval
        self._backoff = Backoff(self._least_interval, self._interval)
        self.has_polled = Broadcast(False)
        """This turns True once the runs that were there at the start have been asked about."""

    def follow(self, key: str, follower: Follower, *, closely: bool) -> None:
        """Begin to poll a run, or go on. Call this again once the follower is no longer busy."""
        self._followed[key] = _Followed(follower, closely)
        self._review(key)

    def forget(self, key: str, follower: Follower) -> None:
        """Stop polling a run, unless somebody else has come to follow it."""
        followed = self._followed.get(key)
        if followed and followed.follower is follower:
            del self._followed[key]
            self._awaited.discard(key)
            self._hinted.discard(key)
            self._hinted_too_early.discard(key)

    def report(self, key: str, state: State | None) -> None:
        """Hand a run's state to its follower, if it has one."""
        followed = self._followed.get(key)
        if followed:
            followed.follower.observed(state)
            self._review(key)

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._take_hints)
            await self._poll_forever()

    async def _take_hints(self) -> None:
        async for key in self._provider.run_hints:
            parts = parse_key(key)  # it may be the key of a container
            if parts and parts.pod_key in self._followed:
                self._hinted.add(parts.pod_key)
                self._requests.notify()

    def _review(self, key: str) -> None:
        """Decide anew how soon a run is polled, after a change in it or in its follower."""
        followed = self._followed[key]
        if not (followed.closely or self._runner.awaits_news(key)):
            self._awaited.discard(key)
        elif key not in self._awaited:
            self._awaited.add(key)
            self._requests.notify()
        if key in self._hinted_too_early and not followed.follower.is_busy:
            self._hinted_too_early.remove(key)
            self._hinted.add(key)
            self._requests.notify()

    async def _poll_forever(self) -> None:
        health = self._provider.health
        changes = Changes(self._requests, health)
        next_full_poll = 0.0
        next_poll = 0.0  # no sooner than this, except for runs with a hint
        failed: set[str] = set()
        while True:
            if not health.value.healthy:
                await changes.wait()
                continue

            now = anyio.current_time()
            keys = self._hinted | failed
            if now >= next_poll and now >= next_full_poll:
                keys |= self._followed.keys()
                next_poll = now + self._least_interval
                next_full_poll = now + self._interval
            elif now >= next_poll and (self._awaited or failed):
                keys |= self._awaited
                next_poll = now + self._least_interval

            pause_after_failure = await self._poll(keys)
            self.has_polled.set(True)
            if pause_after_failure:
                failed = keys
                await anyio.sleep(pause_after_failure)
                await changes.wait(0)
            else:
                failed = set()
                await anyio.sleep(_BATCHING_PAUSE)
                due = next_poll if self._awaited else max(next_poll, next_full_poll)
                await changes.wait(due - anyio.current_time())

    async def _poll(self, keys: set[str]) -> float:
        """Observe these runs. Return how long to pause if that has failed, and otherwise 0."""
        followers = {key: self._followed[key].follower for key in keys & self._followed.keys()}
        asked = {key: follower for key, follower in followers.items() if not follower.is_busy}
        hinted = followers.keys() & self._hinted
        self._hinted -= hinted
        self._hinted_too_early -= hinted
        self._hinted_too_early |= hinted - asked.keys()
        # A poll leaves out what is being started, and that may be just what the hint was about.
        partly_answered = {key for key in hinted if self._runner.is_starting(key)}
        try:
            reports = await self._observe([follower.run for follower in asked.values()])
        except Exception as error:
            self._failures.failed(explain(error))
            self._hinted |= partly_answered & self._followed.keys()
            return self._pause_after(error)
        self._failures.succeeded()
        self._backoff.reset()

        for key, state in reports.items():
            followed = self._followed.get(key)
            if followed and followed.follower is asked[key]:
                self.report(key, state)
        for key in partly_answered & self._followed.keys():
            if self._runner.is_starting(key):
                self._hinted_too_early.add(key)  # the runner reports when that start is over
            else:
                self._hinted.add(key)
                self._requests.notify()
        return 0

    async def _observe(self, runs: list[Run]) -> dict[str, State | None]:
        if not runs:
            return {}
        with measured("observe"):
            return dict(await self._runner.observe(runs))

    def _pause_after(self, error: Exception) -> float:
        pause = None
        if isinstance(error, RetryLater):
            _, pause = blocked_by(error)
        return max(pause or self._backoff.delay(), self._least_interval, _BATCHING_PAUSE)
