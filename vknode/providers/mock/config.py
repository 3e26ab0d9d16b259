"""The mock's `--provider-config`."""

from ipaddress import IPv4Network
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, IPvAnyNetwork, model_validator

from vknode.contract.node import NodeDescription
from vknode.providers.mock.behaviour import Rule, Switch


class _Node(BaseModel):
    model_config = ConfigDict(
        extra="forbid", coerce_numbers_to_str=True, str_strip_whitespace=True, validate_by_name=True
    )

    cpu: str = "64"
    memory: str = "256Gi"
    pods: str = "1000"
    others: dict[str, str] = {}
    provider_id: str = Field(default="", alias="providerID")

    @model_validator(mode="after")
    def _can_be_described(self) -> Self:
        self.description()
        return self

    def description(self) -> NodeDescription:
        capacity = {"cpu": self.cpu, "memory": self.memory, "pods": self.pods}
        capacity |= {"ephemeral-storage": "1Ti", **self.others}
        return NodeDescription(capacity=capacity, provider_id=self.provider_id)


class MockConfig(_Node):
    # By default from the range that is set aside for benchmarks, where nothing real answers.
    pod_cidr: IPvAnyNetwork = Field(default=IPv4Network("198.18.0.0/15"), alias="podCIDR")
    nodes: dict[str, _Node] = {}
    strict: Switch = False
    seed: int = 0
    rules: tuple[Rule, ...] = ()

    @model_validator(mode="before")
    @classmethod
    def _gather_nodes(cls, data: dict[str, Any]) -> dict[str, Any]:
        """Go's virtual-kubelet keeps each node's settings under its name, at the top level."""
        nodes = {k: v for k, v in data.items() if k not in cls.model_fields and isinstance(v, dict)}
        rest = {key: value for key, value in data.items() if key not in nodes}
        return {"nodes": nodes, **rest}
