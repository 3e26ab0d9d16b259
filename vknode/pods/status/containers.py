"""Container statuses, from a provider's facts and from what is already published. No I/O."""

from dataclasses import dataclass, replace
from datetime import datetime

from vknode.contract.answers import as_text
from vknode.contract.edits import ephemeral_containers_of
from vknode.contract.pod import containers_of
from vknode.contract.restarts import is_sidecar, wants_restart
from vknode.contract.state import EVENT_ONLY, Ended, Present, Running, Waiting
from vknode.kube.objects import Object, container_statuses_of, phase_of
from vknode.values import timestamp

_INITIALIZING = Waiting(reason="PodInitializing")
_UNKNOWN = Ended(message="the container's end was not seen")
_OF_THE_POD = "the exit code is that of the whole pod"


@dataclass(frozen=True)
class StatusContext:
    provider: str
    now: str
    restarts: int
    """Of the whole pod, by vknode."""
    runs_ephemeral: bool = False


def container_statuses(
    pod: Object, report: Present, context: StatusContext
) -> tuple[list[Object], list[Object]]:
    """Of the init containers, and of the others.

    A container that the report does not mention shares the state of the whole run. An init
    container cannot once the pod is past it, and is then left out: nobody said how it ended.
    """
    published, past_init = container_statuses_of(pod), _is_past_init(pod, report)
    whole = _attributed(report) if len(containers_of(pod)) > 1 else report
    has_inits = bool(pod["spec"].get("initContainers"))
    inits: list[Object] = []
    mains: list[Object] = []
    blocked = False  # whether an earlier init container has yet to let this one begin
    for spec in containers_of(pod):
        is_init = all(spec is not main for main in pod["spec"]["containers"])
        runs_once = is_init and not is_sidecar(spec)
        current, facts = published.get(spec["name"], {}), report.containers.get(spec["name"])
        if not facts and runs_once and exit_code(current) == 0:
            inits.append(current)
            continue
        if not facts and runs_once and past_init:
            continue
        never_began = not past_init and (blocked or _awaits_init(facts, current, pod))
        shown = _shown(facts, whole, current, blocked=blocked, never_began=never_began)
        if isinstance(shown, Waiting) and shown.reason == Waiting().reason and has_inits:
            shown = replace(shown, reason=_INITIALIZING.reason)
        status = _status(spec, shown, current, context)
        if exit_code(status) is None and _is_final(spec, current, pod):
            status = current
        if runs_once:
            status = status | {"ready": exit_code(status) == 0}
        (inits if is_init else mains).append(status)
        blocked |= is_init and not status.get("ready" if runs_once else "started")
    return inits, mains


def ephemeral_statuses(pod: Object, report: Present, context: StatusContext) -> list[Object]:
    """They never restart, and never share the state of the whole run."""
    statuses, message = [], f"provider {context.provider} does not support ephemeral containers"
    unreported = (
        Waiting() if context.runs_ephemeral else Waiting(reason="Unsupported", message=message)
    )
    for spec in ephemeral_containers_of(pod):
        current = container_statuses_of(pod).get(spec["name"], {})
        facts = report.containers.get(spec["name"])
        if exit_code(current) is None:
            facts = facts or (_UNKNOWN if "running" in current.get("state", {}) else unreported)
            current = _status(spec, facts, current, replace(context, restarts=0))
            current = _without(current, "started", "resources") | {"ready": False}
        statuses.append(current)
    return statuses


def exit_code(status: Object) -> int | None:
    terminated = status.get("state", {}).get("terminated")
    return int(terminated["exitCode"]) if terminated else None


def _is_past_init(pod: Object, report: Present) -> bool:
    mains = [report.containers.get(spec["name"], report) for spec in pod["spec"]["containers"]]
    return phase_of(pod) == "Running" or any(
        isinstance(facts, Running)
        or (isinstance(facts, Ended) and (facts is not report or facts.exit_code == 0))
        for facts in mains
    )


def _awaits_init(facts: Present | None, current: Object, pod: Object) -> bool:
    """A kubelet leaves such a container waiting when the pod fails, but not when it is deleted."""
    reason = current.get("state", {}).get("waiting", {}).get("reason")
    is_deleted = "deletionTimestamp" in pod["metadata"]
    return isinstance(facts, Waiting) and reason == _INITIALIZING.reason and not is_deleted


