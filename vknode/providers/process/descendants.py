"""A container's processes, found among the host's with psutil. This blocks.

`vknode/host/` may not import psutil, and reads Linux's `/proc` instead. So this module has what
only the `process` provider needs: usage, and the ways that also work on macOS.
"""

import os
import signal
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from vknode.contract.access import Usage
from vknode.host.container import HostContainer
from vknode.host.listeners import Listener


class ProcessTree:
    """This is one scan of the host's processes, in which each container can be measured once."""

    def __init__(self) -> None:
        self._children: defaultdict[int, list[psutil.Process]] = defaultdict(list)
        for pid in psutil.pids():
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                self._children[process.ppid()].append(process)

    def usage(self, container: HostContainer) -> Usage | None:
        """Return what a container's processes use, or None if it is not running.

        The CPU time includes that of its processes that have ended.
        """
        shim = container.status().shim
        if not shim:
            return None
        try:
            usage = self._usage_below(shim)
        except psutil.Error:
            return None
        if not container.alive():  # then the PID may have been another's
            return None
        return usage

    def _usage_below(self, shim: int) -> Usage:
        # The shim's own time is not the container's, but that of the children it has reaped is.
        times = psutil.Process(shim).cpu_times()
        cpu = times.children_user + times.children_system
        memory = 0
        for process in self._take_descendants(shim):
            with suppress(psutil.Error):
                times = process.cpu_times()
                cpu += times.user + times.system + times.children_user + times.children_system
                memory += process.memory_info().rss
        return Usage(cpu_seconds=cpu, memory_bytes=memory)

    def _take_descendants(self, ancestor: int) -> Iterator[psutil.Process]:
        """Yield the processes below one, and forget them, so that a reused PID makes no cycle."""
        pending = self._children.pop(ancestor, [])
        while pending:
            process = pending.pop()
            pending += self._children.pop(process.pid, [])
            yield process


def listeners_on(port: int, containers: Iterable[HostContainer]) -> list[Listener]:
    """Return a port's listeners where there is no `/proc`. Only root sees other users' too."""
    running = [container for container in containers if container.alive()]
    found = []
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            for socket in process.net_connections("tcp"):
                if socket.status == psutil.CONN_LISTEN and socket.laddr.port == port:
                    is_own = any(_belongs_to(container, process) for container in running)
                    found.append(Listener(socket.laddr.ip, is_own))
    return found


def _belongs_to(container: HostContainer, process: psutil.Process) -> bool:
    """Say whether a process is one of a container's.

    Only on Linux does a shim adopt orphans. Elsewhere an orphan's session or its home tells.
    """
    status = container.status()
    ancestors = [parent.pid for parent in process.parents()]
    if status.shim in ancestors:
        return True
    if os.getsid(process.pid) == status.pid:
        return True
    home = Path(process.environ().get("HOME", ""))
    return home.is_relative_to(container.directory)


def kill_group(container: HostContainer) -> None:
    """Kill the process group of a container that has lost its shim.

    This reaches processes that have no mark, as on macOS. It spares a PID that is another's now.
    """
    status = container.status()
    if not (status.pid and status.spawned_at):
        return
    with suppress(OSError, psutil.Error):
        created_at = psutil.Process(status.pid).create_time()
        if created_at <= status.spawned_at:
            os.killpg(status.pid, signal.SIGKILL)
