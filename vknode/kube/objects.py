"""Reading the common fields of Kubernetes' objects, which are the dicts that the API server sends.

The first functions take an object of any kind, and the later ones a pod's manifest. They read its
metadata and its status. The functions of a pod's spec are in `podspec/`.
"""

from collections.abc import Mapping
from typing import Any, TypeAlias

Object: TypeAlias = dict[str, Any]

STATUS_LISTS = ("initContainerStatuses", "containerStatuses", "ephemeralContainerStatuses")
"""These are the keys under which a pod's status lists the statuses of its containers."""


class BinaryData(bytes):
    """This is a value from a ConfigMap's `binaryData`, which no variable may be made from."""


def name_of(obj: Object) -> str:
    return str(obj["metadata"]["name"])


def full_name_of(obj: Object) -> str:
    """Return `NAMESPACE/NAME` for an object that lives in a namespace."""
    metadata = obj["metadata"]
    return f"{metadata['namespace']}/{metadata['name']}"


def uid_of(obj: Object) -> str:
    return str(obj["metadata"]["uid"])


def annotations_of(obj: Object) -> dict[str, str]:
    return obj["metadata"].get("annotations") or {}


def with_annotations(obj: Object, annotations: dict[str, str]) -> Object:
    """Return a shallow copy of an object that has these annotations and no others."""
    metadata = obj["metadata"] | {"annotations": annotations}
    return obj | {"metadata": metadata}


def conditions_of(obj: Object) -> dict[str, Object]:
    """Return the conditions in an object's status, by their type."""
    conditions = obj.get("status", {}).get("conditions") or ()
    return {condition["type"]: condition for condition in conditions}


def internal_ips_of(node: Object) -> list[str]:
    addresses = node.get("status", {}).get("addresses", ())
    return [entry["address"] for entry in addresses if entry["type"] == "InternalIP"]


def path_of(manifest: Object) -> str:
    """Return the path of a pod in the API server."""
    metadata = manifest["metadata"]
    return f"/api/v1/namespaces/{metadata['namespace']}/pods/{metadata['name']}"


def phase_of(manifest: Object) -> str:
    """Return a pod's phase, which is Pending until its status says otherwise."""
    return str(manifest.get("status", {}).get("phase", "Pending"))


def is_terminal(manifest: Object) -> bool:
    """Say whether a pod has reached a phase that it never leaves."""
    return phase_of(manifest) in ("Succeeded", "Failed")


def container_statuses_of(manifest: Mapping[str, Any] | None) -> dict[str, Object]:
    """Return the statuses of a pod's init, main and ephemeral containers, by container name."""
    if manifest is None:
        return {}
    pod_status = manifest.get("status", {})
    statuses = {}
    for key in STATUS_LISTS:
        for status in pod_status.get(key) or ():
            statuses[status["name"]] = status
    return statuses
