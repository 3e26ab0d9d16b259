"""What a remote pod says about its run. No I/O."""

from dataclasses import replace
from datetime import datetime, timedelta
from enum import Enum, auto

from vknode.contract.published import ended_from
from vknode.contract.state import Ended, Present, Running, Waiting
from vknode.kube.objects import (
    Object,
    conditions_of,
    container_statuses_of,
    full_name_of,
    is_terminal,
    phase_of,
)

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


def _pod_state(pod: Object, now: datetime, deleted_by: DeletedBy | None) -> Present:
    status, conditions = pod["status"], conditions_of(pod)
    disruption = conditions.get("DisruptionTarget", {})
    evicted = disruption.get("status") == "True" and deleted_by is not DeletedBy.US
    deadline = pod["metadata"].get("deletionTimestamp")
    overdue = deadline and now > datetime.fromisoformat(deadline) + _OVERDUE
    if is_terminal(pod) or (evicted and overdue):  # on a dead node, it is never seen to end
        message = status.get("message") or disruption.get("message", "")
        return Ended(reason=status.get("reason", ""), message=message, preempted=evicted)
    if (placement := conditions.get("PodScheduled", {})).get("status") == "False":
        message = f"in the remote cluster: {placement.get('message', '')}"
        return Waiting(reason=placement.get("reason") or "Unschedulable", message=message)
    return Running() if phase_of(pod) == "Running" else Waiting()


def _containers(pod: Object, deleted_by: DeletedBy | None) -> dict[str, Present]:
    handle, conditions = full_name_of(pod), conditions_of(pod)
    states = {
        name: _container(status, handle) for name, status in container_statuses_of(pod).items()
    }
    if deleted_by is DeletedBy.OTHERS:
        mains = (status["name"] for status in pod["status"].get("containerStatuses", ()))
        states |= {name: _interrupted(states[name]) for name in mains}
    readiness = [conditions.get(kind, {}).get("status") for kind in ("Ready", "ContainersReady")]
    if readiness == ["False", "True"]:  # its node has gone silent
        return {name: _unready(state) for name, state in states.items()}
    return states


def _interrupted(state: Present) -> Present:
    """A container that exits 0 because others deleted its pod has not succeeded."""
    if isinstance(state, Ended) and state.exit_code == 0:
        return replace(state, exit_code=None, reason="", message="deleted in the remote cluster")
    return state


def _unready(state: Present) -> Present:
    return replace(state, ready=False) if isinstance(state, Running) else state


def _container(status: Object, handle: str) -> Present:
    current, last = status["state"], status.get("lastState", {}).get("terminated")
    state: Present
    if "terminated" in current:
        state = ended_from(current["terminated"])
    elif "running" in current:
        began = datetime.fromisoformat(current["running"]["startedAt"])
        state = Running(
            started_at=began, started=status.get("started", True), ready=status["ready"]
        )
    else:
        why = current.get("waiting", {})
        state = Waiting(
            reason=why.get("reason") or Waiting().reason, message=why.get("message", "")
        )
    previous = replace(ended_from(last), handle=handle) if last else None
    return replace(state, handle=handle, restarts=status["restartCount"], previous=previous)
