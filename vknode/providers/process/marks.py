"""Finding the processes of a container whose shim is gone, by the mark that they inherit."""

import os
import re
import signal
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from vknode.providers.process.shim import mark_of

_KILL_ROUNDS, _KILL_PAUSE = 100, 0.01
_MARK = re.compile(r"^Max file locks +([0-9]+)", re.MULTILINE)


def kill_marked(keys: Iterable[str]) -> bool:
    """Kill what is left of these containers, and say whether nothing is. This blocks."""
    if sys.platform != "linux" or not (marks := set(map(mark_of, keys))):
        return True
    for _ in range(_KILL_ROUNDS):
        if not (marked := [path for path in Path("/proc").glob("[0-9]*") if _mark(path) in marks]):
            return True
        for process in marked:
            with suppress(OSError):
                os.kill(int(process.name), signal.SIGKILL)
        time.sleep(_KILL_PAUSE)
    return False


def _mark(process: Path) -> int | None:
    """None for a process that has ended, even if it has not been reaped."""
    with suppress(OSError):
        found = _MARK.search((process / "limits").read_text())
        if found and not (process / "stat").read_bytes().rpartition(b") ")[2].startswith(b"Z"):
            return int(found[1])
    return None
