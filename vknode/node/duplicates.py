"""Noticing a second agent on our lease, and agreeing on which of the two leaves.

Each agent signs its renewals with a rank that is above any it read before its first renewal, so
the later agent has the higher rank whatever the clocks say. It takes the lease without waiting,
because its predecessor is usually dead, and leaves if the predecessor keeps renewing. Pods do
wait; see `handover.py`.
"""

import json
import math
import time

import anyio

from vknode.errors import FatalError
from vknode.kube.objects import Object, annotations_of, with_annotations

_ANNOTATION = "vknode/agent"


class DuplicateAgentDetector:
    def __init__(self, node: str) -> None:
        self._node = node
        self._rank = time.time_ns() // 1000
        self._holding = False
        # A renewal that timed out may have landed, so a few are recognised as ours.
        self._known_renewals: list[str | None] = []
        self._last_sighting = -math.inf

    def signed(self, lease: Object) -> Object:
        self._known_renewals = [*self._known_renewals[-64:], lease["spec"]["renewTime"]]
        signature = {_ANNOTATION: f'{{"version": 1, "rank": {self._rank}}}'}
        return with_annotations(lease, annotations_of(lease) | signature)

    def renewal_succeeded(self) -> None:
        self._holding = True
        del self._known_renewals[:-1]

    def inspect(self, lease: Object) -> bool:
        """Check a lease that was read, and return whether it has a new renewal by another agent.

        Raises FatalError on an earlier agent's second renewal.
        """
        spec = lease.get("spec", {})
        if spec.get("renewTime") in self._known_renewals:
            return False
        self._known_renewals.append(spec.get("renewTime"))
        if not self._holding:
            self._rank = max(self._rank, _rank_of(lease) + 1)
        elif _rank_of(lease) <= self._rank:  # a real kubelet leaves our signature in place
            now = anyio.current_time()
            if now - self._last_sighting < 2 * spec.get("leaseDurationSeconds", 0):
                raise FatalError(
                    f"another agent, which was there first, keeps renewing the lease of node"
                    f" {self._node!r}: stop it, or choose another --node-name"
                )
            self._last_sighting = now
        return True


def _rank_of(lease: Object) -> int:
    try:
        return int(json.loads(annotations_of(lease)[_ANNOTATION])["rank"])
    except (ValueError, LookupError, TypeError):
        return 0
