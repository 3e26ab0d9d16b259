"""This module makes room for a critical pod on a full node, as a kubelet does. It does no I/O.

The scheduler preempts for the pods that it places. This is for a pod that names its node, or that
lost a race for the room. The reconciler marks the victims, and starts the pod once they have ended.

Amounts are Counters, whose difference keeps only what is positive. So `lacking - freed` is what
is still lacking, and is empty once there is enough of everything.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

from vknode.kube.objects import Object
from vknode.pods.entry import PodEntry
from vknode.pods.fit import Footprint, shortfall
from vknode.podspec.resources import Amounts

# This is the priority of `system-cluster-critical`. Only `system-node-critical` is higher.
_CRITICAL_PRIORITY = 2_000_000_000
_MOST_PROTECTED_FIRST = ("Guaranteed", "Burstable", "BestEffort")


def is_critical(manifest: Object) -> bool:
    """Say whether a pod's priority is high enough for it to preempt others."""
    return _priority(manifest) >= _CRITICAL_PRIORITY


def is_leaving(entry: PodEntry) -> bool:
    """Say whether a pod will give up its room without being preempted anew."""
    return entry.preempted or "deletionTimestamp" in entry.manifest["metadata"]


def victims(manifest: Object, node: Object, others: Sequence[PodEntry]) -> list[PodEntry]:
    """Return the pods that must end for this one to fit, or none if that would not be enough.

    Pods that are leaving anyway come first. After them, a QoS class loses a pod only if all the
    pods of the classes below it do not suffice.
    """
    footprints = [other.footprint for other in others if other.footprint]
    lacking = shortfall(Footprint.of(manifest).requests, node, footprints)
    leaving = [other for other in others if is_leaving(other)]
    candidates = [
        other
        for other in others
        if not is_leaving(other) and _priority(other.manifest) < _priority(manifest)
    ]
    lacking_at_best = lacking - _total([*leaving, *candidates])
    if lacking_at_best:
        return []

    chosen = _fewest(leaving, lacking)
    for qos_class in _MOST_PROTECTED_FIRST:
        of_this_class = [entry for entry in candidates if _qos_class(entry) == qos_class]
        of_lower_classes = [entry for entry in candidates if _qos_class(entry) != qos_class]
        still_lacking = lacking - _total([*chosen, *of_lower_classes])
        chosen += _fewest(of_this_class, still_lacking)
        candidates = of_lower_classes
    return chosen


def _fewest(entries: Sequence[PodEntry], lacking: Amounts) -> list[PodEntry]:
    """Choose the best victim again and again, until nothing is lacking or no pod is left."""
    left = list(entries)
    chosen = []
    while lacking and left:
        best = min(left, key=lambda entry: _rank(_requests(entry), lacking))
        left.remove(best)
        chosen.append(best)
        lacking = lacking - _requests(best)  # `-=` would change the caller's Counter
    return chosen


def _rank(requests: Amounts, lacking: Amounts) -> tuple[float, int, int]:
    """Return a key that puts first the pod that leaves the least lacking, and then the smallest."""
    still_lacking = lacking - requests
    distance = sum((amount / lacking[name]) ** 2 for name, amount in still_lacking.items())
    return distance, requests["memory"], requests["cpu"]


def _total(entries: Iterable[PodEntry]) -> Amounts:
    return sum(map(_requests, entries), Counter[str]())


def _requests(entry: PodEntry) -> Amounts:
    return entry.footprint.requests if entry.footprint else Counter()


def _priority(manifest: Object) -> int:
    return int(manifest["spec"].get("priority", 0))


def _qos_class(entry: PodEntry) -> str:
    return str(entry.manifest["status"].get("qosClass", "BestEffort"))
