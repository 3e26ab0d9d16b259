"""This module derives a pod's phase and conditions as a kubelet does. It does no I/O.

`pod_status` gives all the fields of the status that are ours, from the container statuses of
`containers.py`. `status_patch` compares them with what the API server has, and `publisher.py` sends
the difference. A published phase never moves back: a pod that is Running stays so between attempts.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vknode.backend.rules.restarts import may_restart_all
from vknode.contract.state import RESTARTING_ALL, Ended, Present, Suspended, Waiting
from vknode.kube.conditions import condition, differs, merged
from vknode.kube.objects import STATUS_LISTS, Object, conditions_of, phase_of
from vknode.pods.status.containers import (
    StatusContext,
    container_statuses,
    ephemeral_statuses,
    exit_code,
)
from vknode.pods.status.resize import IN_PROGRESS, PENDING, resize_conditions, with_resources
from vknode.podspec.containers import is_sidecar
from vknode.podspec.values import as_text

_DECLINED = (
    "nothing runs: the pod's DaemonSet did not ask for this virtual node, and the pod counts as"
    " Ready only so that the rollout on other nodes can go on"
)


@dataclass(frozen=True)
class PodFailure:
    """This is a reason to fail a pod, whatever the exit codes of its containers."""

    reason: str
    message: str


@dataclass(frozen=True)
class Rejection(PodFailure):
    """The pod was never admitted, so there is nothing to say about its containers."""


PREEMPTING = PodFailure("Preempting", "Preempted in order to admit a critical pod")


def failure_of(ended: Ended) -> PodFailure | None:
    """Return the failure that a provider has reported for a whole run, if it has reported one."""
    if ended.preempted:
        return PodFailure("Preempted", ended.message or "the provider took the pod away")
    if ended.failure:
        return PodFailure(ended.failure, ended.message or "the provider failed the pod")
    return None


def between_attempts(ended: Ended) -> Waiting:
    """Return what a pod shows when its run has ended and another will follow."""
    containers = {
        name: Waiting(previous=facts)
        for name, facts in ended.containers.items()
        if isinstance(facts, Ended)
    }
    return Waiting(previous=ended, containers=containers)


def pod_status(
    manifest: Object,
    report: Present,
    failure: PodFailure | None,
    context: StatusContext,
    hosts: Sequence[str],
) -> Object:
    """Return our fields of a pod's status. An Ended report is the pod's end: nothing restarts."""
    common = {"startTime": manifest["status"].get("startTime") or context.now}
    if failure:
        common["reason"] = failure.reason
        common["message"] = as_text(failure.message)
    if isinstance(failure, Rejection):
        return {"phase": "Failed", "conditions": [], **common}

    inits, mains = container_statuses(manifest, report, context)
    if context.allocation:
        inits = with_resources(inits, report, context.allocation)
        mains = with_resources(mains, report, context.allocation)
    ephemerals = ephemeral_statuses(manifest, report, context)
    phase = _phase(manifest, report, failure, mains)
    addresses = _pod_addresses(manifest, report, hosts)
    sidecars = _sidecar_names(manifest)
    lasting = [status for status in inits if status["name"] in sidecars] + mains

    containers_ready = _containers_ready(manifest, report, phase, lasting)
    conditions = [
        condition("PodScheduled", True),
        _ready_to_start_containers(report, phase, addresses),
        _initialized(manifest, report, phase, inits, mains, sidecars),
        containers_ready,
        _ready(manifest, containers_ready),
        *_disruptions(report, failure),
    ]
    if may_restart_all(manifest):
        conditions.append(_restarting_all(report, phase))
    if not isinstance(report, Ended):
        conditions += resize_conditions(
            manifest, [*inits, *mains], report, context.allocation, is_supported=context.resizes
        )

    return {
        "phase": phase,
        "conditions": conditions,
        "containerStatuses": mains,
        # The server leaves out an empty list, so None is what compares equal to its answer.
        "initContainerStatuses": inits or None,
        "ephemeralContainerStatuses": ephemerals or None,
        **common,
        **_address_fields("host", hosts),
        **_address_fields("pod", addresses),
    }


def _phase(
    manifest: Object, report: Present, failure: PodFailure | None, mains: list[Object]
) -> str:
    if isinstance(report, Ended):
        if not failure and _has_succeeded(manifest, report, mains):
            return "Succeeded"
        return "Failed"
    if phase_of(manifest) == "Running" or all(map(_has_run, mains)):
        return "Running"
    return "Pending"


def _has_succeeded(manifest: Object, ended: Ended, mains: list[Object]) -> bool:
    """Say whether every main container has exited with 0, and the report does not deny that."""
    if any(exit_code(status) != 0 for status in mains):
        return False
    if ended.exit_code is None:
        return True
    # A status may keep a container's earlier 0 although the run has failed since.
    for spec in manifest["spec"]["containers"]:
        facts = ended.containers.get(spec["name"], ended)
        if not isinstance(facts, Ended) or facts.exit_code != 0:
            return False
    return True


def _has_run(status: Object) -> bool:
    """Say whether a container has begun, in this attempt or in an earlier one."""
    return "waiting" not in status["state"] or bool(status["lastState"])


def _pod_addresses(manifest: Object, report: Present, hosts: Sequence[str]) -> Sequence[str]:
    if report.addresses:
        return report.addresses
    return hosts if manifest["spec"].get("hostNetwork") else ()


def _sidecar_names(manifest: Object) -> set[str]:
    init_containers = manifest["spec"].get("initContainers", ())
    return {spec["name"] for spec in init_containers if is_sidecar(spec)}


def _ready_to_start_containers(report: Present, phase: str, addresses: Sequence[str]) -> Object:
    """Return the condition that says whether the pod has a sandbox, as far as a report shows it."""
    if isinstance(report, Waiting):
        has_sandbox = bool(addresses) or phase == "Running"
    else:
        has_sandbox = not isinstance(report, Ended)
    return condition("PodReadyToStartContainers", has_sandbox)


def _initialized(
    manifest: Object,
    report: Present,
    phase: str,
    inits: list[Object],
    mains: list[Object],
    sidecars: set[str],
) -> Object:
    """Return the condition Initialized. It stays True once a main container has begun."""
    if phase == "Succeeded":
        return condition("Initialized", True, "PodCompleted")
    if phase_of(manifest) == "Running":
        return condition("Initialized", True)
    # After the end, a main container may show as terminated although it never began.
    if not isinstance(report, Ended) and any(map(_has_run, mains)):
        return condition("Initialized", True)
    incomplete = [status["name"] for status in inits if not _is_through(status, sidecars)]
    return _true_unless("Initialized", "ContainersNotInitialized", "incomplete", incomplete)


def _is_through(init: Object, sidecars: set[str]) -> bool:
    """Say whether an init container has completed, or has started if it is a sidecar."""
    if exit_code(init) == 0:
        return True
    return init["name"] in sidecars and bool(init["started"])


def _containers_ready(
    manifest: Object, report: Present, phase: str, lasting: list[Object]
) -> Object:
    """Return the condition ContainersReady. `lasting` has the sidecars and the main containers."""
    if phase == "Succeeded":
        return condition("ContainersReady", False, "PodCompleted")
    if phase == "Failed" and not _is_deleted_while_pending(manifest):
        return condition("ContainersReady", False, "PodFailed")
    if isinstance(report, Suspended):
        return condition("ContainersReady", False, "Suspended", report.message)
    unready = [status["name"] for status in lasting if not status["ready"]]
    return _true_unless("ContainersReady", "ContainersNotReady", "unready", unready)


def _is_deleted_while_pending(manifest: Object) -> bool:
    return "deletionTimestamp" in manifest["metadata"] and phase_of(manifest) == "Pending"


def _ready(manifest: Object, containers_ready: Object) -> Object:
    """Return the condition Ready, which repeats ContainersReady unless a readiness gate is shut."""
    gates = manifest["spec"].get("readinessGates")
    if gates and containers_ready["status"] == "True":
        current = conditions_of(manifest)
        kinds = [gate["conditionType"] for gate in gates]
        shut = [kind for kind in kinds if current.get(kind, {}).get("status") != "True"]
        if shut:
            message = f"readiness gates that are not True: [{' '.join(shut)}]"
            return condition("Ready", False, "ReadinessGatesNotReady", message)
    return containers_ready | {"type": "Ready"}


def _disruptions(report: Present, failure: PodFailure | None) -> list[Object]:
    """Return the condition DisruptionTarget for a pod that the provider or vknode has preempted."""
    conditions = []
    if isinstance(report, Ended) and report.preempted:
        conditions.append(condition("DisruptionTarget", True, "Preempted", report.message))
    if failure == PREEMPTING:
        reason = "TerminationByKubelet"
        conditions.append(condition("DisruptionTarget", True, reason, PREEMPTING.message))
    return conditions


def _restarting_all(report: Present, phase: str) -> Object:
    """Return the condition of a pod that has a rule with the action `RestartAllContainers`."""
    kind = "AllContainersRestarting"
    if phase in ("Succeeded", "Failed"):
        return condition(kind, False, "PodCompleted" if phase == "Succeeded" else "PodFailed")
    for facts in report.containers.values():
        if isinstance(facts, Waiting) and facts.reason == RESTARTING_ALL:
            return condition(kind, True, "RestartAllContainersStarted")
    return condition(kind, False)


def _true_unless(kind: str, reason: str, adjective: str, containers: list[str]) -> Object:
    """Return a condition that is True, or False with a kubelet's message naming the containers."""
    if not containers:
        return condition(kind, True)
    message = f"containers with {adjective} status: [{' '.join(containers)}]"
    return condition(kind, False, reason, message)


