"""Removing a directory that a workload has had its way with. This blocks.

It needs only Python itself, and can be run as a script with the directory as its argument.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

_OCTAL_ESCAPE = re.compile(rb"\\([0-7]{3})")
_ONE_FILE_SYSTEM = [] if sys.platform == "linux" else ["-x"]


def remove_tree(path: Path) -> bool:
    """Remove what we may, and say whether that was everything.

    What is mounted in it is another's, and stays. Unlike `shutil`, `rm` and `chmod` continue after
    errors and to any depth. Workloads may leave read-only directories.
    """
    real = path.parent.resolve() / path.name
    points = [point for point, _ in mounts() if point.is_relative_to(real)]
    ways = {parent for point in points for parent in point.parents if parent.is_relative_to(real)}
    open_ways = (way for way in ways if not any(map(way.is_relative_to, points)))
    beside = (child for way in open_ways for child in _children(way))
    for target in set(beside) - {*ways, *points} if points else [real]:
        remove = ["rm", "-rf", *_ONE_FILE_SYSTEM]
        for command in (remove, ["chmod", "-R", "u+rwX"], remove):
            if os.path.lexists(target) and (command is remove or not target.is_symlink()):
                subprocess.run([*command, target], stderr=subprocess.DEVNULL, check=False)
    return not os.path.lexists(real)


def mounts(process: str = "self") -> list[tuple[Path, int]]:
    """Each mount point that a process has, bind mounts included, with its device."""
    if sys.platform != "linux":
        return []
    found = []
    for line in Path("/proc", process, "mountinfo").read_bytes().split(b"\n")[:-1]:
        _, _, device, _, escaped, _ = line.split(b" ", 5)
        point = _OCTAL_ESCAPE.sub(lambda match: bytes([int(match[1], 8)]), escaped)
        found.append((Path(os.fsdecode(point)), os.makedev(*map(int, device.split(b":")))))
    return found


def _children(directory: Path) -> list[Path]:
    try:
        return list(directory.iterdir())
    except OSError:
        return []


if __name__ == "__main__":
    remove_tree(Path(sys.argv[1]))
