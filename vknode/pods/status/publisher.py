"""Showing what is known about a pod: its status, its Events and the log."""

from collections.abc import Sequence

import structlog

from vknode import clock
from vknode.contract.state import Present, Waiting
from vknode.kube.client import Client
from vknode.kube.errors import Conflict, Invalid
from vknode.kube.events import Recorder, Subject
from vknode.kube.informer import Informer
from vknode.kube.objects import Object, conditions_of, is_terminal, path_of
from vknode.pods.checkpoint import CONDITION, Checkpoint
from vknode.pods.entry import PodEntry
from vknode.pods.status.containers import StatusContext
from vknode.pods.status.pod import pod_status, status_patch
from vknode.values import timestamp

log = structlog.get_logger()

_ROUTINE = (Waiting().reason, "PodInitializing")


class Publisher:
    def __init__(
        self,
        client: Client,
        informer: Informer,
        recorder: Recorder,
        provider: str,
        hosts: Sequence[str],
    ) -> None:
        self._client = client
        self._informer = informer
        self._recorder = recorder
        self._provider = provider
        self._hosts = hosts

    async def publish(self, pod: PodEntry, state: Present, *, exclusive: bool = False) -> None:
        """Write what differs, record included. Raises ApiError.

        An `exclusive` write fails with Conflict unless the pod is exactly as we last saw it.
        """
        if not (manifest := pod.manifest) or not pod.in_api or is_terminal(manifest):
            return
        now = timestamp(clock.now())
        view = StatusContext(self._provider, now, pod.record.restarts)
        wanted = pod_status(manifest, state, pod.verdict, view, self._hosts)
        record = []
        if pod.record != Checkpoint() or CONDITION in conditions_of(manifest):
            record = [pod.record.condition(pod.key)]
        wanted["conditions"] += record
        try:
            await self._write(pod, manifest, status_patch(manifest, wanted, now), exclusive)
        except Invalid as error:
            self.record_warning(pod, "StatusRefused", f"the provider's state was refused: {error}")
            essentials = {"conditions": record}
            if is_terminal({"status": wanted}):
                essentials["phase"] = wanted["phase"]
            await self._write(pod, manifest, status_patch(manifest, essentials, now), exclusive)

    async def delete(self, pod: PodEntry) -> None:
        assert pod.manifest
        await self._client.delete(path_of(pod.manifest), pod.id)

    def record_warning(self, pod: PodEntry, reason: str, message: str) -> None:
        """A warning, unless it is the same as the last one."""
        if message != pod.complaint:
            pod.complaint = message
            self.event(pod, reason, message, warning=True)

    def event(self, pod: PodEntry, reason: str, message: str, *, warning: bool = False) -> None:
        name = pod.key
        if pod.manifest:
            metadata = pod.manifest["metadata"]
            name = f"{metadata['namespace']}/{metadata['name']}"
            subject = Subject("Pod", metadata["namespace"], metadata["name"], pod.id, pod.node)
            self._recorder.record(subject, reason, message, warning=warning)
        report = log.warning if warning else log.debug
        report("pod.event", pod=name, reason=reason, message=message)

    async def _write(
        self, pod: PodEntry, manifest: Object, patch: Object | None, exclusive: bool
    ) -> None:
        if not patch:
            return
        metadata = {"uid": pod.id}
        if exclusive:
            metadata["resourceVersion"] = manifest["metadata"]["resourceVersion"]
        written, pod.written = pod.written, True
        try:
            answer = await self._client.patch(
                f"{path_of(manifest)}/status", {"metadata": metadata, "status": patch}
            )
        except Conflict:
            pod.written = written
            raise
        self._informer.wrote(answer)
        self._announce(pod, manifest["status"], patch)

    def _announce(self, pod: PodEntry, before: Object, patch: Object) -> None:
        """Events follow from changes of the status, so a restart of the agent repeats none."""
        if patch.get("reason"):
            self.event(pod, patch["reason"], patch.get("message", ""), warning=True)
        obstacles = {}
        for key in ("initContainerStatuses", "containerStatuses"):
            held = {each["name"]: each["state"] for each in before.get(key, ())}
            for each in patch.get(key, ()):
                name, state = each["name"], each["state"]
                if state == held.get(name):
                    continue
                if "running" in state:
                    self.event(pod, "Started", f"Started container {name}")
                elif "waiting" in state and state["waiting"].get("reason") not in _ROUTINE:
                    obstacles[state["waiting"].get("reason", "")] = state["waiting"].get("message")
        for reason, message in obstacles.items():
            if message:
                self.event(pod, reason, message, warning=True)
