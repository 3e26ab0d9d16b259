"""How much of a node a pod takes."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, TypeAlias

from vknode.contract.restarts import is_sidecar
from vknode.values import parse_quantity

Amounts: TypeAlias = Counter[str]
"""In thousandths, by resource."""


def amounts_of(quantities: Mapping[str, str]) -> Amounts:
    return Counter({name: int(parse_quantity(text) * 1000) for name, text in quantities.items()})


def requests_of(spec: Mapping[str, Any]) -> Amounts:
    """As the scheduler counts them: the most that its containers need at any one time."""

    def of(part: Mapping[str, Any]) -> Amounts:
        return amounts_of(part.get("resources", {}).get("requests", {}))

    sidecars, peak = Counter[str](), Counter[str]()
    for container in spec.get("initContainers", ()):
        peak |= sidecars + of(container)
        sidecars += of(container) if is_sidecar(container) else Counter()
    peak |= sum(map(of, spec["containers"]), sidecars) | of(spec)
    return peak + amounts_of({**spec.get("overhead", {}), "pods": "1"})
