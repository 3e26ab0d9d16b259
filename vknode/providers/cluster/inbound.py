"""What a remote pod says about its run. No I/O."""

from dataclasses import replace
from datetime import datetime, timedelta
from enum import Enum, auto

from vknode import Ended, Running, Waiting
from vknode.contract.published import ended_from, time_from
from vknode.contract.state import Present
from vknode.kube.objects import Object, conditions_of, full_name_of, is_terminal, phase_of
from vknode.providers.cluster import added

_DELETED = "deleted in the remote cluster"
_OVERDUE = timedelta(seconds=30)


class DeletedBy(Enum):
    """Who deleted a pod while it still ran."""

    US = auto()
    OTHERS = auto()


def state_of(
    pod: Object, now: datetime, *, deleted_by: DeletedBy | None, with_addresses: bool
) -> Present:
    addresses = (
        [address["ip"] for address in pod["status"].get("podIPs", ())] if with_addresses else []
    )
    return replace(
        _pod_state(pod, now, deleted_by),
        handle=full_name_of(pod),
        containers=_containers(pod, deleted_by),
        addresses=addresses,
    )


def is_being_interrupted(pod: Object) -> bool:
    """Whether it was deleted before its own containers had ended."""
    return "deletionTimestamp" in pod["metadata"] and not (is_terminal(pod) or _finished_at(pod))


def _pod_state(pod: Object, now: datetime, deleted_by: DeletedBy | None) -> Present:
    status, conditions = pod["status"], conditions_of(pod)
    eviction = {} if deleted_by is DeletedBy.US else _eviction(pod, deleted_by)
    if is_terminal(pod) or _is_abandoned(pod, now, evicted=bool(eviction)):
        message = status.get("message") or eviction.get("message") or "; ".join(added.problems(pod))
        message = message or ("" if is_terminal(pod) else _DELETED)
        return Ended(reason=status.get("reason", ""), message=message, preempted=bool(eviction))
    if (placement := conditions.get("PodScheduled", {})).get("status") == "False":
        message = f"in the remote cluster: {placement.get('message', '')}"
        return Waiting(reason=placement.get("reason") or "Unschedulable", message=message)
    return Running() if phase_of(pod) == "Running" else Waiting()


def _eviction(pod: Object, deleted_by: DeletedBy | None) -> Object:
    """Its DisruptionTarget condition, unless that came after its end, as in a drain."""
    condition = conditions_of(pod).get("DisruptionTarget", {})
    if condition.get("status") != "True":
        return {}
    if deleted_by or condition.get("reason") == "TerminationByKubelet":  # which is set last
        return condition
    finished, evicted = _finished_at(pod), time_from(condition.get("lastTransitionTime"))
    return {} if finished and evicted and finished < evicted else condition


def _is_abandoned(pod: Object, now: datetime, *, evicted: bool) -> bool:
    """Whether it is deleted, and no kubelet is going to report its end."""
    if not (deadline := time_from(pod["metadata"].get("deletionTimestamp"))):
        return False
    if not pod["spec"].get("nodeName"):
        return True
    forced = pod["metadata"].get("deletionGracePeriodSeconds") == 0
    return (evicted or forced) and now > deadline + _OVERDUE


def _finished_at(pod: Object) -> datetime | None:
    """When the last of its own main containers ended, if all have."""
    statuses = _own_statuses(pod, "containerStatuses")
    ends = [status["state"].get("terminated", {}).get("finishedAt") for status in statuses]
    return max(map(datetime.fromisoformat, ends)) if ends and all(ends) else None


def _own_statuses(pod: Object, field: str) -> list[Object]:
    statuses = pod["status"].get(field, ())
    return [status for status in statuses if not added.is_added(pod, status["name"])]


def _containers(pod: Object, deleted_by: DeletedBy | None) -> dict[str, Present]:
    handle, holdup = full_name_of(pod), added.holdup(pod)
    inits, mains = (
        {status["name"]: _container(status, handle, holdup) for status in _own_statuses(pod, field)}
        for field in ("initContainerStatuses", "containerStatuses")
    )
    if deleted_by is DeletedBy.OTHERS:
        mains = {name: _interrupted(state) for name, state in mains.items()}
    if _is_unready_for_another_cause(pod):
        return {name: _unready(state) for name, state in (inits | mains).items()}
    return inits | mains


def _is_unready_for_another_cause(pod: Object) -> bool:
    """Than its own containers: a silent node, or an added container or readiness gate."""
    conditions = conditions_of(pod)
    ready, containers_ready = (
        conditions.get(kind, {}).get("status") for kind in ("Ready", "ContainersReady")
    )
    return ready == "False" and (containers_ready == "True" or added.any_unready(pod))


def _interrupted(state: Present) -> Present:
    """A container that exits 0 because others deleted its pod has not succeeded."""
    if isinstance(state, Ended) and state.exit_code == 0:
        return replace(state, exit_code=None, reason="", message=_DELETED)
    return state


def _unready(state: Present) -> Present:
    return replace(state, ready=False) if isinstance(state, Running) else state


def _container(status: Object, handle: str, holdup: str) -> Present:
    current, last = status["state"], status.get("lastState", {}).get("terminated")
    state: Present
    if "terminated" in current:
        state = ended_from(current["terminated"])
    elif "running" in current:
        began = time_from(current["running"].get("startedAt"))
        state = Running(
            started_at=began, started=status.get("started", True), ready=status["ready"]
        )
    else:
        why = current.get("waiting", {})
        state = Waiting(
            reason=why.get("reason") or Waiting().reason, message=why.get("message") or holdup
        )
    previous = replace(ended_from(last), handle=handle) if last else None
    return replace(
        state,
        handle=handle,
        image_id=status.get("imageID", ""),
        restarts=status["restartCount"],
        previous=previous,
    )
