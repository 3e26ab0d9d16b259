"""A container's mounts, as the engine's bind mounts. This blocks.

vknode has put each volume on the host by now, so every mount is a bind of its `local_path`.
`sub_paths.py` sees to it that such a path still leads to the same place when the engine follows it.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil

from vknode.contract.pod import Container, Mount

_PROPAGATION = {"HostToContainer": "rslave", "Bidirectional": "rshared"}


def bind_mounts(container: Container) -> list[dict[str, Any]]:
    """Return the `Mounts` of a container's `HostConfig`."""
    declared = {entry["mountPath"]: entry for entry in container.manifest.get("volumeMounts", ())}
    targets = [_target_of(mount) for mount in container.mounts]
    binds = []
    for mount in container.mounts:
        entry = declared.get(mount.path, {})  # a file of vknode's own has none
        if entry.get("recursiveReadOnly", "Disabled") == "Disabled":
            binds.append(_plain_bind(mount, entry))
        else:
            binds.extend(_recursively_read_only_binds(mount, targets))
    return binds


def _plain_bind(mount: Mount, entry: Mapping[str, Any]) -> dict[str, Any]:
    """Bind a volume in one mount. `entry` is the mount as `volumeMounts` has it."""
    assert mount.local_path
    # The engine's default is rprivate, except above its own directory, where it refuses that.
    propagation = _PROPAGATION.get(entry.get("mountPropagation", ""), "")
    options = {"Propagation": propagation, "ReadOnlyNonRecursive": mount.read_only}
    return _bind(mount.local_path, _target_of(mount), options, read_only=mount.read_only)


def _recursively_read_only_binds(mount: Mount, targets: list[Path]) -> list[dict[str, Any]]:
    """Bind a volume so that the mounts inside it are read-only too.

    Few engines can do this in one mount. So each mount in the volume is bound by itself, and one
    that only the engine knows of is left out. So is one that another of the container's mounts,
    whose paths are `targets`, would cover.
    """
    assert mount.local_path
    source = mount.local_path if mount._is_resolved else mount.local_path.resolve()
    target = _target_of(mount)
    host_points = {Path(partition.mountpoint) for partition in psutil.disk_partitions(all=True)}
    points = {source} | {point for point in host_points if point.is_relative_to(source)}
    covering = [other for other in targets if target in other.parents]
    binds = []
    for point in sorted(points):
        inside = target / point.relative_to(source)
        is_covered = any(inside.is_relative_to(other) for other in covering)
        if point.exists() and not is_covered:
            binds.append(_bind(point, inside, {"NonRecursive": True}, read_only=True))
    return binds


def _target_of(mount: Mount) -> Path:
    """Return a mount's path in the container as an absolute one, which the engine needs."""
    return Path("/", mount.path)


def _bind(
    source: Path, target: Path, options: Mapping[str, object], *, read_only: bool
) -> dict[str, Any]:
    return {
        "Type": "bind",
        "Source": str(source),
        "Target": str(target),
        "ReadOnly": read_only,
        "BindOptions": options,
    }
