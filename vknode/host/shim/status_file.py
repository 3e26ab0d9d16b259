"""How a shim writes `status.json` in its working directory. `host/status.py` reads it.

The file is written three times: when the shim begins, when the main command has started, and at
the end. A container may fill the disk meanwhile, and its end must be recorded all the same. So room
for each version is reserved at the start, as a spare file that is later filled and renamed.
"""

import json
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

VERSION = 1
_PATH = Path("status.json")
_SPARE_FOR_BEGINNING = Path("spare.0")
_SPARE_FOR_COMMAND = Path("spare.1")
_SPARE_FOR_END = Path("spare.2")
_SIZE = 4096


class StatusFile:
    """This is the writer of one container's `status.json`. Its methods may raise OSError."""

    def __init__(self) -> None:
        self._fields: dict[str, Any] = {"version": VERSION}

    def exists(self) -> bool:
        """Say whether the file is still there. Removing it tells a shim to kill its container."""
        return _PATH.exists()

    def record_beginning(self) -> None:
        """Reserve room for every version of the file, and write the first one."""
        for spare in (_SPARE_FOR_BEGINNING, _SPARE_FOR_COMMAND, _SPARE_FOR_END):
            spare.write_text(" " * _SIZE)
        self._record(_SPARE_FOR_BEGINNING, {"shim": os.getpid(), "started_at": time.time()})

    def record_command(self, pid: int) -> None:
        """Record that the main command has started, as the process with this PID."""
        self._record(_SPARE_FOR_COMMAND, {"pid": pid, "spawned_at": time.time()})

    def record_end(self, finished_at: float, end: Mapping[str, Any]) -> None:
        """Record when and how the container has ended. A call that fails may be repeated."""
        self._record(_SPARE_FOR_END, {"finished_at": finished_at, **end})

    def _record(self, spare: Path, fields: Mapping[str, Any]) -> None:
        self._fields.update(fields)
        with spare.open("r+") as file:  # truncating it would give its room away
            file.write(json.dumps(self._fields).ljust(_SIZE))
            file.flush()
            os.fsync(file)
        spare.replace(_PATH)
