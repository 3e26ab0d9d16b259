"""The parts of the kernel that no namespace hides from a lab: cgroups and global settings."""

from dataclasses import dataclass
from pathlib import Path

KUBELET_SETTINGS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1000000,
    "kernel/keys/root_maxbytes": 25000000,
}
"""A kubelet sets these for the whole machine, unless it finds that they have its values."""


@dataclass(frozen=True)
class Hierarchy:
    """A cgroup hierarchy, with the fields that /proc/mounts gives it."""

    path: Path
    type: str
    options: str


def current_settings():
    """Returns the values that this machine has for the settings in KUBELET_SETTINGS."""
    return {name: int(Path("/proc/sys", name).read_text()) for name in KUBELET_SETTINGS}


def hierarchies():
    """Returns the cgroup hierarchies that are mounted, of either version."""
    found = []
    for line in Path("/proc/mounts").read_text().splitlines():
        _, path, type_, options, *_ = line.split()
        if type_ in ("cgroup", "cgroup2"):
            found.append(Hierarchy(Path(path), type_, options))
    return found
