"""What the remote's schedulable nodes have free, within its quotas. No I/O."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from vknode.contract.resources import Amounts, amounts_of, requests_of
from vknode.kube.objects import Object, conditions_of, is_terminal

_QUOTA_PREFIX = re.compile(r"^(requests\.|limits\.|count/)")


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

    def free(self, quotas: Mapping[str, Sequence[Object]]) -> dict[str, str]:
        """`quotas` has each of our namespaces. They limit a resource only if all of them do."""
        left = {name: amounts.copy() for name, amounts in self._nodes.items()}
        for node, requests in self._pods.values():
            if node in left:
                left[node] -= requests
        total = sum(left.values(), Counter[str]())
        names = {"cpu", "memory", "pods", *total}
        allowances = [self._allowance(namespace, quotas[namespace]) for namespace in quotas]
        for name in names:
            if allowances and all(name in allowance for allowance in allowances):
                total[name] = min(total[name], sum(allowance[name] for allowance in allowances))
        return {
            name: f"{total[name]}m" if name == "cpu" else str(total[name] // 1000)
            for name in names
            if not name.startswith("attachable-volumes-")
        }

    def _allowance(self, namespace: str, quotas: Sequence[Object]) -> dict[str, int]:
        """What the strictest of a namespace's quotas leaves after other people's pods."""
        hard: dict[str, int] = {}
        for name, amount in _limits(quotas):
            hard[name] = min(amount, hard.get(name, amount))
        used = Counter[str]()
        for key, (_, requests) in self._pods.items() if hard else ():
            if key.startswith(f"{namespace}/"):
                used += requests
        return {name: max(0, amount - used[name]) for name, amount in hard.items()}


def _limits(quotas: Sequence[Object]) -> Iterator[tuple[str, int]]:
    """By the node's name for each resource. A quota with scopes binds only some pods."""
    for spec in (quota.get("spec", {}) for quota in quotas):
        if not (spec.get("scopes") or spec.get("scopeSelector")):
            for name, amount in amounts_of(spec.get("hard", {})).items():
                yield _QUOTA_PREFIX.sub("", name), amount


def _schedulable(node: Object) -> bool:
    tainted = any(taint["effect"] != "PreferNoSchedule" for taint in node["spec"].get("taints", ()))
    ready = conditions_of(node).get("Ready", {}).get("status") == "True"
    return ready and not (tainted or node["spec"].get("unschedulable"))
