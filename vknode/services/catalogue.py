"""Which of the cluster's Services a pod may see, and where the agent takes each connection. No I/O.

The relay bypasses NetworkPolicy, so a pod gets only the API server, the Services of its own
namespace and those of `serviceNamespaces`. The gateway gets the `Catalogue`, but is not trusted
with it: the agent looks up every connection in `Reach.destinations` itself.

Names are those of Kubernetes' DNS specification. Only TCP and IPv4 are relayed.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from vknode.host.network.protocol import MOST_PORTS, Catalogue
from vknode.kube.objects import Object, full_name_of
from vknode.podspec.services import is_headless

MOST_RECORDS = 10_000
"""A catalogue has at most so many addresses, ports and other records in all."""
API_SERVER = "default/kubernetes"

Address: TypeAlias = tuple[str, int]
SlicesOf: TypeAlias = Callable[[Object], Sequence[Object] | None]
"""This gives a Service's EndpointSlices, or None if the agent may not read them."""


class AgentPlace(NamedTuple):
    """This says from where the agent dials."""

    api_server: Address
    in_cluster: bool
    """If True, cluster IPs work for the agent. Otherwise it dials a Service's endpoints."""
    nodes: Collection[str]
    """Pods of these nodes that have an address are on their host's network, as the gateway is."""


@dataclass(frozen=True)
class Reach:
    """This is all of the cluster that the pods of one namespace can reach."""

    catalogue: Catalogue
    destinations: dict[Address, list[Address]] = field(default_factory=dict)
    """For each address that a pod may dial, the agent dials one of these."""
    left_out: list[str] = field(default_factory=list)
    """These Services did not fit within the limits."""


def reach_of(
    services: Iterable[Object], slices_of: SlicesOf, domain: str, place: AgentPlace
) -> Reach:
    """Return what a pod reaches that may call these Services. The first come first at a limit."""
    reach = Reach(Catalogue(domain=domain))
    port_numbers: set[int] = set()
    record_count = 0
    for service in services:
        part = _reach_of_one(service, slices_of(service), domain, place)
        its_ports = {port for _, port in part.destinations}
        its_count = _count_records(part)
        if len(port_numbers | its_ports) > MOST_PORTS or record_count + its_count > MOST_RECORDS:
            reach.left_out.append(full_name_of(service))
            continue
        port_numbers |= its_ports
        record_count += its_count
        for dialled, candidates in part.destinations.items():
            reach.destinations.setdefault(dialled, candidates)
        reach.catalogue.addresses.update(part.catalogue.addresses)
        reach.catalogue.aliases.update(part.catalogue.aliases)
        reach.catalogue.servers.update(part.catalogue.servers)
    for address, port in reach.destinations:
        reach.catalogue.ports.setdefault(address, []).append(port)
    return reach


def _reach_of_one(
    service: Object, slices: Sequence[Object] | None, domain: str, place: AgentPlace
) -> Reach:
    metadata = service["metadata"]
    name = f"{metadata['name']}.{metadata['namespace']}.svc.{domain}"
    reach = Reach(Catalogue(domain=domain))
    if service["spec"].get("type") == "ExternalName":
        reach.catalogue.aliases[name] = service["spec"]["externalName"].lower().rstrip(".")
    elif is_headless(service):
        _add_headless(reach, name, slices or (), place)
    else:
        _add_cluster_ip(reach, name, service, slices, place)
    return reach


def _add_cluster_ip(
    reach: Reach, name: str, service: Object, slices: Sequence[Object] | None, place: AgentPlace
) -> None:
    addresses = [address for address in service["spec"].get("clusterIPs", ()) if ":" not in address]
    if not addresses:
        return
    (cluster_ip,) = addresses
    reach.catalogue.addresses[name] = [cluster_ip]
    for port in _tcp_ports(service["spec"]):
        dialled = (cluster_ip, port["port"])
        if full_name_of(service) == API_SERVER:
            reach.destinations[dialled] = [place.api_server]
        elif place.in_cluster or slices is None:
            reach.destinations[dialled] = [dialled]
        else:
            reach.destinations[dialled] = endpoints_behind(port, slices)
        if port.get("name"):
            reach.catalogue.servers[_server_name(port, name)] = [(name, port["port"])]


def _add_headless(reach: Reach, name: str, slices: Sequence[Object], place: AgentPlace) -> None:
    catalogue = reach.catalogue
    for endpoint_slice in slices:
        if endpoint_slice["addressType"] != "IPv4":
            continue
        for endpoint in _ready_endpoints(endpoint_slice):
            address = endpoint["addresses"][0]
            label = endpoint.get("hostname") or address.replace(".", "-")
            own_name = f"{label}.{name}"
            _add_once(catalogue.addresses.setdefault(name, []), address)
            _add_once(catalogue.addresses.setdefault(own_name, []), address)
            for port in _tcp_ports(endpoint_slice):
                if endpoint.get("nodeName") not in place.nodes:
                    reach.destinations[address, port["port"]] = [(address, port["port"])]
                if port.get("name"):
                    servers = catalogue.servers.setdefault(_server_name(port, name), [])
                    servers.append((own_name, port["port"]))


def endpoints_behind(port: Object, slices: Sequence[Object]) -> list[Address]:
    """Return the ready endpoints of one of a Service's ports, which slices know by its name."""
    found = []
    for endpoint_slice in slices:
        if endpoint_slice["addressType"] == "FQDN":  # kube-proxy ignores these too
            continue
        for its_port in _tcp_ports(endpoint_slice):
            if its_port.get("name", "") == port.get("name", ""):
                for endpoint in _ready_endpoints(endpoint_slice):
                    found.append((endpoint["addresses"][0], its_port["port"]))
    return found


def _ready_endpoints(endpoint_slice: Object) -> Iterator[Object]:
    for endpoint in endpoint_slice.get("endpoints") or ():
        if endpoint.get("conditions", {}).get("ready", True):
            yield endpoint


def _tcp_ports(holder: Mapping[str, list[Object] | None]) -> list[Object]:
    """Return the TCP ports in a Service's spec, or in an EndpointSlice."""
    ports = holder.get("ports") or ()
    return [port for port in ports if port.get("protocol") == "TCP" and port.get("port")]


def _server_name(port: Object, name: str) -> str:
    return f"_{port['name']}._tcp.{name}"


def _add_once(addresses: list[str], address: str) -> None:
    if address not in addresses:
        addresses.append(address)


def _count_records(reach: Reach) -> int:
    catalogue = reach.catalogue
    addresses = sum(map(len, catalogue.addresses.values()))
    servers = sum(map(len, catalogue.servers.values()))
    return addresses + servers + len(catalogue.aliases) + len(reach.destinations)
