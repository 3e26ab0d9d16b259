"""Writing a pod's status to the API, with the Events that follow from what has changed in it.

`pod.py` derives the status from a report. Every write names the pod's UID, so none can reach
another pod of the same name. It also names the version of the pod that it was derived from. The API
server would let a request that arrives late undo a newer status, even a terminal phase.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress

from vknode.backend.client import ProviderClient
from vknode.backend.rules.events import PodEvent, started
from vknode.contract.run import RUN_CONDITION
from vknode.contract.state import EVENT_ONLY, Blocked, Ended, Held, Present, Waiting
from vknode.kube.client import Client
from vknode.kube.errors import ApiError, Conflict, Invalid, NotFound
from vknode.kube.informer import Informer
from vknode.kube.objects import Object, conditions_of, container_statuses_of, is_terminal, path_of
from vknode.pods.checkpoint import Checkpoint
from vknode.pods.entry import PodEntry
from vknode.pods.status.containers import StatusContext
from vknode.pods.status.events import PodEvents
from vknode.pods.status.pod import PodFailure, as_declined, pod_status, status_patch
from vknode.pods.status.resize import IN_PROGRESS
from vknode.podspec.values import timestamp
from vknode.system import clock
from vknode.telemetry.metrics import STATUS_WRITE_ERRORS

_FAILURE_REASON = re.compile("^(Err|Invalid|Failed)|(Error|BackOff)$")
_FAILED = ("Failed", True)
_KUBELET_EVENTS = {
    "CrashLoopBackOff": [("BackOff", True)],
    "CreateContainerConfigError": [_FAILED],
    "CreateContainerError": [_FAILED],
    "ErrImageNeverPull": [("ErrImageNeverPull", True), _FAILED],
    "ErrImagePull": [_FAILED],
    "ImagePullBackOff": [("BackOff", False), _FAILED],
    "InvalidImageName": [("InspectFailed", True), _FAILED],
    "Pulling": [("Pulling", False)],
    "RunContainerError": [_FAILED],
}
"""A kubelet records these Events when a container waits for a reason. True marks a Warning."""


class Publisher:
    """Writes the status of pods, and deletes them. A write that fails raises ApiError."""

    def __init__(
        self,
        client: Client,
        informer: Informer,
        events: PodEvents,
        provider_name: str,
        host_addresses_of: Callable[[str], Sequence[str]],
        provider: ProviderClient,
    ) -> None:
        self._client = client
        self._informer = informer
        self._events = events
        self._provider_name = provider_name
        self._host_addresses_of = host_addresses_of
        self._provider = provider

    async def publish(
        self, entry: PodEntry, report: Present, failure: PodFailure | None = None
    ) -> None:
        """Write what differs, the checkpoint included."""
        await self._publish(entry, report, failure)

    async def decline(self, entry: PodEntry, report: Held) -> None:
        """Publish why a DaemonSet's pod is held, in a way that lets the rollout go on."""
        await self._publish(entry, report, declined=True)

    async def record(self, entry: PodEntry, report: Present) -> None:
        """Write even if nothing seems to differ, so that the server vouches for our view."""
        await self._publish(entry, report, always=True)

    async def delete(self, entry: PodEntry) -> None:
        if entry.in_api:
            await self._client.delete(path_of(entry.manifest), entry.uid)

    async def _publish(
        self,
        entry: PodEntry,
        report: Present,
        failure: PodFailure | None = None,
        *,
        always: bool = False,
        declined: bool = False,
    ) -> None:
        manifest = entry.manifest  # the watch may replace the entry's while we wait for a write
        if not entry.in_api or is_terminal(manifest):
            return
        for facts in (report, *report.containers.values()):
            if isinstance(facts, Waiting) and facts.reason in EVENT_ONLY:
                self._events.warn_once(entry, facts.reason, facts.message)

        checkpoint = entry.state.checkpoint
        now = timestamp(clock.now())
        capabilities = self._provider.capabilities_for(manifest)
        context = StatusContext(
            self._provider_name,
            now,
            checkpoint.restarts,
            runs_ephemeral=capabilities.runs_ephemeral_containers,
            resizes=capabilities.resizes,
            allocation=entry.allocation,
        )
        hosts = self._host_addresses_of(entry.node)
        desired = pod_status(manifest, report, failure, context, hosts)
        if declined:
            desired = as_declined(desired)
        run_conditions = []
        if checkpoint != Checkpoint() or RUN_CONDITION in conditions_of(manifest):
            run_conditions.append(checkpoint.condition(entry.key))
        desired["conditions"] += run_conditions
        version = manifest["metadata"]["resourceVersion"]
        preconditions = {"uid": entry.uid, "resourceVersion": version}

        async def write(status: Object) -> None:
            patch = status_patch(manifest, status, now, is_resized=bool(entry.allocation)) or {}
            if patch or always:
                await self._patch(manifest, {"metadata": preconditions, "status": patch})
                self._announce(entry, manifest, patch, report)

        try:
            await write(desired)
        except Invalid as error:  # by an admission policy, say. The pod must still be able to end
            self._events.warn_once(entry, "StatusRefused", f"the pod's status was refused: {error}")
            essentials: Object = {"conditions": run_conditions}
            if is_terminal({"status": desired}):
                essentials["phase"] = desired["phase"]
            await write(essentials)

    async def _patch(self, manifest: Object, body: Object) -> None:
        try:
            written = await self._client.patch(f"{path_of(manifest)}/status", body)
        except Conflict:
            with suppress(ApiError):  # then the watch brings the change
                await self._read_again(manifest)
            raise
        except ApiError as error:
            if not isinstance(error, NotFound):
                STATUS_WRITE_ERRORS.labels("Pod").inc()
            raise
        self._informer.wrote(written)

    async def _read_again(self, outdated: Object) -> None:
        """Read a pod that another has written, so that a watch which lags holds back no status.

        An agent may list pods but not get one, and as a node it must name itself in the selector.
        """
        metadata = outdated["metadata"]
        path = f"/api/v1/namespaces/{metadata['namespace']}/pods"
        selector = f"metadata.name={metadata['name']},spec.nodeName={outdated['spec']['nodeName']}"
        listed = await self._client.get(path, {"fieldSelector": selector})
        for pod in listed["items"] or ():
            if pod["metadata"]["uid"] == metadata["uid"]:
                self._informer.correct(outdated, pod)

    def _announce(self, entry: PodEntry, before: Object, patch: Object, report: Present) -> None:
        """Record the Events that follow from a patch, so a restart of the agent repeats none."""
        pod_reason = patch.get("reason")
        if pod_reason:
            is_warning = pod_reason != "DeadlineExceeded"
            self._events.record(entry, PodEvent(pod_reason, patch.get("message", ""), is_warning))

        has_resized = {"type": IN_PROGRESS, "$patch": "delete"} in patch.get("conditions", ())
        if has_resized and not isinstance(report, Ended):
            self._events.record(entry, PodEvent("ResizeCompleted", "The pod has been resized"))

        earlier = container_statuses_of(before)
        waits: dict[tuple[str, str], bool] = {}  # whether each reason and message is a failure
        for name, status in container_statuses_of({"status": patch}).items():
            state = status["state"]
            if state == earlier.get(name, {}).get("state"):
                continue
            if "running" in state and not self._provider.capabilities.records_container_events:
                self._events.record(entry, started(name), name)
            waiting = state.get("waiting", {})
            if waiting.get("message"):
                reason = waiting.get("reason", "")
                is_blocked = isinstance(report.containers.get(name, report), Blocked)
                is_failure = is_blocked or bool(_FAILURE_REASON.search(reason))
                waits[reason, waiting["message"]] = is_failure
        for (reason, message), is_failure in waits.items():
            for shown, is_warning in _KUBELET_EVENTS.get(reason, [(reason, is_failure)]):
                self._events.record(entry, PodEvent(shown, message, is_warning))
