"""How a Service relates to a pod: whether it selects the pod, and at which of its ports."""

from collections.abc import Mapping
from typing import Any

from vknode.podspec.containers import lasting_containers_of


def selects(service: Mapping[str, Any], manifest: Mapping[str, Any]) -> bool:
    """Say whether a Service selects a pod of its namespace. One with no selector selects none."""
    selector = service["spec"].get("selector")
    if not selector or service["spec"].get("type") == "ExternalName":
        return False
    labels = manifest["metadata"].get("labels", {})
    return bool(selector.items() <= labels.items())


def is_headless(service: Mapping[str, Any]) -> bool:
    """Say whether a Service has no address of its own, so that its name stands for its pods."""
    return bool(service["spec"].get("clusterIP") == "None")


def target_port(port: Mapping[str, Any], manifest: Mapping[str, Any]) -> int | None:
    """Return the pod's port behind a port of a Service, or None if it has none of that name."""
    target = port.get("targetPort", port["port"])
    if isinstance(target, int):
        return target
    for container in lasting_containers_of(manifest):
        for declared in container.get("ports", ()):
            if declared.get("name") == target and declared["protocol"] == port["protocol"]:
                return int(declared["containerPort"])
    return None


def is_ready(manifest: Mapping[str, Any]) -> bool:
    """Say whether a pod's published condition Ready is True."""
    for condition in manifest["status"].get("conditions") or ():
        if condition["type"] == "Ready":
            return bool(condition["status"] == "True")
    return False


def takes_traffic(service: Mapping[str, Any], manifest: Mapping[str, Any]) -> bool:
    """Say whether a pod that a Service selects counts as a ready endpoint of it."""
    if service["spec"].get("publishNotReadyAddresses"):
        return True
    return is_ready(manifest) and "deletionTimestamp" not in manifest["metadata"]
