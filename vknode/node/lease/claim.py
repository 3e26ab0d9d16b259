"""This scheme keeps the agent off a Node that others created, while a kubelet renews its Lease.

A kubelet copies a Lease's annotations as it finds them, so a signature alone proves nothing. The
annotation `vknode/renewal` therefore repeats the time of the renewal that it signs. A renewal
without it is a kubelet's, or that of an agent that created the Node. Between two agents that both
manage the Node, `duplicates.py` and `handover.py` decide. `node/managed.py` uses all that is here.
"""

import json
from collections.abc import Callable

import anyio

from vknode.errors import FatalError
from vknode.kube.client import Client
from vknode.kube.errors import ApiError
from vknode.kube.objects import Object, annotations_of, conditions_of, with_annotations
from vknode.node.lease.handover import Handover, has_expired
from vknode.node.lease.renewer import LEASES
from vknode.telemetry.failures import Throttled

_ANNOTATION = "vknode/renewal"
_FIRST_LEASE_WAIT = 15
_RETRY_DELAY = 5
_KUBELET_LEASE_DURATION = 40


class Claim(Handover):
    """This is a handover that first makes sure that no kubelet renews the Lease."""

    def __init__(
        self,
        instance: str,
        node: Callable[[], Object | None],
        log: Throttled,
        final_renewal: str | None,
    ) -> None:
        """`final_renewal` is the time of a renewal that is known to be its holder's last."""
        super().__init__(instance, node, log)
        self._final_renewal = final_renewal

    def inspect(self, lease: Object, *, renewed_by_another: bool) -> None:
        """Take note of a Lease that was read. Raises FatalError if a kubelet has it."""
        renewal = _renewal_time(lease)
        if not renewal or renewal == self._final_renewal:
            return
        is_signed = annotations_of(lease).get(_ANNOTATION) == _signature(lease)
        if not is_signed and not has_expired(lease, self._node()):
            raise FatalError("a kubelet or another agent renews its lease")
        super().inspect(lease, renewed_by_another=renewed_by_another)

    def signed(self, lease: Object) -> Object:
        """Return a renewal that repeats its own time, and that names an instance."""
        annotations = annotations_of(lease) | {_ANNOTATION: _signature(lease)}
        return super().signed(with_annotations(lease, annotations))


async def wait_for_first_lease(node: Object) -> None:
    """Give a kubelet that has registered this Node the seconds that it takes to create a Lease."""
    ready = conditions_of(node).get("Ready", {})
    if ready.get("reason", "").startswith("Kubelet"):
        await anyio.sleep(_FIRST_LEASE_WAIT)


async def wait_for_silence(client: Client, name: str) -> str | None:
    """Return the time of the last renewal, once the Lease has had no other for its duration."""
    last_seen = None
    while True:
        try:
            lease = await client.find(f"{LEASES}/{name}") or {}
        except ApiError:  # what stops our request may stop the holder's too
            last_seen = None
            await anyio.sleep(_RETRY_DELAY)
            continue
        renewal = _renewal_time(lease)
        if renewal == last_seen:
            return renewal or None
        last_seen = renewal
        duration = lease.get("spec", {}).get("leaseDurationSeconds", _KUBELET_LEASE_DURATION)
        await anyio.sleep(duration)


def _renewal_time(lease: Object) -> str:
    return str(lease.get("spec", {}).get("renewTime", ""))


def _signature(lease: Object) -> str:
    return json.dumps({"version": 1, "time": _renewal_time(lease)})
