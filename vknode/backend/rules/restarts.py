"""Kubernetes' rules for whether an ended run is started again, and after how long.

The *streak* of a pod or container is the number of its attempts in a row that have ended. It sets
the back-off before the next: 0, 10, 20, 40 and so on, up to 300 seconds.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

from vknode.contract.state import Blocked, Ended
from vknode.errors import explain
from vknode.podspec.containers import containers_of, is_sidecar

START_ERROR = "StartError"
RESTART_ALL = "RestartAllContainers"

_START_ERROR_CODE = 128
_UNKNOWN_CODE = 137  # what a kubelet shows for a container whose end it did not see
_STREAK_RESET = 600  # an attempt that lasts for so many seconds ends the streak before it
_FIRST_DELAY = 10
_LONGEST_DELAY = 300
_LONGEST_STREAK = 7  # this is the first that has the longest delay
_START_SLACK = 60  # a start may take so long after its back-off
_BACK_OFF_MESSAGE = re.compile(r"back-off ([0-9]{1,3})s restarting")

_End = TypeVar("_End", bound=Ended)


class CrashBackOff(NamedTuple):
    """This is the wait that follows the end of an attempt."""

    streak: int
    """It counts the attempt that has just ended."""
    until: float
    """It is in Unix time."""


def start_error(kind: type[_End], error: Exception) -> _End:
    """Return the end of an attempt whose `start` has raised PermanentError."""
    return kind(exit_code=_START_ERROR_CODE, reason=START_ERROR, message=explain(error))


def restart_action(container: Mapping[str, Any], exit_code: int | None) -> str | None:
    """Return the action of the first of a container's restart rules that an exit code matches."""
    code = _UNKNOWN_CODE if exit_code is None else exit_code
    for rule in container.get("restartPolicyRules", ()):
        codes = rule.get("exitCodes", {})
        is_listed = code in codes.get("values", ())
        if is_listed == (codes.get("operator") == "In"):
            return str(rule["action"])
    return None


def may_restart_all(manifest: Mapping[str, Any]) -> bool:
    """Say whether any container of a pod has a rule with the action `RestartAllContainers`."""
    for container in containers_of(manifest):
        for rule in container.get("restartPolicyRules", ()):
            if rule["action"] == RESTART_ALL:
                return True
    return False


def wants_restart(container: Mapping[str, Any], policy: str, exit_code: int | None) -> bool:
    """Say whether a container is started again after this exit code.

    The container's own rules come first, then its own policy, and then the pod's `policy`.
    """
    if restart_action(container, exit_code):
        return True
    policy = container.get("restartPolicy", policy)
    return policy == "Always" or (policy == "OnFailure" and exit_code != 0)


def restarts_pod(spec: Mapping[str, Any], ended: Ended) -> bool:
    """Say whether a pod is run again after its whole run has ended.

    If an init container has failed, that one decides. Otherwise any main container may ask for it.
    """

    def exit_code(container: Mapping[str, Any]) -> int | None:
        end = ended.containers.get(container["name"], ended)
        return end.exit_code if isinstance(end, Ended) else None

    def has_failed(init: Mapping[str, Any]) -> bool:
        end = ended.containers.get(init["name"])
        return isinstance(end, Ended) and end.exit_code != 0 and not is_sidecar(init)

    failed_inits = list(filter(has_failed, spec.get("initContainers", ())))
    deciding = failed_inits or spec["containers"]
    return any(wants_restart(one, spec["restartPolicy"], exit_code(one)) for one in deciding)


def back_off_after(streak: int, ended: Ended, now: float) -> CrashBackOff:
    """Return the wait after one more end, given the streak before it and the Unix time."""
    finished = now
    if ended.finished_at:  # by the back end's clock, which may be ahead of ours
        finished = min(now, ended.finished_at.timestamp())
    if ended.started_at and ended.finished_at:
        lasted = ended.finished_at.timestamp() - ended.started_at.timestamp()
        if lasted >= _STREAK_RESET:
            streak = 0
    return CrashBackOff(streak + 1, finished + restart_delay(streak + 1))


def restart_delay(streak: int) -> int:
    """Return the back-off of a streak, in seconds. The first restart has none."""
    if streak < 2:
        return 0
    doublings = min(streak, _LONGEST_STREAK) - 2
    return min(_FIRST_DELAY << doublings, _LONGEST_DELAY)


def backing_off(streak: int, what: str) -> Blocked:
    """Return the state that is shown during a back-off. `streak_shown_in` reads it again."""
    message = f"back-off {restart_delay(streak)}s restarting {what}"
    return Blocked(reason="CrashLoopBackOff", message=message)


def streak_shown_in(message: str) -> int | None:
    """Return the streak that the message of a back-off points to, or None for another message."""
    match = _BACK_OFF_MESSAGE.match(message)
    return streak_for_delay(int(match[1])) if match else None


def streak_for_delay(seconds: float) -> int:
    """Return the streak that a wait of this length points to. A much longer one was no back-off."""
    if seconds > _LONGEST_DELAY + _START_SLACK:
        return 1
    streaks = range(1, _LONGEST_STREAK + 1)
    return max((streak for streak in streaks if restart_delay(streak) <= seconds), default=1)
