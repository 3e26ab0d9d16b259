"""Small helpers for Kubernetes objects."""

from collections.abc import Mapping
from typing import Any, TypeAlias

Object: TypeAlias = dict[str, Any]

STATUS_LISTS = ("initContainerStatuses", "containerStatuses", "ephemeralContainerStatuses")


def name_of(obj: Object) -> str:
    return str(obj["metadata"]["name"])


def uid_of(obj: Object) -> str:
    return str(obj["metadata"]["uid"])


def annotations_of(obj: Object) -> dict[str, str]:
    return obj["metadata"].get("annotations") or {}


def with_annotations(obj: Object, annotations: dict[str, str]) -> Object:
    """A copy that has only these annotations."""
    return obj | {"metadata": obj["metadata"] | {"annotations": annotations}}


def conditions_of(obj: Object) -> dict[str, Object]:
    return {
        condition["type"]: condition for condition in obj.get("status", {}).get("conditions") or ()
    }


def path_of(pod: Object) -> str:
    return f"/api/v1/namespaces/{pod['metadata']['namespace']}/pods/{pod['metadata']['name']}"


def phase_of(pod: Object) -> str:
    return str(pod.get("status", {}).get("phase", "Pending"))


def is_terminal(pod: Object) -> bool:
    return phase_of(pod) in ("Succeeded", "Failed")


def container_statuses_of(pod: Mapping[str, Any] | None) -> dict[str, Object]:
    """By name, init and ephemeral containers included."""
    status = (pod or {}).get("status", {})
    return {
        container["name"]: container for key in STATUS_LISTS for container in status.get(key) or ()
    }


def full_name_of(obj: Object) -> str:
    return f"{obj['metadata']['namespace']}/{obj['metadata']['name']}"
