"""Recording Events on pods. Each is logged too, and `kube/events.py` writes it to the API."""

import structlog

from vknode.backend.hosted import BadAnswer
from vknode.backend.rules.events import PodEvent
from vknode.contract.run import parse_key
from vknode.kube.events import Recorder, Subject
from vknode.kube.objects import Object, full_name_of
from vknode.pods.entry import PodEntry
from vknode.podspec.containers import all_containers_of

log = structlog.get_logger()

_WARNINGS_REMEMBERED = 16


class PodEvents:
    """Records Events on the pods in the table. No method waits for the write."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def record(self, entry: PodEntry, event: PodEvent, container: str = "") -> None:
        """Record an Event on a pod, or on the named container of it."""
        metadata = entry.manifest["metadata"]
        path = _field_path(entry.manifest, container)
        subject = Subject(
            "Pod", metadata["namespace"], metadata["name"], entry.uid, entry.node, path
        )
        self._recorder.record(subject, event.reason, event.message, warning=event.warning)
        say = log.warning if event.warning else log.debug
        name = full_name_of(entry.manifest)
        say("pod.event", pod=name, reason=event.reason, message=event.message)

    def warn_once(self, entry: PodEntry, reason: str, message: str) -> None:
        """Record a Warning about something that lasts, unless the pod has had the same one."""
        if (reason, message) in entry.warnings:
            return
        if len(entry.warnings) == _WARNINGS_REMEMBERED:
            entry.warnings.clear()
        entry.warnings.add((reason, message))
        self.record(entry, PodEvent(reason, message, warning=True))

    def show_notice(self, entry: PodEntry | None, key: str, notice: PodEvent | BadAnswer) -> None:
        """Show what the provider has said, or got wrong, about a run. Its pod may be unknown."""
        match notice:
            case BadAnswer(problem) if entry:
                self.warn_once(entry, "StatusRefused", problem)
            case BadAnswer(problem):
                log.warning("provider.bad_answer", key=key, error=problem)
            case PodEvent() if entry:
                self.record(entry, notice, _container_of(key, entry.manifest))

    def forget(self, entry: PodEntry) -> None:
        """Drop what is remembered about the Events of a pod that has left the table."""
        self._recorder.forget(entry.uid)


def _container_of(key: str, manifest: Object) -> str:
    """Return the name of the container that a key stands for. It is empty for a pod's key."""
    parts = parse_key(key)
    if not (parts and parts.container):
        return ""
    position, _ = parts.container
    specs = all_containers_of(manifest)
    return str(specs[position]["name"]) if position < len(specs) else ""


def _field_path(manifest: Object, container: str) -> str:
    for key in ("containers", "initContainers", "ephemeralContainers"):
        if any(spec["name"] == container for spec in manifest["spec"].get(key, ())):
            return f"spec.{key}{{{container}}}"
    return ""
