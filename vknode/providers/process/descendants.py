"""A container's processes, found among the host's. This blocks."""

import os
import signal
from collections import defaultdict
from contextlib import suppress

import psutil

from vknode.contract.access import Usage
from vknode.providers.process.container import Container


class ProcessTree:
    """One scan of the host's processes, for any number of containers."""

    def __init__(self) -> None:
        self._children: defaultdict[int, list[psutil.Process]] = defaultdict(list)
        for pid in psutil.pids():
            with suppress(psutil.Error):
                self._children[(process := psutil.Process(pid)).ppid()].append(process)

    def usage(self, container: Container) -> Usage | None:
        """Of its shim's descendants, including those that have ended."""
        with suppress(psutil.Error):
            usage = self._below(shim) if (shim := container.status().shim) else None
            return usage if container.alive() else None  # else the PID may be another's
        return None

    def _below(self, shim: int) -> Usage:
        cpu, memory = sum(psutil.Process(shim).cpu_times()[2:4]), 0
        pending = self._children.pop(shim, [])
        while pending:
            pending += self._children.pop((process := pending.pop()).pid, [])
            with suppress(psutil.Error):
                cpu += sum(process.cpu_times()[:4])
                memory += process.memory_info().rss
        return Usage(cpu_seconds=cpu, memory_bytes=memory)


def kill_group(container: Container) -> None:
    """For processes that have lost their shim and have no mark, unless the PID is another's now."""
    if (status := container.status()).pid and status.spawned_at:
        with suppress(OSError, psutil.Error):
            if psutil.Process(status.pid).create_time() <= status.spawned_at:
                os.killpg(status.pid, signal.SIGKILL)
