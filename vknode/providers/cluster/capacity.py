"""What the remote's schedulable nodes have free. No I/O."""

from collections import Counter
from collections.abc import Mapping
from typing import TypeAlias

from vknode.contract.restarts import is_sidecar
from vknode.kube.objects import Object, conditions_of, is_terminal
from vknode.values import parse_quantity

Amounts: TypeAlias = Counter[str]
"""In thousandths, by resource."""


class Capacity:
    """`update_node` and `update_pod` return whether the free capacity may have changed.

    Pass only pods that are not ours: the local scheduler subtracts ours itself.
    """

    def __init__(self) -> None:
        self._nodes: dict[str, Amounts] = {}
        self._pods: dict[str, tuple[str, Amounts]] = {}

    def update_node(self, name: str, node: Object | None) -> bool:
        before = self._nodes.pop(name, None)
        if node and _schedulable(node):
            self._nodes[name] = _amounts(node["status"].get("allocatable", {}))
        return self._nodes.get(name) != before

    def update_pod(self, key: str, pod: Object | None) -> bool:
        before = self._pods.pop(key, None)
        if pod and pod["spec"].get("nodeName") and not is_terminal(pod):
            self._pods[key] = pod["spec"]["nodeName"], _requests(pod["spec"])
        return self._pods.get(key) != before

    def free(self) -> dict[str, str]:
        left = {name: amounts.copy() for name, amounts in self._nodes.items()}
        for node, requests in self._pods.values():
            if node in left:
                left[node] -= requests
        total = sum(left.values(), Counter[str]())
        names = {"cpu", "memory", "pods", *total}
        return {
            name: f"{total[name]}m" if name == "cpu" else str(total[name] // 1000)
            for name in names
            if not name.startswith("attachable-volumes-")
        }


def _schedulable(node: Object) -> bool:
    tainted = any(taint["effect"] != "PreferNoSchedule" for taint in node["spec"].get("taints", ()))
    ready = conditions_of(node).get("Ready", {}).get("status") == "True"
    return ready and not (tainted or node["spec"].get("unschedulable"))


def _requests(spec: Object) -> Amounts:
    """As the scheduler counts them: the most that its containers need at any one time."""

    def of(part: Object) -> Amounts:
        return _amounts(part.get("resources", {}).get("requests", {}))

    sidecars, peak = Counter[str](), Counter[str]()
    for container in spec.get("initContainers", ()):
        peak |= sidecars + of(container)
        sidecars += of(container) if is_sidecar(container) else Counter()
    peak |= sum(map(of, spec["containers"]), sidecars) | of(spec)
    return peak + _amounts({**spec.get("overhead", {}), "pods": "1"})


def _amounts(quantities: Mapping[str, str]) -> Amounts:
    return Counter({name: int(parse_quantity(text) * 1000) for name, text in quantities.items()})
