"""Reads the `status.json` that a shim writes. Anything may have happened to the file since."""

import json
from dataclasses import dataclass
from pathlib import Path

_YEAR_9999 = 253_370_764_800


@dataclass(frozen=True)
class Status:
    """A field is None if the shim has not written it yet, or if it is invalid."""

    shim: int | None = None
    started_at: float | None = None
    pid: int | None = None
    spawned_at: float | None = None
    exit_code: int | None = None
    error: str | None = None
    finished_at: float | None = None


def read_status(path: Path) -> tuple[Status | None, str]:
    """The valid fields, or None if there is no file; and what is wrong with it, if anything."""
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
    given = {name: fields[name] for name in Status.__annotations__ if fields.get(name) is not None}
    valid = {name: value for name, value in given.items() if _is_valid(name, value)}
    invalid = " and ".join(name for name in given if name not in valid)
    return Status(**valid), invalid and f"{path} has an invalid {invalid}"


def _is_valid(name: str, value: object) -> bool:
    if name == "error":
        return isinstance(value, str)
    if isinstance(value, bool) or not isinstance(value, int | float):
        return False
    if name.endswith("_at"):
        return 0 < value < _YEAR_9999
    # A PID of 0 or 1 would turn `killpg` on other processes.
    return isinstance(value, int) and value in (range(256) if "code" in name else range(2, 2**31))
