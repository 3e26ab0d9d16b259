"""Identifies the cluster: its UID, its version, and this host's address towards it."""

import re
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from ipaddress import ip_address
from urllib.parse import urlsplit

import anyio

from vknode.concurrency.backoff import Backoff
from vknode.kube.client import Client
from vknode.kube.errors import ApiError
from vknode.kube.kubeconfig import Target
from vknode.kube.objects import uid_of
from vknode.kube.proxies import proxy_for
from vknode.telemetry.failures import FailureLog

LOOPBACK_HINT = "logs and exec work only if the API server is on this host: else set --node-ip"


@dataclass(frozen=True)
class Cluster:
    uid: str
    """The UID of the Service `default/kubernetes`: it lasts, and a node may read it."""
    version: str
    """Such as `v1.34.3`, without a vendor's suffix."""
    our_addresses: Sequence[str]

    @property
    def only_loopback(self) -> bool:
        return all(ip_address(address).is_loopback for address in self.our_addresses)


async def wait_for_cluster(
    client: Client, target: Target, addresses: Sequence[str], failures: FailureLog
) -> Cluster:
    backoff = Backoff(0.2, 5)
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
    """If `addresses` is empty, use the local address on the route to the API server."""
    about = await client.get("/version")
    if not (version := re.match(r"v\d+\.\d+\.\d+", str(about.get("gitVersion")))):
        raise ApiError(0, f"{target.server} does not report a Kubernetes version")
    service = await client.get("/api/v1/namespaces/default/services/kubernetes")
    return Cluster(uid_of(service), version[0], addresses or [await _local_address(target)])


async def _local_address(target: Target) -> str:
    host = urlsplit(proxy_for(target) or target.server).hostname
    found = await anyio.getaddrinfo(host, 443, type=socket.SOCK_DGRAM)
    for family, kind, _, _, address in sorted(found):  # IPv4 first
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(address)  # picks a route, and sends nothing
                return str(probe.getsockname()[0])
        except OSError:
            continue
    raise OSError(f"there is no route to {host}; set --node-ip")
