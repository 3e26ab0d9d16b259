"""How a shim holds its container to a memory limit: by a cgroup, or else by measuring it.

With a cgroup, the kernel does the killing, and the shim only asks afterwards whether it did. A link
in the container's directory leads to the cgroup, so that the agent can remove one that a killed
shim has left. Without a cgroup, the loop in `main.py` has the container's processes measured, and
the nearer they are to the limit, the more often.
"""

import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

LONGEST_PAUSE = 1.0
"""A shim's loop takes a turn at least once in so many seconds."""
_SHORTEST_PAUSE = 0.05
_FASTEST_GROWTH = 2 * 2**30  # in bytes per second

_CGROUPS = Path("/sys/fs/cgroup/memory")
_LINK = "cgroup"
_THE_WRITER = b"0"  # in a cgroup's list of members, this stands for the process that writes it
_OWN_CGROUP = re.compile(r"^[0-9]+:memory:/(.*)$", re.MULTILINE)
_SOME_KILLS = re.compile(r"^oom_kill [1-9]", re.MULTILINE)
# Pages of files are left out, since the kernel would drop them before it killed anything.
_RESIDENT = re.compile(rb"^Rss(?:Anon|Shmem):\s+([0-9]+) kB", re.MULTILINE)
_PROPORTIONAL = re.compile(rb"^Pss_(?:Anon|Shmem):\s+([0-9]+) kB", re.MULTILINE)


class MemoryLimit:
    """This enforces one container's limit, which is in bytes.

    It must be made in the container's directory, and before the shim joins any namespace.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._exceeded = False
        self._measure_at = 0.0
        self._cgroup_members: int | None = None
        try:
            self._cgroup_members = _make_cgroup(limit)
        except OSError:
            remove_cgroup(Path())

    def enter(self) -> None:
        """Move a new child of the shim into the cgroup, if there is one."""
        if self._cgroup_members is not None:
            os.write(self._cgroup_members, _THE_WRITER)

    def pause(self) -> float:
        """Return the seconds until `is_exceeded` should be asked again."""
        if self._cgroup_members is not None:
            return LONGEST_PAUSE
        return max(0, self._measure_at - time.monotonic())

    def is_exceeded(self, find_processes: Callable[[], list[int]]) -> bool:
        """Measure the processes if that is due, and say whether the shim must kill them."""
        if self.pause():
            return False
        processes = find_processes()
        used = sum(map(_resident_bytes, processes))
        if used > self._limit:  # this is slower, but counts once what forked processes share
            used = sum(map(_proportional_bytes, processes))

        time_to_limit = (self._limit - used) / _FASTEST_GROWTH
        pause = min(max(time_to_limit, _SHORTEST_PAUSE), LONGEST_PAUSE)
        self._measure_at = time.monotonic() + pause
        if used > self._limit:
            self._exceeded = True
        return self._exceeded

    def has_killed(self) -> bool:
        """Say whether the kernel or the shim has killed a process because of the limit."""
        with suppress(OSError):  # there may be no cgroup
            counters = Path(_LINK, "memory.oom_control").read_text()
            return bool(_SOME_KILLS.search(counters))
        return self._exceeded


def remove_cgroup(directory: Path) -> None:
    """Remove the cgroup of the container that has this directory, if it has one that is empty."""
    with suppress(OSError):
        cgroup = (directory / _LINK).readlink()
        cgroup.rmdir()


def _make_cgroup(limit: int) -> int:
    """Make a cgroup below our own, and return the descriptor of its list of members.

    Only cgroup v1 lets a cgroup with processes, as the agent's is, have children with limits.
    """
    own = _OWN_CGROUP.search(Path("/proc/self/cgroup").read_text())
    if not own:
        raise FileNotFoundError("there is no memory controller of cgroup v1")
    cgroup = _CGROUPS / own[1] / f"{Path.cwd().name}-{os.getpid()}"
    Path(_LINK).symlink_to(cgroup)  # this comes first, so that no cgroup is ever without its link
    cgroup.mkdir()
    (cgroup / "memory.limit_in_bytes").write_text(str(limit))
    with suppress(OSError):  # swap is not always counted
        (cgroup / "memory.memsw.limit_in_bytes").write_text(str(limit))
    return os.open(cgroup / "tasks", os.O_WRONLY)


def _resident_bytes(pid: int) -> int:
    """Return the memory of a process, counting in full the pages that it shares."""
    return _sum_of_sizes(pid, "status", _RESIDENT)


def _proportional_bytes(pid: int) -> int:
    """Return a process's share of its pages, or all of them if it forbids this closer look."""
    return _sum_of_sizes(pid, "smaps_rollup", _PROPORTIONAL) or _resident_bytes(pid)


def _sum_of_sizes(pid: int, file: str, pattern: re.Pattern[bytes]) -> int:
    """Add up, in bytes, the sizes that a pattern finds in one of a process's files in `/proc`."""
    try:
        text = Path("/proc", str(pid), file).read_bytes()
    except OSError:
        return 0
    kibibytes = sum(map(int, pattern.findall(text)))
    return kibibytes * 1024
