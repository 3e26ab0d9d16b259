"""The Events that a kubelet records about starting and stopping, whichever level records them."""

from typing import NamedTuple


class PodEvent(NamedTuple):
    """This is a Kubernetes Event that is to be recorded on a pod or on one of its containers."""

    reason: str
    message: str
    warning: bool = False


def created(container: str) -> PodEvent:
    return PodEvent("Created", f"Created container: {container}")


def started(container: str) -> PodEvent:
    return PodEvent("Started", f"Started container {container}")


def failed_to_start(message: str) -> PodEvent:
    return PodEvent("Failed", f"Error: {message}", warning=True)


def killing(container: str = "", why: str = "") -> PodEvent:
    """Return the Event about stopping a container, or the whole pod if none is named."""
    message = f"Stopping container {container}" if container else "Stopping the pod"
    if why:
        message += f": {why}"
    return PodEvent("Killing", message)
