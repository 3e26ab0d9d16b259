"""This module says what a Node should look like. It does no I/O.

Three sources are laid over each other: vknode's defaults, then the provider's description, and then
the user's settings. `patch.py` compares the result with the Node that the API server has.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from typing import Literal

from vknode.contract.node import NodeCondition, NodeDescription
from vknode.kube.conditions import condition
from vknode.kube.objects import Object
from vknode.node.devices import DEVICES_ANNOTATION
from vknode.node.polling import Undescribed
from vknode.node.readiness import STARTING, Health, outage_condition, ready_condition
from vknode.settings.types import NodeGroup, Taint

PROVIDER_ANNOTATION = "vknode/provider"
"""This annotation names the provider that serves a Node, or that has served it."""
VIRTUAL_LABEL = "vknode/virtual"
"""This label marks a Node that others created, so that the agent's own pods can avoid it."""

# This annotation tells metrics-server where to find the metrics of a node that shares its port.
_METRICS_PATH = "metrics.k8s.io/resource-metrics-path"
_VERSION = version("vknode")
_LONGEST_LABEL_VALUE = 63
_DEFAULT_CAPACITY = {"pods": "110"}  # a kubelet's
_MARKS_OF_A_VIRTUAL_NODE = {
    "type": "virtual-kubelet",
    "node.kubernetes.io/exclude-from-external-load-balancers": "true",
}
_DEFAULT_CONDITIONS = (
    NodeCondition(type="MemoryPressure", status=False, reason="ProviderHasSufficientMemory"),
    NodeCondition(type="DiskPressure", status=False, reason="ProviderHasNoDiskPressure"),
    NodeCondition(type="PIDPressure", status=False, reason="ProviderHasSufficientPID"),
    NodeCondition(type="NetworkUnavailable", status=False, reason="ProviderHasNetwork"),
)


@dataclass(frozen=True, kw_only=True)
class NodeOptions:
    """These facts are fixed when the agent starts. They override the provider's description."""

    provider: str
    server_version: str
    addresses: Sequence[str]
    port: int
    shares_port: bool
    """This says whether several nodes may be served on the one kubelet port."""
    taints: Sequence[Taint]
    labels: Mapping[str, str]
    annotations: Mapping[str, str]
    capacity: Mapping[str, str]
    os: str | None
    provider_id: str | None
    adopt: bool
    """This says whether the agent may take over a Node that somebody else has served."""
    groups: Mapping[str, NodeGroup] = field(default_factory=dict)
    """This has the group of each node that is in one, by the name of the node."""
    as_written: bool = False
    """If True, others create the Nodes, whose labels, taints and capacity stay as written."""
    chosen_address_type: str | None = None
    """This is `internal` or `external`, if the user has said which."""
    may_set_role: bool = False
    """This says whether our identity may set `kubernetes.io/role`. A node's own may not."""
    deleted_on_exit: bool = False
    looks_real: bool = False
    """If True, the Node has no label that marks it as virtual."""
    declared_features: Sequence[str] = ()
    given_addresses: Literal["replaced", "first", "last"] = "replaced"
    """This says what becomes of the InternalIPs that a Node's creator has given it.

    The API server dials a Node's first one, so theirs can come first only under `dev`."""

    def address_type(self, *, has_kindnet: bool) -> str:
        """Return the type under which the agent's addresses are published.

        kindnet routes pod traffic via each InternalIP, and crashes if that is off its link.
        Elsewhere an ExternalIP is no safe default: some API servers dial only an InternalIP, and
        DNS controllers publish ExternalIPs.
        """
        default = "external" if has_kindnet else "internal"
        chosen = self.chosen_address_type or default
        return "ExternalIP" if chosen == "external" else "InternalIP"

    def for_node(self, name: str) -> "NodeOptions":
        """Return these options with those of the node's group laid over them."""
        group = self.groups.get(name)
        if not group:
            return self
        marks = {DEVICES_ANNOTATION: "true"} if group.devices else {}
        taints = {(taint.key, taint.effect): taint for taint in (*self.taints, *group.taints)}
        return replace(
            self,
            taints=tuple(taints.values()),
            labels={**self.labels, **group.labels},
            annotations={**self.annotations, **group.annotations, **marks},
            capacity={**self.capacity, **group.capacity},
        )


