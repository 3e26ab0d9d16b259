"""This module makes the patch that turns the current Node into the desired one. It does no I/O.

A Node has many writers, so a patch touches only what is ours. The annotation `vknode/managed` lists
the keys that we have set. That is how a later run tells a key that it should remove from one that
belongs to another writer. `status.py` sends what is made here.
"""

import json
import math
import operator
from collections.abc import Callable, Mapping
from typing import TypeAlias

from vknode.kube.conditions import differs, merged
from vknode.kube.objects import Object, annotations_of, conditions_of, internal_ips_of, uid_of
from vknode.node.desired import PROVIDER_ANNOTATION, DesiredNode
from vknode.node.readiness import STARTING
from vknode.podspec.values import parse_quantity

MANAGED_ANNOTATION = "vknode/managed"

_ManagedKeys: TypeAlias = dict[str, list[str]]
"""These are the keys that we set earlier, under each of the names in `_MANAGED_PARTS`."""

_MANAGED_PARTS = ("labels", "annotations", "capacity", "conditions", "addresses")
_OWN_IPS = "ips"
_NODE_INFO_BY_LABEL = {"kubernetes.io/os": "operatingSystem", "kubernetes.io/arch": "architecture"}


def new_node(desired: DesiredNode, now: str) -> Object:
    """Return the object with which a Node is registered."""
    times = {"lastHeartbeatTime": now, "lastTransitionTime": now}
    return {
        "metadata": {
            "name": desired.name,
            "labels": desired.default_labels | desired.labels,
            "annotations": _annotations_with_record(desired),
        },
        "spec": {"taints": desired.taints, "providerID": desired.provider_id},
        "status": {
            "capacity": desired.capacity,
            "allocatable": desired.capacity,
            "conditions": [condition | times for condition in desired.conditions.values()],
            "addresses": desired.addresses,
            "daemonEndpoints": desired.endpoints,
            "nodeInfo": desired.node_info,
            **_declared_features({}, desired),
        },
    }


def status_patch(
    node: Object, desired: DesiredNode, now: str, *, heartbeat: bool, lease_healthy: bool
) -> Object | None:
    """Return a strategic merge for `nodes/status`, or None if there is nothing to write.

    With `heartbeat`, the conditions are written even if none of them differs.
    """
    managed = _managed(node)
    metadata = _metadata_patch(node, desired, managed)
    current = conditions_of(node)
    conditions = _conditions_to_write(current, desired, lease_healthy=lease_healthy)
    if desired.described:
        status = _description_patch(node, desired, managed)
        dropped = [kind for kind in managed["conditions"] if kind not in desired.conditions]
        removed = [kind for kind in dropped if kind in current]
    else:
        status = {}
        removed = []

    changed = any(differs(wanted, current.get(kind, {})) for kind, wanted in conditions.items())
    beats = heartbeat and bool(conditions)
    if not (metadata or status or removed or changed or beats):
        return None

    if conditions or removed:
        status["conditions"] = _conditions_patch(current, conditions, removed, now)
    # A server without the feature drops this field, so its absence is no reason to write.
    status |= _declared_features(node.get("status", {}), desired)
    if not lease_healthy:  # or this could undo an Unknown that the watch has yet to bring
        metadata["resourceVersion"] = node["metadata"].get("resourceVersion")
    metadata["uid"] = uid_of(node)
    return {"metadata": metadata, "status": status}


def _declared_features(current: Object, desired: DesiredNode) -> Object:
    if current.get("declaredFeatures", []) == desired.declared_features:
        return {}
    return {"declaredFeatures": desired.declared_features}


def _metadata_patch(node: Object, desired: DesiredNode, managed: _ManagedKeys) -> Object:
    """Return what differs in the annotations and the labels.

    Until the provider has described the node, this only marks the Node as ours.
    """
    if desired.described:
        wanted = _annotations_with_record(desired)
        annotations = _map_patch(annotations_of(node), wanted, managed["annotations"])
    else:
        wanted = {PROVIDER_ANNOTATION: desired.annotations[PROVIDER_ANNOTATION]}
        annotations = _map_patch(annotations_of(node), wanted, [])

    current = node["metadata"].get("labels", {})
    labels: dict[str, str | None] = {
        key: value for key, value in desired.default_labels.items() if key not in current
    }
    if desired.described and not desired.as_written:
        labels |= _map_patch(current, desired.labels, managed["labels"])
    return _without_empty({"annotations": annotations, "labels": labels})


def _conditions_to_write(
    current: dict[str, Object], desired: DesiredNode, *, lease_healthy: bool
) -> dict[str, Object]:
    """Return the conditions that we can vouch for now, by type."""
    is_unknown = current.get("Ready", {}).get("status") == "Unknown"
    if is_unknown and not lease_healthy:
        return {}  # Kubernetes would only set Unknown again
    if desired.described:
        conditions = dict(desired.conditions)
    else:
        conditions = {kind: desired.conditions[kind] for kind in ("Ready", "NetworkUnavailable")}
    for kind in desired.undecided & current.keys():
        if current[kind].get("reason") != STARTING:
            conditions[kind] = current[kind]
    return conditions


def _conditions_patch(
    current: dict[str, Object], conditions: dict[str, Object], removed: list[str], now: str
) -> list[Object]:
    written = [
        merged(wanted, current.get(kind, {}), now) | {"lastHeartbeatTime": now}
        for kind, wanted in conditions.items()
    ]
    deleted = [{"type": kind, "$patch": "delete"} for kind in removed]
    return [*written, *deleted]


