"""What is known about one container of a pod, across its attempts."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

import anyio

from vknode import clock
from vknode.contract.restarts import lost, next_streak, restart_delay
from vknode.contract.state import Ended, Gone, Present, Running, State, Waiting
from vknode.runtime.decide import Observed, Role

_RETRY_DELAYS = (1, 2, 5, 10, 20, 40, 80, 160, 300)
_LEAST_DELAY = 0.1


@dataclass(frozen=True, slots=True)
class KillRequest:
    """The decision to stop one container of a pod that goes on."""

    why: str
    kill_at: float
    rerun: bool


@dataclass(slots=True, eq=False)
class ContainerState:
    name: str
    position: int
    role: Role
    spec: Mapping[str, Any]
    """The container's, for its probes and hooks. Empty if it has none that count."""
    attempt: int = 0
    handle: str = ""
    state: Present | None = None
    """Of `attempt`; None if there has been none."""
    previous: Ended | None = None
    streak: int = 0
    not_before: float = 0
    waiting_reason: Waiting | None = None
    """Why the next attempt could not be started."""
    failed_starts: int = 0
    unsure: bool = False
    """Whether `attempt` may not have begun. If it turns out to be gone, it does not count."""
    busy: bool = False
    """Whether a task is starting or stopping it."""

    image: str = ""
    """What `attempt` was started from."""
    failed_pulls: int = 0
    pull_at: float = 0
    holding: bool = False
    started: bool = True
    ready: bool = True
    """These three are the word of its hook and its probes, as against the runtime's."""
    sentence: KillRequest | None = None
    work: anyio.CancelScope | None = None
    """Around what should not outlast the pod's wish to start it."""
    watch: anyio.CancelScope | None = None
    """Around the probes of `attempt`, once they have begun."""

    def __post_init__(self) -> None:
        self._expect_probes()

    def _expect_probes(self) -> None:
        self.holding = "postStart" in self.spec.get("lifecycle", {})
        self.started = not (self.holding or "startupProbe" in self.spec)
        self.ready = "readinessProbe" not in self.spec

    @property
    def probed(self) -> Present | None:
        """Its state, with the verdict of its probes."""
        if isinstance(state := self.state, Running) and not (self.started and self.ready):
            return replace(state, started=state.started and self.started, ready=False)
        return state

    @property
    def observed(self) -> Observed:
        return Observed(
            role=self.role,
            state=self.probed,
            not_before=self.not_before,
            holding=self.holding,
            killing=self.sentence is not None,
            rerun=bool(self.sentence and self.sentence.rerun),
        )

    def age(self) -> float:
        began = isinstance(self.state, Running) and self.state.started_at
        return clock.now().timestamp() - began.timestamp() if began else 0

    def condemn(self, why: str, grace: float, *, rerun: bool) -> None:
        self.sentence = self.sentence or KillRequest(why, anyio.current_time() + grace, rerun)

    @property
    def kill_at(self) -> float:
        return self.sentence.kill_at if self.sentence else math.inf

    def unwatch(self) -> None:
        if self.watch:
            self.watch.cancel()
            self.watch = None

    @property
    def next_attempt(self) -> int:
        return self.attempt + (self.state is not None)

    def begin(self, state: State) -> None:
        """Move on to the next attempt."""
        self.suspect(self.next_attempt)
        self.saw(lost(state) if isinstance(state, Gone) else state)

    def suspect(self, attempt: int, handle: str = "") -> None:
        """Move on to an attempt that may exist."""
        self.previous = self.state if isinstance(self.state, Ended) else None
        self.attempt, self.handle, self.unsure = attempt, handle, True
        self.state, self.sentence = self.waiting_reason or Waiting(), None
        self.unwatch()
        self._expect_probes()

    def saw(self, state: State) -> None:
        before, now = self.state, clock.now()
        if isinstance(before, Ended):
            return
        unsure, self.unsure = self.unsure, False
        if unsure and isinstance(state, Gone):
            self.state, self.previous = self.previous, None
            self.attempt -= self.state is not None
            self.handle = self.state.handle if self.state else ""
            return
        self.waiting_reason, self.failed_starts = None, 0
        state = lost(state) if isinstance(state, Gone) else state
        self.handle = state.handle or self.handle
        began = before.started_at if isinstance(before, Running) else None
        if isinstance(state, Running) and not state.started_at:
            state = replace(state, started_at=began or now)
        elif isinstance(state, Ended):
            finished = state.finished_at or now
            state = replace(state, started_at=state.started_at or began, finished_at=finished)
            self.unwatch()
            self.streak = next_streak(self.streak, state)
            self.not_before = finished.timestamp() + restart_delay(self.streak)
        self.state = replace(state, handle=self.handle)

    def hinder(self, why: Waiting, delay: float | None = None) -> None:
        if delay is None:
            delay = _RETRY_DELAYS[min(self.failed_starts, len(_RETRY_DELAYS) - 1)]
        self.failed_starts += 1
        self.waiting_reason, self.not_before = (
            why,
            clock.now().timestamp() + max(delay, _LEAST_DELAY),
        )

    def restore(self, status: Mapping[str, Any]) -> None:
        """Carry on from a published container status."""
        state, last = status.get("state", {}), status.get("lastState", {}).get("terminated")
        self.attempt = self.streak = status.get("restartCount", 0)
        self.handle = status.get("containerID", "").partition("://")[2]
        self.image = status.get("image", "")
        if running := state.get("running"):
            self.state = Running(started_at=_time(running.get("startedAt")))
            self.started = self.started or status.get("started", True)
            self.holding = self.holding and not self.started
            self.ready = self.ready or status.get("ready", False)
        elif ended := state.get("terminated") or last:
            self.saw(ended_from(ended))
        if last and "waiting" not in state:
            self.previous = ended_from(last)

    def report(self, *, restarting: bool) -> Present:
        """Its state as the pod should show it."""
        state = self.probed
        previous, restarts = self.previous, self.attempt
        if isinstance(state, Waiting) and previous:
            restarts -= 1  # a restart counts once it runs
        if isinstance(state, Ended) and restarting:
            delay = restart_delay(self.streak)
            message = f"back-off {delay}s restarting failed container {self.name}"
            waiting = Waiting(reason="CrashLoopBackOff", message=message) if delay else Waiting()
            previous = state
            state = self.waiting_reason or waiting
        state = state or self.waiting_reason or Waiting()
        return replace(state, handle=self.handle, restarts=restarts, previous=previous)


def _time(text: str | None) -> datetime | None:
    return datetime.fromisoformat(text) if text else None


def ended_from(terminated: Mapping[str, Any]) -> Ended:
    return Ended(
        exit_code=terminated["exitCode"],
        reason=terminated.get("reason", ""),
        message=terminated.get("message", ""),
        handle=terminated.get("containerID", "").partition("://")[2],
        started_at=_time(terminated.get("startedAt")),
        finished_at=_time(terminated.get("finishedAt")),
    )
