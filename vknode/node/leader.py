"""This module finds out, from outside, which pod has won the election of `election.py`.

The agent does not use it. It serves the command `vknode leader` and `vknode.testing`.
"""

from functools import partial
from pathlib import Path

import anyio

from vknode.errors import FatalError
from vknode.kube.client import Client
from vknode.kube.connection import connect
from vknode.kube.errors import ApiError
from vknode.kube.kubeconfig import find_target
from vknode.kube.objects import name_of
from vknode.node.election import LeaderLease, holder_of

_POLL_INTERVAL = 0.2


async def find_leader(
    node_name: str,
    namespace: str | None,
    selector: str | None,
    timeout: float,
    kubeconfig: Path | None,
    context: str | None,
) -> str:
    """Return the name of the leader's pod. Raises FatalError if none is found within `timeout`.

    This waits to see the Lease renewed, since until then it may name a pod that is dead.
    """
    target = partial(find_target, kubeconfig, context)
    lease = LeaderLease(namespace or target().namespace, node_name)
    async with connect(target) as connection:
        search = _LeaderSearch(connection.requests, lease, selector)
        with anyio.move_on_after(timeout):
            return await search.run()
    raise FatalError(
        f"no leader of Lease {lease.namespace}/{lease.name} within {timeout:g}s: {search.obstacle}"
    )


class _LeaderSearch:
    """This polls an election's Lease until its holder has shown that it is alive."""

    def __init__(self, client: Client, lease: LeaderLease, selector: str | None) -> None:
        self._client = client
        self._lease = lease
        self._selector = selector
        self._first_renewal: str | None = None
        self.obstacle = "the API server has not answered"
        """This says why the latest look found no leader."""

    async def run(self) -> str:
        while True:
            try:
                pod_name = await self._look()
            except ApiError as error:
                self.obstacle = str(error)
            else:
                if pod_name:
                    return pod_name
            await anyio.sleep(_POLL_INTERVAL)

    async def _look(self) -> str | None:
        """Return the name of the leader's pod, or else set `obstacle` and return None."""
        found = await self._client.find(self._lease.path)
        pod_name = holder_of(found).rsplit("_", 1)[0]  # an identity is `HOST_UUID`
        spec = found.get("spec", {}) if found else {}
        renewal = spec.get("renewTime", "")
        if self._first_renewal is None:
            self._first_renewal = renewal

        selector = self._selector
        if not pod_name:
            self.obstacle = "it has no holder" if found else "it does not exist"
        elif renewal == self._first_renewal:
            self.obstacle = f"its holder {pod_name} has not renewed it"
        elif selector and pod_name not in await self._live_pods(selector):
            self.obstacle = f"its holder {pod_name} is not a live pod that matches {selector}"
        else:
            return pod_name
        return None

    async def _live_pods(self, selector: str) -> list[str]:
        """Return the names of the pods that match a label selector and are not being deleted."""
        path = f"/api/v1/namespaces/{self._lease.namespace}/pods"
        listed = await self._client.get(path, {"labelSelector": selector})
        return [
            name_of(manifest)
            for manifest in listed["items"]
            if "deletionTimestamp" not in manifest["metadata"]
        ]
