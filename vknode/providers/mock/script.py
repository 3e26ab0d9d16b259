"""What a mock container simulates, from its pod's annotations."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

import durationpy

from vknode.contract.state import Ended, RetryLater, Running, Waiting

_TASK_SECONDS = 1
_YEAR = 365 * 24 * 3600
_TERMINATED = 143


@dataclass(frozen=True, slots=True)
class Script:
    delay: float
    duration: float
    exit_code: int

    @classmethod
    def of(cls, pod: Mapping[str, Any], container: str) -> "Script":
        """Annotations apply to main containers. Init containers succeed; sidecars keep running."""
        metadata = pod["metadata"]
        for init in pod["spec"].get("initContainers", ()):
            if init["name"] == container:
                return cls(0, math.inf if init.get("restartPolicy") else _TASK_SECONDS, 0)
        if any(spec["name"] == container for spec in pod["spec"].get("ephemeralContainers", ())):
            return cls(0, math.inf, 0)
        annotations = metadata.get("annotations", {})
        ends = "mock.vknode/exit-code" in annotations or any(
            owner["kind"] == "Job" for owner in metadata.get("ownerReferences", ())
        )
        return cls(
            delay=_seconds(annotations, "mock.vknode/start-delay", 0),
            duration=_seconds(
                annotations, "mock.vknode/run-for", _TASK_SECONDS if ends else math.inf
            ),
            exit_code=_exit_code(annotations.get("mock.vknode/exit-code", "0").strip()),
        )

    def state(self, begins: datetime, now: datetime) -> Waiting | Running | Ended:
        if now < begins:
            return Waiting()
        if (now - begins).total_seconds() < self.duration:
            return Running(started_at=begins)
        finished = begins + timedelta(seconds=self.duration)
        return Ended(exit_code=self.exit_code, started_at=begins, finished_at=finished)

    def stopped(self) -> Ended:
        """A server shuts down cleanly; a task that is cut short has not succeeded."""
        return Ended(exit_code=0 if self.duration == math.inf else _TERMINATED)


def _seconds(annotations: Mapping[str, str], key: str, default: float) -> float:
    if key not in annotations:
        return default
    text = "".join(annotations[key].lower().split())
    try:
        seconds = durationpy.from_str(text).total_seconds() if text[-1:].isalpha() else float(text)
    except ValueError:
        seconds = -1
    if not 0 <= seconds <= _YEAR:
        raise _invalid_annotation(
            f"{key}: {annotations[key]!r} is not a duration such as 500ms or 1m30s"
        )
    return seconds


def _exit_code(text: str) -> int:
    if not (text.isdecimal() and len(text) <= 3 and int(text) <= 255):
        raise _invalid_annotation(f"mock.vknode/exit-code: {text!r} is not a number from 0 to 255")
    return int(text)


def _invalid_annotation(message: str) -> RetryLater:
    return RetryLater(message, reason="InvalidAnnotation")
