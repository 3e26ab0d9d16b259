"""What a pod's status shows of an in-place resize. No I/O.

A container has three sets of resources: those that its spec asks for, those that the node has
granted (`allocatedResources`), and those that it really has (`resources`). `PodResizePending`
stands between the first two, and `PodResizeInProgress` between the last two.
"""

from dataclasses import dataclass
from typing import NamedTuple

from vknode.contract.state import Present, Resized
from vknode.kube.conditions import condition
from vknode.kube.objects import Object
from vknode.podspec.resources import ResourcesByName, asks_for_resize

PENDING = "PodResizePending"
IN_PROGRESS = "PodResizeInProgress"


class ResizeRefusal(NamedTuple):
    """This says why a resize is `Deferred` or `Infeasible`."""

    reason: str
    message: str


@dataclass(frozen=True)
class ResizeDecision:
    """This is what the node has decided about the resizes of one pod."""

    granted: ResourcesByName | None = None
    refusal: ResizeRefusal | None = None
    """This is set while the pod's spec asks for more than has been granted."""


_UNSUPPORTED = ResizeRefusal(
    "Infeasible", "the provider cannot resize a pod in place: replace the pod, or undo the change"
)


def with_resources(
    statuses: list[Object], report: Present, allocation: ResizeDecision
) -> list[Object]:
    """Return the statuses of containers with the resources that a resize has given them."""
    if not allocation.granted:
        return statuses
    present = report.resources if isinstance(report, Resized) else {}
    updated = []
    for status in statuses:
        if "resources" in status:
            name = status["name"]
            status = status | {"resources": present.get(name, status["resources"])}
            requests = allocation.granted[name].get("requests")
            if requests:
                status["allocatedResources"] = requests
        updated.append(status)
    return updated


def resize_conditions(
    manifest: Object,
    statuses: list[Object],
    report: Present,
    allocation: ResizeDecision | None,
    *,
    is_supported: bool,
) -> list[Object]:
    """Return the conditions of a pod that has not ended, given its containers' new statuses."""
    if not is_supported:
        return [condition(PENDING, True, *_UNSUPPORTED)] if asks_for_resize(manifest) else []
    if not allocation:
        return []
    conditions = []
    if allocation.refusal:
        conditions.append(condition(PENDING, True, *allocation.refusal))
    granted = allocation.granted
    started = [status for status in statuses if "resources" in status]
    if granted and any(status["resources"] != granted[status["name"]] for status in started):
        error = report.error if isinstance(report, Resized) else ""
        conditions.append(condition(IN_PROGRESS, True, "Error" if error else "", error))
    return conditions
