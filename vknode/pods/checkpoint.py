"""This module has what vknode must remember about a pod's run, and its stored form.

The checkpoint is kept in the pod condition `vknode/Run`, because a condition, unlike an annotation,
is not copied along with a pod. The stage is its reason, and the other fields are JSON in its
message. `lifecycle.py` moves the checkpoint on, and `status/publisher.py` writes it. An agent that
starts reads it back, and so knows which pods it must not start a second time.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

from vknode.backend.rules.restarts import back_off_after
from vknode.contract.run import RUN_CONDITION
from vknode.contract.state import Ended, Lost
from vknode.kube.conditions import condition
from vknode.kube.objects import Object, conditions_of, phase_of

# Anybody who may write a pod's status can write the condition, so a number that is read is bounded.
_LARGEST = {"attempt": 10**9 - 1, "ran": 10**9, "streak": 10**9, "not_before": 10**10}


class Stage(StrEnum):
    """This says how far the start of an attempt has come. The members are in order."""

    NEW = "New"
    """The provider has nothing under this key, or can be asked twice without harm."""
    STARTING = "Starting"
    """`start` may have been called, with an unknown outcome."""
    STARTED = "Started"
    """The run is known to have been created."""


_STAGES = list(Stage)


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """This records a pod's current attempt. The names and the order of its fields are stored."""

    stage: Stage = Stage.NEW
    attempt: int = 0
    handle: str = ""
    ran: int = 0
    """This is how many earlier attempts really ran."""
    streak: int = 0
    """This is how many attempts in a row have ended, which sets the back-off."""
    not_before: int = 0
    """This is the end of the back-off, in Unix time."""
    previous: str | None = None
    """This is the handle of the attempt before this one, if the provider still has that."""

    def at(self, stage: Stage, handle: str = "") -> "Checkpoint":
        """Return the same attempt at another stage. It keeps its handle unless one is given."""
        return replace(self, stage=stage, handle=handle or self.handle)

    def is_ahead_of(self, other: "Checkpoint") -> bool:
        """Say whether this is a later attempt than the other, or a later stage of the same one."""
        if self.attempt != other.attempt:
            return self.attempt > other.attempt
        return _STAGES.index(self.stage) > _STAGES.index(other.stage)

    def successor(self, ended: Ended, now: float) -> "Checkpoint":
        """Return the checkpoint of the attempt that follows this one's end. `now` is Unix time."""
        back_off = back_off_after(self.streak, ended, now)
        ran = self.ran + 1 if self.stage is Stage.STARTED else self.ran
        previous = None if isinstance(ended, Lost) else self.handle
        return Checkpoint(
            attempt=self.attempt + 1,
            ran=ran,
            streak=back_off.streak,
            not_before=max(0, int(back_off.until)),
            previous=previous,
        )

    @property
    def restarts(self) -> int:
        """Return how often the pod has been restarted. A restart counts once it has started."""
        if self.stage is Stage.STARTED:
            return self.ran
        return max(0, self.ran - 1)

    def condition(self, key: str) -> Object:
        """Return the pod condition that stores this checkpoint, and shows the run's `key`."""
        record = {"version": 1, "key": key}
        for name in self.__dataclass_fields__:
            value = getattr(self, name)
            if name != "stage" and value not in (0, None):
                record[name] = value
        message = json.dumps(record, separators=(",", ":"))
        return condition(RUN_CONDITION, True, str(self.stage), message)


def read_checkpoint(manifest: Object, warn: Callable[[str], None] = lambda _: None) -> Checkpoint:
    """Return the checkpoint that a pod has stored.

    Whatever cannot be read is reported to `warn`, and makes the start count as possibly done.
    """
    stored = conditions_of(manifest).get(RUN_CONDITION)
    if not stored:
        if phase_of(manifest) == "Pending":
            return Checkpoint(Stage.NEW)
        # A pod that has run with no checkpoint, as on an adopted Node, must not run twice.
        return Checkpoint(Stage.STARTING)

    fields = _stored_fields(stored)
    good = {name: value for name, value in fields.items() if value is not None}
    bad = fields.keys() - good.keys()
    if bad:
        warn(f"the pod's {RUN_CONDITION} condition has a bad {', '.join(sorted(bad))}")
        good["stage"] = Stage.STARTING
    return Checkpoint(**good)


def _stored_fields(stored: Object) -> dict[str, Any]:
    """Return the fields that a condition has, with None for each whose value is bad.

    If the message is no record at all, then `message` is the name of the one bad field.
    """
    try:
        record = {**json.loads(stored["message"]), "stage": stored.get("reason")}
    except (ValueError, LookupError, TypeError, RecursionError):
        return {"message": None}
    names = record.keys() & Checkpoint.__dataclass_fields__.keys()
    fields = {name: _checked(name, record[name]) for name in names}
    if "message" in record:  # no release writes such a key
        fields["message"] = None
    return fields


def _checked(name: str, value: object) -> Stage | int | str | None:
    """Return a stored value as its field's type, or None if it is bad."""
    if name == "stage":
        return next((stage for stage in Stage if stage == value), None)
    if name in _LARGEST:
        # `isinstance` would let a bool through.
        if type(value) is int and 0 <= value <= _LARGEST[name]:
            return value
        return None
    return str(value) if isinstance(value, str | int) else None
