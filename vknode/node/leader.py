"""Finding out, from outside, which pod leads."""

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

_INTERVAL = 0.2


async def find_leader(
    node_name: str,
    namespace: str | None,
    selector: str | None,
    timeout: float,
    kubeconfig: Path | None,
    context: str | None,
) -> str:
    """The holder's pod name. A lease that is not seen to be renewed may name a dead pod."""
    target = partial(find_target, kubeconfig, context)
    lease = LeaderLease(namespace or target().namespace, node_name)
    first_renewal, last_seen = None, "the API server has not answered"
    async with connect(target) as connection:
        with anyio.move_on_after(timeout):
            while True:
                try:
                    found = await connection.requests.find(lease.path)
                    pod = holder_of(found).rsplit("_", 1)[0]
                    renewal = (found or {}).get("spec", {}).get("renewTime", "")
                    first_renewal = renewal if first_renewal is None else first_renewal
                    if not pod:
                        last_seen = "it has no holder" if found else "it does not exist"
                    elif renewal == first_renewal:
                        last_seen = f"its holder {pod} has not renewed it"
                    elif selector and pod not in await _pods(connection.requests, lease, selector):
                        last_seen = f"its holder {pod} is not a live pod that matches {selector}"
                    else:
                        return pod
                except ApiError as error:
                    last_seen = str(error)
                await anyio.sleep(_INTERVAL)
    raise FatalError(
        f"no leader of Lease {lease.namespace}/{lease.name} within {timeout:g}s: {last_seen}"
    )


async def _pods(client: Client, lease: LeaderLease, selector: str) -> list[str]:
    path = f"/api/v1/namespaces/{lease.namespace}/pods"
    pods = (await client.get(path, {"labelSelector": selector}))["items"]
    return [name_of(pod) for pod in pods if "deletionTimestamp" not in pod["metadata"]]
