"""Where a connection goes in a cluster that has no network.

The addresses of Services and pods are made up, so this module decides what each one leads to. Its
callers are the API server, through `egress.py`, and real pods, through the agent's relay.

    a Service ──► a real pod that it selects, or else one of its endpoints
    a pod     ──► its port, by way of the provider
    any other ──► the address itself, if that is this machine's or a kubelet's

Nothing else is dialled. A refusal is a ConnectionRefusedError that names the cause.
"""

import random
import socket
from collections.abc import Callable, Iterator, Sequence

import anyio
from anyio.abc import ByteStream

from vknode.agent import Work
from vknode.contract.run import Run
from vknode.dev import stand_in
from vknode.dev.control_plane.ports import LOOPBACK
from vknode.errors import explain
from vknode.host.network.client import RelayedStream, ask_gateway
from vknode.kube.client import Client
from vknode.kube.errors import ApiError
from vknode.kube.objects import Object, full_name_of, internal_ips_of, is_terminal, name_of
from vknode.node.ownership import kubelet_port_of
from vknode.podspec.services import selects, takes_traffic, target_port
from vknode.services.catalogue import endpoints_behind
from vknode.services.endpoints import SERVICE_LABEL
from vknode.system.addresses import is_local


class Router:
    """Makes the connections of one cluster. `current_work` is None until its agent runs."""

    def __init__(
        self, client: Client, current_work: Callable[[], Work | None], stand_in_port: int
    ) -> None:
        self._stand_in_port = stand_in_port
        self._client = client
        self._current_work = current_work

    async def dial(self, host: str, port: int) -> ByteStream:
        """Connect to what stands behind a host and a port, or raise OSError."""
        if host == stand_in.HOST:
            return await anyio.connect_tcp(LOOPBACK, self._stand_in_port)
        try:
            work = self._current_work()
            service = _service_at(work, host) if work else None
            if work and service:
                return await self._dial_service(work, service, port)
            return await self._dial_address(host, port)
        except ApiError as error:
            raise ConnectionRefusedError(str(error)) from error

    async def _dial_service(self, work: Work, service: Object, number: int) -> ByteStream:
        """Connect to a pod of a Service. The agent knows its own pods before any slice does."""
        name = full_name_of(service)
        port = _tcp_port(service, number)
        selected = [run for run, pod in live_pods(work) if is_behind(service, pod)]
        ready = []
        for run in selected:
            assert run.manifest
            target = target_port(port, run.manifest)
            if target and not is_simulated(work, run) and takes_traffic(service, run.manifest):
                ready.append((run, target))
        if ready:
            return await _dial_pod(work, *random.choice(ready))

        if selected and all(is_simulated(work, run) for run in selected):
            raise ConnectionRefusedError(
                f"the pods of the Service {name} are only simulated by vknode dev,"
                " so nothing can answer. A rule with `run` makes them real"
            )
        endpoints = endpoints_behind(port, await self._slices_of(service))
        if not endpoints:
            raise ConnectionRefusedError(f"the Service {name} has no ready endpoint")
        return await self._dial_address(*random.choice(endpoints))

    async def _slices_of(self, service: Object) -> Sequence[Object]:
        namespace = service["metadata"]["namespace"]
        path = f"/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices"
        query = {"labelSelector": f"{SERVICE_LABEL}={name_of(service)}"}
        found = await self._client.get(path, query)
        return list(found["items"] or ())

    async def _dial_address(self, host: str, port: int) -> ByteStream:
        host = self._kubelet_behind(host, port) or host
        resolved = await anyio.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        addresses = [str(address[0]) for *_, address in resolved]
        if all(map(is_local, addresses)):
            return await anyio.connect_tcp(host, port)

        work = self._current_work()
        run = _pod_at(work, host) if work else None
        if work and run:
            return await _dial_pod(work, run, port)
        if await self._is_kubelet(host, port):
            return await anyio.connect_tcp(host, port)
        raise ConnectionRefusedError(f"vknode dev dials nothing off this machine, such as {host}")

    def _kubelet_behind(self, host: str, port: int) -> str | None:
        """Return the agent's address if a Node that it serves has been given this other one."""
        work = self._current_work()
        if work and not work.provider.spec.node_names:
            for node in filter(None, work.provider.nodes.values()):
                addresses = internal_ips_of(node)
                if host in addresses and kubelet_port_of(node) == port:
                    return addresses[-1]
        return None

    async def _is_kubelet(self, host: str, port: int) -> bool:
        """Say whether a Node of another agent's, or a real one, has its kubelet port there."""
        nodes = await self._client.get("/api/v1/nodes")
        for node in nodes["items"] or ():
            addresses = [entry["address"] for entry in node["status"].get("addresses", ())]
            if host in addresses and kubelet_port_of(node) == port:
                return True
        return False


def _service_at(work: Work, host: str) -> Object | None:
    for service in work.pods.service_index.informer.objects.values():
        if host in service["spec"].get("clusterIPs", ()):
            return service
    return None


def _tcp_port(service: Object, number: int) -> Object:
    for port in service["spec"].get("ports", ()):
        if port["port"] == number and port["protocol"] == "TCP":
            return dict(port)
    raise ConnectionRefusedError(f"the Service {full_name_of(service)} has no TCP port {number}")


def live_pods(work: Work) -> Iterator[tuple[Run, Object]]:
    """Yield the run and the manifest of each of the agent's pods that has not ended."""
    for node in work.pods.nodes:
        for run in work.pods.runs_on(node):
            manifest = dict(run.manifest or {})
            if manifest and not is_terminal(manifest):
                yield run, manifest


def _pod_at(work: Work, address: str) -> Run | None:
    for run, manifest in live_pods(work):
        if any(entry["ip"] == address for entry in manifest["status"].get("podIPs", ())):
            return run
    return None


def is_behind(service: Object, manifest: Object) -> bool:
    """Say whether a Service selects a pod, which may be of any namespace."""
    is_neighbour = manifest["metadata"]["namespace"] == service["metadata"]["namespace"]
    return is_neighbour and selects(service, manifest)


def is_simulated(work: Work, run: Run) -> bool:
    return work.provider.client.capabilities_for(run.manifest).simulates


async def _dial_pod(work: Work, run: Run, port: int) -> ByteStream:
    assert run.manifest
    name = full_name_of(dict(run.manifest))
    if is_simulated(work, run):
        raise ConnectionRefusedError(f"the pod {name} is only simulated by vknode dev")
    provider = work.provider.client
    try:
        if provider.has_own_network(run.manifest):
            # As in a cluster, this misses a server that listens only on the pod's loopback.
            gateway = await provider.open_gateway(run)
            return RelayedStream(await ask_gateway(gateway, connect=port, loopback=False))
        return await work.pods.runner.port_forward(run, port)
    except Exception as error:
        raise ConnectionRefusedError(f"port {port} of the pod {name}: {explain(error)}") from error
