"""This module derives the statuses of a pod's containers. It does no I/O.

It has two sources. The provider's `report` gives the state of the whole run, and may give `facts`
about single containers. The manifest has each container's `current` status, which is vknode's only
memory: start times, restart counts and earlier ends are carried over from there, so they outlast a
restart of the agent.

Each container goes through two steps. `_shown` chooses the facts to show, since a report may be
silent about a container, or may still call it running when the run is over. `_status` then writes
those facts in the API's form. `pod.py` derives the phase and the conditions from the result.
"""

from dataclasses import dataclass, replace
from datetime import datetime

from vknode.backend.rules.restarts import may_restart_all, wants_restart
from vknode.contract.state import EVENT_ONLY, Ended, Present, Running, Waiting
from vknode.kube.objects import Object, container_statuses_of, phase_of
from vknode.pods.status.resize import ResizeDecision
from vknode.podspec.containers import (
    all_containers_of,
    containers_of,
    ephemeral_containers_of,
    is_sidecar,
)
from vknode.podspec.values import as_text, timestamp

_CREATING = Waiting()
_INITIALIZING = Waiting(reason="PodInitializing")
_UNKNOWN_END = Ended(message="the container's end was not seen")
_UNKNOWN_EXIT_CODE = 137  # what a kubelet shows for a container that it has lost
_CODE_OF_THE_POD = "the exit code is that of the whole pod"
_MESSAGE_BYTES_PER_POD = 12 * 1024  # a kubelet's limit for all termination messages together


@dataclass(frozen=True)
class StatusContext:
    """A status depends on these facts, which are in neither the manifest nor the report."""

    provider: str
    now: str
    restarts: int
    """This is how often vknode has restarted the whole pod."""
    runs_ephemeral: bool = False
    """This says whether the provider can run ephemeral containers."""
    resizes: bool = False
    """This says whether the provider can resize the pod."""
    allocation: ResizeDecision | None = None


def container_statuses(
    manifest: Object, report: Present, context: StatusContext
) -> tuple[list[Object], list[Object]]:
    """Return the statuses of the init containers, and those of the main containers.

    A container that the report does not mention shares the state of the whole run. An init
    container cannot once the pod is past it, and is then left out: nobody said how it ended.
    """
    walk = _StartOrderWalk(manifest, report, context)
    inits = []
    for spec in manifest["spec"].get("initContainers", ()):
        status = walk.sidecar(spec) if is_sidecar(spec) else walk.init_container(spec)
        if status is not None:
            inits.append(status)
    mains = [walk.container(spec) for spec in manifest["spec"]["containers"]]
    limit = _message_limit(manifest)
    return _with_short_messages(inits, limit), _with_short_messages(mains, limit)


def ephemeral_statuses(manifest: Object, report: Present, context: StatusContext) -> list[Object]:
    """Return the statuses of the ephemeral containers.

    Such a container never restarts, and never shares the state of the whole run.
    """
    specs = ephemeral_containers_of(manifest)
    if not specs:
        return []
    published = container_statuses_of(manifest)
    context = replace(context, restarts=0)
    statuses = []
    for spec in specs:
        current = published.get(spec["name"], {})
        facts = report.containers.get(spec["name"])
        statuses.append(_ephemeral_status(spec, facts, current, context))
    return _with_short_messages(statuses, _message_limit(manifest))


def exit_code(status: Object) -> int | None:
    """Return the exit code in a container's status, or None if it is not terminated."""
    terminated = status.get("state", {}).get("terminated")
    return int(terminated["exitCode"]) if terminated else None


