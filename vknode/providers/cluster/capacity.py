"""What the remote's schedulable nodes have free. No I/O."""

from collections import Counter

from vknode.contract.resources import Amounts, amounts_of, requests_of
from vknode.kube.objects import Object, conditions_of, is_terminal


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
            self._nodes[name] = amounts_of(node["status"].get("allocatable", {}))
        return self._nodes.get(name) != before

    def update_pod(self, key: str, pod: Object | None) -> bool:
        before = self._pods.pop(key, None)
        if pod and pod["spec"].get("nodeName") and not is_terminal(pod):
            self._pods[key] = pod["spec"]["nodeName"], requests_of(pod["spec"])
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
