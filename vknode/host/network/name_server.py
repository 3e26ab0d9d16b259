"""The pod's DNS server, over UDP and TCP. `dns_messages.py` has the format.

It answers for the cluster's domain from the catalogue, and for the names in the host's hosts file,
where many sites list their machines. Any other query goes unchanged to the servers in the host's
resolv.conf. The gateway is in the host's network, so it reaches one on the host's loopback too.
Until the first catalogue, no domain is known.
"""

import asyncio
import re
import secrets
import socket
import struct
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from vknode.host.network import dns_messages as dns
from vknode.host.network.dns_messages import DnsQuery, DnsRecord, Name
from vknode.host.network.protocol import Catalogue
from vknode.host.network.streams import in_background, reset

DNS_PORT = 53
_MOST_QUERIES = 128
"""At most so many datagrams are being answered at a time. Others wait in the socket's buffer."""
_MOST_CLIENTS = 64
"""At most so many TCP connections are open at a time."""
_MOST_ALIASES = 8
_MOST_SERVERS = 3  # a resolver reads no more of them
_SERVER_LINE = re.compile(r"^nameserver[ \t]+([0-9a-fA-F:.]+(?:%\w+)?)", re.MULTILINE)
_LENGTH = struct.Struct(">H")
"""This precedes each message over TCP."""
# These are in seconds. A resolver gives a server 5 s, in which two of the host's can be tried.
_UPSTREAM_TIMEOUT = 2
_IDLE_TIMEOUT = 10


class ClusterZone:
    """These are the records of a catalogue. Any that DNS cannot carry is left out."""

    def __init__(self, catalogue: Catalogue) -> None:
        self._domain = dns.name_of(catalogue.domain)
        self._data: dict[Name, dict[int, list[bytes]]] = {}
        self.aliases: dict[Name, Name] = {}
        for name, addresses in catalogue.addresses.items():
            with suppress(ValueError):
                self._add(name, dns.A, [dns.address_data(address) for address in addresses])
        for name, servers in catalogue.servers.items():
            with suppress(ValueError, struct.error):
                self._add(name, dns.SRV, [dns.server_data(*server) for server in servers])
        for name, target in catalogue.aliases.items():
            with suppress(ValueError):
                self.aliases[dns.name_of(name)] = dns.name_of(target)

    def covers(self, name: Name) -> bool:
        return _lower(name)[-len(self._domain) :] == self._domain

    def look_up(self, name: Name, kind: int) -> tuple[int, list[DnsRecord]]:
        """Return the response code and the records for a name that is no alias."""
        by_kind = self._data.get(_lower(name))
        if by_kind is None:
            return dns.NO_SUCH_NAME, []
        return dns.NO_ERROR, [DnsRecord(name, kind, data) for data in by_kind.get(kind, ())]

    def _add(self, name: str, kind: int, data: list[bytes]) -> None:
        self._data.setdefault(dns.name_of(name), {})[kind] = data


class PodNameServer:
    """This answers the pod's queries. The gateway replaces `zone` with each catalogue."""

    def __init__(self) -> None:
        self.zone: ClusterZone | None = None
        self._clients = 0
        self._of_hosts_file = _addresses_in(_text_of("/etc/hosts"))

    async def serve_datagrams(self, server: socket.socket) -> None:
        """Answer the queries that come to a UDP socket, for ever."""
        loop = asyncio.get_running_loop()
        room = asyncio.Semaphore(_MOST_QUERIES)

        async def reply(message: bytes, client: tuple[str, int]) -> None:
            try:
                response = await self.answer(message, over_tcp=False)
                with suppress(OSError):
                    server.sendto(response, client)
            finally:
                room.release()

        while True:
            await asyncio.sleep(0)  # a flood must leave time for the gateway's other work
            with suppress(OSError):
                message, client = await loop.sock_recvfrom(server, dns.LONGEST_MESSAGE)
                if dns.is_query(message):
                    await room.acquire()
                    in_background(reply(message, client))

    def take_connection(self, connection: socket.socket) -> None:
        """Answer the queries of a TCP connection in the background, and then close it."""
        if self._clients >= _MOST_CLIENTS:
            reset(connection)
            return
        self._clients += 1
        in_background(self._serve_connection(connection))

    async def answer(self, message: bytes, *, over_tcp: bool) -> bytes:
        """Return the response to a message that `is_query`."""
        try:
            query = dns.read_query(message)
        except ValueError:
            return dns.write_rejection(message)
        zone = self.zone
        try:
            if zone and zone.covers(query.name):
                code, records = await _resolve(query, zone)
            elif _lower(query.name) in self._of_hosts_file and query.kind in (dns.A, dns.AAAA):
                code, records = dns.NO_ERROR, self._records_of_hosts_file(query)
            else:
                return await _ask_host(message, over_tcp=over_tcp)
        except (OSError, ValueError):
            return dns.write_response(query, dns.SERVER_FAILURE, over_tcp=over_tcp)
        return dns.write_response(query, code, records, over_tcp=over_tcp)

    def _records_of_hosts_file(self, query: DnsQuery) -> list[DnsRecord]:
        if query.kind != dns.A:
            return []
        addresses = self._of_hosts_file[_lower(query.name)]
        return [DnsRecord(query.name, dns.A, address) for address in addresses]

    async def _serve_connection(self, connection: socket.socket) -> None:
        try:
            with connection, suppress(OSError):
                while True:
                    async with asyncio.timeout(_IDLE_TIMEOUT):
                        message = await _receive_framed(connection)
                    if not dns.is_query(message):
                        return
                    response = await self.answer(message, over_tcp=True)
                    async with asyncio.timeout(_IDLE_TIMEOUT):
                        await _send_framed(connection, response)
                    await asyncio.sleep(0)
        finally:
            self._clients -= 1


