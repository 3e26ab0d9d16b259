"""The stages of a pod's life. Times are the event loop's. `lifecycle.py` moves between them."""

import math
import zlib
from dataclasses import dataclass, replace
from typing import Self, TypeAlias

from vknode.contract.pod import Pod
from vknode.contract.state import Blocked, Ended, Present
from vknode.pods.actions import Action
from vknode.pods.checkpoint import Checkpoint
from vknode.pods.status.pod import PodFailure

_DELAYS = (0.1, 15)


@dataclass(frozen=True, slots=True)
class Retry:
    failures: int = 0
    at: float = 0

    def later(self, now: float, delay: float | None = None) -> Self:
        """After one more failure. Without a `delay`, it backs off."""
        first, cap = _DELAYS
        if delay is None:
            jitter = zlib.crc32(repr(now).encode()) / 2**32  # spreads retries, yet is repeatable
            delay = min(first * 2 ** min(self.failures, 32), cap) * (1 - jitter / 5)
        return replace(self, failures=self.failures + 1, at=now + max(delay, first))


@dataclass(frozen=True, slots=True)
class StartRetry(Retry):
    """What earlier tries to start this attempt have left behind. None created anything."""

    why: Blocked | None = None
    recorded: bool = False
    """Whether one of them may have stored the stage `Starting`."""


@dataclass(frozen=True, slots=True)
class Pending:
    """Waiting for admission, for a healthy provider, or for a back-off to end."""

    checkpoint: Checkpoint
    retry: StartRetry = StartRetry()


@dataclass(frozen=True, slots=True)
class Queued:
    """Admitted. It waits for a start slot, and then has its references resolved."""

    checkpoint: Checkpoint
    retry: StartRetry
    announce_at: float


@dataclass(frozen=True, slots=True)
class Recording:
    """The start is being stored in the API, so that no crash can make it happen twice."""

    checkpoint: Checkpoint
    retry: StartRetry
    resolved: Pod


@dataclass(frozen=True, slots=True)
class Starting:
    """`start` is running, or was refused a moment ago and is about to be called again."""

    checkpoint: Checkpoint
    retry: StartRetry
    resolved: Pod
    show_at: float
    """When the status begins to show the wait, or 0 if it does already."""


@dataclass(frozen=True, slots=True)
class Unconfirmed:
    """`start` may have been called, and the provider has not yet said whether the run exists."""

    checkpoint: Checkpoint
    report: Present | None = None
    gone_since: float = math.inf


@dataclass(frozen=True, slots=True)
class Active:
    """The run exists. `report` is None until the provider has been asked about an adopted one."""

    checkpoint: Checkpoint
    report: Present | None = None
    given: Pod | None = None
    """What the provider last got, if it takes updates."""
    retry: Retry = Retry()


@dataclass(frozen=True, slots=True)
class Restarting:
    """The run has ended. It is cleaned up before the next attempt."""

    checkpoint: Checkpoint
    report: Ended
    todo: tuple[Action, ...]
    retry: Retry = Retry()


@dataclass(frozen=True, slots=True)
class Stopping:
    """The run may exist, and must end."""

    checkpoint: Checkpoint
    report: Present | None
    failure: PodFailure | None
    kill_at: float = math.inf
    killed: bool = False
    """Whether a kill has returned."""
    gone_since: float = math.inf
    retry: Retry = Retry()


@dataclass(frozen=True, slots=True)
class Finished:
    """The last run has ended. The pod stays, with its logs, until it is deleted."""

    checkpoint: Checkpoint
    report: Ended
    failure: PodFailure | None
    todo: tuple[Action, ...]
    retry: Retry = Retry()


@dataclass(frozen=True, slots=True)
class Removing:
    """What is left of its runs is removed, and then the pod. With nothing to do, it is gone."""

    checkpoint: Checkpoint
    todo: tuple[Action, ...]
    retry: Retry = Retry()


Unstarted: TypeAlias = Pending | Queued | Recording | Starting
PodState: TypeAlias = Unstarted | Unconfirmed | Active | Restarting | Stopping | Finished | Removing
