"""Two edits that only a live pod can get: ephemeral containers, and a resize."""

from collections.abc import Mapping
from typing import Any

from vknode.contract.pod import containers_of


def ephemeral_containers_of(manifest: Mapping[str, Any] | None) -> list[dict[str, Any]]:
    return list((manifest or {}).get("spec", {}).get("ephemeralContainers", ()))


def all_containers_of(manifest: Mapping[str, Any] | None) -> list[dict[str, Any]]:
    """Ephemeral containers come last and are only ever added, so no position changes."""
    return [*containers_of(manifest), *ephemeral_containers_of(manifest)]


def with_container(manifest: Mapping[str, Any], container: Mapping[str, Any]) -> dict[str, Any]:
    """The pod with one more ordinary container.

    That is how a runtime sees an ephemeral one, so it is checked and started like any other.
    """
    spec = manifest["spec"]
    return {**manifest, "spec": {**spec, "containers": [*spec["containers"], container]}}


def without_resize(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """The pod with the resources that its containers were first started with."""
    spec, status = manifest["spec"], manifest.get("status", {})
    statuses = (*(status.get("initContainerStatuses") or ()), *status.get("containerStatuses", ()))
    first = {entry["name"]: entry["resources"] for entry in statuses if "resources" in entry}

    def restored(container: dict[str, Any]) -> dict[str, Any]:
        current = container.get("resources", {})
        resources = first.get(container["name"], current)
        return container if resources == current else container | {"resources": resources}

    lists = spec.keys() & {"initContainers", "containers"}
    return {**manifest, "spec": {**spec, **{key: list(map(restored, spec[key])) for key in lists}}}
