"""What a remote pod says about its run. No I/O.

Each `manifest` here is that of a remote pod. Its containers' states are passed on as they are,
except those that the remote has added (`added.py`). The hard part is a pod that was deleted or
evicted there: its containers may exit with 0 although their work was cut short, and if its node is
lost, no end is ever reported.
"""

from dataclasses import replace
from datetime import datetime, timedelta
from enum import Enum, auto

from vknode import Ended, Running, Waiting
from vknode.backend.published import ended_from, time_from
from vknode.contract.state import Present
from vknode.kube.objects import Object, conditions_of, full_name_of, is_terminal, phase_of
from vknode.providers.cluster import added

_DELETED = "deleted in the remote cluster"
_OVERDUE = timedelta(seconds=30)
"""A kubelet that is alive reports a pod's end within this time after its grace period."""


class DeletedBy(Enum):
    """This says who deleted a remote pod while it still ran."""

    US = auto()
    OTHERS = auto()


def state_of(
    manifest: Object, now: datetime, *, deleted_by: DeletedBy | None, with_addresses: bool
) -> Present:
    """Return the state of a remote pod's run, with that of each of its own containers."""
    addresses = []
    if with_addresses:
        addresses = [address["ip"] for address in manifest["status"].get("podIPs", ())]
    return replace(
        _pod_state(manifest, now, deleted_by),
        handle=full_name_of(manifest),
        containers=_container_states(manifest, deleted_by),
        addresses=addresses,
    )


def is_being_interrupted(manifest: Object) -> bool:
    """Say whether a pod is deleted although its own containers have not ended."""
    if "deletionTimestamp" not in manifest["metadata"]:
        return False
    return not is_terminal(manifest) and not _finished_at(manifest)


def _pod_state(manifest: Object, now: datetime, deleted_by: DeletedBy | None) -> Present:
    eviction = _eviction(manifest, deleted_by)
    if is_terminal(manifest) or _is_abandoned(manifest, now, evicted=bool(eviction)):
        return Ended(
            reason=manifest["status"].get("reason", ""),
            message=_why_it_ended(manifest, eviction),
            preempted=bool(eviction),
        )
    scheduled = conditions_of(manifest).get("PodScheduled", {})
    if scheduled.get("status") == "False":
        message = f"in the remote cluster: {scheduled.get('message', '')}"
        return Waiting(reason=scheduled.get("reason") or "Unschedulable", message=message)
    return Running() if phase_of(manifest) == "Running" else Waiting()


def _why_it_ended(manifest: Object, eviction: Object) -> str:
    message = manifest["status"].get("message") or eviction.get("message")
    if message:
        return str(message)
    problems = added.problems(manifest)
    if problems:
        return "; ".join(problems)
    return "" if is_terminal(manifest) else _DELETED


def _eviction(manifest: Object, deleted_by: DeletedBy | None) -> Object:
    """Return the DisruptionTarget condition if an eviction has cut the pod short, or else `{}`.

    A drain also sets that condition on pods that have already ended, and those do not count.
    """
    if deleted_by is DeletedBy.US:
        return {}
    condition = conditions_of(manifest).get("DisruptionTarget", {})
    if condition.get("status") != "True":
        return {}
    if deleted_by is DeletedBy.OTHERS:  # it was seen to run after its deletion
        return condition
    if condition.get("reason") == "TerminationByKubelet":  # which is set after the containers end
        return condition
    finished_at = _finished_at(manifest)
    evicted_at = time_from(condition.get("lastTransitionTime"))
    if finished_at and evicted_at and finished_at < evicted_at:
        return {}
    return condition


def _is_abandoned(manifest: Object, now: datetime, *, evicted: bool) -> bool:
    """Say whether a pod is deleted, and no kubelet is going to report its end."""
    deadline = time_from(manifest["metadata"].get("deletionTimestamp"))
    if not deadline:
        return False
    if not manifest["spec"].get("nodeName"):
        return True
    forced = manifest["metadata"].get("deletionGracePeriodSeconds") == 0
    return (evicted or forced) and now > deadline + _OVERDUE


def _finished_at(manifest: Object) -> datetime | None:
    """Return when the last of a pod's own main containers ended, or None unless all have."""
    ends = []
    for status in _own_statuses(manifest, "containerStatuses"):
        terminated = status["state"].get("terminated", {})
        finished_at = time_from(terminated.get("finishedAt"))
        if not finished_at:
            return None
        ends.append(finished_at)
    return max(ends, default=None)


def _own_statuses(manifest: Object, field: str) -> list[Object]:
    """Return one of a pod's lists of container statuses, without those of added containers."""
    statuses = manifest["status"].get(field, ())
    return [status for status in statuses if not added.is_added(manifest, status["name"])]


def _container_states(manifest: Object, deleted_by: DeletedBy | None) -> dict[str, Present]:
    handle = full_name_of(manifest)
    holdup = added.holdup(manifest)
    states = {}
    for status in _own_statuses(manifest, "initContainerStatuses"):
        states[status["name"]] = _container_state(status, handle, holdup)
    for status in _own_statuses(manifest, "containerStatuses"):
        state = _container_state(status, handle, holdup)
        if deleted_by is DeletedBy.OTHERS:
            state = _interrupted(state)
        states[status["name"]] = state
    if _is_unready_for_another_cause(manifest):
        return {name: _unready(state) for name, state in states.items()}
    return states


def _is_unready_for_another_cause(manifest: Object) -> bool:
    """Say whether a pod is unready because of its node, an added container or a readiness gate."""
    conditions = conditions_of(manifest)
    ready = conditions.get("Ready", {})
    if ready.get("status") != "False":
        return False
    containers_ready = conditions.get("ContainersReady", {})
    return containers_ready.get("status") == "True" or added.any_unready(manifest)


def _interrupted(state: Present) -> Present:
    """Take the success from a container that has exited with 0 because others deleted its pod."""
    if isinstance(state, Ended) and state.exit_code == 0:
        return replace(state, exit_code=None, reason="", message=_DELETED)
    return state


def _unready(state: Present) -> Present:
    return replace(state, ready=False) if isinstance(state, Running) else state


def _container_state(status: Object, handle: str, holdup: str) -> Present:
    """Read a container's status. `holdup` is its message if it waits and gives none itself."""
    previous = None
    last_end = status.get("lastState", {}).get("terminated")
    if last_end:
        previous = replace(ended_from(last_end), handle=handle)
    return replace(
        _present_state(status, holdup),
        handle=handle,
        image_id=status.get("imageID", ""),
        restarts=status["restartCount"],
        previous=previous,
    )


def _present_state(status: Object, holdup: str) -> Present:
    state = status["state"]
    if "terminated" in state:
        return ended_from(state["terminated"])
    if "running" in state:
        began = time_from(state["running"].get("startedAt"))
        return Running(started_at=began, started=status.get("started", True), ready=status["ready"])
    waiting = state.get("waiting", {})
    reason = waiting.get("reason") or Waiting().reason
    return Waiting(reason=reason, message=waiting.get("message") or holdup)
