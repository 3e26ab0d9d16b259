"""What the lifecycle asks the reconciler to do, and the events that it gets in return."""

from dataclasses import dataclass
from typing import Any, TypeAlias

from vknode.contract.pod import Pod
from vknode.contract.state import Present, State
from vknode.pods.status.pod import PodFailure


@dataclass(frozen=True)
class Admit:
    """Result: why the pod may not start, or None."""


@dataclass(frozen=True)
class TakeSlot:
    """Result: whether the pod has one of the `max_concurrent_starts`."""


@dataclass(frozen=True)
class Resolve:
    """Result: the pod with its references resolved."""

    starting: bool


@dataclass(frozen=True)
class Record:
    """Write the status and checkpoint, unless anybody else has changed the pod meanwhile."""

    report: Present


@dataclass(frozen=True)
class Publish:
    """Write what differs. It has no result: if it fails, the step is taken again later."""

    report: Present
    failure: PodFailure | None = None


@dataclass(frozen=True)
class Announce:
    """Record an Event. It has no result."""

    reason: str
    message: str
    warning: bool = False


@dataclass(frozen=True)
class Start:
    pod: Pod


@dataclass(frozen=True)
class Update:
    pod: Pod


@dataclass(frozen=True)
class Stop:
    grace: float


@dataclass(frozen=True)
class Remove:
    previous: bool = False


@dataclass(frozen=True)
class Delete:
    """Delete the pod from the API, with no grace period."""


Call: TypeAlias = Start | Update | Stop | Remove
"""Calls of the provider. They run in the background, and a new one cancels the one in flight."""
Action: TypeAlias = Admit | TakeSlot | Resolve | Record | Publish | Announce | Delete | Call


@dataclass(frozen=True)
class Done:
    action: Action
    result: Any = None


@dataclass(frozen=True)
class Failed:
    action: Action
    error: Exception


@dataclass(frozen=True)
class Reported:
    report: State | None
    """What the provider says about the current run. None if its answer was not a state."""


Event: TypeAlias = Done | Failed | Reported | None
"""None says only that the pod, the provider's health or the time may have changed."""
