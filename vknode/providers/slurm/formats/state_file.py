"""`state.json`: what a job's runner reports about its pod. This does no I/O.

The runner writes it with `encode_report` whenever something has changed. The login helper and the
agent read it through `RunnerReport`, and `states.py` weighs it against what Slurm says.
"""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, NamedTuple

from vknode.contract.state import Ended, Present, Running, Waiting

_STATE_CLASSES: dict[str, type[Present]] = {"Waiting": Waiting, "Running": Running, "Ended": Ended}
_PARTS_OF_A_PODS_KEY = 4
"""A container's key is its pod's, followed by the container's position and attempt."""


class ReportedEvent(NamedTuple):
    """This is an Event that the runner wants recorded. A job numbers its Events from 1."""

    number: int
    key: str
    reason: str
    message: str
    warning: bool


def encode_report(
    state: Present,
    *,
    python: str,
    runner: str,
    interrupted: bool,
    forestalled: str,
    events: Iterable[Sequence[object]],
    usage: Mapping[str, tuple[float, int]],
    log_keys: Mapping[str, Sequence[str]],
) -> dict[str, Any]:
    """Return the content of `state.json`. `RunnerReport` says what each value means.

    Each of `events` has the fields of a `ReportedEvent`. `log_keys` has two keys for each
    container: that of its current attempt, and that of the previous one.
    """
    return {
        "runner": [python, runner],
        "state": encode_state(state),
        "final": isinstance(state, Ended),
        "interrupted": interrupted,
        "forestalled": forestalled,
        "events": list(events),
        "usage": usage,
        "logs": log_keys,
    }


@dataclass(frozen=True)
class RunnerReport:
    """This reads the content of a `state.json`, which is None if the job has written none."""

    content: dict[str, Any] | None

    @property
    def exists(self) -> bool:
        return bool(self.content)

    @property
    def python(self) -> str:
        """Return the path of the job's Python. The report must exist."""
        return str(self._get("runner")[0])

    @property
    def runner(self) -> str:
        """Return the path of the copy of vknode that the job runs. The report must exist."""
        return str(self._get("runner")[1])

    @property
    def is_final(self) -> bool:
        """Say whether the pod has ended, so that the runner will write no more."""
        return bool(self._get("final"))

    @property
    def was_interrupted(self) -> bool:
        """Say whether the runner has had SIGTERM, which is how Slurm ends a job."""
        return bool(self._get("interrupted"))

    @property
    def forestalled(self) -> str:
        """Return the state in which Slurm was about to end the job, if the runner was quicker."""
        return self._get("forestalled") or ""

    @property
    def usage(self) -> Mapping[str, Sequence[Any]]:
        """Return the CPU seconds and the bytes of memory of each container that runs, by name."""
        return self._get("usage") or {}

    @property
    def last_event_number(self) -> int:
        """Return the number of the latest Event, or 0 if there has been none."""
        events = self._get("events")
        if not events:
            return 0
        return ReportedEvent(*events[-1]).number

    def events_after(self, number: int) -> list[ReportedEvent]:
        """Return the Events with a higher number. The runner keeps only its most recent ones."""
        if number == self.last_event_number:
            return []
        events = [ReportedEvent(*fields) for fields in self._get("events") or ()]
        return [event for event in events if event.number > number]

    def log_key(self, container: str, *, previous: bool) -> str:
        """Return the key of a container's current or previous attempt, or "" if it has none."""
        log_keys = self._get("logs") or {}
        current_key, previous_key = log_keys.get(container, ("", ""))
        return str(previous_key if previous else current_key)

    def state(self, job_id: str) -> Present | None:
        """Return the pod's state with the job's id as its handle, or None if it is unreadable."""
        if not self.content:
            return None
        try:
            return replace(_decode_state(self.content["state"], job_id), handle=job_id)
        except (AttributeError, KeyError, TypeError, ValueError):
            return None

    def _get(self, name: str) -> Any:
        return self.content.get(name) if self.content else None


def encode_state(state: Present) -> dict[str, Any]:
    """Return the fields of a state, with the name of its public class as `kind`."""
    encoded: dict[str, Any] = {"kind": _kind_of(state)}
    for field in dataclasses.fields(state):
        encoded[field.name] = _encode_field(getattr(state, field.name))
    return encoded


def _kind_of(state: Present) -> str:
    if isinstance(state, Running):
        return "Running"
    if isinstance(state, Ended):
        return "Ended"
    return "Waiting"


def _encode_field(value: object) -> object:
    if isinstance(value, Mapping):  # `containers`
        return {name: encode_state(state) for name, state in value.items()}
    if isinstance(value, Ended):  # `previous`
        return encode_state(value)
    if isinstance(value, datetime):
        return value.isoformat()
    return value


def _decode_state(encoded: Mapping[str, Any], job_id: str) -> Present:
    fields = dict(encoded.items())
    state_class = _STATE_CLASSES[fields.pop("kind")]
    if fields["handle"]:
        fields["handle"] = _container_id(fields["handle"], job_id)
    fields["containers"] = {
        name: _decode_state(container, job_id) for name, container in fields["containers"].items()
    }
    if fields["previous"]:
        fields["previous"] = _decode_state(fields["previous"], job_id)
    for name in ("started_at", "finished_at"):
        if fields.get(name):
            fields[name] = datetime.fromisoformat(fields[name])
    return state_class(**fields)


def _container_id(key: str, job_id: str) -> str:
    """Return the id that users see: the job's, followed by the container's position and attempt."""
    position_and_attempt = key.split("-")[_PARTS_OF_A_PODS_KEY:]
    return "-".join([job_id, *position_and_attempt])
