"""Containers that the remote's admission has added to a pod, such as a mesh's proxy. No I/O.

They get no status in the local pod, but they can hold up its start and its readiness. So their
troubles are put into words, for the messages of `inbound.py` and the Warnings of `remote.py`.
Each `manifest` here is that of a remote pod.
"""

from vknode.kube.objects import Object
from vknode.providers.cluster.records import sent_images

_STARTING = (None, "ContainerCreating", "PodInitializing")
"""A container that waits for one of these reasons has no problem."""


def is_added(manifest: Object, name: str) -> bool:
    """Say whether the remote has added a container. If the record is missing, none counts so."""
    sent = sent_images(manifest)
    return bool(sent) and name not in sent


def any_unready(manifest: Object) -> bool:
    """Say whether an added container is not ready."""
    return any(not status["ready"] for status in _added_statuses(manifest))


def holdup(manifest: Object) -> str:
    """Describe the added init container that the pod's own containers wait for, if there is one."""
    for status in manifest["status"].get("initContainerStatuses", ()):
        if not status["ready"] and is_added(manifest, status["name"]):
            predicate = _problem(status) or "has not finished"
            return _sentence(status, predicate)
    return ""


def problems(manifest: Object) -> list[str]:
    """Return a sentence for each added container that has failed or cannot start."""
    sentences = []
    for status in _added_statuses(manifest):
        problem = _problem(status)
        if problem:
            sentences.append(_sentence(status, problem))
    return sentences


def _added_statuses(manifest: Object) -> list[Object]:
    of_pod = manifest.get("status", {})
    statuses = (*of_pod.get("initContainerStatuses", ()), *of_pod.get("containerStatuses", ()))
    return [status for status in statuses if is_added(manifest, status["name"])]


def _problem(status: Object) -> str:
    """Return what is wrong with a container as the predicate of a sentence, or an empty text."""
    waiting = status["state"].get("waiting", {})
    if waiting.get("reason") not in _STARTING:
        detail = f": {waiting['message']}" if waiting.get("message") else ""
        return f"is in {waiting['reason']}{detail}"
    terminated = status["state"].get("terminated", {})
    code = terminated.get("exitCode")
    return f"has exited with {code}" if code else ""


def _sentence(status: Object, predicate: str) -> str:
    return f"container {status['name']}, which the remote cluster added, {predicate}"
