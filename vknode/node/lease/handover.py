"""This scheme keeps an agent from working on pods until the agent before it is known to be gone.

An instance is a series of agents that never run at the same time and that carry on each other's
work: the restarts on one host with one state directory (`node/instance.py`), or the winners of one
election. The annotation `vknode/instance` names the instance that works on the node's pods.

An agent that finds another instance there renews the Lease, but leaves the annotation as it is, so
that a restart of the waiting agent waits too. It writes its own once nobody else has renewed the
Lease for the other's lease duration, by the local monotonic clock. That write names the Lease's
resourceVersion, so it fails if the other has just renewed. Pod work begins when it has succeeded.

A predecessor that was only paused or cut off finds its renewal overdue, and so leaves the pods
alone (`concurrency/tenure.py`). At its next renewal it finds that it has been replaced, and leaves.
This is not fencing: a call that it had already begun may still land.
"""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime

import anyio
import structlog

from vknode.concurrency.broadcast import Broadcast
from vknode.errors import FatalError
from vknode.kube.objects import Object, annotations_of, conditions_of, name_of, with_annotations
from vknode.telemetry.failures import Throttled

log = structlog.get_logger()

_ANNOTATION = "vknode/instance"


@dataclass(frozen=True)
class _NamedInstance:
    """This is the instance that a Lease names."""

    id: str
    duration: int
    """It counts as gone once it has not renewed for this many seconds."""
    annotation: str
    """This is the annotation as it was read, so that a waiting agent can write it back."""


class Handover:
    """This decides when the pods of one node become ours. A `LeaseRenewer` drives it."""

    def __init__(
        self, instance: str, node: Callable[[], Object | None], throttled: Throttled | None = None
    ) -> None:
        """`node` returns the current Node that the Lease belongs to."""
        self._instance = instance
        self._node = node
        self._log = throttled or log
        self._predecessor: _NamedInstance | None = None
        self._logged_cause = ""
        self.deadline = -math.inf
        """The predecessor counts as gone from this time on, unless it renews the Lease again."""
        self.done = anyio.Event()
        """This is set once the Lease names our instance."""
        self.is_waiting = Broadcast(False)
        """This says whether the node is still another agent's."""
        self.found_no_instance = False
        """This says whether the Lease existed before we took it, and named nobody."""

    def inspect(self, lease: Object, *, renewed_by_another: bool) -> None:
        """Take note of a Lease that was read. Raises FatalError if we have been replaced."""
        if self.done.is_set():
            # If it names nobody, the successor has come and gone, and what we know is out of date.
            if renewed_by_another and not self._names_us(lease):
                raise FatalError(
                    f"another agent took over node {name_of(lease)!r} while this one was silent:"
                    " run only one, or use --leader-elect"
                )
            return
        named = _named_instance(lease)
        self.found_no_instance = named is None
        if named is None or named.id == self._instance or has_expired(lease, self._node()):
            self._predecessor = None
            self.deadline = -math.inf
        elif renewed_by_another:
            self._wait_for(named)

    def signed(self, lease: Object) -> Object:
        """Return a renewal that names the predecessor until the deadline, and us from then on."""
        if self._predecessor and anyio.current_time() < self.deadline:
            annotation = self._predecessor.annotation
        else:
            duration = lease["spec"]["leaseDurationSeconds"]
            annotation = json.dumps({"version": 1, "id": self._instance, "duration": duration})
        return with_annotations(lease, annotations_of(lease) | {_ANNOTATION: annotation})

    def renewal_succeeded(self, lease: Object) -> None:
        """End the wait, if the Lease that the server has stored names our instance."""
        if self.done.is_set() or not self._names_us(lease):
            return
        self._predecessor = None
        self.is_waiting.set(False)
        self.done.set()
        if self._logged_cause:
            self._log.info("pods.wait_ended")

    def renewal_failed(self) -> None:
        """Start the wait again: what stopped our renewal may have stopped the predecessor's."""
        if self._predecessor:
            self.deadline = anyio.current_time() + self._predecessor.duration
        elif not self.done.is_set():
            self._explain("the node's lease cannot be written, so another agent may have the node")

    def released(self, lease: Object) -> Object | None:
        """Return the Lease without our instance, or None if it does not name our instance.

        A successor that finds no instance need not wait.
        """
        if not self._names_us(lease):
            return None
        annotations = dict(annotations_of(lease))
        del annotations[_ANNOTATION]
        return with_annotations(lease, annotations)

    def _wait_for(self, predecessor: _NamedInstance) -> None:
        duration = predecessor.duration
        self.is_waiting.set(True)
        self._predecessor = predecessor
        self.deadline = anyio.current_time() + duration
        self._explain(f"another agent has this node, until it exits or is silent for {duration}s")

    def _names_us(self, lease: Object) -> bool:
        named = _named_instance(lease)
        return named is not None and named.id == self._instance

    def _explain(self, cause: str) -> None:
        """Log why the pods wait, unless that has just been said."""
        if cause != self._logged_cause:
            self._logged_cause = cause
            self._log.warning("pods.waiting", cause=cause)


def _named_instance(lease: Object) -> _NamedInstance | None:
    """Return the instance that a Lease names, if any. An unreadable one counts as another's."""
    annotation = annotations_of(lease).get(_ANNOTATION)
    if annotation is None:
        return None
    try:
        fields = json.loads(annotation)
        return _NamedInstance(str(fields["id"]), int(fields["duration"]), annotation)
    except (ValueError, LookupError, TypeError, OverflowError):
        duration = lease.get("spec", {}).get("leaseDurationSeconds", 0)
        return _NamedInstance("", duration, annotation)


def has_expired(lease: Object, node: Object | None) -> bool:
    """Say whether Kubernetes has found the Lease silent, and nobody has renewed it since.

    Its node controller has then done the waiting for us. The wall clocks only rule out an Unknown
    that a live agent is about to clear.
    """
    ready = conditions_of(node or {}).get("Ready", {})
    if ready.get("status") != "Unknown":
        return False
    unknown_since = ready.get("lastTransitionTime")
    renewed_at = lease.get("spec", {}).get("renewTime")
    if not (unknown_since and renewed_at):
        return False
    return datetime.fromisoformat(renewed_at) < datetime.fromisoformat(unknown_since)
