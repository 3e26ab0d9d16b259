"""The metrics and the trace that follow from pods' statuses, as the API server has them."""

from collections import Counter
from collections.abc import Iterable

import anyio

from vknode.kube.objects import Object, container_statuses_of, is_terminal, name_of, phase_of
from vknode.pods.entry import PodEntry
from vknode.telemetry import traces
from vknode.telemetry.metrics import CONTAINER_RESTARTS, POD_START

_PHASES = ("Pending", "Running", "Succeeded", "Failed")
_MOST_REASONS = 20  # a provider may give any reason, and a label must not grow with the pods


def first_seen(pod: PodEntry) -> None:
    if phase_of(pod.manifest) == "Pending":
        pod.pending_since = anyio.current_time()
        namespace = pod.manifest["metadata"]["namespace"]
        traces.begin(pod.uid, namespace, name_of(pod.manifest), pod.node)


def changed(pod: PodEntry, new: Object | None) -> None:
    """Call it before `new` replaces the manifest. None is a pod that is deleted or not ours."""
    if new:
        CONTAINER_RESTARTS.inc(max(0, _restarts(new) - _restarts(pod.manifest)))
    phase = phase_of(new or pod.manifest)
    if pod.pending_since is not None and (phase != "Pending" or not new):
        if phase in ("Running", "Succeeded"):
            POD_START.observe(anyio.current_time() - pod.pending_since)
        pod.pending_since = None
        traces.end(pod.uid, phase)


def by_phase(pods: Iterable[PodEntry]) -> dict[str, int]:
    counts = Counter(phase_of(pod.manifest) for pod in pods if pod.in_api)
    return {phase: counts[phase] for phase in _PHASES}


def by_waiting_reason(pods: Iterable[PodEntry]) -> Counter[str]:
    reasons = (_waiting_reason(pod.manifest) for pod in pods if pod.in_api)
    counts = Counter(filter(None, reasons))
    shown = Counter(dict(counts.most_common(_MOST_REASONS)))
    return shown + Counter(Other=counts.total() - shown.total())


def _waiting_reason(pod: Object) -> str:
    """That of the first container that waits. One that waits for init containers comes last."""
    if is_terminal(pod):
        return ""
    if not (statuses := container_statuses_of(pod)):
        return "Pending"
    states = (status.get("state", {}) for status in statuses.values())
    reasons = (state["waiting"].get("reason") for state in states if "waiting" in state)
    return min(filter(None, reasons), key=lambda reason: reason == "PodInitializing", default="")


def _restarts(pod: Object) -> int:
    return sum(status.get("restartCount", 0) for status in container_statuses_of(pod).values())
