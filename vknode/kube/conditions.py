"""Conditions, as Nodes and Pods both have them."""

from vknode.kube.objects import Object


def condition(kind: str, status: bool, reason: str = "", message: str = "") -> Object:
    return {"type": kind, "status": str(bool(status)), "reason": reason, "message": message}


def differs(desired: Object, current: Object) -> bool:
    return any(
        desired.get(key, "") != current.get(key, "") for key in ("status", "reason", "message")
    )


def merged(desired: Object, current: Object, now: str) -> Object:
    """`desired` as a strategic merge. The transition time moves only with the status."""
    since = (
        current.get("lastTransitionTime") if current.get("status") == desired["status"] else None
    )
    return {
        "type": desired["type"],
        "status": desired["status"],
        "reason": desired.get("reason") or None,
        "message": desired.get("message") or None,
        "lastTransitionTime": since or now,
    }
