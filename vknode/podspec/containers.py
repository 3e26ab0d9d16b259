"""Finding the containers in a pod's manifest.

A manifest may be None here, since a run that belongs to no pod has none. It then has no containers.
"""

from collections.abc import Iterator, Mapping
from typing import Any


def containers_of(manifest: Mapping[str, Any] | None) -> list[dict[str, Any]]:
    """Return the specs of a pod's init containers, and then those of its main containers."""
    spec = _spec_of(manifest)
    return [*spec.get("initContainers", ()), *spec.get("containers", ())]


def ephemeral_containers_of(manifest: Mapping[str, Any] | None) -> list[dict[str, Any]]:
    """Return the specs of the containers that `kubectl debug` has added to a pod."""
    return list(_spec_of(manifest).get("ephemeralContainers", ()))


def all_containers_of(manifest: Mapping[str, Any] | None) -> list[dict[str, Any]]:
    """Return the specs of a pod's init, main and ephemeral containers, in that order.

    Ephemeral containers are only ever added, so no container's position in this list changes.
    """
    return [*containers_of(manifest), *ephemeral_containers_of(manifest)]


def lasting_containers_of(manifest: Mapping[str, Any] | None) -> list[dict[str, Any]]:
    """Return the specs of the containers that run side by side: sidecars and main containers."""
    spec = _spec_of(manifest)
    sidecars = filter(is_sidecar, spec.get("initContainers", ()))
    return [*sidecars, *spec.get("containers", ())]


def is_sidecar(init_container: Mapping[str, Any]) -> bool:
    """Say whether an init container keeps running beside the main containers."""
    return init_container.get("restartPolicy") == "Always"


def handlers_of(container: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """Yield the specs of a container's probes and lifecycle hooks."""
    for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
        if probe in container:
            yield container[probe]
    hooks = container.get("lifecycle", {})
    for hook in ("postStart", "preStop"):
        if hook in hooks:
            yield hooks[hook]


def with_container(manifest: Mapping[str, Any], container: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of a manifest that has one more main container.

    That is how a runtime sees an ephemeral container, so it is checked and started like any other.
    """
    spec = manifest["spec"]
    containers = [*spec["containers"], container]
    return {**manifest, "spec": {**spec, "containers": containers}}


def _spec_of(manifest: Mapping[str, Any] | None) -> Mapping[str, Any]:
    if manifest is None:
        return {}
    spec: Mapping[str, Any] = manifest.get("spec", {})
    return spec
