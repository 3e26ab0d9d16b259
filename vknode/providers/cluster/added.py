"""Containers that the remote's admission has added to a pod, such as a mesh's proxy. No I/O.

They get no status here, but they can hold up the pod's start and its readiness.
"""

from vknode.kube.objects import Object
from vknode.providers.cluster.records import sent_images

_STARTING = (None, "ContainerCreating", "PodInitializing")


def is_added(pod: Object, name: str) -> bool:
    sent = sent_images(pod)
    return bool(sent) and name not in sent


def any_unready(pod: Object) -> bool:
    return any(not status["ready"] for status in _statuses(pod))


def holdup(pod: Object) -> str:
    """Which added init container the pod's own containers wait for, if any."""
    for status in pod["status"].get("initContainerStatuses", ()):
        if not status["ready"] and is_added(pod, status["name"]):
            return _sentence(status, _problem(status) or "has not finished")
    return ""


def problems(pod: Object) -> list[str]:
    return [_sentence(status, why) for status in _statuses(pod) if (why := _problem(status))]


def _statuses(pod: Object) -> list[Object]:
    status = pod.get("status", {})
    statuses = (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ()))
    return [status for status in statuses if is_added(pod, status["name"])]


def _problem(status: Object) -> str:
    waiting = status["state"].get("waiting", {})
    if waiting.get("reason") not in _STARTING:
        return ": ".join(filter(None, [f"is in {waiting['reason']}", waiting.get("message")]))
    code = status["state"].get("terminated", {}).get("exitCode")
    return f"has exited with {code}" if code else ""


def _sentence(status: Object, predicate: str) -> str:
    return f"container {status['name']}, which the remote cluster added, {predicate}"
