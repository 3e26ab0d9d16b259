"""Keeping Slurm's SIGTERM from the programs that Apptainer runs beside a container.

At some sites, Slurm signals every process of a job. squashfuse and fuse-overlayfs would exit, and
take the root away from a container that is saving its work. Apptainer itself would pass the signal
on, so that the container got it twice. It starts these programs from a directory of its own and
resets their signals, so they cannot be told to ignore it. Instead the runner traces them, as a
debugger does, and withholds that one signal. Tracing stops a program only when it gets a signal or
starts a thread, and it ends with the runner.
"""

import ctypes
import os
import re
import signal
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

_PTRACE_CONT = 7
_PTRACE_SEIZE = 0x4206
_PTRACE_O_TRACECLONE = 8
"""With this option, the new threads of a traced thread are traced too."""
_OWN_TRACEES = 0x40000000 | 0x20000000  # __WALL | __WNOTHREAD
_EVENT_SHIFT = 16
"""A status has bits from here up only if the thread has stopped for an event, not for a signal."""

_libc = ctypes.CDLL(None, use_errno=True)


def withhold_sigterm(processes: Iterable[Path], on_refusal: Callable[[str], None]) -> None:
    """Shield these processes, given by their directories in /proc, until they have ended.

    The calling thread becomes their tracer, so it must be used for nothing else.
    """
    for process in processes:
        try:
            _seize(process)
        except PermissionError as error:
            if _is_exposed(process):  # the error is the same for one that is just ending
                on_refusal(os.strerror(error.errno or 0))
                break
    with suppress(ChildProcessError):
        while True:
            thread, status = os.waitpid(-1, _OWN_TRACEES)
            if os.WIFSTOPPED(status):
                _let_go_on(thread, status)


def _is_exposed(process: Path) -> bool:
    """Say whether a process still runs, and has no tracer."""
    try:
        status = (process / "status").read_text(errors="replace")
    except OSError:
        return False
    has_tracer = "\nTracerPid:\t0\n" not in status
    has_ended = re.search(r"\nState:\t[ZX]", status)
    return not has_tracer and not has_ended


def _seize(process: Path) -> None:
    """Trace every thread of a process, including those that it starts meanwhile."""
    seen: set[int] = set()
    with suppress(FileNotFoundError, ProcessLookupError):  # it has ended
        _ptrace(_PTRACE_SEIZE, int(process.name), _PTRACE_O_TRACECLONE)
        while True:
            threads = {int(task.name) for task in (process / "task").iterdir()}
            new_threads = threads - seen
            if not new_threads:
                return
            seen |= new_threads
            for thread in new_threads:
                with suppress(OSError):  # it is traced already, or has ended
                    _ptrace(_PTRACE_SEIZE, thread, _PTRACE_O_TRACECLONE)


def _let_go_on(thread: int, status: int) -> None:
    """Resume a stopped thread, and deliver the signal that stopped it unless that is SIGTERM."""
    to_deliver = os.WSTOPSIG(status)
    is_event = status >> _EVENT_SHIFT
    if is_event or to_deliver == signal.SIGTERM:
        to_deliver = 0
    with suppress(ProcessLookupError):
        _ptrace(_PTRACE_CONT, thread, to_deliver)


def _ptrace(request: int, thread: int, data: int) -> None:
    if _libc.ptrace(ctypes.c_long(request), thread, None, ctypes.c_long(data)) < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
