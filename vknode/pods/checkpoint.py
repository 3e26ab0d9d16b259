"""What vknode must remember about a pod's run, kept in the pod condition `vknode/Run`.

A condition, unlike an annotation, is not copied along with a pod.
"""

import json
from dataclasses import asdict, dataclass, fields
from enum import StrEnum
from typing import Self

from vknode.contract.restarts import next_streak, restart_delay
from vknode.contract.state import Ended
from vknode.kube.conditions import condition
from vknode.kube.objects import Object, conditions_of

CONDITION = "vknode/Run"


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

    def successor(self, ended: Ended, now: float, *, vanished: bool) -> "Checkpoint":
        streak = next_streak(self.streak, ended)
        finished = min(now, ended.finished_at.timestamp()) if ended.finished_at else now
        return Checkpoint(
            attempt=self.attempt + 1,
            ran=self.ran + (self.stage is Stage.STARTED),
            streak=streak,
            not_before=int(finished) + restart_delay(streak),
            previous=None if vanished else self.handle,
        )

    @property
    def restarts(self) -> int:
        """A restart counts once it has been started."""
        return self.ran if self.stage is Stage.STARTED else max(0, self.ran - 1)

    def condition(self, key: str) -> Object:
        facts = {name: value for name, value in asdict(self).items() if value not in (0, None)}
        stage = str(facts.pop("stage"))
        message = json.dumps({"version": 1, "key": key, **facts}, separators=(",", ":"))
        return condition(CONDITION, True, stage, message)

    @classmethod
    def of(cls, pod: Object) -> Self:
        try:
            if held := conditions_of(pod).get(CONDITION):
                facts = json.loads(held["message"])
                known = {each.name: facts[each.name] for each in fields(cls) if each.name in facts}
                return cls(**known, stage=Stage(held["reason"]))
        except (ValueError, LookupError, TypeError):
            return cls(Stage.STARTING)
        # A pod that has run with no record of ours, as on an adopted Node, must not run twice.
        return cls(Stage.NEW if pod["status"].get("phase") == "Pending" else Stage.STARTING)
