"""This module derives metrics and traces from pods' statuses, as the API server has them.

They follow from what the watch brings, and not from what the reconciler does, so they agree with
what `kubectl` shows. `controller.py` makes all the calls.
"""

from collections import Counter
from collections.abc import Iterable

import anyio

from vknode.kube.objects import Object, container_statuses_of, is_terminal, name_of, phase_of
from vknode.pods.entry import PodEntry
from vknode.telemetry import traces
from vknode.telemetry.metrics import CONTAINER_RESTARTS, POD_START

_PHASES = ("Pending", "Running", "Succeeded", "Failed")
_MOST_REASONS = 20  # a provider may give any reason, and a label must not grow with the pods


def first_seen(entry: PodEntry) -> None:
    """Begin to time and to trace the start of a pod, if it has yet to start."""
    if phase_of(entry.manifest) == "Pending":
        entry.pending_since = anyio.current_time()
        namespace = entry.manifest["metadata"]["namespace"]
        traces.begin(entry.uid, namespace, name_of(entry.manifest), entry.node)


def changed(entry: PodEntry, new: Object | None) -> None:
    """Count a pod's restarts, and end the timing of its start once that is over.

    Call this before `new` replaces the entry's manifest. None is a pod that is deleted or not ours.
    """
    if new:
        new_restarts = _restarts(new) - _restarts(entry.manifest)
        CONTAINER_RESTARTS.inc(max(0, new_restarts))
    if entry.pending_since is None:
        return
    phase = phase_of(new or entry.manifest)
    if new and phase == "Pending":
        return
    if phase in ("Running", "Succeeded"):
        POD_START.observe(anyio.current_time() - entry.pending_since)
    entry.pending_since = None
    traces.end(entry.uid, phase)


def by_phase(entries: Iterable[PodEntry]) -> dict[str, int]:
    """Count the pods in each phase."""
    counts = Counter(phase_of(entry.manifest) for entry in entries if entry.in_api)
    return {phase: counts[phase] for phase in _PHASES}


def by_waiting_reason(entries: Iterable[PodEntry]) -> Counter[str]:
    """Count the pods that wait, by reason. The rarest reasons are counted together as `Other`."""
    reasons = (_waiting_reason(entry.manifest) for entry in entries if entry.in_api)
    counts = Counter(reason for reason in reasons if reason)
    shown = Counter(dict(counts.most_common(_MOST_REASONS)))
    return shown + Counter(Other=counts.total() - shown.total())


def _waiting_reason(manifest: Object) -> str:
    """Return the reason of the first container that waits, or an empty string if none does.

    PodInitializing counts only if there is no other reason, since it names no cause.
    """
    if is_terminal(manifest):
        return ""
    statuses = container_statuses_of(manifest)
    if not statuses:
        return "Pending"
    fallback = ""
    for status in statuses.values():
        waiting = status.get("state", {}).get("waiting", {})
        reason: str = waiting.get("reason", "")
        if reason == "PodInitializing":
            fallback = reason
        elif reason:
            return reason
    return fallback


def _restarts(manifest: Object) -> int:
    statuses = container_statuses_of(manifest).values()
    return sum(status.get("restartCount", 0) for status in statuses)
