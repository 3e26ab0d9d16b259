"""What a check of `vknode doctor` reports. `command.py` prints it."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """This is one line of the report. A single FAIL makes the command exit 1."""

    level: Literal["ok", "warn", "FAIL"]
    subject: str
    """This word says what was checked, such as `ports`."""
    text: str
    fix: str = ""
    """This tells the user what to do, on a line of its own."""
