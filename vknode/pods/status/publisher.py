"""Showing what is known about a pod: its status, its Events and the log."""

import re
from collections.abc import Sequence

import structlog

from vknode import clock
from vknode.contract.run import RUN_CONDITION
from vknode.contract.state import EVENT_ONLY, Blocked, Present, Waiting
from vknode.kube.client import Client
from vknode.kube.errors import ApiError, Conflict, Invalid, NotFound
from vknode.kube.events import Recorder, Subject
from vknode.kube.informer import Informer
from vknode.kube.objects import (
    Object,
    conditions_of,
    container_statuses_of,
    full_name_of,
    is_terminal,
    path_of,
)
from vknode.pods.checkpoint import Checkpoint, Stage
from vknode.pods.entry import PodEntry
from vknode.pods.status.containers import StatusContext
from vknode.pods.status.pod import PodFailure, pod_status, status_patch
from vknode.runtime.base import ContainerRuntime
from vknode.telemetry.metrics import STATUS_WRITE_ERRORS
from vknode.values import timestamp

log = structlog.get_logger()

_FAILURE_REASON = re.compile("^(Err|Invalid|Failed)|(Error|BackOff)$")
_WARNINGS_REMEMBERED = 16
_FAILED = ("Failed", True)
# By the reason for which a container waits: the Events' reasons, and whether each is a Warning.
_KUBELET_EVENTS = {
    "CrashLoopBackOff": [("BackOff", True)],
    "CreateContainerConfigError": [_FAILED],
    "CreateContainerError": [_FAILED],
    "ErrImageNeverPull": [("ErrImageNeverPull", True), _FAILED],
    "ErrImagePull": [_FAILED],
    "ImagePullBackOff": [("BackOff", False), _FAILED],
    "InvalidImageName": [("InspectFailed", True), _FAILED],
    "RunContainerError": [_FAILED],
}


class Publisher:
    """Its writes raise ApiError."""

    def __init__(
        self,
        client: Client,
        informer: Informer,
        recorder: Recorder,
        provider: str,
        hosts: Sequence[str],
        runtime: ContainerRuntime | None = None,
    ) -> None:
        self._client = client
        self._informer = informer
        self._recorder = recorder
        self._provider = provider
        self._hosts = hosts
        self._runtime = runtime

    async def publish(
        self, pod: PodEntry, report: Present, failure: PodFailure | None = None
    ) -> None:
        """Write what differs, the checkpoint included."""
        await self._publish(pod, report, failure, always=False)

    async def record(self, pod: PodEntry, report: Present) -> None:
        """Write even if nothing seems to differ, so that the server vouches for our view."""
        await self._publish(pod, report, None, always=True)

    async def delete(self, pod: PodEntry) -> None:
        if pod.in_api:
            await self._client.delete(path_of(pod.manifest), pod.uid)

    def record_warning(self, pod: PodEntry, reason: str, message: str) -> None:
        """A Warning about something that lasts, unless it has been shown."""
        if (reason, message) not in pod.warnings:
            if len(pod.warnings) == _WARNINGS_REMEMBERED:
                pod.warnings.clear()
            pod.warnings.add((reason, message))
            self.event(pod, reason, message, warning=True)

    def event(
        self,
        pod: PodEntry,
        reason: str,
        message: str,
        *,
        warning: bool = False,
        container: str = "",
    ) -> None:
        metadata = pod.manifest["metadata"]
        path = _field_path(pod.manifest, container)
        subject = Subject("Pod", metadata["namespace"], metadata["name"], pod.uid, pod.node, path)
        self._recorder.record(subject, reason, message, warning=warning)
        say = log.warning if warning else log.debug
        say("pod.event", pod=full_name_of(pod.manifest), reason=reason, message=message)

    async def _publish(
        self, pod: PodEntry, report: Present, failure: PodFailure | None, *, always: bool
    ) -> None:
        manifest, checkpoint, now = pod.manifest, pod.state.checkpoint, timestamp(clock.now())
        if not pod.in_api or is_terminal(manifest):
            return
        context = StatusContext(self._provider, now, checkpoint.restarts, bool(self._runtime))
        for facts in (report, *report.containers.values()):
            if isinstance(facts, Waiting) and facts.reason in EVENT_ONLY:
                self.record_warning(pod, facts.reason, facts.message)
        desired = pod_status(manifest, report, failure, context, self._hosts)
        essentials: Object = {"conditions": []}
        if checkpoint != Checkpoint() or RUN_CONDITION in conditions_of(manifest):
            essentials["conditions"].append(checkpoint.condition(pod.key))
        desired["conditions"] += essentials["conditions"]
        metadata = {"uid": pod.uid}
        if checkpoint.stage is not Stage.STARTED:  # so that no other agent's record is overwritten
            metadata["resourceVersion"] = manifest["metadata"]["resourceVersion"]

        async def write(status: Object) -> None:
            if (patch := status_patch(manifest, status, now)) or always:
                await self._patch(manifest, {"metadata": metadata, "status": patch or {}})
                self._announce(pod, manifest, patch or {}, report)

        try:
            await write(desired)
        except Invalid as error:  # by an admission policy, say. The pod must still be able to end
            self.record_warning(pod, "StatusRefused", f"the pod's status was refused: {error}")
            if is_terminal({"status": desired}):
                essentials["phase"] = desired["phase"]
            await write(essentials)

    async def _patch(self, pod: Object, body: Object) -> None:
        try:
            self._informer.wrote(await self._client.patch(f"{path_of(pod)}/status", body))
        except ApiError as error:
            if not isinstance(error, Conflict | NotFound):
                STATUS_WRITE_ERRORS.labels("Pod").inc()
            raise

    def _announce(self, pod: PodEntry, before: Object, patch: Object, report: Present) -> None:
        """Events follow from changes of the status, so a restart of the agent repeats none."""
        if reason := patch.get("reason"):
            self.event(pod, reason, patch.get("message", ""), warning=reason != "DeadlineExceeded")
        changes = {key: value for key, value in patch.items() if value}
        earlier, waits = container_statuses_of(before), {}
        for name, status in container_statuses_of({"status": changes}).items():
            if (state := status["state"]) == earlier.get(name, {}).get("state"):
                continue
            if "running" in state and not (self._runtime and self._runtime.records_events):
                self.event(pod, "Started", f"Started container {name}", container=name)
            elif message := state.get("waiting", {}).get("message"):
                reason = state["waiting"].get("reason", "")
                blocked = isinstance(report.containers.get(name, report), Blocked)
                waits[reason, message] = blocked or _FAILURE_REASON.search(reason)
        for (reason, message), is_failure in waits.items():
            for shown, warning in _KUBELET_EVENTS.get(reason) or [(reason, bool(is_failure))]:
                self.event(pod, shown, message, warning=warning)


def _field_path(pod: Object, container: str) -> str:
    for key in ("containers", "initContainers", "ephemeralContainers"):
        if any(spec["name"] == container for spec in pod["spec"].get(key, ())):
            return f"spec.{key}{{{container}}}"
    return ""
