"""The patch that turns the current Node into the desired one. No I/O.

The annotation `vknode/managed` lists the keys that we have set. That is how a later run tells a
key that it should remove from one that belongs to another writer.
"""

import json
import math
import operator
from collections.abc import Callable, Mapping

from vknode.kube.conditions import differs, merged
from vknode.kube.objects import Object, annotations_of, conditions_of, uid_of
from vknode.node.desired import PROVIDER_ANNOTATION, DesiredNode
from vknode.node.readiness import STARTING
from vknode.values import parse_quantity

MANAGED_ANNOTATION = "vknode/managed"
_MANAGED = ("labels", "annotations", "capacity", "conditions")
_INFO = (("kubernetes.io/os", "operatingSystem"), ("kubernetes.io/arch", "architecture"))


def new_node(desired: DesiredNode, now: str) -> Object:
    times = {"lastHeartbeatTime": now, "lastTransitionTime": now}
    return {
        "metadata": {
            "name": desired.name,
            "labels": desired.labels,
            "annotations": _annotations(desired),
        },
        "spec": {"taints": desired.taints, "providerID": desired.provider_id},
        "status": {
            "capacity": desired.capacity,
            "allocatable": desired.capacity,
            "conditions": [condition | times for condition in desired.conditions.values()],
            "addresses": desired.addresses,
            "daemonEndpoints": desired.endpoints,
            "nodeInfo": desired.node_info,
        },
    }


def status_patch(
    node: Object, desired: DesiredNode, now: str, *, heartbeat: bool, lease_healthy: bool
) -> Object | None:
    """A strategic merge for `nodes/status`, or None if nothing differs and no heartbeat is due.

    While the lease is failing, Ready=Unknown is left alone: the node controller would set it again.
    """
    current, managed = conditions_of(node), _managed(node)
    if desired.described:
        metadata, status = _description_patch(node, desired, managed)
        conditions = dict(desired.conditions)
        removed = [
            kind for kind in managed["conditions"] if kind in current and kind not in conditions
        ]
    else:
        claim = {PROVIDER_ANNOTATION: desired.annotations[PROVIDER_ANNOTATION]}
        metadata, status = {"annotations": _map_patch(annotations_of(node), claim, [])}, {}
        conditions = {kind: desired.conditions[kind] for kind in ("Ready", "NetworkUnavailable")}
        removed = []

    for kind in desired.undecided & current.keys():
        if current[kind].get("reason") != STARTING:
            conditions[kind] = current[kind]
    if current.get("Ready", {}).get("status") == "Unknown" and not lease_healthy:
        conditions = {}

    metadata = {key: value for key, value in metadata.items() if value}
    status = {key: value for key, value in status.items() if value}
    changed = any(
        differs(condition, current.get(kind, {})) for kind, condition in conditions.items()
    )
    if not (metadata or status or removed or changed or (heartbeat and conditions)):
        return None
    if changes := [
        *(
            merged(condition, current.get(kind, {}), now) | {"lastHeartbeatTime": now}
            for kind, condition in conditions.items()
        ),
        *({"type": kind, "$patch": "delete"} for kind in removed),
    ]:
        status["conditions"] = changes
    if not lease_healthy:  # or this could undo an Unknown that the watch has yet to bring
        metadata["resourceVersion"] = node["metadata"].get("resourceVersion")
    return {"metadata": metadata | {"uid": uid_of(node)}, "status": status}


def _description_patch(
    node: Object, desired: DesiredNode, managed: dict[str, list[str]]
) -> tuple[Object, Object]:
    current = node.get("status", {})
    labels, node_info = node["metadata"].get("labels", {}), desired.node_info
    annotations = _map_patch(annotations_of(node), _annotations(desired), managed["annotations"])
    metadata = {"annotations": annotations}
    if desired.as_written:
        status = _missing_resources(current, desired.capacity)
        node_info = node_info | {field: labels[key] for key, field in _INFO if key in labels}
    else:
        metadata["labels"] = _map_patch(labels, desired.labels, managed["labels"])
        status = _resources_patch(current, desired.capacity, managed["capacity"])
    status["nodeInfo"] = _map_patch(current.get("nodeInfo", {}), node_info, [])
    if current.get("daemonEndpoints") != desired.endpoints:
        status["daemonEndpoints"] = desired.endpoints
    # Other kinds of address, such as a cloud controller's ExternalIP, are not ours.
    addresses = current.get("addresses", [])
    others = [address for address in addresses if address["type"] != "InternalIP"]
    if [address for address in addresses if address not in others] != desired.addresses:
        status["addresses"] = [*desired.addresses, *others, {"$patch": "replace"}]
    return metadata, status


def _resources_patch(current: Object, desired: Mapping[str, str], ours: list[str]) -> Object:
    """As on a kubelet, extended resources that others put into the capacity are allocatable."""
    capacity, allocatable = current.get("capacity", {}), current.get("allocatable", {})
    theirs = {name: capacity[name] for name in capacity if _is_extended(name) and name not in ours}
    removable = [*ours, *filter(_is_extended, allocatable)]
    return {
        "capacity": _map_patch(capacity, desired, ours, _same_amount),
        "allocatable": _map_patch(allocatable, {**theirs, **desired}, removable, _same_amount),
    }


def _missing_resources(current: Object, defaults: Mapping[str, str]) -> Object:
    """Without these, the scheduler would put no pod on the Node."""
    allocatable = current.get("allocatable")
    if allocatable and "pods" in allocatable:
        return {}
    pods = current.get("capacity", {}).get("pods", defaults["pods"])
    return dict.fromkeys(("capacity", "allocatable"), {"pods": pods} if allocatable else defaults)


def _is_extended(resource: str) -> bool:
    return "/" in resource and "kubernetes.io/" not in resource


def _map_patch(
    current: Mapping[str, str],
    desired: Mapping[str, str],
    ours: list[str],
    same: Callable[[str, str], bool] = operator.eq,
) -> dict[str, str | None]:
    return {
        **{key: None for key in ours if key in current and key not in desired},
        **{
            key: new
            for key, new in desired.items()
            if key not in current or not same(current[key], new)
        },
    }


def _same_amount(first: str, second: str) -> bool:
    """The server respells quantities, and rounds them up to a thousandth."""
    return math.ceil(parse_quantity(first) * 1000) == math.ceil(parse_quantity(second) * 1000)


def _annotations(desired: DesiredNode) -> dict[str, str]:
    record = {"version": 1, **{kind: sorted(getattr(desired, kind)) for kind in _MANAGED}}
    if desired.as_written:
        record["capacity"] = []
    return desired.annotations | {MANAGED_ANNOTATION: json.dumps(record, separators=(",", ":"))}


def _managed(node: Object) -> dict[str, list[str]]:
    """The keys that we set earlier. If the record is missing or malformed, we remove nothing."""
    try:
        record = json.loads(annotations_of(node)[MANAGED_ANNOTATION])
        return {kind: list(map(str, record[kind])) for kind in _MANAGED}
    except (ValueError, LookupError, TypeError):
        return {kind: [] for kind in _MANAGED}
