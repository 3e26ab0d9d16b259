"""What the agent learns about the cluster, and about its own place in it, before it begins.

These are the agent's first requests, so this is also where it waits for an API server that is not
up yet. The answers are read once, and kept in a `Cluster` for as long as the agent runs.
"""

import re
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from http import HTTPStatus
from ipaddress import ip_address
from urllib.parse import urlsplit

import anyio

from vknode.concurrency.backoff import Backoff
from vknode.kube.client import Client
from vknode.kube.errors import NO_STATUS, ApiError
from vknode.kube.kubeconfig import Target
from vknode.kube.objects import Object, uid_of
from vknode.kube.proxies import proxy_for
from vknode.telemetry.failures import FailureLog

LOOPBACK_HINT = "logs and exec work only if the API server is on this host: else set --node-ip"
_NODE_USER = "system:node:"
_KINDNET = "kindnet"
_RETRY_DELAYS = (0.2, 5)  # the first and the longest
_ANY_PORT = 443  # the route to a host does not depend on the port
# Examples are `v1.34.3`, `v1.34.3-eks-4f4795d` and `v1.34.3+k3s1`.
_GIT_VERSION = re.compile(r"(?P<version>v\d+\.\d+\.\d+)[-+]?(?P<vendor>k[03]s|[a-z]*)")


@dataclass(frozen=True)
class Cluster:
    """These are the facts about a cluster that the agent reads once, at its start."""

    uid: str
    """This is the UID of the Service `default/kubernetes`, which lasts and a node may read."""
    version: str
    """This is the API server's version without a vendor's suffix, such as `v1.34.3`."""
    our_addresses: Sequence[str]
    """These are the IP addresses at which the cluster is to reach the agent."""
    vendor: str
    """This is the first word of the version's suffix, such as `eks` or `k3s`. It may be empty."""
    user: str
    """This is the name under which the API server knows the agent."""
    has_kindnet: bool
    """This says whether kind's network plugin runs here, as far as the agent may look."""

    @property
    def only_loopback(self) -> bool:
        """Say whether the agent can be reached only from its own host."""
        return all(ip_address(address).is_loopback for address in self.our_addresses)


def is_node_identity(user: str) -> bool:
    """Say whether a user is a node, which the API server confines to its own Node and pods."""
    return user.startswith(_NODE_USER)


def is_kindnet(manifest: Object) -> bool:
    """Say whether a pod belongs to kind's network plugin."""
    metadata = manifest["metadata"]
    if metadata["namespace"] != "kube-system":
        return False
    labels = metadata.get("labels", {})
    return bool(labels.get("app") == _KINDNET)


async def wait_for_cluster(
    client: Client, target: Target, addresses: Sequence[str], failures: FailureLog
) -> Cluster:
    """Try to `identify` the cluster until that succeeds, and report failures to `failures`."""
    backoff = Backoff(*_RETRY_DELAYS)
    while True:
        try:
            cluster = await identify(client, target, addresses)
        except (ApiError, OSError) as error:
            failures.failed(f"{error}; waiting for the API server")
            await anyio.sleep(backoff.delay())
        else:
            failures.succeeded()
            return cluster


async def identify(client: Client, target: Target, addresses: Sequence[str]) -> Cluster:
    """Ask the API server about the cluster, or raise ApiError or OSError.

    If `addresses` is empty, the agent's address is the local one on the route to the API server.
    """
    about = await client.get("/version")
    git_version = _GIT_VERSION.match(str(about.get("gitVersion")))
    if not git_version:
        raise ApiError(NO_STATUS, f"{target.server} does not report a Kubernetes version")
    service = await client.get("/api/v1/namespaces/default/services/kubernetes")
    user = await who_am_i(client)
    if not addresses:
        addresses = [await _local_address(target)]
    has_kindnet = await _has_kindnet(client, user)
    return Cluster(
        uid=uid_of(service),
        version=git_version["version"],
        our_addresses=addresses,
        vendor=git_version["vendor"],
        user=user,
        has_kindnet=has_kindnet,
    )


async def who_am_i(client: Client) -> str:
    """Return the user name under which the API server knows a client."""
    review = await client.create("/apis/authentication.k8s.io/v1/selfsubjectreviews", {})
    return str(review["status"]["userInfo"]["username"])


async def _has_kindnet(client: Client, user: str) -> bool:
    query: dict[str, object] = {"labelSelector": f"app={_KINDNET}", "limit": 1}
    if is_node_identity(user):  # it may list only the pods of its own node
        query["fieldSelector"] = f"spec.nodeName={user.removeprefix(_NODE_USER)}"
    try:
        found = await client.get("/api/v1/namespaces/kube-system/pods", query)
    except ApiError as error:
        if error.code == HTTPStatus.FORBIDDEN:
            return False  # the Node's Ready condition will name the missing permission
        raise
    return bool(found["items"])


async def _local_address(target: Target) -> str:
    """Return the address from which this machine reaches the API server, or its proxy."""
    first_hop = proxy_for(target) or target.server
    host = urlsplit(first_hop).hostname
    found = await anyio.getaddrinfo(host, _ANY_PORT, type=socket.SOCK_DGRAM)
    for family, kind, _, _, address in sorted(found):  # IPv4 first
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(address)  # picks a route, and sends nothing
                return str(probe.getsockname()[0])
        except OSError:
            continue
    raise OSError(f"there is no route to {host}; set --node-ip")