async def _resolve(query: DnsQuery, zone: ClusterZone) -> tuple[int, list[DnsRecord]]:
    """Return the response code and the records for a name in the zone, and follow its aliases."""
    if query.record_class != dns.INTERNET:
        return dns.REFUSED, []
    name = query.name
    aliases: list[DnsRecord] = []
    while _lower(name) in zone.aliases:
        if len(aliases) == _MOST_ALIASES:
            return dns.SERVER_FAILURE, []
        target = zone.aliases[_lower(name)]
        aliases.append(DnsRecord(name, dns.CNAME, dns.encode_name(target)))
        if query.kind == dns.CNAME:
            return dns.NO_ERROR, aliases
        name = target

    if zone.covers(name):
        code, records = zone.look_up(name, query.kind)
        return code, aliases + records
    message = dns.write_query(secrets.randbits(16), name, query.kind)
    response = await _ask_host(message, over_tcp=False)
    if dns.is_truncated(response):
        response = await _ask_host(message, over_tcp=True)
    return dns.code_of(response), aliases + dns.read_answers(response)


async def _ask_host(message: bytes, *, over_tcp: bool) -> bytes:
    """Return the first useful response of the host's servers. Raises OSError if none responds."""
    response = None
    for server in _servers_of_host():
        with suppress(OSError):
            async with asyncio.timeout(_UPSTREAM_TIMEOUT):
                response = await _ask(server, message, over_tcp=over_tcp)
            if dns.code_of(response) not in (dns.SERVER_FAILURE, dns.REFUSED):
                break
    if not response:
        raise ConnectionError("no name server of the host responds")
    return response


async def _ask(server: str, message: bytes, *, over_tcp: bool) -> bytes:
    loop = asyncio.get_running_loop()
    kind = socket.SOCK_STREAM if over_tcp else socket.SOCK_DGRAM
    found = socket.getaddrinfo(server, DNS_PORT, type=kind, flags=socket.AI_NUMERICHOST)
    family, _, _, _, address = found[0]
    with socket.socket(family, kind) as upstream:
        upstream.setblocking(False)
        await loop.sock_connect(upstream, address)
        if over_tcp:
            await _send_framed(upstream, message)
            response = await _receive_framed(upstream)
        else:
            await loop.sock_sendall(upstream, message)
            response = await loop.sock_recv(upstream, dns.LONGEST_MESSAGE)
    if not dns.is_answer_to(message, response):
        raise ConnectionError(f"{server} has sent something that is no answer")
    return response


def _servers_of_host() -> Sequence[str]:
    """Return the host's name servers as they are now. With none, a resolver tries its own host."""
    return _SERVER_LINE.findall(_text_of("/etc/resolv.conf"))[:_MOST_SERVERS] or ["127.0.0.1"]


def _addresses_in(hosts_file: str) -> dict[Name, list[bytes]]:
    """Return the IPv4 addresses by name, except those of the loopback, which a pod cannot reach."""
    found: dict[Name, list[bytes]] = {}
    for line in hosts_file.lower().splitlines():
        with suppress(ValueError):
            address, *names = line.partition("#")[0].split()
            if not address.startswith("127."):
                data = dns.address_data(address)
                for name in names:
                    found.setdefault(dns.name_of(name), []).append(data)
    return found


def _text_of(path: str) -> str:
    try:
        return Path(path).read_text("utf-8", "replace")
    except OSError:
        return ""


async def _send_framed(connection: socket.socket, message: bytes) -> None:
    await asyncio.get_running_loop().sock_sendall(connection, _LENGTH.pack(len(message)) + message)


async def _receive_framed(connection: socket.socket) -> bytes:
    (length,) = _LENGTH.unpack(await _receive_exactly(connection, _LENGTH.size))
    return await _receive_exactly(connection, length)


async def _receive_exactly(connection: socket.socket, size: int) -> bytes:
    received = b""
    while len(received) < size:
        data = await asyncio.get_running_loop().sock_recv(connection, size - len(received))
        if not data:
            raise ConnectionResetError("the connection has ended")
        received += data
    return received


def _lower(name: Name) -> Name:
    return tuple(label.lower() for label in name)
