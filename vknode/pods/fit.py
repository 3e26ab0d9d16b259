"""This module checks whether a pod matches its node and fits on it, as a kubelet does, with no I/O.

The scheduler has made the same checks, but a pod may name its node itself, or lose a race for the
room. `admission.py` fails a pod that does not fit, unless `preemption.py` can make room for it.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

from vknode.kube.node_selector import REQUIRED, compares, is_empty, meets_all
from vknode.kube.objects import Object
from vknode.podspec.containers import lasting_containers_of
from vknode.podspec.resources import Amounts, amounts_of, requests_of
from vknode.podspec.sysctls import forbidden_sysctl

_OS_LABEL = "kubernetes.io/os"
_ANY_ADDRESS = "0.0.0.0"
# A kubelet checks these in this order, and before any extended resource.
_NATIVE_RESOURCES = ("pods", "cpu", "memory", "ephemeral-storage")


class HostPort(NamedTuple):
    """This is a port of the node that a container asks for."""

    address: str
    protocol: str
    number: int

    def conflicts_with(self, other: "HostPort") -> bool:
        if self.number != other.number or self.protocol != other.protocol:
            return False
        return self.address == other.address or _ANY_ADDRESS in (self.address, other.address)


@dataclass(frozen=True, slots=True)
class Footprint:
    """This is what a pod takes of its node."""

    requests: Amounts
    ports: tuple[HostPort, ...]

    @classmethod
    def of(cls, manifest: Object) -> Self:
        """Count a pod as the scheduler does, for which a plain init container takes no port."""
        ports = []
        for container in lasting_containers_of(manifest):
            for port in container.get("ports", ()):
                if port.get("hostPort"):
                    address = port.get("hostIP") or _ANY_ADDRESS
                    ports.append(HostPort(address, port["protocol"], port["hostPort"]))
        return cls(requests_of(manifest["spec"]), tuple(ports))


def misfits(
    manifest: Object, node: Object, others: Collection[Footprint]
) -> Iterator[tuple[str, str]]:
    """Yield the reason and the message of each check that a pod fails, in a kubelet's order."""
    spec = manifest["spec"]
    footprint = Footprint.of(manifest)
    yield from misfits_of_pod_alone(manifest, node)
    yield from _shortages(footprint.requests, node, others)
    if not _selects_node(spec, node):
        yield "NodeAffinity", "the node does not match its nodeSelector or node affinity"
    for port in footprint.ports:
        if _is_taken(port, others):
            yield "NodePorts", f"another pod has the host port {port.number}/{port.protocol}"
    for taint in node["spec"].get("taints", ()):
        if taint["effect"] == "NoExecute" and not _is_tolerated(taint, spec):
            yield "TaintToleration", f"it does not tolerate the taint {taint['key']}"


def misfits_of_pod_alone(manifest: Object, node: Object) -> Iterator[tuple[str, str]]:
    """Yield those of the `misfits` that neither the scheduler nor any other pod has a say in."""
    sysctl_problem = forbidden_sysctl(manifest)
    if sysctl_problem:
        yield "SysctlForbidden", sysctl_problem
    yield from _os_mismatches(manifest, node)


def resources_by_dra(manifest: Object) -> set[str]:
    """Return the extended resources for which the scheduler has given a pod a ResourceClaim."""
    claim = manifest["status"].get("extendedResourceClaimStatus", {})
    return {mapping["resourceName"] for mapping in claim.get("requestMappings", ())}


def missing_resources(manifest: Object, node: Object) -> list[str]:
    """Return the extended resources, such as devices, that a pod requests and its node lacks."""
    requested = requests_of(manifest["spec"]).keys()
    listed = node["status"].get("allocatable", {})
    return sorted(requested - {*listed, *_NATIVE_RESOURCES})


def shortfall(requests: Amounts, node: Object, others: Collection[Footprint]) -> Amounts:
    """Return how much the others must give up of each resource for these requests to fit."""
    allocatable = _allocatable(node)
    wanted = sum((other.requests for other in others), requests)
    limited = {name: wanted[name] for name in allocatable if requests[name]}
    return Counter(limited) - allocatable  # a Counter's difference keeps only what is positive


def matches_node_selector(node: Object, selector: Object | None) -> bool:
    """Say whether a Node meets any term of a required node affinity. Every Node meets None."""
    if not selector:
        return True
    terms = selector["nodeSelectorTerms"]
    return any(meets_all(node, term) for term in terms if not is_empty(term))


def _os_mismatches(manifest: Object, node: Object) -> Iterator[tuple[str, str]]:
    node_os = _labels_of(node).get(_OS_LABEL, "linux")
    labelled = _labels_of(manifest).get(_OS_LABEL, node_os)
    if labelled != node_os:
        yield "PodOSSelectorNodeLabelDoesNotMatch", f"it is labelled for {labelled}, not {node_os}"
    declared = manifest["spec"].get("os", {}).get("name", node_os)
    if declared != node_os:
        yield "PodOSNotSupported", f"it is for {declared}, and the node runs {node_os}"


def _shortages(
    requests: Amounts, node: Object, others: Collection[Footprint]
) -> Iterator[tuple[str, str]]:
    """Yield a reason and a message for each resource of which the node has too little left."""
    allocatable = _allocatable(node)
    extended = sorted(requests.keys() - set(_NATIVE_RESOURCES))
    for name in (*_NATIVE_RESOURCES, *extended):
        # A resource that the node does not list has no known limit.
        if not requests[name] or name not in allocatable:
            continue
        used = sum(other.requests[name] for other in others)
        if requests[name] + used > allocatable[name]:
            # Amounts are in thousandths. A kubelet shows those for CPU, and else whole units.
            unit = 1 if name == "cpu" else 1000
            message = (
                f"the node has too little {name}; requested: {requests[name] // unit},"
                f" used: {used // unit}, capacity: {allocatable[name] // unit}"
            )
            yield f"OutOf{name}", message


def _selects_node(spec: Object, node: Object) -> bool:
    """Say whether both the `nodeSelector` and the required node affinity allow this Node."""
    wanted_labels = spec.get("nodeSelector", {})
    if not wanted_labels.items() <= _labels_of(node).items():
        return False
    affinity = spec.get("affinity", {}).get("nodeAffinity", {})
    return matches_node_selector(node, affinity.get(REQUIRED))


def _is_taken(port: HostPort, others: Collection[Footprint]) -> bool:
    taken_ports = (taken for other in others for taken in other.ports)
    return any(port.conflicts_with(taken) for taken in taken_ports)


def _is_tolerated(taint: Object, spec: Object) -> bool:
    return any(_tolerates(toleration, taint) for toleration in spec.get("tolerations", ()))


def _tolerates(toleration: Object, taint: Object) -> bool:
    for field in ("key", "effect"):
        wanted = toleration.get(field)
        if wanted and wanted != taint[field]:  # an empty one matches any
            return False
    operator = toleration.get("operator") or "Equal"
    value = toleration.get("value", "")
    if operator == "Exists":
        return True
    if operator == "Equal":
        return bool(value == taint.get("value", ""))
    return compares(taint.get("value"), operator, value)


def _allocatable(node: Object) -> Amounts:
    return amounts_of(node["status"].get("allocatable", {}))


def _labels_of(obj: Object) -> dict[str, str]:
    labels: dict[str, str] = obj["metadata"].get("labels", {})
    return labels