class _StartOrderWalk:
    """This gives the status of each container of one pod. Ask in the order in which they start.

    The order matters because an init container that is not through holds up all that follow it.
    """

    def __init__(self, manifest: Object, report: Present, context: StatusContext) -> None:
        self._manifest = manifest
        self._report = report
        self._context = context
        self._published = container_statuses_of(manifest)
        self._has_inits = bool(manifest["spec"].get("initContainers"))
        self._past_init = _is_past_init(manifest, report)
        self._whole = report
        if len(containers_of(manifest)) > 1:
            self._whole = _attributed_to_pod(report)
        self._blocked = False  # whether an earlier init container has yet to let the next begin

    def init_container(self, spec: Object) -> Object | None:
        """Return the status of an init container that runs to its end, or None to leave it out."""
        if not self._report.containers.get(spec["name"]):
            current = self._published.get(spec["name"], {})
            if exit_code(current) == 0:
                return current
            if self._past_init:
                return None
        status = self.container(spec)
        completed = exit_code(status) == 0
        if not completed:
            self._blocked = True
        return status | {"ready": completed}

    def sidecar(self, spec: Object) -> Object:
        """Return the status of a sidecar. Those that follow it wait only until it has started."""
        status = self.container(spec)
        if not status.get("started"):
            self._blocked = True
        return status

    def container(self, spec: Object) -> Object:
        """Return the status of a container by the rules that hold for every kind."""
        current = self._published.get(spec["name"], {})
        facts = self._report.containers.get(spec["name"])
        shown = self._shown(facts, current)
        status = _status(spec, shown, current, self._context)
        if exit_code(status) is None and _is_final(spec, current, self._manifest):
            return current
        return status

    def _shown(self, facts: Present | None, current: Object) -> Present:
        """Choose the facts to show for a container. `facts` is what was reported of it alone."""
        if isinstance(self._whole, Ended):
            shown = self._shown_after_end(facts, current, self._whole)
        else:
            shown = facts or self._whole
        if isinstance(shown, Waiting):
            return self._with_kubelet_reason(shown)
        return shown

    def _shown_after_end(self, facts: Present | None, current: Object, whole: Ended) -> Present:
        """Choose the facts once the whole run is over, when whatever began must have ended."""
        if isinstance(facts, Ended):
            return facts
        if self._never_began(facts, current):
            return facts or _INITIALIZING
        if facts:
            return _UNKNOWN_END
        if whole.exit_code and exit_code(current) is not None:
            return _UNKNOWN_END  # keeps the end that was reported for this very container
        return whole

    def _never_began(self, facts: Present | None, current: Object) -> bool:
        if self._past_init:
            return False
        return self._blocked or _awaits_init(facts, current, self._manifest)

    def _with_kubelet_reason(self, waiting: Waiting) -> Waiting:
        """Give a waiting container the reason that a kubelet would show in its place."""
        if waiting.reason in EVENT_ONLY:
            waiting = replace(waiting, reason=_CREATING.reason, message="")
        if waiting.reason != _CREATING.reason:
            return waiting
        if self._blocked and not may_restart_all(self._manifest):  # which keeps its last end
            return _INITIALIZING
        if self._has_inits:
            return replace(waiting, reason=_INITIALIZING.reason)
        return waiting


def _is_past_init(manifest: Object, report: Present) -> bool:
    """Say whether a main container is known to have begun, so that initialization is over."""
    if phase_of(manifest) == "Running":
        return True
    for spec in manifest["spec"]["containers"]:
        facts = report.containers.get(spec["name"], report)
        if isinstance(facts, Running):
            return True
        # A failure of the whole run proves nothing, since it may be that of an init container.
        if isinstance(facts, Ended) and (facts is not report or facts.exit_code == 0):
            return True
    return False


def _awaits_init(facts: Present | None, current: Object, manifest: Object) -> bool:
    """Say whether a container still waits for init containers, and is to be shown so at the end.

    A kubelet leaves such a container waiting when the pod fails, but not when it is deleted.
    """
    if not isinstance(facts, Waiting) or "deletionTimestamp" in manifest["metadata"]:
        return False
    waiting = current.get("state", {}).get("waiting", {})
    return bool(waiting.get("reason") == _INITIALIZING.reason)


def _is_final(spec: Object, status: Object, manifest: Object) -> bool:
    """Say whether a container has ended and may not restart. The API forbids it any other state."""
    code = exit_code(status)
    if code is None or may_restart_all(manifest):
        return False
    policy = manifest["spec"].get("restartPolicy", "Always")
    return not wants_restart(spec, policy, code)


def _attributed_to_pod(whole: Present) -> Present:
    """Return the state of a whole run, with a note that its exit codes are no one container's."""
    if whole.previous:
        previous = _attributed_to_pod(whole.previous)
        if isinstance(previous, Ended):
            whole = replace(whole, previous=previous)
    if not isinstance(whole, Ended) or whole.exit_code is None:
        return whole
    if whole.message:
        return replace(whole, message=f"{_CODE_OF_THE_POD}; {whole.message}")
    return replace(whole, message=_CODE_OF_THE_POD)


def _ephemeral_status(
    spec: Object, facts: Present | None, current: Object, context: StatusContext
) -> Object:
    if exit_code(current) is not None:
        return current
    facts = facts or _unreported_ephemeral(current, context)
    status = _status(spec, facts, current, context)
    status.pop("started")
    status.pop("resources", None)
    status["ready"] = False
    return status


def _unreported_ephemeral(current: Object, context: StatusContext) -> Present:
    """Choose the facts to show for an ephemeral container that the report does not mention."""
    if "running" in current.get("state", {}):
        return _UNKNOWN_END
    if context.runs_ephemeral:
        return _CREATING
    message = f"provider {context.provider} does not support ephemeral containers"
    return Waiting(reason="Unsupported", message=message)