def _address_fields(prefix: str, addresses: Sequence[str]) -> Object:
    """Return `hostIP` and `hostIPs`, or `podIP` and `podIPs`, if there is an address."""
    if not addresses:
        return {}
    return {f"{prefix}IP": addresses[0], f"{prefix}IPs": [{"ip": ip} for ip in addresses]}


def as_declined(status: Object) -> Object:
    """Change the status of a held pod so that its DaemonSet does not wait for it.

    A rollout looks only at the condition Ready. With no address, the pod is no Service's endpoint.
    """
    changed = {
        "Ready": condition("Ready", True, "Declined", _DECLINED),
        "PodReadyToStartContainers": condition("PodReadyToStartContainers", False),
    }
    conditions = [changed.get(entry["type"], entry) for entry in status["conditions"]]
    return status | {"conditions": conditions, "podIP": None, "podIPs": None}


def status_patch(
    manifest: Object, desired: Object, now: str, *, is_resized: bool = False
) -> Object | None:
    """Return the strategic merge that gives a pod the desired status, or None if it has that."""
    current = manifest["status"]
    patch = {}
    for key, value in desired.items():
        if key != "conditions" and _differs(key, value, current.get(key), is_resized=is_resized):
            patch[key] = value
    for key in ("podIPs", "hostIPs"):
        if patch.get(key):  # the server would merge these lists, and so keep an old address
            patch[key] = [*patch[key], {"$patch": "replace"}]
    conditions = _conditions_patch(manifest, desired, now)
    if conditions:
        patch["conditions"] = conditions
    if not patch:
        return None
    patch["observedGeneration"] = manifest["metadata"].get("generation")
    return patch


