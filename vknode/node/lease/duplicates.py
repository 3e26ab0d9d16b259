"""This scheme notices a second agent on our Lease, and settles which of the two leaves.

Each agent signs its renewals with a rank that is above any it read before its first renewal, so
the later agent has the higher rank whatever the clocks say. It takes the Lease without waiting,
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
_RENEWALS_REMEMBERED = 64


class DuplicateAgentDetector:
    """This tells our renewals of one Lease from those of others, by their `renewTime`."""

    def __init__(self, node: str) -> None:
        self._node = node
        self._rank = time.time_ns() // 1000
        self._has_renewed = False
        # These are the times of renewals that are no news: our own, and others' that we have seen.
        # One of ours that timed out may still have landed, so the latest is not enough.
        self._known_renewals: list[str | None] = []
        self._earlier_agent_seen_at = -math.inf

    def signed(self, lease: Object) -> Object:
        """Return a renewal with our rank added, and remember it as ours."""
        del self._known_renewals[:-_RENEWALS_REMEMBERED]
        self._known_renewals.append(lease["spec"]["renewTime"])
        signature = {_ANNOTATION: f'{{"version": 1, "rank": {self._rank}}}'}
        return with_annotations(lease, annotations_of(lease) | signature)

    def renewal_succeeded(self) -> None:
        """Fix our rank, and forget the renewals that the latest one has replaced."""
        self._has_renewed = True
        del self._known_renewals[:-1]

    def inspect(self, lease: Object) -> bool:
        """Check a Lease that was read, and say whether it has a new renewal by somebody else.

        Raises FatalError on an earlier agent's second renewal.
        """
        spec = lease.get("spec", {})
        renewal = spec.get("renewTime")
        if renewal in self._known_renewals:
            return False
        self._known_renewals.append(renewal)
        their_rank = _rank_of(lease)
        if not self._has_renewed:
            self._rank = max(self._rank, their_rank + 1)
        elif their_rank <= self._rank:  # equal if a real kubelet has left our signature in place
            self._saw_earlier_agent(spec.get("leaseDurationSeconds", 0))
        return True

    def _saw_earlier_agent(self, lease_duration: float) -> None:
        """Raise FatalError on a second sighting. A single one may be of an agent that is ending."""
        now = anyio.current_time()
        if now - self._earlier_agent_seen_at < 2 * lease_duration:
            raise FatalError(
                f"another agent, which was there first, keeps renewing the lease of node"
                f" {self._node!r}: stop it, or choose another --node-name"
            )
        self._earlier_agent_seen_at = now


def _rank_of(lease: Object) -> int:
    """Return the rank that a Lease is signed with. A missing or unreadable one is the lowest."""
    try:
        signature = json.loads(annotations_of(lease)[_ANNOTATION])
        return int(signature["rank"])
    except (ValueError, LookupError, TypeError):
        return 0
