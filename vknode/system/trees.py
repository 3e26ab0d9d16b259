"""Removing a directory that a workload has had its way with, and listing mounts. This blocks.

A workload may leave read-only directories, very deep ones, and mounts of other people's data.
Unlike `shutil`, the programs `rm` and `chmod` continue after errors and to any depth, so they do
the work. They cannot tell a bind mount from a directory, so they get only paths with no mount.

This file can be run as a script with the directory as its argument, and shims import it. So it
imports only the standard library.
"""

import os
import re
import subprocess
import sys
from collections.abc import Collection
from pathlib import Path

_OCTAL_ESCAPE = re.compile(rb"\\([0-7]{3})")
# Where `mounts` finds nothing, `rm` itself must stay on one file system.
_REMOVE = ("rm", "-rf") if sys.platform == "linux" else ("rm", "-rf", "-x")
_UNLOCK = ("chmod", "-R", "u+rwX")


def remove_tree(path: Path) -> bool:
    """Remove as much of a tree as we may, and say whether that was everything.

    What is mounted in it is another's, and stays.
    """
    root = path.parent.resolve() / path.name  # if it is a link itself, only the link goes
    mount_points = [point for point, _ in mounts() if point.is_relative_to(root)]
    if mount_points:
        for target in _paths_beside_mounts(root, mount_points):
            _remove(target)
    else:
        _remove(root)
    return not os.path.lexists(root)


def _paths_beside_mounts(root: Path, mount_points: Collection[Path]) -> set[Path]:
    """Return the largest parts of a tree that neither hold a mount point nor lie in a mount."""
    on_the_way: set[Path] = set()
    for point in mount_points:
        on_the_way.update(parent for parent in point.parents if parent.is_relative_to(root))

    children: set[Path] = set()
    for directory in on_the_way:
        is_in_a_mount = any(directory.is_relative_to(point) for point in mount_points)
        if not is_in_a_mount:
            children.update(_children(directory))
    return children - on_the_way - set(mount_points)


def _children(directory: Path) -> list[Path]:
    try:
        return list(directory.iterdir())
    except OSError:
        return []


def _remove(target: Path) -> None:
    """Remove a path. If something remains, unlock its directories and try once more."""
    if os.path.lexists(target):
        _run_quietly(*_REMOVE, target)
    if os.path.lexists(target) and not target.is_symlink():  # chmod would follow the link
        _run_quietly(*_UNLOCK, target)
    if os.path.lexists(target):
        _run_quietly(*_REMOVE, target)


def _run_quietly(*command: str | Path) -> None:
    subprocess.run(command, stderr=subprocess.DEVNULL, check=False)


def mounts(process: str = "self") -> list[tuple[Path, int]]:
    """Return each mount point that a process has, bind mounts included, with its device.

    Only Linux lists them, so elsewhere the answer is empty.
    """
    if sys.platform != "linux":
        return []
    table = Path("/proc", process, "mountinfo").read_bytes()
    found = []
    for line in table.split(b"\n")[:-1]:  # `splitlines` would also split a name at a "\r"
        _, _, device, _, escaped_point, _ = line.split(b" ", 5)
        major, minor = device.split(b":")
        found.append((_unescaped(escaped_point), os.makedev(int(major), int(minor))))
    return found


def _unescaped(escaped: bytes) -> Path:
    """Decode a path in which the kernel has written spaces and the like as octal numbers."""
    raw = _OCTAL_ESCAPE.sub(lambda match: bytes([int(match[1], 8)]), escaped)
    return Path(os.fsdecode(raw))


if __name__ == "__main__":
    remove_tree(Path(sys.argv[1]))
