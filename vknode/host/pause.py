"""The namespaces that the sandboxed containers of one pod share.

A pod that needs any has a pause container: a sandbox that runs nothing, under the pod's own key.
The other containers join its IPC namespace, and with `shareProcessNamespace` its PID namespace. An
ephemeral container that names a target joins that container instead. The answer is a `Sharing`,
which `sandbox.py` turns into a plan.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from vknode.contract.run import parse_key
from vknode.host.container import HostContainer
from vknode.host.sandbox import Sharing
from vknode.host.shim.namespaces import SHARED
from vknode.podspec.containers import all_containers_of, lasting_containers_of


def needs_pause(manifest: Mapping[str, Any]) -> bool:
    """Say whether the pod shares its processes, or has containers that run side by side."""
    if manifest["spec"].get("shareProcessNamespace"):
        return True
    return len(lasting_containers_of(manifest)) > 1


def shared_with_host(manifest: Mapping[str, Any]) -> Sharing:
    """Return the namespaces of the host that a pod asks for."""
    spec = manifest["spec"]
    return Sharing(host_processes=spec.get("hostPID", False), host_ipc=spec.get("hostIPC", False))


def sharing_of(
    manifest: Mapping[str, Any], spec: Mapping[str, Any], pause: HostContainer
) -> Sharing:
    """Find the namespaces that the container with this spec joins. This blocks."""
    sharing = shared_with_host(manifest)
    target = _find_target(manifest, spec.get("targetContainerName"), pause)
    neighbour = target or pause
    if not _can_be_joined(neighbour):
        return sharing
    wants_processes = bool(target or manifest["spec"].get("shareProcessNamespace"))
    joins_processes = wants_processes and not sharing.host_processes
    return replace(sharing, neighbour=neighbour.directory, neighbours_processes=joins_processes)


def _find_target(
    manifest: Mapping[str, Any], name: str | None, pause: HostContainer
) -> HostContainer | None:
    """Return the running attempt of the pod's container with this name, if it can be joined."""
    names = [spec["name"] for spec in all_containers_of(manifest)]
    if name not in names:
        return None
    position = names.index(name)
    pod_key = pause.directory.name
    for directory in pause.directory.parent.glob(f"{pod_key}-*"):
        candidate = HostContainer(directory)
        if _position_in_pod(directory.name) == position and _can_be_joined(candidate):
            return candidate
    return None


def _position_in_pod(key: str) -> int | None:
    """Return the position among its pod's containers that a container's key holds."""
    parts = parse_key(key)
    if not parts or not parts.container:
        return None
    position, _ = parts.container
    return position


def _can_be_joined(container: HostContainer) -> bool:
    """Say whether a container runs in a sandbox. Without one, it has the host's namespaces."""
    return (container.directory / SHARED).exists() and container.alive()
