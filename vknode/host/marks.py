"""Killing the processes of a container whose shim is gone, by the mark that they inherit.

`shim/processes.py` says what the mark is. Only Linux has it, so elsewhere nothing is found.
"""

import os
import re
import signal
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from vknode.host.shim.processes import mark_of, process_directories

_KILL_ROUNDS = 100
_PAUSE_BETWEEN_ROUNDS = 0.01
_MARK = re.compile(r"^Max file locks +([0-9]+)", re.MULTILINE)


def kill_marked(keys: Iterable[str]) -> bool:
    """Kill what is left of the containers with these keys, and say whether all of it is gone.

    This blocks. It takes several rounds, since a process may fork before its signal arrives.
    """
    if sys.platform != "linux":
        return True
    marks = {mark_of(key) for key in keys}
    if not marks:
        return True

    for _ in range(_KILL_ROUNDS):
        marked = [process for process in process_directories() if _read_mark(process) in marks]
        if not marked:
            return True
        for process in marked:
            with suppress(OSError):
                os.kill(int(process.name), signal.SIGKILL)
        time.sleep(_PAUSE_BETWEEN_ROUNDS)
    return False


def _read_mark(process: Path) -> int | None:
    """Return the mark of a process, or None if it has none or has ended."""
    with suppress(OSError):
        found = _MARK.search((process / "limits").read_text())
        if found and not _is_zombie(process):
            return int(found[1])
    return None


def _is_zombie(process: Path) -> bool:
    _, _, after_name = (process / "stat").read_bytes().rpartition(b") ")
    return after_name.startswith(b"Z")
