"""The stages of a pod's life. `lifecycle.py` moves between them.

Times are the event loop's. Every stage has the pod's `checkpoint`, which is the part of its state
that outlives the agent. A `todo` is a list of clean-up actions, which are done one by one.
"""

import math
from dataclasses import dataclass, replace
from typing import Self, TypeAlias

from vknode.backend.rules.retries import POD_ACTION
from vknode.contract.pod import Pod
from vknode.contract.state import Blocked, Ended, Present
from vknode.pods.actions import Action
from vknode.pods.checkpoint import Checkpoint
from vknode.pods.status.pod import PodFailure


@dataclass(frozen=True, slots=True)
class Retry:
    """This counts the failures of an action in a row, and says when it may be tried again."""

    failures: int = 0
    at: float = 0

    def later(self, now: float, delay: float | None = None) -> Self:
        """Return the retry after one more failure. Without a `delay`, it backs off."""
        at = POD_ACTION.next_try(self.failures, now, delay)
        return replace(self, failures=self.failures + 1, at=at)


@dataclass(frozen=True, slots=True)
class StartRetry(Retry):
    """This is what earlier tries to start an attempt have left behind. None created anything."""

    why: Blocked | None = None
    recorded: bool = False
    """If True, one of those tries may have stored the stage `Starting` in the API."""


@dataclass(frozen=True, slots=True)
class Pending:
    """The pod waits for admission, for a healthy provider, or for a back-off to end."""

    checkpoint: Checkpoint
    retry: StartRetry = StartRetry()


@dataclass(frozen=True, slots=True)
class Queued:
    """The pod is admitted. It waits for a start slot, and then has its references resolved."""

    checkpoint: Checkpoint
    retry: StartRetry
    announce_at: float
    """If the pod still waits at this time, it gets the Event `Queued`."""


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
    """At this time the status begins to show the wait. It is 0 if the status shows it already."""


@dataclass(frozen=True, slots=True)
class Unconfirmed:
    """`start` may have been called, and the provider has not yet said whether the run exists."""

    checkpoint: Checkpoint
    report: Present | None = None
    gone_since: float = math.inf
    """This is when the provider first said `Gone`. See `settling.py`."""


@dataclass(frozen=True, slots=True)
class Active:
    """The run exists. `report` is None until the provider has been asked about an adopted one."""

    checkpoint: Checkpoint
    report: Present | None = None
    given: Pod | None = None
    """This is the pod as the provider last got it, if the provider takes updates."""
    retry: Retry = Retry()
    doubt_until: float = 0
    """Until this time, `Gone` is not believed. At adoption it is infinite. See `settling.py`."""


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
    """This turns True once a call of `stop` with no grace has returned."""
    gone_since: float = math.inf
    doubt_until: float = 0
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
