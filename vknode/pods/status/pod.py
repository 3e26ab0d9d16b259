"""A pod's phase and conditions as a kubelet derives them, and the patch that says so. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vknode.contract.answers import as_text
from vknode.contract.edits import without_resize
from vknode.contract.restarts import is_sidecar
from vknode.contract.state import Ended, Present, Waiting
from vknode.kube.conditions import condition, differs, merged
from vknode.kube.objects import STATUS_LISTS, Object, conditions_of, phase_of
from vknode.pods.status.containers import (
    StatusContext,
    container_statuses,
    ephemeral_statuses,
    exit_code,
)

_RESIZE = "PodResizePending"
_NO_RESIZE = "vknode cannot resize a pod in place: replace the pod, or undo the change"


@dataclass(frozen=True)
class PodFailure:
    """A reason to fail the pod, whatever its containers' exit codes."""

    reason: str
    message: str


@dataclass(frozen=True)
class Rejection(PodFailure):
    """The pod was never admitted, so there is nothing to say about its containers."""


def succeeded(pod: Object, ended: Ended) -> bool:
    ends = (ended.containers.get(spec["name"], ended) for spec in pod["spec"]["containers"])
    return all(isinstance(end, Ended) and end.exit_code == 0 for end in ends)


def failure_of(ended: Ended) -> PodFailure | None:
    if ended.preempted:
        return PodFailure("Preempted", ended.message or "the provider took the pod away")
    if ended.failure:
        return PodFailure(ended.failure, ended.message or "the provider failed the pod")
    return None


def between_attempts(ended: Ended) -> Waiting:
    """What a pod shows when its run has ended and another will follow."""
    ends = {name: end for name, end in ended.containers.items() if isinstance(end, Ended)}
    return Waiting(previous=ended, containers={n: Waiting(previous=e) for n, e in ends.items()})


def pod_status(
    pod: Object,
    state: Present,
    failure: PodFailure | None,
    context: StatusContext,
    hosts: Sequence[str],
) -> Object:
    """Our fields of the status. An Ended state is the pod's end: nothing will restart."""
    started = {"startTime": pod["status"].get("startTime") or context.now}
    why = {"reason": failure.reason, "message": as_text(failure.message)} if failure else {}
    if isinstance(failure, Rejection):
        return {"phase": "Failed", "conditions": [], **started, **why}
    inits, mains = container_statuses(pod, state, context)
    names = {spec["name"] for spec in pod["spec"].get("initContainers", ()) if is_sidecar(spec)}
    sidecars = [init for init in inits if init["name"] in names]
    has_run = [main for main in mains if "waiting" not in main["state"] or main["lastState"]]
    began = phase_of(pod) == "Running" or (has_run and not isinstance(state, Ended))
    incomplete = [
        init["name"]
        for init in inits
        if not (began or exit_code(init) == 0 or (init in sidecars and init["started"]))
    ]

    if isinstance(state, Ended):
        all_zero = all(exit_code(main) == 0 for main in mains)
        won = all_zero and not failure and (state.exit_code is None or succeeded(pod, state))
        phase, incomplete = ("Succeeded", []) if won else ("Failed", incomplete)
    else:
        phase = "Running" if phase_of(pod) == "Running" or has_run == mains else "Pending"

    addresses = state.addresses or (hosts if pod["spec"].get("hostNetwork") else ())
    placed = bool(addresses) or not isinstance(state, Waiting) or phase == "Running"
    unready = [status["name"] for status in (*sidecars, *mains) if not status["ready"]]
    conditions = [
        condition("PodScheduled", True),
        condition("PodReadyToStartContainers", placed and not isinstance(state, Ended)),
        condition("Initialized", True, "PodCompleted")
        if phase == "Succeeded"
        else _unless("Initialized", "ContainersNotInitialized", "incomplete", incomplete),
        *_readiness(pod, phase, unready),
    ]
    if isinstance(state, Ended) and state.preempted:
        conditions.append(condition("DisruptionTarget", True, "Preempted", state.message))
    if not isinstance(state, Ended) and without_resize(pod)["spec"] != pod["spec"]:
        conditions.append(condition(_RESIZE, True, "Infeasible", _NO_RESIZE))
    return {
        "phase": phase,
        "conditions": conditions,
        "containerStatuses": mains,
        "initContainerStatuses": inits or None,
        "ephemeralContainerStatuses": ephemeral_statuses(pod, state, context) or None,
        **started,
        **why,
        **_addresses("host", hosts),
        **_addresses("pod", addresses),
    }


def status_patch(pod: Object, desired: Object, now: str) -> Object | None:
    """The strategic merge for what differs, or None."""
    current, conditions = pod["status"], conditions_of(pod)
    generation = pod["metadata"].get("generation")
    # A server without the feature drops this field, so its absence is no reason to write.
    behind = current.get("observedGeneration", generation) != generation
    patch = {
        key: value
        for key, value in desired.items()
        if key != "conditions" and _comparable(key, value) != _comparable(key, current.get(key))
    }
    for key in patch.keys() & {"podIPs", "hostIPs"}:
        patch[key] = [*patch[key], {"$patch": "replace"}]
    if changed := [
        merged(entry, conditions.get(entry["type"], {}), now) | {"observedGeneration": generation}
        for entry in desired["conditions"]
        if behind or differs(entry, conditions.get(entry["type"], {}))
    ]:
        patch["conditions"] = changed
    kinds = [entry["type"] for entry in desired["conditions"]]
    if _RESIZE in conditions and _RESIZE not in kinds and "containerStatuses" in desired:
        patch["conditions"] = [*changed, {"type": _RESIZE, "$patch": "delete"}]
    return patch | {"observedGeneration": generation} if patch else None


def _comparable(key: str, value: Any) -> Any:
    """An older server drops a container's resources, which is no reason to write again."""
    if key not in STATUS_LISTS or not value:
        return value
    return [status | {"resources": None, "allocatedResources": None} for status in value]


def _readiness(pod: Object, phase: str, unready: list[str]) -> list[Object]:
    reason = {"Succeeded": "PodCompleted", "Failed": "PodFailed"}.get(phase)
    abandoned = "deletionTimestamp" in pod["metadata"] and phase_of(pod) == "Pending"
    if reason and not (abandoned and phase == "Failed"):
        containers = condition("ContainersReady", False, reason)
    else:
        containers = _unless("ContainersReady", "ContainersNotReady", "unready", unready)
    current = conditions_of(pod)
    gates = [gate["conditionType"] for gate in pod["spec"].get("readinessGates", ())]
    closed = [gate for gate in gates if current.get(gate, {}).get("status") != "True"]
    if closed and containers["status"] == "True":
        message = f"readiness gates that are not True: [{' '.join(closed)}]"
        return [containers, condition("Ready", False, "ReadinessGatesNotReady", message)]
    return [containers, containers | {"type": "Ready"}]


def _unless(kind: str, reason: str, adjective: str, names: list[str]) -> Object:
    if not names:
        return condition(kind, True)
    message = f"containers with {adjective} status: [{' '.join(names)}]"
    return condition(kind, False, reason, message)


def _addresses(kind: str, addresses: Sequence[str]) -> Object:
    if not addresses:
        return {}
    return {f"{kind}IP": addresses[0], f"{kind}IPs": [{"ip": ip} for ip in addresses]}
