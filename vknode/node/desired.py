"""What the Node should look like, from the flags, the provider's description and its health."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib.metadata import version

from vknode.contract.node import NodeCondition, NodeDescription
from vknode.kube.conditions import condition
from vknode.kube.objects import Object
from vknode.node.describe import Undescribed
from vknode.node.readiness import STARTING, Health, outage_condition, ready_condition
from vknode.settings.types import NodeGroup, Taint

PROVIDER_ANNOTATION = "vknode/provider"
_METRICS_PATH = "metrics.k8s.io/resource-metrics-path"
_VERSION = version("vknode")
_DEFAULT_CONDITIONS = (
    NodeCondition(type="MemoryPressure", status=False, reason="ProviderHasSufficientMemory"),
    NodeCondition(type="DiskPressure", status=False, reason="ProviderHasNoDiskPressure"),
    NodeCondition(type="PIDPressure", status=False, reason="ProviderHasSufficientPID"),
    NodeCondition(type="NetworkUnavailable", status=False, reason="ProviderHasNetwork"),
)


@dataclass(frozen=True, kw_only=True)
class NodeOptions:
    """What is fixed when the agent starts. It overrides the provider's description."""

    provider: str
    server_version: str
    addresses: Sequence[str]
    port: int
    shares_port: bool
    taints: Sequence[Taint]
    labels: Mapping[str, str]
    annotations: Mapping[str, str]
    capacity: Mapping[str, str]
    os: str | None
    provider_id: str | None
    adopt: bool
    groups: Mapping[str, NodeGroup] = field(default_factory=dict)
    """By the name of the node."""
    as_written: bool = False
    """Others create the Nodes, and their labels, taints and capacity stay as they were written."""

    def for_node(self, name: str) -> "NodeOptions":
        if not (group := self.groups.get(name)):
            return self
        taints = {(taint.key, taint.effect): taint for taint in (*self.taints, *group.taints)}
        return replace(
            self,
            taints=tuple(taints.values()),
            labels={**self.labels, **group.labels},
            annotations={**self.annotations, **group.annotations},
            capacity={**self.capacity, **group.capacity},
        )


@dataclass(frozen=True, kw_only=True)
class DesiredNode:
    name: str
    labels: dict[str, str]
    annotations: dict[str, str]
    capacity: dict[str, str]
    conditions: dict[str, Object]
    addresses: list[Object]
    endpoints: Object
    node_info: dict[str, str]
    taints: list[Object]
    provider_id: str
    described: bool
    """If False, these are defaults: used to create a Node, but never to update one."""
    undecided: frozenset[str]
    """The conditions that are not known yet. Where the Node has them, they stay as they are."""
    as_written: bool
    """If True, `capacity` only fills in for what the Node's creator has left out."""


def desired_node(
    name: str, options: NodeOptions, described: NodeDescription | Undescribed, health: Health
) -> DesiredNode:
    description = described if isinstance(described, NodeDescription) else NodeDescription()
    undescribed = described if isinstance(described, Undescribed) else None
    options = options.for_node(name)
    os = options.os or description.os
    conditions = [
        condition(reported.type, reported.status, reported.reason, reported.message)
        for reported in (*_DEFAULT_CONDITIONS, *description.conditions)
    ]
    ready, outage = ready_condition(health, described), outage_condition(health)
    undecided = {"Ready"} if ready["reason"] == STARTING else set()
    if outage:
        conditions.append(outage)
    elif undescribed or (health.survives_outage and health.ping.healthy is None):
        undecided.add("NetworkUnavailable")
    labels = {
        "type": "virtual-kubelet",
        "kubernetes.io/hostname": name[:63].rstrip("-."),
        "kubernetes.io/os": os,
        "kubernetes.io/arch": description.architecture,
        "node.kubernetes.io/exclude-from-external-load-balancers": "true",
        **description.labels,
        **options.labels,
    }
    return DesiredNode(
        name=name,
        labels={} if options.as_written else labels,
        annotations={
            **({_METRICS_PATH: f"/nodes/{name}/metrics/resource"} if options.shares_port else {}),
            **description.annotations,
            **options.annotations,
            PROVIDER_ANNOTATION: options.provider,
        },
        capacity={"pods": "110", **description.capacity, **options.capacity},
        conditions={entry["type"]: entry for entry in (*conditions, ready)},
        addresses=[{"type": "InternalIP", "address": address} for address in options.addresses],
        endpoints={"kubeletEndpoint": {"Port": options.port}},
        node_info={
            "kubeletVersion": f"{options.server_version}+vknode",
            "containerRuntimeVersion": f"{options.provider}://{_VERSION}",
            "operatingSystem": os,
            "architecture": description.architecture,
        },
        taints=[_taint(taint, options.provider) for taint in options.taints],
        provider_id="" if options.as_written else options.provider_id or description.provider_id,
        described=not undescribed,
        undecided=frozenset(undecided),
        as_written=options.as_written,
    )


def _taint(taint: Taint, provider: str) -> Object:
    value = provider if taint.value is None else taint.value
    return {"key": taint.key, "value": value, "effect": taint.effect}
