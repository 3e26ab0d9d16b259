"""Container statuses, from a provider's facts and from what is already published. No I/O."""

from dataclasses import dataclass
from datetime import datetime

from vknode.contract.restarts import is_sidecar
from vknode.contract.state import Ended, Present, Running, Waiting
from vknode.kube.objects import Object, container_statuses_of
from vknode.values import timestamp

_INITIALIZING = Waiting(reason="PodInitializing")
_UNKNOWN = Ended(message="the container's end was not seen")
_MESSAGE_LIMIT = 4096


@dataclass(frozen=True)
class StatusContext:
    provider: str
    now: str
    restarts: int
    """Of the whole pod, by vknode."""


def container_statuses(
    pod: Object, state: Present, view: StatusContext
) -> tuple[list[Object], list[Object]]:
    """Of the init containers, and of the others."""
    held = container_statuses_of(pod)

    def status(spec: Object, facts: Present, blocked: bool) -> Object:
        before = held.get(spec["name"], {})
        if blocked and isinstance(facts, Waiting) and facts.reason == Waiting().reason:
            facts = _INITIALIZING
        elif isinstance(state, Ended) and not isinstance(facts, Ended):
            facts = _UNKNOWN
        return _status(spec, facts, before, view)

    inits: list[Object] = []
    blocked = False
    for spec in pod["spec"].get("initContainers", ()):
        facts = state.containers.get(spec["name"]) or _assumed(spec, state, held)
        inits.append(each := status(spec, facts, blocked))
        if not is_sidecar(spec):
            each["ready"] = exit_code(each) == 0
        blocked = blocked or not (each["started"] if is_sidecar(spec) else each["ready"])
    return inits, [
        status(spec, state.containers.get(spec["name"], state), blocked)
        for spec in pod["spec"]["containers"]
    ]


def exit_code(status: Object) -> int | None:
    terminated = status["state"].get("terminated")
    return int(terminated["exitCode"]) if terminated else None


def _assumed(init: Object, state: Present, held: Object) -> Present:
    """An init container that the provider does not mention is done if the pod got past it."""
    was_done = init["name"] in held and exit_code(held[init["name"]]) == 0
    if not is_sidecar(init) and (was_done or isinstance(state, Running)):
        return Ended(exit_code=0)
    return state


def _status(spec: Object, facts: Present, held: Object, view: StatusContext) -> Object:
    restarts = max(view.restarts + facts.restarts, held.get("restartCount", 0))
    before, last = held.get("state", {}), held.get("lastState", {})
    if restarts != held.get("restartCount", 0):
        before, last = {}, before if "terminated" in before else last
    if facts.previous:
        earlier = before if isinstance(facts, Waiting) and "waiting" not in before else last
        last = _terminated(facts.previous, earlier, view)

    if isinstance(facts, Waiting):
        state = {"waiting": _present(reason=facts.reason, message=_message(facts))}
    elif isinstance(facts, Running):
        since = _time(facts.started_at) or before.get("running", {}).get("startedAt")
        state = {"running": {"startedAt": since or view.now}}
    elif facts.exit_code is None and "waiting" in before and last:
        state = last  # stopped during a back-off
    else:
        state = _terminated(facts, before, view)

    started = isinstance(facts, Running) and facts.started
    return {
        "name": spec["name"],
        "image": held["image"] if "running" in before and "running" in state else spec["image"],
        "imageID": "",
        "state": state,
        "lastState": last,
        "started": started,
        "ready": started and isinstance(facts, Running) and facts.ready,
        "restartCount": restarts,
        **_present(containerID=_identity(facts, view) or held.get("containerID")),
    }


def _terminated(facts: Ended, before: Object, view: StatusContext) -> Object:
    if facts.exit_code is None and "terminated" in before:
        return before
    earlier = before.get("terminated") or before.get("running") or {}
    default = {None: "ContainerStatusUnknown", 0: "Completed"}.get(facts.exit_code, "Error")
    return {
        "terminated": {
            "exitCode": 137 if facts.exit_code is None else facts.exit_code,
            "reason": facts.reason or default,
            "startedAt": _time(facts.started_at) or earlier.get("startedAt"),
            "finishedAt": _time(facts.finished_at) or earlier.get("finishedAt") or view.now,
            **_present(message=_message(facts), containerID=_identity(facts, view)),
        }
    }


def _message(facts: Waiting | Ended) -> str:
    return str(facts.message or "")[:_MESSAGE_LIMIT]


def _identity(facts: Present, view: StatusContext) -> str:
    return facts.handle and f"{view.provider}://{facts.handle}"


def _time(moment: datetime | None) -> str | None:
    return timestamp(moment) if moment else None


def _present(**fields: object) -> Object:
    """The server leaves out what is empty, and statuses are compared with the server's."""
    return {name: value for name, value in fields.items() if value}
