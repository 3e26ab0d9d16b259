"""How much of a node a pod takes, and which resources its containers really have."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from vknode.podspec.containers import containers_of, is_sidecar
from vknode.podspec.values import parse_quantity

Amounts: TypeAlias = Counter[str]
"""Amounts of resources by name. They are in thousandths, unless a function says otherwise."""
ResourcesByName: TypeAlias = Mapping[str, Mapping[str, Any]]
"""This has the field `resources` of each container, by its name."""


def amounts_of(quantities: Mapping[str, str]) -> Amounts:
    """Parse quantities such as `500m` into thousandths."""
    return Counter({name: int(parse_quantity(text) * 1000) for name, text in quantities.items()})


def peak_of(spec: Mapping[str, Any], need_of: Callable[[Mapping[str, Any]], Amounts]) -> Amounts:
    """Return the most of each resource that a pod's containers need at any one time.

    `need_of` gives the need of one container from its spec, in any unit. An init container runs
    beside the sidecars that come before it, and the main containers run beside all sidecars.
    """
    running = Counter[str]()
    peak = Counter[str]()
    for container in spec.get("initContainers", ()):
        need = need_of(container)
        peak |= running + need
        if is_sidecar(container):
            running += need
    for container in spec["containers"]:
        running += need_of(container)
    return peak | running


def requests_of(spec: Mapping[str, Any]) -> Amounts:
    """Return a pod's requests as the scheduler counts them, with its overhead and its own slot."""
    requests = peak_of(spec, _requests_in) | _requests_in(spec)
    overhead = amounts_of({**spec.get("overhead", {}), "pods": "1"})
    return requests + overhead


def resources_in_spec(manifest: Mapping[str, Any]) -> ResourcesByName:
    """Return what each container asks for."""
    return {spec["name"]: spec.get("resources", {}) for spec in containers_of(manifest)}


def resources_in_status(manifest: Mapping[str, Any]) -> ResourcesByName:
    """Return what each container has by the published status. One that never ran is left out."""
    status = manifest.get("status", {})
    statuses = (*(status.get("initContainerStatuses") or ()), *status.get("containerStatuses", ()))
    return {entry["name"]: entry["resources"] for entry in statuses if "resources" in entry}


def asks_for_resize(manifest: Mapping[str, Any]) -> bool:
    """Say whether a container asks for other resources than the published status shows."""
    present = resources_in_status(manifest)
    return bool(present) and not present.items() <= resources_in_spec(manifest).items()


def without_resize(
    manifest: Mapping[str, Any], granted: ResourcesByName | None = None
) -> dict[str, Any]:
    """Return a copy of a manifest whose containers ask for what is `granted`, or what they have."""
    allowed = granted or resources_in_status(manifest)

    def restored(container: dict[str, Any]) -> dict[str, Any]:
        wanted = container.get("resources", {})
        resources = allowed.get(container["name"], wanted)
        if resources == wanted:
            return container
        return container | {"resources": resources}

    spec = dict(manifest["spec"])
    for key in ("initContainers", "containers"):
        if key in spec:
            spec[key] = [restored(container) for container in spec[key]]
    return {**manifest, "spec": spec}


def _requests_in(part: Mapping[str, Any]) -> Amounts:
    """Read the requests of a container's spec, or those that a pod's spec makes for the whole."""
    return amounts_of(part.get("resources", {}).get("requests", {}))
