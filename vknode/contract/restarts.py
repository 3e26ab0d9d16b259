"""Kubernetes' rules for restarting, for whole pods and for single containers alike."""

from collections.abc import Mapping
from typing import Any

from vknode.contract.state import Ended, Gone, Lost

_BACKOFF_RESET = 600


def wants_restart(container: Mapping[str, Any], policy: str, exit_code: int | None) -> bool:
    """`policy` is the pod's. A container's own rules come first, and then its own policy."""
    for rule in container.get("restartPolicyRules", ()):
        codes = rule.get("exitCodes", {})
        listed = (137 if exit_code is None else exit_code) in codes.get("values", ())
        if rule["action"] == "Restart" and listed == (codes.get("operator") == "In"):
            return True
    policy = container.get("restartPolicy", policy)
    return policy == "Always" or (policy == "OnFailure" and exit_code != 0)


def restarts_pod(spec: Mapping[str, Any], ended: Ended) -> bool:
    """Whether a pod is run again after its whole run has ended."""

    def exit_code(container: Mapping[str, Any]) -> int | None:
        end = ended.containers.get(container["name"], ended)
        return end.exit_code if isinstance(end, Ended) else None

    failed_inits = [
        init
        for init in spec.get("initContainers", ())
        if isinstance(ended.containers.get(init["name"]), Ended)
        and exit_code(init) != 0
        and not is_sidecar(init)
    ]
    deciding = failed_inits or spec["containers"]
    return any(wants_restart(one, spec["restartPolicy"], exit_code(one)) for one in deciding)


def next_streak(streak: int, ended: Ended) -> int:
    """The number of ends in a row, this one included. Ten minutes of running start it anew."""
    if not (ended.started_at and ended.finished_at):
        return streak + 1
    ran = ended.finished_at.timestamp() - ended.started_at.timestamp()
    return 1 if ran >= _BACKOFF_RESET else streak + 1


def restart_delay(streak: int) -> int:
    """0, 10, 20 … 300 seconds."""
    return 0 if streak < 2 else min(10 << min(streak - 2, 5), 300)


def lost(gone: Gone) -> Lost:
    return Lost(message=gone.message or "the provider has no trace of it")


def is_sidecar(init_container: Mapping[str, Any]) -> bool:
    return init_container.get("restartPolicy") == "Always"
