"""The mock's `--provider-config`: the size of its nodes, and rules for their pods.

`behaviour.py` has the keys of a rule.
"""

from ipaddress import IPv4Network
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, IPvAnyNetwork, model_validator

from vknode.contract.node import NodeDescription
from vknode.providers.mock.behaviour import Rule, Switch

BENCHMARK_NETWORK = IPv4Network("198.18.0.0/15")
"""This range is set aside for benchmarks, so nothing real answers in it."""


class _Node(BaseModel):
    """These settings describe one simulated node."""

    model_config = ConfigDict(
        extra="forbid", coerce_numbers_to_str=True, str_strip_whitespace=True, validate_by_name=True
    )

    cpu: str = "64"
    memory: str = "256Gi"
    pods: str = "1000"
    others: dict[str, str] = {}
    provider_id: str = Field(default="", alias="providerID")

    @model_validator(mode="before")
    @classmethod
    def _spread_capacity(cls, data: object) -> object:
        """Accept `capacity`, as a node group has it, in place of the keys that it stands for."""
        if not (isinstance(data, dict) and isinstance(data.get("capacity"), dict)):
            return data
        rest = dict(data)
        others = dict(rest.pop("capacity"))
        for name in others.keys() & {"cpu", "memory", "pods"}:
            if name in rest:
                raise ValueError(f"{name} is given twice, once in `capacity`")
            rest[name] = others.pop(name)
        if isinstance(rest.setdefault("others", {}), dict):
            rest["others"] = others | rest["others"]
        return rest

    @model_validator(mode="after")
    def _can_be_described(self) -> Self:
        self.description()  # which checks the names and quantities
        return self

    def description(self) -> NodeDescription:
        capacity = {
            "cpu": self.cpu,
            "memory": self.memory,
            "pods": self.pods,
            "ephemeral-storage": "1Ti",
            **self.others,
        }
        return NodeDescription(capacity=capacity, provider_id=self.provider_id)


class MockConfig(_Node):
    """This is the whole config. Its top level describes each node that is not in `nodes`."""

    pod_cidr: IPvAnyNetwork = Field(default=BENCHMARK_NETWORK, alias="podCIDR")
    nodes: dict[str, _Node] = {}
    strict: Switch = False
    seed: int = 0
    rules: tuple[Rule, ...] = ()

    @model_validator(mode="before")
    @classmethod
    def _gather_nodes(cls, data: dict[str, Any]) -> dict[str, Any]:
        """Accept a node's settings under its name at the top level, as in Go's virtual-kubelet."""
        nodes = {}
        rest = {}
        for key, value in data.items():
            if key not in (*cls.model_fields, "capacity") and isinstance(value, dict):
                nodes[key] = value
            else:
                rest[key] = value
        return {"nodes": nodes, **rest}
