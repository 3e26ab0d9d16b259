"""A container's mounts, as the engine's bind mounts."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil

from vknode.contract.pod import Container, Mount

_PROPAGATION = {"HostToContainer": "rslave", "Bidirectional": "rshared"}


def bind_mounts(container: Container) -> list[dict[str, Any]]:
    """This blocks."""
    specs = {spec["mountPath"]: spec for spec in container.manifest.get("volumeMounts", ())}
    own = [Path("/", mount.path) for mount in container.mounts]
    return [
        bind for mount in container.mounts for bind in _binds(mount, specs.get(mount.path, {}), own)
    ]


def _binds(mount: Mount, spec: Mapping[str, Any], own: list[Path]) -> Iterator[dict[str, Any]]:
    assert mount.local_path
    target = Path("/", mount.path)
    if spec.get("recursiveReadOnly", "Disabled") == "Disabled":
        propagation = _PROPAGATION.get(spec.get("mountPropagation", ""), "rprivate")
        options = {"Propagation": propagation, "ReadOnlyNonRecursive": mount.read_only}
        yield _bind(mount.local_path, target, mount.read_only, **options)
        return
    # Few engines can do this in one mount. So each mount in the volume is bound by itself, and one
    # that only the engine knows of is left out.
    source = mount.local_path.resolve()
    points = {source, *(Path(entry.mountpoint) for entry in psutil.disk_partitions(all=True))}
    covered = [path for path in own if target in path.parents]
    for point in sorted(point for point in points if point.is_relative_to(source)):
        inside = target / point.relative_to(source)
        if point.exists() and not any(map(inside.is_relative_to, covered)):
            yield _bind(point, inside, True, NonRecursive=True)


def _bind(source: Path, target: Path, read_only: bool, **options: object) -> dict[str, Any]:
    paths = {"Source": str(source), "Target": str(target)}
    return {"Type": "bind", **paths, "ReadOnly": read_only, "BindOptions": options}
