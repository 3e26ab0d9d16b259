"""The usage of a job's containers, from /proc. psutil is not available there."""

import os
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

# In /proc/PID/stat, after the command's name.
_PARENT, _OWN_TIME, _REAPED_TIME, _RESIDENT = 1, slice(11, 13), slice(13, 15), 21


def usage_below(shims: Mapping[str, int | None]) -> dict[str, tuple[float, int]]:
    """For each, the CPU seconds and bytes of its descendants, including those that have ended."""
    stats, children = {}, defaultdict(list)
    for process in Path("/proc").glob("[0-9]*") if shims else ():
        with suppress(OSError, IndexError):
            stat = (process / "stat").read_bytes().rpartition(b") ")[2].split()
            children[int(stat[_PARENT])].append(int(process.name))
            stats[int(process.name)] = stat

    def below(shim: int) -> tuple[float, int]:
        found = list(children[shim])
        for pid in found:
            found += children[pid]
        ticks = sum(int(n) for pid in found for n in stats[pid][_OWN_TIME])
        ticks += sum(int(n) for pid in (shim, *found) for n in stats[pid][_REAPED_TIME])
        pages = sum(int(stats[pid][_RESIDENT]) for pid in found)
        return ticks / os.sysconf("SC_CLK_TCK"), pages * os.sysconf("SC_PAGE_SIZE")

    return {name: below(shim) if shim and shim in stats else (0, 0) for name, shim in shims.items()}
