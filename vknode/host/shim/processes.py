"""Finding processes in Linux's `/proc`, by their parents or by their mark. This blocks.

A process may end at any moment, so each look at one tolerates an error. Where there is no `/proc`,
nothing is found.

All of a container's processes inherit a mark from its shim, by which `host/marks.py` finds them if
the shim is killed. It is the soft limit on file locks, which Linux does not use.
"""

import hashlib
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_RLIMIT_LOCKS = 10
# A mark is far above any limit that a person would set, and below the value for "unlimited".
_MARK_BASE = 1 << 62
_MARK_BYTES = 7
_LISTS_CHILDREN = Path("/proc/thread-self/children").exists()
"""A kernel may be built without these lists. Every process on the host must then be read."""


def process_directories() -> Iterator[Path]:
    """Iterate over the directories in `/proc` that are named by a PID."""
    return Path("/proc").glob("[0-9]*")


def parents_by_pid() -> dict[int, int]:
    """Return the PID of the parent of each process on the host."""
    parents = {}
    for process in process_directories():
        with suppress(OSError, IndexError):  # it has just ended
            # The state and the parent follow the program's name, which may hold any character.
            _, _, after_name = (process / "stat").read_bytes().rpartition(b")")
            parents[int(process.name)] = int(after_name.split()[1])
    return parents


def children_of(pid: int) -> list[int]:
    """Return the children of a process, by a scan of all the host's processes."""
    return [child for child, parent in parents_by_pid().items() if parent == pid]


def descendants_of(ancestor: int) -> list[int]:
    """Return all processes below one. This is cheap where the kernel lists their children."""
    if not _LISTS_CHILDREN:
        return _descendants_by_scan(ancestor)
    found = [ancestor]
    for parent in found:  # it grows meanwhile
        with suppress(OSError):  # the process has just ended
            for thread in Path("/proc", str(parent), "task").iterdir():
                with suppress(OSError):
                    children = (thread / "children").read_bytes().split()
                    found += map(int, children)
    return found[1:]


def _descendants_by_scan(ancestor: int) -> list[int]:
    children: dict[int, list[int]] = {}
    for child, parent in parents_by_pid().items():
        children.setdefault(parent, []).append(child)
    found = [ancestor]
    for parent in found:  # it grows meanwhile
        found += children.pop(parent, [])
    return found[1:]


def mark_of(key: str) -> int:
    """Return the mark that the processes of the container with this key carry."""
    digest = hashlib.sha256(key.encode()).digest()
    return _MARK_BASE | int.from_bytes(digest[:_MARK_BYTES])


def take_mark(key: str) -> None:
    """Mark this process, and so all that it starts, as belonging to the container with this key."""
    with suppress(ValueError):  # the hard limit is lower
        resource.setrlimit(_RLIMIT_LOCKS, (mark_of(key), resource.RLIM_INFINITY))
