"""Conditions, as Nodes and Pods both have them."""

from vknode.kube.objects import Object


def condition(kind: str, status: bool, reason: str = "", message: str = "") -> Object:
    return {"type": kind, "status": str(bool(status)), "reason": reason, "message": message}


def differs(wanted: Object, held: Object) -> bool:
    return any(wanted.get(key, "") != held.get(key, "") for key in ("status", "reason", "message"))


def merged(wanted: Object, held: Object, now: str) -> Object:
    """`wanted` as a strategic merge. The transition time moves only with the status."""
    since = held.get("lastTransitionTime") if held.get("status") == wanted["status"] else None
    return {
        "type": wanted["type"],
        "status": wanted["status"],
        "reason": wanted.get("reason") or None,
        "message": wanted.get("message") or None,
        "lastTransitionTime": since or now,
    }
