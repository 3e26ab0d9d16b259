"""The connections that a pod makes to the cluster, from the gateway's listeners to the agent.

The gateway has one listener for each port number of the catalogue, on the cluster's side of
`links.py`. A connection's own address there is the one that the pod asked for. It is offered to the
agent that serves the pod, and waits until that accepts or refuses it.
"""

import asyncio
import itertools
import socket
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from ipaddress import IPv4Address

from vknode.host.network.addresses import NAME_SERVER_ADDRESS, POD_ADDRESS, ROUTER_ADDRESS
from vknode.host.network.links import PodLinks
from vknode.host.network.name_server import DNS_PORT, PodNameServer
from vknode.host.network.protocol import MOST_CONNECTIONS, MOST_PORTS, OFFER_TIMEOUT
from vknode.host.network.streams import Acceptor, GatewayCaller, relay, reset

_PORT_NUMBERS = range(1, 2**16)
_ANY_ADDRESS = "0.0.0.0"


@dataclass(frozen=True)
class _WaitingConnection:
    """This is a connection of the pod that no agent has taken yet."""

    connection: socket.socket
    address: str
    port: int
    expiry: asyncio.TimerHandle


class OutboundConnections:
    """This takes the pod's TCP connections to the cluster's side, those for DNS included."""

    def __init__(self, links: PodLinks, name_server: PodNameServer) -> None:
        self._links = links
        self._name_server = name_server
        self._targets: set[tuple[str, int]] = set()
        self._listeners = {DNS_PORT: self._listen(DNS_PORT)}
        self._numbers = itertools.count(1)
        self._waiting: dict[int, _WaitingConnection] = {}
        self._relayed = Counter[str]()  # this counts the accepted connections, by address
        self._has_news = asyncio.Event()

    @property
    def count(self) -> int:
        """Return the number of connections that wait or are being relayed."""
        return len(self._waiting) + self._relayed.total()

    def listen_for(self, ports: Mapping[str, Sequence[int]]) -> None:
        """Take connections to these ports of these addresses from now on, and to no others."""
        targets = {
            (address, port)
            for address, numbers in ports.items()
            for port in numbers
            if _can_be_routed(address) and isinstance(port, int) and port in _PORT_NUMBERS
        }
        lowest = sorted({port for _, port in targets})[:MOST_PORTS]
        wanted = {DNS_PORT, *lowest}
        for port in self._listeners.keys() - wanted:
            self._listeners.pop(port).close()
        for port in wanted - self._listeners.keys():
            self._listeners[port] = self._listen(port)
        self._targets = targets

        # A connection that is open outlasts its Service, and so needs its route.
        in_use = {*self._relayed, *(waiting.address for waiting in self._waiting.values())}
        self._links.route(in_use | set(filter(_can_be_routed, ports)))

    async def offer_forever(self, agent: GatewayCaller) -> None:
        """Offer an agent each connection that waits now, and each later one."""
        offered = 0
        while True:
            self._has_news.clear()
            for number, waiting in list(self._waiting.items()):
                if number > offered:
                    offered = number
                    await agent.send(offer=number, address=waiting.address, port=waiting.port)
            await self._has_news.wait()

    async def accept(self, number: int, caller: GatewayCaller) -> None:
        """Relay a waiting connection until it ends. Raises ValueError if there is none."""
        waiting = self._waiting.pop(number, None)
        if not waiting:
            raise ValueError(f"no connection with the number {number} is waiting")
        waiting.expiry.cancel()
        self._relayed[waiting.address] += 1
        try:
            with waiting.connection:
                await relay(caller, waiting.connection)
        finally:
            self._relayed -= Counter([waiting.address])

    def refuse(self, number: int) -> None:
        waiting = self._waiting.pop(number, None)
        if waiting:
            waiting.expiry.cancel()
            reset(waiting.connection)

    def _listen(self, port: int) -> Acceptor:
        listener = self._links.cluster_side.new_socket()
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((_ANY_ADDRESS, port))
        listener.listen(MOST_CONNECTIONS)
        return Acceptor(listener, self._take)

    def _take(self, connection: socket.socket) -> None:
        address, port = connection.getsockname()
        if (address, port) == (NAME_SERVER_ADDRESS, DNS_PORT):
            self._name_server.take_connection(connection)
            return
        is_full = self.count >= MOST_CONNECTIONS
        if is_full or (address, port) not in self._targets:
            reset(connection)
            return
        number = next(self._numbers)
        expiry = asyncio.get_running_loop().call_later(OFFER_TIMEOUT, self.refuse, number)
        self._waiting[number] = _WaitingConnection(connection, address, port, expiry)
        self._has_news.set()


def _can_be_routed(text: str) -> bool:
    """Say whether a text is an IPv4 address that the pod's network does not need for itself."""
    try:
        address = IPv4Address(text)
    except ValueError:
        return False
    if address.is_loopback or address.is_unspecified or address.is_multicast:
        return False
    return text not in (POD_ADDRESS, ROUTER_ADDRESS, NAME_SERVER_ADDRESS)
