"""What vknode must remember about a pod's run, kept in the pod condition `vknode/Run`.

A condition, unlike an annotation, is not copied along with a pod.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

from vknode.contract.restarts import next_streak, restart_delay
from vknode.contract.run import RUN_CONDITION
from vknode.contract.state import Ended, Lost
from vknode.kube.conditions import condition
from vknode.kube.objects import Object, conditions_of, phase_of

_LIMITS = {"attempt": 10**9 - 1, "ran": 10**9, "streak": 10**9, "not_before": 10**10}


class Stage(StrEnum):
    NEW = "New"
    """The provider has nothing under this key, or can be asked twice without harm."""
    STARTING = "Starting"
    """`start` may have been called, with an unknown outcome."""
    STARTED = "Started"


@dataclass(frozen=True, slots=True)
class Checkpoint:
    stage: Stage = Stage.NEW
    attempt: int = 0
    handle: str = ""
    ran: int = 0
    """How many earlier attempts really ran."""
    streak: int = 0
    """How many attempts in a row have ended, which sets the back-off."""
    not_before: int = 0
    """The end of the back-off, in Unix time."""
    previous: str | None = None
    """The handle of the attempt before this one, if the provider still has that."""

    def at(self, stage: Stage, handle: str = "") -> "Checkpoint":
        return replace(self, stage=stage, handle=handle or self.handle)

    def is_ahead_of(self, other: "Checkpoint") -> bool:
        order = list(Stage).index
        return (self.attempt, order(self.stage)) > (other.attempt, order(other.stage))

    def successor(self, ended: Ended, now: float) -> "Checkpoint":
        streak = next_streak(self.streak, ended)
        finished = min(now, ended.finished_at.timestamp()) if ended.finished_at else now
        return Checkpoint(
            attempt=self.attempt + 1,
            ran=self.ran + (self.stage is Stage.STARTED),
            streak=streak,
            not_before=max(0, int(finished)) + restart_delay(streak),
            previous=None if isinstance(ended, Lost) else self.handle,
        )

    @property
    def restarts(self) -> int:
        """A restart counts once it has been started."""
        return self.ran if self.stage is Stage.STARTED else max(0, self.ran - 1)

    def condition(self, key: str) -> Object:
        values = ((name, getattr(self, name)) for name in self.__dataclass_fields__)
        facts = {name: value for name, value in values if value not in (0, None)}
        stage = str(facts.pop("stage"))
        message = json.dumps({"version": 1, "key": key, **facts}, separators=(",", ":"))
        return condition(RUN_CONDITION, True, stage, message)


def read_checkpoint(pod: Object, warn: Callable[[str], None] = lambda _: None) -> Checkpoint:
    """Whatever cannot be read is reported, and makes the start count as possibly done."""
    if not (stored := conditions_of(pod).get(RUN_CONDITION)):
        # A pod that has run with no checkpoint, as on an adopted Node, must not run twice.
        return Checkpoint(Stage.NEW if phase_of(pod) == "Pending" else Stage.STARTING)
    try:
        facts = {**json.loads(stored["message"]), "stage": stored.get("reason")}
    except (ValueError, LookupError, TypeError, RecursionError):
        facts = {"message": None}
    known = facts.keys() & {*Checkpoint.__dataclass_fields__, "message"}
    good = {name: value for name in known if (value := _field(name, facts[name])) is not None}
    if bad := known - good.keys():
        warn(f"the pod's {RUN_CONDITION} condition has a bad {', '.join(sorted(bad))}")
        good["stage"] = Stage.STARTING
    return Checkpoint(**good)


def _field(name: str, value: object) -> Any:
    """None for a bad value."""
    if name == "stage":
        return next((stage for stage in Stage if stage == value), None)
    if name in _LIMITS:
        return value if type(value) is int and 0 <= value <= _LIMITS[name] else None
    return str(value) if name != "message" and isinstance(value, str | int) else None
