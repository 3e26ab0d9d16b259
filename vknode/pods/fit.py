"""Whether a pod matches its node and fits on it, by the checks that a kubelet makes. No I/O."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

from vknode.contract.pod import containers_of
from vknode.contract.resources import Amounts, amounts_of, requests_of
from vknode.contract.sysctls import forbidden_sysctl
from vknode.kube.objects import Object, name_of

_OS_LABEL = "kubernetes.io/os"
_ANY_ADDRESS = "0.0.0.0"
_ORDER = ("pods", "cpu", "memory", "ephemeral-storage")


class HostPort(NamedTuple):
    address: str
    protocol: str
    number: int

    def conflicts_with(self, other: "HostPort") -> bool:
        addresses = {self.address, other.address}
        return self[1:] == other[1:] and (len(addresses) == 1 or _ANY_ADDRESS in addresses)


@dataclass(frozen=True, slots=True)
class Footprint:
    """What a pod takes of its node."""

    requests: Amounts
    ports: tuple[HostPort, ...]

    @classmethod
    def of(cls, pod: Object) -> Self:
        ports = (port for container in containers_of(pod) for port in container.get("ports", ()))
        return cls(
            requests_of(pod["spec"]),
            tuple(
                HostPort(port.get("hostIP") or _ANY_ADDRESS, port["protocol"], port["hostPort"])
                for port in ports
                if port.get("hostPort")
            ),
        )


def misfits(pod: Object, node: Object, others: Collection[Footprint]) -> Iterator[tuple[str, str]]:
    """Reasons with their messages, in a kubelet's order."""
    spec, ours = pod["spec"], Footprint.of(pod)
    os = node["metadata"].get("labels", {}).get(_OS_LABEL, "linux")
    if problem := forbidden_sysctl(pod):
        yield "SysctlForbidden", problem
    if (wanted := pod["metadata"].get("labels", {}).get(_OS_LABEL, os)) != os:
        yield "PodOSSelectorNodeLabelDoesNotMatch", f"it is labelled for {wanted}, not {os}"
    if (wanted := spec.get("os", {}).get("name", os)) != os:
        yield "PodOSNotSupported", f"it is for {wanted}, and the node runs {os}"
    yield from _shortages(ours.requests, node, others)
    if not _matches(spec, node):
        yield "NodeAffinity", "the node does not match its nodeSelector or node affinity"
    for port in ours.ports:
        if any(port.conflicts_with(taken) for other in others for taken in other.ports):
            yield "NodePorts", f"another pod has the host port {port.number}/{port.protocol}"
    for taint in node["spec"].get("taints", ()):
        tolerated = any(_tolerates(entry, taint) for entry in spec.get("tolerations", ()))
        if taint["effect"] == "NoExecute" and not tolerated:
            yield "TaintToleration", f"it does not tolerate the taint {taint['key']}"


def missing_resources(pod: Object, node: Object) -> list[str]:
    """Extended resources, such as devices, that the pod requests and the node does not list."""
    listed = node["status"].get("allocatable", {})
    return sorted(requests_of(pod["spec"]).keys() - {*listed, *_ORDER})


def _shortages(
    requests: Amounts, node: Object, others: Collection[Footprint]
) -> Iterator[tuple[str, str]]:
    """A resource that the node does not list has no known limit."""
    allocatable, used = amounts_of(node["status"].get("allocatable", {})), Counter[str]()
    for other in others:
        used.update(other.requests)
    for name in (*_ORDER, *sorted(requests.keys() - set(_ORDER))):
        if requests[name] and name in allocatable:
            asked, taken, limit = (amounts[name] for amounts in (requests, used, allocatable))
            if asked + taken > limit:
                unit = 1 if name == "cpu" else 1000
                figures = f"{asked // unit}, used: {taken // unit}, capacity: {limit // unit}"
                yield f"OutOf{name}", f"the node has too little {name}; requested: {figures}"


def _matches(spec: Object, node: Object) -> bool:
    labels, fields = node["metadata"].get("labels", {}), {"metadata.name": name_of(node)}
    affinity = spec.get("affinity", {}).get("nodeAffinity", {})
    required = affinity.get("requiredDuringSchedulingIgnoredDuringExecution")

    def holds(term: Object) -> bool:
        results = [
            *(_meets(labels, entry) for entry in term.get("matchExpressions", ())),
            *(_meets(fields, entry) for entry in term.get("matchFields", ())),
        ]
        return bool(results) and all(results)

    selected = spec.get("nodeSelector", {}).items() <= labels.items()
    return selected and (not required or any(map(holds, required["nodeSelectorTerms"])))


def _meets(labels: Mapping[str, str], requirement: Object) -> bool:
    value, values = labels.get(requirement["key"]), requirement.get("values", ())
    match operator := requirement["operator"]:
        case "In" | "NotIn":
            return bool((value in values) == (operator == "In"))
        case "Exists" | "DoesNotExist":
            return bool((value is not None) == (operator == "Exists"))
    return _compares(value, operator, values[0] if values else None)


def _tolerates(toleration: Object, taint: Object) -> bool:
    if any(toleration.get(field) not in (None, "", taint[field]) for field in ("key", "effect")):
        return False
    operator, value = toleration.get("operator") or "Equal", toleration.get("value", "")
    if operator in ("Exists", "Equal"):
        return operator == "Exists" or value == taint.get("value", "")
    return _compares(taint.get("value"), operator, value)


def _compares(value: str | None, operator: str, bound: str | None) -> bool:
    try:
        difference = int(value or "") - int(bound or "")
    except ValueError:
        return False
    return {"Gt": difference > 0, "Lt": difference < 0}.get(operator, False)
