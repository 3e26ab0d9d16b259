"""What the DNS server of a pod's own network answers from a catalogue, with no socket."""

from contextlib import suppress

import pytest
from hypothesis import given, strategies

from vknode.host.network import dns_messages as dns
from vknode.host.network.name_server import ClusterZone, PodNameServer
from vknode.host.network.protocol import Catalogue

QUERY = dns.write_query(1, dns.name_of("web.local"), dns.A)
EDNS_WITH_1232_BYTES = bytes.fromhex("00 0029 04d0 00000000 0000")


@pytest.fixture
def server():
    server = PodNameServer()
    catalogue = Catalogue(
        domain="local",
        addresses={
            "web.local": [f"192.0.2.{number}" for number in range(100)],
            "empty.local": [],
            "bad.local": ["::1"],
            f"{'x' * 64}.local": ["192.0.2.1"],
        },
        aliases={"loop.local": "loop.local", "dangling.local": "missing.local"},
    )
    server.zone = ClusterZone(catalogue)
    return server


@pytest.mark.parametrize(
    ("name", "kind", "code", "answers"),
    [
        ("web.local", dns.SRV, dns.NO_ERROR, []),
        ("empty.local", dns.A, dns.NO_ERROR, []),
        ("bad.local", dns.A, dns.NO_SUCH_NAME, []),
        ("loop.local", dns.A, dns.SERVER_FAILURE, []),
        ("loop.local", dns.CNAME, dns.NO_ERROR, [dns.CNAME]),
        ("dangling.local", dns.A, dns.NO_SUCH_NAME, [dns.CNAME]),
    ],
)
async def test_a_name_without_addresses_gets_the_right_code(server, name, kind, code, answers):
    response = await server.answer(dns.write_query(1, dns.name_of(name), kind), over_tcp=False)
    kinds = [record.kind for record in dns.read_answers(response)]
    assert (dns.code_of(response), kinds) == (code, answers)


async def test_a_datagram_holds_as_much_as_its_client_takes(server):
    with_edns = QUERY[:11] + b"\1" + QUERY[12:] + EDNS_WITH_1232_BYTES
    for query, size in ((QUERY, 512), (with_edns, 1232)):
        response = await server.answer(query, over_tcp=False)
        assert dns.is_truncated(response)
        assert size - 16 < len(response) <= size
    whole = await server.answer(QUERY, over_tcp=True)
    assert (dns.is_truncated(whole), len(dns.read_answers(whole))) == (False, 100)


@given(strategies.integers(0, len(QUERY)), strategies.binary(max_size=300))
def test_reading_a_damaged_message_raises_nothing_but_value_error(kept, rest):
    for read in (dns.read_query, dns.read_answers):
        with suppress(ValueError):
            read(QUERY[:kept] + rest)
