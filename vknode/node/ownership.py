"""This module judges whether the agent may serve an existing Node, by what others have left on it.

That is about the past: a machine whose kubelet is down still has its own pods. Whether somebody
serves the Node right now is a matter of its Lease; see `lease/`.
"""

from vknode.errors import FatalError
from vknode.kube.objects import Object, annotations_of, conditions_of, name_of
from vknode.node.desired import PROVIDER_ANNOTATION, NodeOptions

_KWOK_MARK = ("kwok.x-k8s.io/node", "fake")
# A kubelet reads these from its machine. vknode never writes them.
_MACHINE_FIELDS = ("machineID", "systemUUID", "bootID")


def check_ownership(node: Object, options: NodeOptions, *, known: bool = False) -> None:
    """Raise FatalError if a Node that the agent would create is somebody else's.

    A `known` Node is one that this agent already serves. It is ours even without its annotation.
    """
    owner = annotations_of(node).get(PROVIDER_ANNOTATION)
    if owner is None and known:
        return
    if owner == options.provider or options.adopt:
        return
    whose = f"belongs to provider {owner!r}" if owner else "was not created by vknode"
    raise FatalError(
        f"Node {name_of(node)!r} exists and {whose}:"
        " choose another --node-name, or take it over with --adopt-node"
    )


def reason_not_to_manage(node: Object, options: NodeOptions) -> str | None:
    """Return why `--manage-nodes` must leave a matching Node alone, or None if it need not."""
    if options.adopt:
        return None
    annotations = annotations_of(node)
    owner = annotations.get(PROVIDER_ANNOTATION)
    if owner not in (None, options.provider):
        return f"provider {owner!r} has served it"
    if _KWOK_MARK in annotations.items():  # such a Node may be a copy of a real one
        return None
    node_info = node.get("status", {}).get("nodeInfo", {})
    if any(node_info.get(field) for field in _MACHINE_FIELDS):
        return "a kubelet has served it"
    if owner is None and _has_been_served(node):
        return "another virtual kubelet has served it"
    return None


def provider_id_conflict(node: Object, wanted: str) -> str | None:
    """Return what to tell a user who asks for a `providerID` other than the Node's, or None."""
    current = node["spec"].get("providerID")
    if not wanted or not current or wanted == current:
        return None
    return (
        f"Node {name_of(node)!r} keeps the providerID {current!r}, since Kubernetes allows no"
        f" change: to have {wanted!r}, drain and delete the Node, and the agent creates it again"
    )


def kubelet_port_of(node: Object) -> int | None:
    """Return the kubelet port that a Node's status names, if it names one."""
    endpoints = node.get("status", {}).get("daemonEndpoints", {})
    port: int | None = endpoints.get("kubeletEndpoint", {}).get("Port")
    return port


def _has_been_served(node: Object) -> bool:
    if kubelet_port_of(node):
        return True
    # Go's virtual-kubelet need not open a port, but it labels its Node and reports it Ready.
    labels = node["metadata"].get("labels", {})
    if labels.get("type") != "virtual-kubelet":
        return False
    ready = conditions_of(node).get("Ready")
    return ready is not None and ready.get("reason") != "NodeStatusNeverUpdated"
