"""What the remote's schedulable nodes have free, within its quotas. No I/O.

The local Node offers the sum of what each remote node has left after other people's pods. Our own
pods are not subtracted, since the local scheduler does that itself. `remote.py` feeds in the nodes
and the pods, and `quotas.py` reads the quotas. All amounts are in thousandths.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from vknode.kube.objects import Object, conditions_of, is_terminal
from vknode.podspec.resources import Amounts, amounts_of, requests_of
from vknode.providers.cluster.platforms import Platform, platform_of

_QUOTA_PREFIX = re.compile(r"^(requests\.|limits\.|count/)")
_ALWAYS_SHOWN = ("cpu", "memory", "pods")
"""The Node shows these resources even if none of them is left."""


class _ForeignPod(NamedTuple):
    """This is a remote pod that is not ours: where it runs, and what it takes there."""

    node: str
    requests: Amounts


class Capacity:
    """This keeps what each remote node has, and what other people's pods take of it."""

    def __init__(self) -> None:
        self._allocatable: dict[str, Amounts] = {}  # by the name of each schedulable node
        self._platforms: dict[str, Platform] = {}  # by the same names
        self._pods: dict[str, _ForeignPod] = {}  # by namespace and name

    def update_node(self, name: str, node: Object | None) -> bool:
        """Take in a node, or None if it is gone, and say whether the local Node may change."""
        old_allocatable = self._allocatable.pop(name, None)
        old_platform = self._platforms.pop(name, None)
        if node and _is_schedulable(node):
            self._allocatable[name] = amounts_of(node["status"].get("allocatable", {}))
            self._platforms[name] = platform_of(node)
        if self._allocatable.get(name) != old_allocatable:
            return True
        return self._platforms.get(name) != old_platform

    def update_pod(self, full_name: str, manifest: Object | None) -> bool:
        """Take in a pod that is not ours, or None if it is gone, and say whether that matters."""
        before = self._pods.pop(full_name, None)
        if manifest and manifest["spec"].get("nodeName") and not is_terminal(manifest):
            spec = manifest["spec"]
            self._pods[full_name] = _ForeignPod(spec["nodeName"], requests_of(spec))
        return self._pods.get(full_name) != before

    def platforms(self) -> list[Platform]:
        """Return the platform of each schedulable node."""
        return list(self._platforms.values())

    def free(self, quotas: Mapping[str, Sequence[Object]]) -> dict[str, str]:
        """Return the free capacity as quantities, given the quotas of each of our namespaces.

        Quotas limit a resource only if those of every namespace do.
        """
        left = self._left_on_nodes()
        allowances = [self._allowance(namespace, quotas[namespace]) for namespace in quotas]
        quantities = {}
        for name in {*_ALWAYS_SHOWN, *left}:
            if name.startswith("attachable-volumes-"):
                continue
            amount = left[name]
            if allowances and all(name in allowance for allowance in allowances):
                allowed = sum(allowance[name] for allowance in allowances)
                amount = min(amount, allowed)
            quantities[name] = f"{amount}m" if name == "cpu" else str(amount // 1000)
        return quantities

    def _left_on_nodes(self) -> Amounts:
        """Add up what each node has left. One that is overcommitted counts as full, and no more."""
        left = {name: amounts.copy() for name, amounts in self._allocatable.items()}
        for node, requests in self._pods.values():
            if node in left:
                left[node] -= requests
        return sum(left.values(), Counter[str]())

    def _allowance(self, namespace: str, quotas: Sequence[Object]) -> dict[str, int]:
        """Return what the strictest of a namespace's quotas leaves after other people's pods."""
        hard: dict[str, int] = {}
        for name, amount in _limits(quotas):
            hard[name] = min(amount, hard.get(name, amount))
        if not hard:
            return {}
        used = Counter[str]()
        for full_name, foreign in self._pods.items():
            if full_name.startswith(f"{namespace}/"):
                used += foreign.requests
        return {name: max(0, amount - used[name]) for name, amount in hard.items()}


def _limits(quotas: Sequence[Object]) -> Iterator[tuple[str, int]]:
    """Yield each limit of these quotas, under the name that a node has for the resource."""
    for quota in quotas:
        spec = quota.get("spec", {})
        if spec.get("scopes") or spec.get("scopeSelector"):  # it binds only some pods
            continue
        for name, amount in amounts_of(spec.get("hard", {})).items():
            yield _QUOTA_PREFIX.sub("", name), amount


def _is_schedulable(node: Object) -> bool:
    """Say whether a node takes a pod that has no tolerations, as ours have none."""
    taints = node["spec"].get("taints", ())
    is_tainted = any(taint["effect"] != "PreferNoSchedule" for taint in taints)
    if is_tainted or node["spec"].get("unschedulable"):
        return False
    ready = conditions_of(node).get("Ready", {})
    return ready.get("status") == "True"
