"""Keeps the agent off a Node that others created, for as long as a kubelet renews its lease.

A kubelet copies a lease's annotations as it finds them, so a signature alone proves nothing. The
annotation `vknode/renewal` therefore repeats the time of the renewal that it signs. A renewal
without it is a kubelet's, or that of an agent that created the Node. Between two agents that both
manage the Node, `duplicates.py` and `handover.py` decide.
"""

import json
from collections.abc import Callable

import anyio

from vknode.errors import FatalError
from vknode.kube.client import Client
from vknode.kube.errors import ApiError
from vknode.kube.objects import Object, annotations_of, conditions_of, with_annotations
from vknode.node.handover import Handover, has_expired
from vknode.node.lease import LEASES
from vknode.telemetry.failures import Throttled

_ANNOTATION = "vknode/renewal"
_FIRST_LEASE_WAIT = 15
_RETRY_DELAY = 5
_KUBELET_LEASE_DURATION = 40


class Claim(Handover):
    def __init__(
        self, instance: str, node: Callable[[], Object | None], log: Throttled, silent: str | None
    ) -> None:
        """`silent` is the time of a renewal that is known to be its holder's last."""
        super().__init__(instance, node, log)
        self._silent = silent

    def inspect(self, lease: Object, *, renewed_by_another: bool) -> None:
        """Raises FatalError if a kubelet has the lease."""
        if not (renewed := _renewal_time(lease)) or renewed == self._silent:
            return
        signed = annotations_of(lease).get(_ANNOTATION) == _signature(lease)
        if not (signed or has_expired(lease, self._node())):
            raise FatalError("a kubelet or another agent renews its lease")
        super().inspect(lease, renewed_by_another=renewed_by_another)

    def signed(self, lease: Object) -> Object:
        annotations = annotations_of(lease) | {_ANNOTATION: _signature(lease)}
        return super().signed(with_annotations(lease, annotations))


async def wait_for_first_lease(node: Object) -> None:
    """A kubelet registers its Node some seconds before it creates the lease."""
    if conditions_of(node).get("Ready", {}).get("reason", "").startswith("Kubelet"):
        await anyio.sleep(_FIRST_LEASE_WAIT)


async def wait_for_silence(client: Client, name: str) -> str | None:
    """Return the time of the last renewal, once the lease has had no other for its duration."""
    seen = None
    while True:
        try:
            lease = await client.find(f"{LEASES}/{name}") or {}
        except ApiError:  # what stops our request may stop the holder's too
            seen = None
            await anyio.sleep(_RETRY_DELAY)
            continue
        if (renewed := _renewal_time(lease)) == seen:
            return renewed or None
        seen = renewed
        await anyio.sleep(
            lease.get("spec", {}).get("leaseDurationSeconds", _KUBELET_LEASE_DURATION)
        )


def _renewal_time(lease: Object) -> str:
    return str(lease.get("spec", {}).get("renewTime", ""))


def _signature(lease: Object) -> str:
    return json.dumps({"version": 1, "time": _renewal_time(lease)})