def _is_final(spec: Object, status: Object, pod: Object) -> bool:
    """The API forbids a container that may not restart to leave the state `terminated`."""
    code, policy = exit_code(status), pod["spec"].get("restartPolicy", "Always")
    return code is not None and not wants_restart(spec, policy, code)


def _attributed(whole: Present) -> Present:
    """The state of the whole run, saying that its exit code is not any one container's."""
    if whole.previous and isinstance(previous := _attributed(whole.previous), Ended):
        whole = replace(whole, previous=previous)
    if isinstance(whole, Ended) and whole.exit_code is not None:
        return replace(whole, message="; ".join(filter(None, [_OF_THE_POD, whole.message])))
    return whole


def _shown(
    facts: Present | None, whole: Present, current: Object, *, blocked: bool, never_began: bool
) -> Present:
    if not facts and isinstance(whole, Ended):
        if never_began:
            return _INITIALIZING
        if whole.exit_code and exit_code(current) is not None:
            return _UNKNOWN  # keeps the end that was reported for this very container
    facts = facts or whole
    if isinstance(facts, Waiting) and facts.reason in EVENT_ONLY:
        facts = replace(facts, reason=Waiting().reason, message="")
    if isinstance(whole, Ended) and not (isinstance(facts, Ended) or never_began):
        return _UNKNOWN
    if blocked and isinstance(facts, Waiting) and facts.reason == Waiting().reason:
        return _INITIALIZING
    return facts


def _status(spec: Object, facts: Present, current: Object, context: StatusContext) -> Object:
    restarts = max(context.restarts + facts.restarts, current.get("restartCount", 0))
    before, last = current.get("state", {}), current.get("lastState", {})
    if restarts != current.get("restartCount", 0):
        before, last = {}, before if "terminated" in before else last
    if facts.previous:
        earlier = before if isinstance(facts, Waiting) and "waiting" not in before else last
        last = _terminated(facts.previous, earlier, context)

    if isinstance(facts, Waiting):
        state = {"waiting": _present(reason=facts.reason, message=as_text(facts.message))}
    elif isinstance(facts, Running):
        since = _time(facts.started_at) or before.get("running", {}).get("startedAt")
        state = {"running": {"startedAt": since or context.now}}
    elif facts.exit_code is None and "waiting" in before and last:
        state = last  # stopped during a back-off
    else:
        state = _terminated(facts, before, context)

    started = isinstance(facts, Running) and facts.started
    return {
        "name": spec["name"],
        "image": current["image"] if "running" in before and "running" in state else spec["image"],
        "imageID": facts.image_id or current.get("imageID", ""),
        "state": state,
        "lastState": last,
        "started": started,
        "ready": started and isinstance(facts, Running) and facts.ready,
        "restartCount": restarts,
        **_resources(spec, current, has_begun=not isinstance(facts, Waiting)),
        **_present(containerID=_identity(facts, context) or current.get("containerID")),
    }


def _resources(spec: Object, current: Object, *, has_begun: bool) -> Object:
    """Those that it first ran with. Without them, the API server would refuse any resize."""
    if not has_begun and "resources" not in current:
        return {}
    resources = (current if "resources" in current else spec).get("resources", {})
    return {"resources": resources, **_present(allocatedResources=resources.get("requests"))}


def _without(status: Object, *fields: str) -> Object:
    return {name: value for name, value in status.items() if name not in fields}


def _terminated(facts: Ended, before: Object, context: StatusContext) -> Object:
    if facts.exit_code is None and "terminated" in before:
        return before
    earlier = before.get("terminated") or before.get("running") or {}
    default = {None: "ContainerStatusUnknown", 0: "Completed"}.get(facts.exit_code, "Error")
    return {
        "terminated": {
            "exitCode": 137 if facts.exit_code is None else facts.exit_code,
            "reason": facts.reason or facts.failure or default,
            "startedAt": _time(facts.started_at) or earlier.get("startedAt"),
            "finishedAt": _time(facts.finished_at) or earlier.get("finishedAt") or context.now,
            **_present(message=as_text(facts.message), containerID=_identity(facts, context)),
        }
    }


def _identity(facts: Present, context: StatusContext) -> str:
    return facts.handle and f"{context.provider}://{facts.handle}"


def _time(moment: datetime | None) -> str | None:
    return timestamp(moment) if moment else None


def _present(**fields: object) -> Object:
    """The server leaves out what is empty, and statuses are compared with the server's."""
    return {name: value for name, value in fields.items() if value}
