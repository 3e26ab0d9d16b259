"""Finding the containers that could swap a link into a path below `allowedHostPaths`. This blocks.

Each container has a label that lists its host paths, with the inode that each had. Its start
checks that this is still so. A directory may be moved after it is mounted, so it is by inode that
a writer of one above another container's path is known. `sub_paths.py` pauses such writers.
"""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vknode.contract.pod import Mount, Pod
from vknode.contract.state import RetryLater

LABEL = "vknode/host-paths"
_MANIFEST_KINDS = ("hostPath", "persistentVolumeClaim", "ephemeral")
"""In a manifest, a volume of one of these kinds may turn out to be a path on the host."""
_RESOLVED_KINDS = ("hostPath", "local")
"""In a resolved pod, where each claim is the volume that it is bound to, these are host paths."""


def may_have_any(manifest: Mapping[str, Any] | None) -> bool:
    """Say whether a pod has a volume that may be a path on the host."""
    if not manifest:
        return False
    volumes = manifest["spec"].get("volumes", ())
    return any(kind in volume for volume in volumes for kind in _MANIFEST_KINDS)


def mounts_of(pod: Pod, container: str) -> list[Mount]:
    """Return a container's mounts of paths on the host."""
    of_volumes = [mount for mount in pod.container(container).mounts if mount.volume]
    return [mount for mount in of_volumes if pod.volumes[mount.volume].kind in _RESOLVED_KINDS]


def label_for(mounts: list[Mount]) -> str:
    """Describe the mounts as they are now. Raises RetryLater if one has a link in its path."""
    described = []
    for mount in mounts:
        path = str(mount.local_path)
        inode = _inode(Path(path))
        if not inode or os.path.realpath(path) != path:
            message = f"the path of volume {mount.volume} has gone, or has a link in it now"
            raise RetryLater(message, reason="CreateContainerConfigError")
        described.append({"path": path, "inode": inode, "writes": not mount.read_only})
    return json.dumps({"version": 1, "mounts": described})


def writers_above(mounts: list[Mount], containers: Mapping[str, Any]) -> list[str]:
    """Return the names of the listed containers that can write to a directory above a mount."""
    above = set()
    for mount in mounts:
        for parent in Path(str(mount.local_path)).parents:
            above.add(_inode(parent))
    return [name for name, entry in containers.items() if above & _inodes_written_by(entry)]


def check(mounts: list[Mount], labels: Mapping[str, str]) -> None:
    """Raise RetryLater unless the mounts are still what a container's labels say."""
    if labels.get(LABEL) != label_for(mounts):
        message = "a host path was replaced while the container was being created"
        raise RetryLater(message, reason="CreateContainerConfigError")


def _inodes_written_by(entry: Mapping[str, Any]) -> set[str]:
    """Return the inodes of the host paths that a listed container has mounted for writing."""
    label = entry["Labels"].get(LABEL)
    if not label:
        return set()
    mounts = json.loads(label)["mounts"]
    return {mount["inode"] for mount in mounts if mount["writes"]}


def _inode(path: Path) -> str:
    """Return a file's device and inode, or an empty text if the file cannot be found."""
    try:
        found = path.lstat()
    except OSError:
        return ""
    return f"{found.st_dev}:{found.st_ino}"
