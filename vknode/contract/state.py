"""What a provider reports about a run, and how it declines to start one.

vknode derives the pod's phase, conditions and times from these facts. Every field is optional.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from types import MappingProxyType
from typing import TypeAlias

FAILED_MOUNT = "FailedMount"
EVENT_ONLY = (FAILED_MOUNT, "FailedCreatePodSandBox")
"""A container that waits for one of these reasons shows ContainerCreating, as on a kubelet."""
_NO_CONTAINERS: Mapping[str, "Waiting | Running | Ended"] = MappingProxyType({})


@dataclass(frozen=True, kw_only=True, slots=True)
class _Facts:
    handle: str = ""
    """The back end's own name for the run, such as a job id. It comes back as `run.handle`."""
    image_id: str = ""
    """Which image a container really has, such as `docker.io/library/app@sha256:…`."""
    addresses: Sequence[str] = ()
    """The pod's IP addresses, at most one per family."""
    containers: Mapping[str, "Waiting | Running | Ended"] = field(
        default_factory=lambda: _NO_CONTAINERS
    )
    """The state of each container by name, where it differs from that of the whole run."""
    restarts: int = 0
    """How often the back end itself has restarted it."""
    previous: "Ended | None" = None
    """How it ended before the back end's latest restart."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Waiting(_Facts):
    """It exists, but does not run yet: queued, pulling or booting."""

    reason: str = "ContainerCreating"
    """One CamelCase word, which `kubectl get pods` shows."""
    message: str = ""


@dataclass(frozen=True, kw_only=True, slots=True)
class Running(_Facts):
    """It runs."""

    started: bool = True
    """False while it is still starting up, as before a startup probe has passed."""
    ready: bool = True
    started_at: datetime | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class Ended(_Facts):
    """It ran and is over. This is final: the run is not observed again."""

    exit_code: int | None = None
    """None means unknown, which never counts as success."""
    reason: str = ""
    message: str = ""
    preempted: bool = False
    """The back end took it away. The pod fails with `DisruptionTarget`, whatever its policy."""
    failure: str = ""
    """A CamelCase reason, such as `TimeLimit`. The pod fails with it, whatever the exit code and
    the restart policy. A `Provider` sets it on the whole run, not on an entry of `containers`."""
    started_at: datetime | None = None
    finished_at: datetime | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class Gone:
    """The back end says for certain that there is no such run. If unsure, leave the run out."""

    message: str = ""


@dataclass(frozen=True, kw_only=True, slots=True)
class Sandbox:
    """What a pod's containers share. `open_sandbox` may return this in place of the addresses."""

    addresses: Sequence[str] = ()
    started_at: datetime | None = None
    """By the clock of `Ended.finished_at`. Init containers that ended before it run again."""


State: TypeAlias = Waiting | Running | Ended | Gone
Present: TypeAlias = Waiting | Running | Ended


@dataclass(frozen=True, kw_only=True, slots=True)
class Blocked(Waiting):
    """Made by vknode: a start was refused or has failed. Unlike queueing, this gets a Warning."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Lost(Ended):
    """Made by vknode: the end of a run that is `Gone`, so that there is nothing left to stop."""


class RetryLater(Exception):
    """From `start`: nothing was created. The pod stays Pending and shows the message.

    `after` is in seconds; without it, vknode backs off.
    """

    def __init__(
        self, message: str = "", *, after: float | None = None, reason: str = "ProviderBusy"
    ) -> None:
        super().__init__(message)
        self.after = after
        self.reason = reason


class PermanentError(Exception):
    """From `start`: nothing was created, and trying again cannot help. The pod fails."""
