"""Building and comparing conditions, which Nodes and Pods have in the same shape.

A writer builds the condition that it desires, asks whether that `differs` from the current one, and
if so puts the `merged` form in its patch. `conditions_of` in `objects.py` finds the current ones.
"""

from vknode.kube.objects import Object

_COMPARED_FIELDS = ("status", "reason", "message")


def condition(kind: str, status: bool, reason: str = "", message: str = "") -> Object:
    """Return a condition of the type `kind`, without any times."""
    return {"type": kind, "status": str(bool(status)), "reason": reason, "message": message}


def differs(desired: Object, current: Object) -> bool:
    """Say whether two conditions differ in more than their times. A missing field is empty."""
    return any(desired.get(key, "") != current.get(key, "") for key in _COMPARED_FIELDS)


def merged(desired: Object, current: Object, now: str) -> Object:
    """Return the strategic merge that turns the current condition into the desired one.

    The transition time moves only with the status. A None deletes the old reason or message.
    """
    transition_time = now
    if current.get("status") == desired["status"]:
        transition_time = current.get("lastTransitionTime") or now
    return {
        "type": desired["type"],
        "status": desired["status"],
        "reason": desired.get("reason") or None,
        "message": desired.get("message") or None,
        "lastTransitionTime": transition_time,
    }
