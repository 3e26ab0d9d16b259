"""Reading the `status.json` that `shim/status_file.py` writes.

Anything may have happened to the file since, so each field is checked, and an invalid one is left
out. `container.py` turns the rest into a container's state.
"""

import json
from dataclasses import dataclass
from pathlib import Path

_YEAR_9999 = 253_370_764_800  # a `datetime` can hold little more
_EXIT_CODES = range(256)
_PIDS = range(2, 2**31)  # a PID of 0 or 1 would turn `killpg` on other processes


@dataclass(frozen=True)
class Status:
    """This is what a shim has recorded. A field is None if it is not written yet, or is invalid.

    Times are in seconds since 1970.
    """

    shim: int | None = None
    """This is the PID of the shim, which began at `started_at`."""
    started_at: float | None = None
    pid: int | None = None
    """This is the PID of the main command, which existed by `spawned_at`."""
    spawned_at: float | None = None
    exit_code: int | None = None
    error: str | None = None
    """This says why the main command could not be started."""
    finished_at: float | None = None
    out_of_memory: int | None = None
    """This is 1 if the container was killed for exceeding its memory limit."""


def read_status(path: Path) -> tuple[Status | None, str]:
    """Return a file's valid fields, and a message on what is wrong with it, which may be empty.

    The status is None if there is no file. This blocks.
    """
    try:
        fields = json.loads(path.read_bytes())
    except FileNotFoundError:
        return None, ""
    except (PermissionError, IsADirectoryError) as error:
        return Status(), f"{path} cannot be read: {error.strerror}"
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        return Status(), f"{path} is not a JSON object"

    valid = {}
    invalid = []
    for name in Status.__annotations__:
        value = fields.get(name)
        if value is None:
            continue
        if _is_valid(name, value):
            valid[name] = value
        else:
            invalid.append(name)

    problem = ""
    if invalid:
        problem = f"{path} has an invalid {' and '.join(invalid)}"
    return Status(**valid), problem


def _is_valid(name: str, value: object) -> bool:
    if name == "error":
        return isinstance(value, str)
    if isinstance(value, bool) or not isinstance(value, int | float):
        return False
    if name == "out_of_memory":
        return value == 1
    if name.endswith("_at"):
        return 0 < value < _YEAR_9999
    if not isinstance(value, int):
        return False
    if name == "exit_code":
        return value in _EXIT_CODES
    return value in _PIDS
