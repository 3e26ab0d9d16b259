"""What a provider says about a node."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from vknode import values
from vknode.contract.answers import as_text

_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


@dataclass(frozen=True, kw_only=True)
class NodeCondition:
    """A condition of the Node, such as `DiskPressure`. For Ready, see `ping` and `problem`."""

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
    """Facts about a node. Flags override them, and what a later description omits is removed.

    Raises ValueError for a value that Kubernetes would refuse.
    """

    capacity: Mapping[str, str] = field(default_factory=dict)
    """Quantities by resource, such as `{"cpu": "8", "memory": "32Gi"}`. `pods` defaults to 110."""
    labels: Mapping[str, str] = field(default_factory=dict)
    annotations: Mapping[str, str] = field(default_factory=dict)
    conditions: Sequence[NodeCondition] = ()
    os: str = "linux"
    architecture: str = "amd64"
    """As Kubernetes spells it, or as `platform.machine()` does."""
    provider_id: str = ""
    problem: str = ""
    """Why this one node is not Ready, if so. A failing `ping` concerns all nodes."""

    def __post_init__(self) -> None:
        # Copies, so that a provider may go on changing the dict or list that it passed.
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
