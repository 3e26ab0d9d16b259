"""Keeps an agent from working on pods until the agent before it is known to be gone.

An instance is a series of agents that never run at the same time and that carry on each other's
work: the restarts on one host with one state directory, or the winners of one election. The lease
annotation `vknode/instance` names the instance that works on the node's pods.

An agent that finds another instance there renews the lease, but leaves the annotation as it is, so
that a restart of the waiting agent waits too. It writes its own once nobody else has renewed the
lease for the other's lease duration, by the local monotonic clock. That write names the lease's
resourceVersion, so it fails if the other has just renewed. Pod work begins when it has succeeded.

This is not fencing: a predecessor that was only paused or cut off carries on when it is back.
"""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime

import anyio
import structlog

from vknode.kube.objects import Object, annotations_of, conditions_of, with_annotations
from vknode.telemetry.failures import Throttled

log = structlog.get_logger()

_ANNOTATION = "vknode/instance"


@dataclass(frozen=True)
class _Predecessor:
    annotation: str
    duration: float


class Handover:
    def __init__(
        self, instance: str, node: Callable[[], Object | None], throttled: Throttled | None = None
    ) -> None:
        """`node` returns the current Node that the lease belongs to."""
        self._instance = instance
        self._node = node
        self._log = throttled or log
        self._predecessor: _Predecessor | None = None
        self._cause = ""
        self.deadline = -math.inf
        """When the predecessor will count as gone, unless it renews the lease again."""
        self.done = anyio.Event()
        """Set once the lease names our instance."""

    def inspect(self, lease: Object, *, renewed_by_another: bool) -> None:
        """Take note of a lease that was read."""
        if self.done.is_set():
            return
        instance, duration = _parse(lease)
        if instance in (None, self._instance) or has_expired(lease, self._node()):
            self._predecessor, self.deadline = None, -math.inf
        elif renewed_by_another:
            self._predecessor = _Predecessor(annotations_of(lease)[_ANNOTATION], duration)
            self.deadline = anyio.current_time() + duration
            self._explain(
                f"another agent has this node, until it exits or is silent for {duration}s"
            )

    def signed(self, lease: Object) -> Object:
        """The renewal `lease`, naming the predecessor until the deadline and us from then on."""
        if self._predecessor and anyio.current_time() < self.deadline:
            annotation = self._predecessor.annotation
        else:
            duration = lease["spec"]["leaseDurationSeconds"]
            annotation = json.dumps({"version": 1, "id": self._instance, "duration": duration})
        return with_annotations(lease, annotations_of(lease) | {_ANNOTATION: annotation})

    def renewal_succeeded(self, lease: Object) -> None:
        if not self.done.is_set() and _parse(lease)[0] == self._instance:
            self._predecessor = None
            self.done.set()
            if self._cause:
                self._log.info("pods.wait_ended")

    def renewal_failed(self) -> None:
        """Start the wait again: what stopped our renewal may have stopped the predecessor's."""
        if self._predecessor:
            self.deadline = anyio.current_time() + self._predecessor.duration
        elif not self.done.is_set():
            self._explain("the node's lease cannot be written, so another agent may have the node")

    def released(self, lease: Object) -> Object | None:
        """`lease` with no instance, so that a successor need not wait. None if it is not ours."""
        if _parse(lease)[0] != self._instance:
            return None
        others = {key: text for key, text in annotations_of(lease).items() if key != _ANNOTATION}
        return with_annotations(lease, others)

    def _explain(self, cause: str) -> None:
        if cause != self._cause:
            self._cause = cause
            self._log.warning("pods.waiting", cause=cause)


def _parse(lease: Object) -> tuple[str | None, int]:
    """The instance, if any, and its lease duration. An unreadable one counts as another's."""
    if _ANNOTATION not in annotations_of(lease):
        return None, 0
    try:
        fields = json.loads(annotations_of(lease)[_ANNOTATION])
        return str(fields["id"]), int(fields["duration"])
    except (ValueError, LookupError, TypeError, OverflowError):
        return "", lease.get("spec", {}).get("leaseDurationSeconds", 0)


def has_expired(lease: Object, node: Object | None) -> bool:
    """Whether the node controller has found the lease silent, and nobody has renewed it since.

    The controller has then done the waiting for us. The wall clocks only rule out an Unknown that
    a live agent is about to clear.
    """
    ready = conditions_of(node or {}).get("Ready", {})
    since, renewed = ready.get("lastTransitionTime"), lease.get("spec", {}).get("renewTime")
    if ready.get("status") != "Unknown" or not (since and renewed):
        return False
    return datetime.fromisoformat(renewed) < datetime.fromisoformat(since)
