"""This module tells a pod that has asked for a virtual node from one that has only landed on it.

A pod asks by tolerating the node's taints by key. One that tolerates everything, as kube-proxy
does, was written for real machines. `admission.py` holds such pods where running them would do
harm, and `status/pod.py` keeps a held one from blocking its DaemonSet's rollout.
"""

from dataclasses import dataclass

from vknode.kube.objects import Object
from vknode.settings.types import DEFAULT_TAINT

# Kubernetes sets these on any node, and adds their tolerations to pods by itself.
_CONDITION_PREFIXES = ("node.kubernetes.io/", "node.cloudprovider.kubernetes.io/")


@dataclass(frozen=True)
class TaintRules:
    """These rules say which taints mark a node as virtual."""

    own_keys: frozenset[str] = frozenset()
    """These are the keys of the taints that the agent gives to the Nodes that it creates."""
    beside_real_nodes: bool = True
    """This is False under `vknode dev`, where any other taint stands for one of a real machine."""

    def unnamed_key(self, manifest: Object, node: Object) -> str | None:
        """Return a key that marks the node as virtual and that the pod does not name, or None."""
        named = _tolerated_keys(manifest)
        for key in self._marking_keys(node):
            if key not in named:
                return key
        return None

    def is_stray_daemon(self, manifest: Object, node: Object) -> bool:
        """Say whether a pod belongs to a DaemonSet that did not ask for this node."""
        if not is_daemon(manifest):
            return False
        if self._marking_keys(node):
            return self.unnamed_key(manifest, node) is not None
        # On a node with no such taint, a DaemonSet asks by naming one that vknode would set.
        has_asked = _tolerated_keys(manifest) & {DEFAULT_TAINT.key, *self.own_keys}
        return self.beside_real_nodes and not has_asked

    def _marking_keys(self, node: Object) -> list[str]:
        """Return the keys of the node's taints that are ours, or else those of its creator's."""
        taints = node["spec"].get("taints", ())
        own = [taint["key"] for taint in taints if taint["key"] in self.own_keys]
        if own or not self.beside_real_nodes:
            return own
        return [taint["key"] for taint in taints if _keeps_pods_away_on_purpose(taint)]


def is_daemon(manifest: Object) -> bool:
    """Say whether a pod belongs to a DaemonSet."""
    owners = manifest["metadata"].get("ownerReferences", ())
    return any(owner["kind"] == "DaemonSet" for owner in owners)


def _keeps_pods_away_on_purpose(taint: Object) -> bool:
    if taint["effect"] == "PreferNoSchedule":
        return False
    return not taint["key"].startswith(_CONDITION_PREFIXES)


def _tolerated_keys(manifest: Object) -> set[str]:
    return {toleration.get("key", "") for toleration in manifest["spec"].get("tolerations", ())}
