"""The usage of a job's containers, read from /proc since a site has no psutil. This blocks.

A container's processes are the descendants of its shim. The runner puts the result in `state.json`.
"""

import os
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

# These are positions in /proc/PID/stat, after the command's name.
_PARENT = 1
_OWN_TICKS = slice(11, 13)
_REAPED_TICKS = slice(13, 15)
_RESIDENT_PAGES = 21


def usage_below(shims: Mapping[str, int | None]) -> dict[str, tuple[float, int]]:
    """Return the CPU seconds and bytes of memory of each container, given its shim's PID.

    The CPU seconds include those of processes that have ended.
    """
    if not shims:
        return {}
    processes = _ProcSnapshot()
    return {name: processes.usage_below(shim) for name, shim in shims.items()}


class _ProcSnapshot:
    """This holds the `stat` of every process, so that one pass over /proc serves all containers."""

    def __init__(self) -> None:
        self._stats: dict[int, list[bytes]] = {}
        self._children: defaultdict[int, list[int]] = defaultdict(list)
        for process in Path("/proc").glob("[0-9]*"):
            pid = int(process.name)
            with suppress(OSError, IndexError):  # it has ended
                stat = (process / "stat").read_bytes().rpartition(b") ")[2].split()
                self._children[int(stat[_PARENT])].append(pid)
                self._stats[pid] = stat

    def usage_below(self, shim: int | None) -> tuple[float, int]:
        if not shim or shim not in self._stats:
            return 0, 0
        ticks = self._ticks(shim, _REAPED_TICKS)  # the shim's own time is not the container's
        pages = 0
        for pid in self._descendants(shim):
            ticks += self._ticks(pid, _OWN_TICKS) + self._ticks(pid, _REAPED_TICKS)
            pages += int(self._stats[pid][_RESIDENT_PAGES])
        return ticks / os.sysconf("SC_CLK_TCK"), pages * os.sysconf("SC_PAGE_SIZE")

    def _descendants(self, ancestor: int) -> list[int]:
        found = list(self._children[ancestor])
        for pid in found:  # the list grows as children are found
            found.extend(self._children[pid])
        return found

    def _ticks(self, pid: int, user_and_system: slice) -> int:
        return sum(map(int, self._stats[pid][user_and_system]))