def _status(spec: Object, facts: Present, current: Object, context: StatusContext) -> Object:
    """Write a container's facts as a status. What they leave open is taken from `current`."""
    published_restarts = current.get("restartCount", 0)
    restarts = max(context.restarts + facts.restarts, published_restarts)

    # `before` is the published state of this very attempt, and `last` the end of the one before.
    before = current.get("state", {})
    last = current.get("lastState", {})
    if restarts != published_restarts:
        if "terminated" in before:
            last = before
        before = {}
    if facts.previous:
        # If the container has only now gone back to waiting, `before` is the attempt that ended.
        has_just_ended = isinstance(facts, Waiting) and "waiting" not in before
        ended_attempt = before if has_just_ended else last
        last = _terminated(facts.previous, ended_attempt, context)
    state = _state(facts, before, last, context)

    # An edit of the spec does not change the image of a container that is already running.
    keeps_running = "running" in before and "running" in state
    image = current["image"] if keeps_running else spec["image"]
    status = {
        "name": spec["name"],
        "image": image,
        "imageID": facts.image_id or current.get("imageID", ""),
        "state": state,
        "lastState": last,
        "started": isinstance(facts, Running) and facts.started,
        "ready": isinstance(facts, Running) and facts.started and facts.ready,
        "restartCount": restarts,
        **_resources(spec, facts, current),
    }
    container_id = _container_id(facts, context) or current.get("containerID")
    if container_id:
        status["containerID"] = container_id
    return status


def _state(facts: Present, before: Object, last: Object, context: StatusContext) -> Object:
    """Return the field `state`. `before` and `last` are as in `_status`."""
    if isinstance(facts, Waiting):
        return {"waiting": _non_empty(reason=facts.reason, message=as_text(facts.message))}
    if isinstance(facts, Running):
        published = before.get("running", {})
        started_at = _time(facts.started_at) or published.get("startedAt") or context.now
        return {"running": {"startedAt": started_at}}
    if facts.exit_code is None and "waiting" in before and last:
        return last  # it was stopped during a back-off
    return _terminated(facts, before, context)


def _terminated(facts: Ended, published: Object, context: StatusContext) -> Object:
    """Return the state `terminated`. `published` is the state last shown for the same attempt."""
    if facts.exit_code is None and "terminated" in published:
        return published
    known = published.get("terminated") or published.get("running") or {}
    code = _UNKNOWN_EXIT_CODE if facts.exit_code is None else facts.exit_code
    return {
        "terminated": {
            "exitCode": code,
            "reason": facts.reason or facts.failure or _default_reason(facts.exit_code),
            "startedAt": _time(facts.started_at) or known.get("startedAt"),
            "finishedAt": _time(facts.finished_at) or known.get("finishedAt") or context.now,
            **_non_empty(message=as_text(facts.message), containerID=_container_id(facts, context)),
        }
    }


def _default_reason(code: int | None) -> str:
    if code is None:
        return "ContainerStatusUnknown"
    return "Completed" if code == 0 else "Error"


def _resources(spec: Object, facts: Present, current: Object) -> Object:
    """Return the fields that say which resources a container first ran with.

    Without them, the API server would refuse any resize.
    """
    if "resources" in current:
        resources = current["resources"]
    elif isinstance(facts, Waiting):
        return {}
    else:
        resources = spec.get("resources", {})
    return {"resources": resources, **_non_empty(allocatedResources=resources.get("requests"))}


def _message_limit(manifest: Object) -> int:
    """Return each container's equal share of the bytes for termination messages."""
    return _MESSAGE_BYTES_PER_POD // len(all_containers_of(manifest))


def _with_short_messages(statuses: list[Object], limit: int) -> list[Object]:
    """Return copies of the statuses, with each termination message cut to `limit` bytes."""
    shortened = []
    for status in statuses:
        copy = dict(status)
        for key in ("state", "lastState"):
            if key in status:
                copy[key] = _with_short_message(status[key], limit)
        shortened.append(copy)
    return shortened


def _with_short_message(state: Object, limit: int) -> Object:
    terminated = state.get("terminated", {})
    message = terminated.get("message", "").encode()
    if len(message) <= limit:
        return state
    shortened = message[:limit].decode(errors="ignore")  # the cut may fall within a character
    return {"terminated": terminated | {"message": shortened}}


def _container_id(facts: Present, context: StatusContext) -> str:
    return f"{context.provider}://{facts.handle}" if facts.handle else ""


def _time(moment: datetime | None) -> str | None:
    return timestamp(moment) if moment else None


def _non_empty(**fields: object) -> Object:
    """Drop the empty fields, as the server does, since our statuses are compared with its own."""
    return {name: value for name, value in fields.items() if value}