@dataclass(frozen=True, kw_only=True)
class DesiredNode:
    """These are the fields of a Node that the agent sets, with the values that they should have."""

    name: str
    labels: dict[str, str]
    default_labels: dict[str, str]
    """A default label is added where the Node lacks it, and is never changed or removed."""
    annotations: dict[str, str]
    capacity: dict[str, str]
    conditions: dict[str, Object]
    addresses: list[Object]
    given_addresses: str
    declared_features: list[str]
    endpoints: Object
    node_info: dict[str, str]
    taints: list[Object]
    chosen_provider_id: str
    """This is the `providerID` that the user or the provider has asked for, if any."""
    described: bool
    """If False, the fields are defaults, which may create a Node but never update one."""
    undecided: frozenset[str]
    """These conditions are not known yet. Where the Node has them, they stay as they are."""
    as_written: bool
    """If True, `capacity` only fills in for what the Node's creator has left out."""

    @property
    def provider_id(self) -> str:
        """Return the `providerID` to set, or an empty string if none is to be set now.

        There is a default, because cloud controllers delete an unready Node that has none. The
        field can be set only once, so that default waits until the provider has had its say.
        """
        if self.chosen_provider_id or self.as_written or not self.described:
            return self.chosen_provider_id
        return f"vknode://{self.name}"


def desired_node(
    name: str,
    options: NodeOptions,
    described: NodeDescription | Undescribed,
    health: Health,
    *,
    has_kindnet: bool = False,
) -> DesiredNode:
    """Combine the settings, the provider's description and the agent's health for one node."""
    options = options.for_node(name)
    description = described if isinstance(described, NodeDescription) else NodeDescription()
    is_described = not isinstance(described, Undescribed)
    os = options.os or description.os
    ready = ready_condition(health, described)
    address_type = options.address_type(has_kindnet=has_kindnet)
    if options.as_written:
        labels = {}
        provider_id = ""
    else:
        labels = _labels(name, os, options, description)
        provider_id = options.provider_id or description.provider_id
    return DesiredNode(
        name=name,
        labels=labels,
        default_labels=_default_labels(options),
        annotations=_annotations(name, options, description),
        capacity={**_DEFAULT_CAPACITY, **description.capacity, **options.capacity},
        conditions=_conditions(description, health, ready),
        addresses=[{"type": address_type, "address": ip} for ip in options.addresses],
        given_addresses=options.given_addresses if address_type == "InternalIP" else "replaced",
        declared_features=sorted(options.declared_features),
        endpoints={"kubeletEndpoint": {"Port": options.port}},
        node_info={
            "kubeletVersion": f"{options.server_version}+vknode",
            "containerRuntimeVersion": f"{options.provider}://{_VERSION}",
            "operatingSystem": os,
            "architecture": description.architecture,
        },
        taints=[_taint(taint, options.provider) for taint in options.taints],
        chosen_provider_id=provider_id,
        described=is_described,
        undecided=_undecided(health, ready, is_described=is_described),
        as_written=options.as_written,
    )


def _labels(
    name: str, os: str, options: NodeOptions, description: NodeDescription
) -> dict[str, str]:
    marks = {} if options.looks_real else _MARKS_OF_A_VIRTUAL_NODE
    return {
        **marks,
        "kubernetes.io/hostname": name[:_LONGEST_LABEL_VALUE].rstrip("-."),
        "kubernetes.io/os": os,
        "kubernetes.io/arch": description.architecture,
        **description.labels,
        **options.labels,
    }


def _default_labels(options: NodeOptions) -> dict[str, str]:
    if options.as_written:
        return {VIRTUAL_LABEL: "true"}
    if options.may_set_role and not options.looks_real:
        return {"kubernetes.io/role": "agent"}
    return {}


def _annotations(name: str, options: NodeOptions, description: NodeDescription) -> dict[str, str]:
    annotations = {}
    if options.shares_port:
        annotations[_METRICS_PATH] = f"/nodes/{name}/metrics/resource"
    annotations.update(description.annotations)
    annotations.update(options.annotations)
    annotations[PROVIDER_ANNOTATION] = options.provider
    return annotations


def _conditions(description: NodeDescription, health: Health, ready: Object) -> dict[str, Object]:
    """Return the conditions by type. Of two that have the same type, the later one counts."""
    conditions = [
        condition(reported.type, reported.status, reported.reason, reported.message)
        for reported in (*_DEFAULT_CONDITIONS, *description.conditions)
    ]
    outage = outage_condition(health)
    if outage:
        conditions.append(outage)
    conditions.append(ready)
    return {entry["type"]: entry for entry in conditions}


def _undecided(health: Health, ready: Object, *, is_described: bool) -> frozenset[str]:
    """Return the types of the conditions that depend on an answer that has yet to come."""
    undecided = set()
    if ready["reason"] == STARTING:
        undecided.add("Ready")
    if not outage_condition(health):
        may_be_outage = health.survives_outage and health.ping.healthy is None
        if may_be_outage or not is_described:
            undecided.add("NetworkUnavailable")
    return frozenset(undecided)


def _taint(taint: Taint, provider: str) -> Object:
    value = provider if taint.value is None else taint.value
    return {"key": taint.key, "value": value, "effect": taint.effect}
