"""Which Services a pod with a network of its own can see and reach."""

import pytest
from hypothesis import given, strategies

from tests.support.space import Space
from tests.support.waiting import until
from vknode.host.network.protocol import MOST_PORTS, PieceDecoder, encode_piece
from vknode.services.catalogue import MOST_RECORDS, AgentPlace, reach_of

OUTSIDE = AgentPlace(("api.example", 6443), in_cluster=False, nodes={"slurm"})
HTTP = {"name": "http", "port": 80, "protocol": "TCP"}
NAME = "web.ns.svc.cluster.local"


def service(name="web", namespace="ns", address="10.96.0.5", ports=(HTTP,), **spec):
    spec = {"clusterIP": address, "clusterIPs": [address], "ports": list(ports)} | spec
    return {"metadata": {"namespace": namespace, "name": name}, "spec": spec}


def endpoint_slice(*endpoints, port=8080):
    return {"addressType": "IPv4", "ports": [HTTP | {"port": port}], "endpoints": list(endpoints)}


def endpoint(address, *, ready=True, **fields):
    return {"addresses": [address], "conditions": {"ready": ready}, **fields}


def reach(services, slices=(), place=OUTSIDE):
    return reach_of(services, lambda _: slices, "cluster.local", place)


@pytest.mark.parametrize(
    ("in_cluster", "slices", "dialled"),
    [
        (True, [endpoint_slice(endpoint("10.0.0.1"))], [("10.96.0.5", 80)]),
        (False, None, [("10.96.0.5", 80)]),
        (False, [], []),
        (
            False,
            [endpoint_slice(endpoint("10.0.0.1"), endpoint("10.0.0.2", ready=False))],
            [("10.0.0.1", 8080)],
        ),
    ],
)
def test_an_agent_outside_the_cluster_dials_ready_endpoints(in_cluster, slices, dialled):
    ports = [HTTP, {"name": "dns", "port": 53, "protocol": "UDP"}]
    found = reach([service(ports=ports)], slices, OUTSIDE._replace(in_cluster=in_cluster))
    assert found.destinations == {("10.96.0.5", 80): dialled}
    assert found.catalogue.ports == {"10.96.0.5": [80]}
    assert found.catalogue.addresses == {NAME: ["10.96.0.5"]}
    assert found.catalogue.servers == {f"_http._tcp.{NAME}": [(NAME, 80)]}


def test_a_headless_service_names_its_pods_and_those_on_our_hosts_are_not_relayed():
    pods = endpoint_slice(
        endpoint("10.0.0.1", hostname="db-0"),
        endpoint("10.0.0.2", ready=False),
        endpoint("172.16.0.9", nodeName="slurm"),
    )
    found = reach([service(address="None")], [pods])
    assert found.catalogue.addresses == {
        NAME: ["10.0.0.1", "172.16.0.9"],
        f"db-0.{NAME}": ["10.0.0.1"],
        f"172-16-0-9.{NAME}": ["172.16.0.9"],
    }
    assert found.destinations == {("10.0.0.1", 8080): [("10.0.0.1", 8080)]}


def test_an_external_name_is_an_alias_that_the_agent_never_dials():
    found = reach([service(type="ExternalName", externalName="DB.example.")])
    assert (found.catalogue.aliases, found.destinations) == ({NAME: "db.example"}, {})


def test_a_service_beyond_a_limit_is_left_out_whole_and_those_after_it_are_not():
    many_ports = [HTTP | {"port": port} for port in range(1000, 1000 + MOST_PORTS)]
    many_pods = [endpoint(f"10.1.{n // 250}.{n % 250}") for n in range(MOST_RECORDS // 3)]
    services = [
        service("first"),
        service("ports", address="10.96.0.6", ports=many_ports),
        service("pods", address="None"),
        service("last", address="10.96.0.7"),
    ]
    found = reach(services, [endpoint_slice(*many_pods)], OUTSIDE._replace(in_cluster=True))
    assert found.left_out == ["ns/ports", "ns/pods"]
    assert found.catalogue.ports == {"10.96.0.5": [80], "10.96.0.7": [80]}


def test_a_pod_sees_only_what_it_is_allowed_even_if_it_comes_later(api, space, start, gateway):
    allowed = Space(api, f"{space.name}-allowed")
    other = Space(api, f"{space.name}-other")
    start(others=[allowed.name])
    space.run()
    gateway.wait_for_name("kubernetes.default.svc.cluster.local")
    for where in (other, allowed, space):
        where.create("services", "web", spec={"ports": [{"port": 80}]})
    gateway.wait_for_name(f"web.{space.name}.svc.cluster.local")
    assert set(gateway.catalogue["addresses"]) == {
        "kubernetes.default.svc.cluster.local",
        f"web.{allowed.name}.svc.cluster.local",
        f"web.{space.name}.svc.cluster.local",
    }
    api.delete(space.path("services", "web"))
    until(lambda: len(gateway.catalogue["addresses"]) == 2, "the name to go")


def test_the_api_server_is_reached_and_no_address_that_a_gateway_makes_up(
    api, space, start, gateway
):
    start(permitted=False)
    space.run()
    (address,) = gateway.wait_for_name("kubernetes.default.svc.cluster.local")
    assert gateway.offer("127.0.0.1", api.port) is None
    assert gateway.offer(address, 444) is None
    connection = gateway.offer(address, 443)
    connection.sendall(encode_piece(b"GET / HTTP/1.0\r\n\r\n"))
    assert b"HTTP request to an HTTPS server" in PieceDecoder().feed(connection.recv(1000))


@given(strategies.lists(strategies.binary(min_size=1), max_size=5), strategies.integers(1, 9))
def test_pieces_come_out_whole_however_their_stream_is_cut_up(pieces, size):
    stream = b"".join(map(encode_piece, [*pieces, b""]))
    decoder = PieceDecoder()
    data = b""
    for start in range(0, len(stream), size):
        assert not decoder.has_ended
        data += decoder.feed(stream[start : start + size])
    assert (data, decoder.has_ended) == (b"".join(pieces), True)
