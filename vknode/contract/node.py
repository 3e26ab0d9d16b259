"""What a provider says about a node. `node/` turns it into the Node's labels and status."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from vknode.podspec import values
from vknode.podspec.values import as_text

_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


@dataclass(frozen=True, kw_only=True)
class NodeCondition:
    """This is a Node condition, such as `DiskPressure`. For Ready, see `ping` and `problem`."""

    type: str
    status: bool
    reason: str = ""
    message: str = ""

    def __post_init__(self) -> None:
        values.check_key(self.type)
        if self.type == "Ready":
            raise ValueError(
                "a node's Ready condition comes from ping() and NodeDescription.problem"
            )


@dataclass(frozen=True, kw_only=True)
class NodeDescription:
    """These are the facts about a node. Flags override them.

    What a later description omits is removed. A value that Kubernetes would refuse raises
    ValueError.
    """

    capacity: Mapping[str, str] = field(default_factory=dict)
    """Give quantities, as in `{"cpu": "8", "memory": "32Gi"}`. `pods` defaults to 110."""
    labels: Mapping[str, str] = field(default_factory=dict)
    annotations: Mapping[str, str] = field(default_factory=dict)
    conditions: Sequence[NodeCondition] = ()
    os: str = "linux"
    architecture: str = "amd64"
    """Spell it as Kubernetes does, or as `platform.machine()` does."""
    provider_id: str = ""
    problem: str = ""
    """This says why this one node is not Ready, if so. A failing `ping` concerns all nodes."""
    _is_unreachable: bool = field(default=False, repr=False)
    """If True, the simulated machine is lost, so nothing more is written about it or its pods."""
    _lost_devices: frozenset[str] = field(default=frozenset(), repr=False)

    def __post_init__(self) -> None:
        # These are copied, so that a provider may go on changing the dict or list that it passed.
        for name in ("capacity", "labels", "annotations"):
            copy = {key: str(value) for key, value in getattr(self, name).items()}
            object.__setattr__(self, name, copy)
        object.__setattr__(self, "conditions", tuple(self.conditions))
        object.__setattr__(self, "problem", as_text(self.problem or ""))
        machine = self.architecture.lower()
        object.__setattr__(self, "architecture", _ARCHITECTURES.get(machine, machine))
        values.check_capacity(self.capacity)
        values.check_labels({**self.labels, "os": self.os, "arch": self.architecture})
        values.check_annotations(self.annotations)
