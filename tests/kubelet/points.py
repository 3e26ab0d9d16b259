"""Stable points: what a scenario waits for before it acts or observes. Combine them with & | ~."""

from collections.abc import Callable
from dataclasses import dataclass

from tests.support.api import condition as condition_of


@dataclass(frozen=True)
class Point:
    description: str
    reached: Callable
    """Called with a `Snapshot`."""

    def __and__(self, other):
        description = f"{self.description} and {other.description}"
        return Point(description, lambda seen: self.reached(seen) and other.reached(seen))

    def __or__(self, other):
        description = f"({self.description} or {other.description})"
        return Point(description, lambda seen: self.reached(seen) or other.reached(seen))

    def __invert__(self):
        return Point(f"not {self.description}", lambda seen: not self.reached(seen))


def phase(name):
    return Point(f"phase {name}", lambda seen: seen.status.get("phase") == name)


def condition(kind, status="True"):
    return Point(
        f"{kind}={status}", lambda seen: condition_of(seen.pod, kind).get("status") == status
    )


def _state(kind, container, reason=None):
    def reached(seen):
        state = seen.container(container).get("state", {})
        return kind in state and reason in (None, state[kind].get("reason"))

    return Point(f"{container} {kind} {reason or ''}".strip(), reached)


def running(container="main"):
    return _state("running", container)


def terminated(container="main"):
    return _state("terminated", container)


def waiting(reason, container="main"):
    return _state("waiting", container, reason)


def restarts(count, container="main"):
    return Point(
        f"{count} restarts of {container}",
        lambda seen: seen.container(container).get("restartCount") == count,
    )


def event(reason):
    return Point(
        f"an Event {reason}", lambda seen: any(entry["reason"] == reason for entry in seen.events)
    )


def printed(text, container="main"):
    """A simulated container has printed whatever it is going to as soon as it has a log."""

    def reached(seen):
        log = seen.log(container)
        return log is not None and (seen.is_simulated or text in log)

    return Point(f"{container} to print {text!r}", reached)


def recorded(text):
    return Point(f"{text!r} in the journal", lambda seen: text in seen.journal)


succeeded = phase("Succeeded")
failed = phase("Failed")
ready = condition("Ready")
unready = condition("Ready", "False")
idling = printed("idle")
gone = Point("the pod to be gone", lambda seen: not seen.pod)
released = Point(
    "the node to finish the deletion",
    lambda seen: seen.metadata.get("deletionGracePeriodSeconds") == 0,
)
"""For a pod that a finalizer keeps in sight."""