def _conditions_patch(manifest: Object, desired: Object, now: str) -> list[Object]:
    """Return the conditions that differ, or all of ours if the spec has changed since."""
    generation = manifest["metadata"].get("generation")
    # A server without the feature drops this field, so its absence is no reason to write.
    is_behind = manifest["status"].get("observedGeneration", generation) != generation
    published = conditions_of(manifest)
    patch = []
    for wanted in desired["conditions"]:
        current = published.get(wanted["type"], {})
        if is_behind or differs(wanted, current):
            patch.append(merged(wanted, current, now) | {"observedGeneration": generation})
    if "containerStatuses" in desired:  # a status without those says nothing of a resize
        wanted_kinds = [entry["type"] for entry in desired["conditions"]]
        for kind in (PENDING, IN_PROGRESS):
            if kind in published and kind not in wanted_kinds:
                patch.append({"type": kind, "$patch": "delete"})
    return patch


def _differs(key: str, desired: Any, current: Any, *, is_resized: bool) -> bool:
    """Compare a field of the status. The containers' resources count only after a resize.

    An older server drops those, which is no reason to write again.
    """
    if desired == current:
        return False
    if is_resized or key not in STATUS_LISTS or not (desired and current):
        return True
    return _without_resources(desired) != _without_resources(current)


def _without_resources(statuses: list[Object]) -> list[Object]:
    return [status | {"resources": None, "allocatedResources": None} for status in statuses]
