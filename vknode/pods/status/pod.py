"""A pod's phase and conditions as a kubelet derives them, and the patch that says so. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass

from vknode.contract.restarts import is_sidecar
from vknode.contract.state import Ended, Present, Waiting
from vknode.kube.conditions import condition, differs, merged
from vknode.kube.objects import Object, conditions_of, phase_of
from vknode.pods.status.containers import StatusContext, container_statuses, exit_code


@dataclass(frozen=True)
class PodFailure:
    """A reason to fail the pod, whatever its containers' exit codes."""

    reason: str
    message: str


def succeeded(pod: Object, ended: Ended) -> bool:
    facts = (ended.containers.get(each["name"], ended) for each in pod["spec"]["containers"])
    return all(isinstance(each, Ended) and each.exit_code == 0 for each in facts)


def pod_status(
    pod: Object,
    state: Present,
    verdict: PodFailure | None,
    view: StatusContext,
    hosts: Sequence[str],
) -> Object:
    """Our fields of the status. An Ended state is the pod's end: nothing will restart."""
    inits, mains = container_statuses(pod, state, view)
    specs = pod["spec"].get("initContainers", ())
    sidecars = [each for spec, each in zip(specs, inits, strict=True) if is_sidecar(spec)]
    has_run = [each for each in mains if "waiting" not in each["state"] or each["lastState"]]
    began = phase_of(pod) == "Running" or (has_run and not isinstance(state, Ended))
    incomplete = [
        each["name"]
        for each in inits
        if not (began or exit_code(each) == 0 or (each in sidecars and each["started"]))
    ]

    if isinstance(state, Ended):
        won = not verdict and all(exit_code(each) == 0 for each in mains)
        phase, incomplete = ("Succeeded", []) if won else ("Failed", incomplete)
    else:
        phase = "Running" if phase_of(pod) == "Running" or has_run == mains else "Pending"

    addresses = state.addresses or (hosts if pod["spec"].get("hostNetwork") else ())
    placed = bool(addresses) or not isinstance(state, Waiting) or phase == "Running"
    unready = [each["name"] for each in (*sidecars, *mains) if not each["ready"]]
    conditions = [
        condition("PodScheduled", True),
        condition("PodReadyToStartContainers", placed and not isinstance(state, Ended)),
        _unless("Initialized", "ContainersNotInitialized", "incomplete", incomplete),
        *_readiness(pod, phase, unready),
    ]
    if isinstance(state, Ended) and state.preempted:
        conditions.append(condition("DisruptionTarget", True, "Preempted", state.message))
    return {
        "phase": phase,
        "conditions": conditions,
        "startTime": pod["status"].get("startTime") or view.now,
        "containerStatuses": mains,
        **({"initContainerStatuses": inits} if inits else {}),
        **({"reason": verdict.reason, "message": verdict.message} if verdict else {}),
        **_addresses("host", hosts),
        **_addresses("pod", addresses),
    }


def status_patch(pod: Object, wanted: Object, now: str) -> Object | None:
    """The strategic merge for what differs, or None."""
    held, conditions = pod["status"], conditions_of(pod)
    generation = pod["metadata"].get("generation")
    # A server without the feature drops this field, so its absence is no reason to write.
    behind = held.get("observedGeneration", generation) != generation
    patch = {k: v for k, v in wanted.items() if k != "conditions" and held.get(k) != v}
    for key in patch.keys() & {"podIPs", "hostIPs"}:
        patch[key] = [*patch[key], {"$patch": "replace"}]
    if changed := [
        merged(each, conditions.get(each["type"], {}), now) | {"observedGeneration": generation}
        for each in wanted["conditions"]
        if behind or differs(each, conditions.get(each["type"], {}))
    ]:
        patch["conditions"] = changed
    return patch | {"observedGeneration": generation} if patch else None


def _readiness(pod: Object, phase: str, unready: list[str]) -> list[Object]:
    if reason := {"Succeeded": "PodCompleted", "Failed": "PodFailed"}.get(phase):
        containers = condition("ContainersReady", False, reason)
    else:
        containers = _unless("ContainersReady", "ContainersNotReady", "unready", unready)
    held = conditions_of(pod)
    gates = [gate["conditionType"] for gate in pod["spec"].get("readinessGates", ())]
    closed = [gate for gate in gates if held.get(gate, {}).get("status") != "True"]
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
    return {f"{kind}IP": addresses[0], f"{kind}IPs": [{"ip": each} for each in addresses]}
