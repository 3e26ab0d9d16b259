"""A container's processes, found among the host's. This blocks."""

import os
import signal
import sys
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import psutil

from vknode.contract.access import Usage
from vknode.providers.process.shim import mark_of

_KILL_ROUNDS, _KILL_PAUSE = 100, 0.01


class ProcessTree:
    """One scan of the host's processes, for any number of containers."""

    def __init__(self) -> None:
        self._children: defaultdict[int, list[psutil.Process]] = defaultdict(list)
        for pid in psutil.pids():
            with suppress(psutil.Error):
                self._children[(process := psutil.Process(pid)).ppid()].append(process)

    def usage(self, shim: int) -> Usage:
        """Of the shim's descendants, including those that have ended. Raises psutil.Error."""
        cpu, memory = sum(psutil.Process(shim).cpu_times()[2:4]), 0
        pending = self._children.pop(shim, [])
        while pending:
            pending += self._children.pop((process := pending.pop()).pid, [])
            with suppress(psutil.Error):
                cpu += sum(process.cpu_times()[:4])
                memory += process.memory_info().rss
        return Usage(cpu_seconds=cpu, memory_bytes=memory)


def kill_marked(keys: list[str]) -> bool:
    """Kill what is left of containers whose shims are gone, and say whether nothing is."""
    if sys.platform != "linux" or not keys:
        return True
    marks = {str(mark_of(key)) for key in keys}
    for _ in range(_KILL_ROUNDS):
        if not (marked := [pid for pid in psutil.pids() if _mark(pid) in marks]):
            return True
        for pid in marked:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(_KILL_PAUSE)
    return False


def _mark(pid: int) -> str | None:
    """None for a process that has ended, even if it has not been reaped."""
    with suppress(OSError, psutil.Error):
        limits = Path(f"/proc/{pid}/limits").read_text().partition("Max file locks")[2].split()
        if (
            limits
            and limits[0].isdecimal()
            and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        ):
            return limits[0]
    return None
