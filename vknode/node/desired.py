"""What the Node should look like, from the flags, the provider's description and the ping."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version

from vknode.contract.node import NodeCondition, NodeDescription
from vknode.kube.conditions import condition
from vknode.kube.objects import Object
from vknode.node.describe import Undescribed
from vknode.provider_client import PingResult
from vknode.settings.types import Taint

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
    ready_is_known: bool
    """If False, an existing Ready condition is left as it is."""


def desired_node(
    name: str, options: NodeOptions, described: NodeDescription | Undescribed, ping: PingResult
) -> DesiredNode:
    description = described if isinstance(described, NodeDescription) else NodeDescription()
    if isinstance(described, Undescribed) and ping.healthy:
        ping = PingResult(None, described.cause)
    os = options.os or description.os
    conditions = [
        condition(reported.type, reported.status, reported.reason, reported.message)
        for reported in (*_DEFAULT_CONDITIONS, *description.conditions)
    ]
    return DesiredNode(
        name=name,
        labels={
            "type": "virtual-kubelet",
            "kubernetes.io/hostname": name[:63].rstrip("-."),
            "kubernetes.io/os": os,
            "kubernetes.io/arch": description.architecture,
            "node.kubernetes.io/exclude-from-external-load-balancers": "true",
            **description.labels,
            **options.labels,
        },
        annotations={
            **({_METRICS_PATH: f"/nodes/{name}/metrics/resource"} if options.shares_port else {}),
            **description.annotations,
            **options.annotations,
            PROVIDER_ANNOTATION: options.provider,
        },
        capacity={"pods": "110", **description.capacity, **options.capacity},
        conditions={entry["type"]: entry for entry in (*conditions, _ready(ping))},
        addresses=[{"type": "InternalIP", "address": address} for address in options.addresses],
        endpoints={"kubeletEndpoint": {"Port": options.port}},
        node_info={
            "kubeletVersion": f"{options.server_version}+vknode",
            "containerRuntimeVersion": f"{options.provider}://{_VERSION}",
            "operatingSystem": os,
            "architecture": description.architecture,
        },
        taints=[_taint(taint, options.provider) for taint in options.taints],
        provider_id=options.provider_id or description.provider_id,
        described=isinstance(described, NodeDescription),
        ready_is_known=ping.healthy is not None,
    )


def _ready(ping: PingResult) -> Object:
    if ping.healthy:
        return condition("Ready", True, "ProviderReady", "the provider answers its ping")
    reason = "ProviderStarting" if ping.healthy is None else "ProviderNotReady"
    return condition("Ready", False, reason, ping.cause)


def _taint(taint: Taint, provider: str) -> Object:
    value = provider if taint.value is None else taint.value
    return {"key": taint.key, "value": value, "effect": taint.effect}