def _description_patch(node: Object, desired: DesiredNode, managed: _ManagedKeys) -> Object:
    """Return what differs in the status, apart from its conditions."""
    current = node.get("status", {})
    if desired.as_written:
        status = _missing_resources(current, desired.capacity)
        node_info = desired.node_info | _node_info_from_labels(node)
    else:
        status = _resources_patch(current, desired.capacity, managed["capacity"])
        node_info = desired.node_info
    status["nodeInfo"] = _map_patch(current.get("nodeInfo", {}), node_info, [])
    if current.get("daemonEndpoints") != desired.endpoints:
        status["daemonEndpoints"] = desired.endpoints
    status["addresses"] = _addresses_patch(node, desired, managed)
    return _without_empty(status)


def _node_info_from_labels(node: Object) -> dict[str, str]:
    """Return the system and the architecture that the Node's creator has labelled it with."""
    labels = node["metadata"].get("labels", {})
    return {field: labels[key] for key, field in _NODE_INFO_BY_LABEL.items() if key in labels}


def _addresses_patch(node: Object, desired: DesiredNode, managed: _ManagedKeys) -> list[Object]:
    """Return a replacement for the list of addresses, or an empty list if ours are in place.

    Other types of address, such as a cloud controller's ExternalIP, are not ours, and are kept.
    """
    our_types = {"InternalIP", *managed["addresses"], *_address_types(desired)}
    current = node.get("status", {}).get("addresses", [])
    given = _given_addresses(node, desired)
    wanted = [*desired.addresses, *given]
    if desired.given_addresses == "first":
        wanted = [*given, *desired.addresses]
    if [address for address in current if address["type"] in our_types] == wanted:
        return []
    others = [address for address in current if address["type"] not in our_types]
    return [*wanted, *others, {"$patch": "replace"}]


def _given_addresses(node: Object, desired: DesiredNode) -> list[Object]:
    """Return the InternalIPs that are the creator's, and neither ours nor an earlier agent's."""
    if desired.given_addresses == "replaced":
        return []
    ours = [address["address"] for address in desired.addresses]
    record = annotations_of(node).get(MANAGED_ANNOTATION)
    if record:
        try:
            ours += json.loads(record)[_OWN_IPS]
        except (ValueError, LookupError, TypeError):  # that agent has replaced them all
            return []
    return [{"type": "InternalIP", "address": ip} for ip in internal_ips_of(node) if ip not in ours]


def _address_types(desired: DesiredNode) -> set[str]:
    return {address["type"] for address in desired.addresses}


def _resources_patch(current: Object, desired: Mapping[str, str], ours: list[str]) -> Object:
    """Return what differs in the capacity and in what is allocatable.

    As on a kubelet, extended resources that others put into the capacity are allocatable.
    """
    capacity = current.get("capacity", {})
    allocatable = current.get("allocatable", {})
    theirs = {name: capacity[name] for name in capacity if _is_extended(name) and name not in ours}
    removable = [*ours, *filter(_is_extended, allocatable)]
    return {
        "capacity": _map_patch(capacity, desired, ours, _same_amount),
        "allocatable": _map_patch(allocatable, {**theirs, **desired}, removable, _same_amount),
    }


def _missing_resources(current: Object, defaults: Mapping[str, str]) -> Object:
    """Return the resources without which the scheduler would put no pod on another's Node."""
    allocatable = current.get("allocatable")
    if not allocatable:
        missing = defaults
    elif "pods" not in allocatable:
        capacity = current.get("capacity", {})
        missing = {"pods": capacity.get("pods", defaults["pods"])}
    else:
        return {}
    return {"capacity": missing, "allocatable": missing}


def _is_extended(resource: str) -> bool:
    return "/" in resource and "kubernetes.io/" not in resource


def _map_patch(
    current: Mapping[str, str],
    desired: Mapping[str, str],
    removable: list[str],
    same: Callable[[str, str], bool] = operator.eq,
) -> dict[str, str | None]:
    """Return the merge that sets what is desired, and deletes any other key that is removable."""
    patch: dict[str, str | None] = {}
    for key in removable:
        if key in current and key not in desired:
            patch[key] = None
    for key, value in desired.items():
        if key not in current or not same(current[key], value):
            patch[key] = value
    return patch


def _same_amount(first: str, second: str) -> bool:
    """Compare two quantities. The server respells them, and rounds them up to a thousandth."""
    if first == second:
        return True
    return math.ceil(parse_quantity(first) * 1000) == math.ceil(parse_quantity(second) * 1000)


def _without_empty(fields: Object) -> Object:
    return {key: value for key, value in fields.items() if value}


def _annotations_with_record(desired: DesiredNode) -> dict[str, str]:
    """Return the desired annotations, together with the record of the keys that we set."""
    our_capacity = [] if desired.as_written else sorted(desired.capacity)
    record = {
        "version": 1,
        "labels": sorted(desired.labels),
        "annotations": sorted(desired.annotations),
        "capacity": our_capacity,
        "conditions": sorted(desired.conditions),
    }
    other_types = _address_types(desired) - {"InternalIP"}  # that type is always ours
    if other_types:
        record["addresses"] = sorted(other_types)
    if desired.given_addresses != "replaced":
        record[_OWN_IPS] = [address["address"] for address in desired.addresses]
    return desired.annotations | {MANAGED_ANNOTATION: json.dumps(record, separators=(",", ":"))}


def _managed(node: Object) -> _ManagedKeys:
    """Return the keys that we set earlier. A missing or malformed record lists none."""
    try:
        stored = json.loads(annotations_of(node)[MANAGED_ANNOTATION])
        record = {"addresses": []} | stored
        return {part: list(map(str, record[part])) for part in _MANAGED_PARTS}
    except (ValueError, LookupError, TypeError):
        return {part: [] for part in _MANAGED_PARTS}
