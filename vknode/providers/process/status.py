"""Reads the `status.json` that a shim writes. Anything may have happened to the file since."""

import json
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, ValidationError

_YEAR_9999 = 253_370_764_800

_Pid = Annotated[int, Field(gt=1, lt=2**31)]  # 0 and 1 would turn `killpg` on other processes
_Time = Annotated[float, Field(gt=0, lt=_YEAR_9999)]


class Status(BaseModel):
    """A field is None if the shim has not written it yet, or if it is invalid."""

    model_config = ConfigDict(frozen=True, strict=True)

    shim: _Pid | None = None
    started_at: _Time | None = None
    pid: _Pid | None = None
    spawned_at: _Time | None = None
    exit_code: Annotated[int, Field(ge=0, le=255)] | None = None
    error: str | None = None
    finished_at: _Time | None = None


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
    try:
        return Status.model_validate(fields), ""
    except ValidationError as error:
        invalid = [str(problem["loc"][0]) for problem in error.errors()]
    valid = {name: value for name, value in fields.items() if name not in invalid}
    return Status.model_validate(valid), f"{path} has an invalid {' and '.join(invalid)}"
