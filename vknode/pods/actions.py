"""What the lifecycle asks the reconciler to do, and the news that it gets in return.

The result of an action comes back to the lifecycle as `Done`, and an error as `Failed`.
"""

from dataclasses import dataclass
from typing import Any, TypeAlias

from vknode.backend.rules.events import PodEvent
from vknode.contract.pod import Pod
from vknode.contract.state import Present, State
from vknode.pods.status.pod import PodFailure


@dataclass(frozen=True)
class Admit:
    """Ask whether the pod may start. The result is why it may not, or None."""


@dataclass(frozen=True)
class TakeSlot:
    """Ask for one of the `max_concurrent_starts`. The result says whether the pod has one."""


@dataclass(frozen=True)
class Resolve:
    """Read what the pod refers to. The result is the `Pod`."""

    starting: bool


@dataclass(frozen=True)
class Record:
    """Write the status and the checkpoint, unless anybody else has changed the pod meanwhile."""

    report: Present


@dataclass(frozen=True)
class Publish:
    """Write what differs in the status. It has no result: if it fails, the step is taken again."""

    report: Present
    failure: PodFailure | None = None


@dataclass(frozen=True)
class Announce:
    """Record an Event on the pod. It has no result."""

    event: PodEvent


@dataclass(frozen=True)
class Start:
    """Start the pod's current run. The result is its state."""

    pod: Pod


@dataclass(frozen=True)
class Update:
    """Give the back end the pod as it is now."""

    pod: Pod


@dataclass(frozen=True)
class Stop:
    """Stop the current run, or kill it if `grace` is 0. The result is its state, if known."""

    grace: float


@dataclass(frozen=True)
class Remove:
    """Remove what is left of the current run, or of the `previous` one."""

    previous: bool = False


@dataclass(frozen=True)
class Delete:
    """Delete the pod from the API, with no grace period."""


Call: TypeAlias = Start | Update | Stop | Remove
"""These call the runner. They run in the background, and a new one cancels the one in flight."""
Action: TypeAlias = Admit | TakeSlot | Resolve | Record | Publish | Announce | Delete | Call


@dataclass(frozen=True)
class Done:
    """An action has succeeded."""

    action: Action
    result: Any = None


@dataclass(frozen=True)
class Failed:
    """An action has raised an error."""

    action: Action
    error: Exception


@dataclass(frozen=True)
class Reported:
    """The runner has said something about the current run."""

    report: State | None
    """None stands for an answer that was no state."""


News: TypeAlias = Done | Failed | Reported | None
"""None says only that the manifest, the provider's health or the time may have changed."""
