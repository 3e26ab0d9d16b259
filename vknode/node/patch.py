"""The write that turns the Node as it is into the Node as we want it. No I/O.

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
from vknode.values import parse_quantity

MANAGED_ANNOTATION = "vknode/managed"
_MANAGED = ("labels", "annotations", "capacity", "conditions")


def new_node(wanted: DesiredNode, now: str) -> Object:
    times = {"lastHeartbeatTime": now, "lastTransitionTime": now}
    return {
        "metadata": {
            "name": wanted.name,
            "labels": wanted.labels,
            "annotations": _annotations(wanted),
        },
        "spec": {"taints": wanted.taints, "providerID": wanted.provider_id},
        "status": {
            "capacity": wanted.capacity,
            "allocatable": wanted.capacity,
            "conditions": [condition | times for condition in wanted.conditions.values()],
            "addresses": wanted.addresses,
            "daemonEndpoints": wanted.endpoints,
            "nodeInfo": wanted.node_info,
        },
    }


def status_patch(
    node: Object, wanted: DesiredNode, now: str, *, heartbeat: bool, reachable: bool
) -> Object | None:
    """A strategic merge for `nodes/status`, or None if nothing differs and no heartbeat is due.

    Unless the lease is `reachable`, an Unknown stands: the node controller would only set it again.
    """
    held, managed = conditions_of(node), _managed(node)
    if wanted.described:
        metadata, status = _description_patch(node, wanted, managed)
        conditions = dict(wanted.conditions)
        removed = [
            kind for kind in managed["conditions"] if kind in held and kind not in conditions
        ]
    else:
        claim = {PROVIDER_ANNOTATION: wanted.annotations[PROVIDER_ANNOTATION]}
        metadata, status = {"annotations": _map_patch(annotations_of(node), claim, [])}, {}
        conditions, removed = {"Ready": wanted.conditions["Ready"]}, []

    ready = held.get("Ready", {})
    if ready and not wanted.ready_is_known and ready.get("reason") != "ProviderStarting":
        conditions["Ready"] = ready
    if ready.get("status") == "Unknown" and not reachable:
        conditions = {}

    metadata = {key: value for key, value in metadata.items() if value}
    status = {key: value for key, value in status.items() if value}
    changed = any(differs(condition, held.get(kind, {})) for kind, condition in conditions.items())
    if not (metadata or status or removed or changed or (heartbeat and conditions)):
        return None
    if changes := [
        *(
            merged(condition, held.get(kind, {}), now) | {"lastHeartbeatTime": now}
            for kind, condition in conditions.items()
        ),
        *({"type": kind, "$patch": "delete"} for kind in removed),
    ]:
        status["conditions"] = changes
    if not reachable:  # or this could undo an Unknown that the watch has yet to bring
        metadata["resourceVersion"] = node["metadata"].get("resourceVersion")
    return {"metadata": metadata | {"uid": uid_of(node)}, "status": status}


def _description_patch(
    node: Object, wanted: DesiredNode, managed: dict[str, list[str]]
) -> tuple[Object, Object]:
    held = node.get("status", {})
    metadata = {
        "labels": _map_patch(node["metadata"].get("labels", {}), wanted.labels, managed["labels"]),
        "annotations": _map_patch(
            annotations_of(node), _annotations(wanted), managed["annotations"]
        ),
    }
    status: Object = {
        key: _map_patch(held.get(key, {}), wanted.capacity, managed["capacity"], _same_amount)
        for key in ("capacity", "allocatable")
    }
    status["nodeInfo"] = _map_patch(held.get("nodeInfo", {}), wanted.node_info, [])
    if held.get("daemonEndpoints") != wanted.endpoints:
        status["daemonEndpoints"] = wanted.endpoints
    # Other kinds of address, such as a cloud controller's ExternalIP, are not ours.
    addresses = held.get("addresses", [])
    others = [address for address in addresses if address["type"] != "InternalIP"]
    if [address for address in addresses if address not in others] != wanted.addresses:
        status["addresses"] = [*wanted.addresses, *others, {"$patch": "replace"}]
    return metadata, status


def _map_patch(
    held: Mapping[str, str],
    wanted: Mapping[str, str],
    ours: list[str],
    same: Callable[[str, str], bool] = operator.eq,
) -> dict[str, str | None]:
    return {
        **{key: None for key in ours if key in held and key not in wanted},
        **{key: new for key, new in wanted.items() if key not in held or not same(held[key], new)},
    }


def _same_amount(first: str, second: str) -> bool:
    """The server respells quantities, and rounds them up to a thousandth."""
    return math.ceil(parse_quantity(first) * 1000) == math.ceil(parse_quantity(second) * 1000)


def _annotations(wanted: DesiredNode) -> dict[str, str]:
    record = {"version": 1, **{kind: sorted(getattr(wanted, kind)) for kind in _MANAGED}}
    return wanted.annotations | {MANAGED_ANNOTATION: json.dumps(record, separators=(",", ":"))}


def _managed(node: Object) -> dict[str, list[str]]:
    """The keys that we set earlier. If the record is missing or spoilt, we remove nothing."""
    try:
        record = json.loads(annotations_of(node)[MANAGED_ANNOTATION])
        return {kind: list(map(str, record[kind])) for kind in _MANAGED}
    except (ValueError, LookupError, TypeError):
        return {kind: [] for kind in _MANAGED}
