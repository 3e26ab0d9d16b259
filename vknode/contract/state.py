"""What a provider reports about a run, and how it declines to start one.

vknode derives the pod's phase, conditions and times from these facts. Every field is optional.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from types import MappingProxyType
from typing import Any, TypeAlias

FAILED_MOUNT = "FailedMount"
EVENT_ONLY = (FAILED_MOUNT, "FailedCreatePodSandBox", "FailedPrepareDynamicResources")
"""A container that waits for one of these reasons shows ContainerCreating, as on a kubelet."""
RESTARTING_ALL = "RestartingAllContainers"
"""A container waits for this reason while its pod's others are stopped, to restart them all."""
_NO_CONTAINERS: Mapping[str, "Waiting | Running | Ended"] = MappingProxyType({})


@dataclass(frozen=True, kw_only=True, slots=True)
class _Facts:
    """These fields are common to the states of a run that exists."""

    handle: str = ""
    """This is the back end's name for the run, such as a job id. It returns as `run.handle`."""
    image_id: str = ""
    """This says which image a container really has, such as `docker.io/library/app@sha256:…`."""
    addresses: Sequence[str] = ()
    """These are the pod's IP addresses, at most one per family."""
    containers: Mapping[str, "Waiting | Running | Ended"] = field(
        default_factory=lambda: _NO_CONTAINERS
    )
    """A container whose state differs from that of the whole run has it here, by name."""
    restarts: int = 0
    """This counts how often the back end itself has restarted the run."""
    previous: "Ended | None" = None
    """This is how the run ended before the back end's latest restart."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Waiting(_Facts):
    """The run exists but has not begun: it is queued, pulling or booting."""

    reason: str = "ContainerCreating"
    """This is one CamelCase word, which `kubectl get pods` shows."""
    message: str = ""


@dataclass(frozen=True, kw_only=True, slots=True)
class Running(_Facts):
    """The run is under way."""

    started: bool = True
    """This is False while the run is still starting up, as before a startup probe has passed."""
    ready: bool = True
    started_at: datetime | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class Ended(_Facts):
    """The run is over. This is final, so it is not observed again."""

    exit_code: int | None = None
    """None means unknown, which never counts as success."""
    reason: str = ""
    message: str = ""
    preempted: bool = False
    """If True, the back end took the run away. The pod fails with `DisruptionTarget`."""
    failure: str = ""
    """The pod fails with this CamelCase reason, such as `TimeLimit`, whatever the exit code and the
    restart policy. A `Provider` sets it on the whole run, not on an entry of `containers`."""
    started_at: datetime | None = None
    finished_at: datetime | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class Gone:
    """The back end says for certain that there is no such run. If unsure, leave the run out."""

    message: str = ""


@dataclass(frozen=True, kw_only=True, slots=True)
class Sandbox:
    """A pod's containers share a sandbox. `open_sandbox` may return this, or only addresses."""

    addresses: Sequence[str] = ()
    started_at: datetime | None = None
    """Init containers that ended before this run again. Use the clock of `Ended.finished_at`."""
    _name_server: str = field(default="", repr=False)
    """A network that only the pod can see has this DNS server. Its addresses are not published."""
    _published: Sequence[str] = field(default=(), repr=False)
    """The cluster knows the pod by these addresses, if they are not those that it has inside."""


State: TypeAlias = Waiting | Running | Ended | Gone
Present: TypeAlias = Waiting | Running | Ended


@dataclass(frozen=True, kw_only=True, slots=True)
class Blocked(Waiting):
    """vknode makes this when a start is refused or fails. Unlike queueing, it gets a Warning."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Held(Blocked):
    """vknode makes this when it does not offer a pod to the provider, as after a refusal."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Suspended(Running):
    """The back end has frozen the whole run. The pod's Ready condition gives this reason."""

    message: str = ""


@dataclass(frozen=True, kw_only=True, slots=True)
class Resized(Running):
    """vknode makes this for a running pod that it has been asked to resize."""

    resources: Mapping[str, Mapping[str, Any]]
    """These are the resources that each container really has, by its name."""
    error: str = ""


@dataclass(frozen=True, kw_only=True, slots=True)
class Lost(Ended):
    """vknode makes this as the end of a run that is `Gone`, or that never began."""


class RetryLater(Exception):
    """Raise this from `start` if nothing was created. The pod waits, and shows the message.

    `after` is in seconds; without it, vknode backs off.
    """

    def __init__(
        self, message: str = "", *, after: float | None = None, reason: str = "ProviderBusy"
    ) -> None:
        super().__init__(message)
        self.after = after
        self.reason = reason


class PermanentError(Exception):
    """Raise this from `start` if nothing was created and no retry can help. The pod fails."""
