"""What is said on a gateway's Unix socket. This needs only Python itself, and does no I/O.

Each connection begins with one request and its answer, each a line of JSON. The answer is `{}`, or
`{"error": TEXT}` before the gateway hangs up. Any byte stream can carry a connection, so the agent
reaches a gateway on its own host and one in a Slurm job in the same way.

    {"connect": PORT, "loopback": BOOL}   Connect to the pod, at its address or on its loopback.
                                          Pieces follow, in both directions.
    {"accept": NUMBER}                    Take a connection that the pod has made. Pieces follow.
    {"serve": true}                       Be the pod's way into the cluster. More lines follow:

        agent    {"catalogue": {…}}                               this replaces the last one
        gateway  {"offer": NUMBER, "address": IP, "port": PORT}   the pod has connected to this
        agent    {"refuse": NUMBER}                               or else it sends `accept`

A new `serve` replaces the one before it, and is offered every connection that still waits. With
none, the gateway keeps the last catalogue, and resets a connection after `OFFER_TIMEOUT`.

A piece is a length of four bytes, and so many bytes. An empty one ends its direction cleanly.
A Unix socket cannot carry a reset, so a hang-up before that piece stands for one.

The runtime and the shims on the gateway's own host also ask these:

    {"describe": true}   The answer has `started_at`, in seconds since 1970.
    {"wait": SECONDS}    Answer once there has been a catalogue, or the gateway is so old.
    {"join": true}       The descriptors of the pod's namespaces come with the answer, in the order
                         in which to enter them. The connection then lasts as long as the gateway.
    {"sockets": true}    A new TCP socket of the pod's network comes with it, for each IP version.
    {"stop": true}       End. There is no answer, and the connection closes once that is done.

A running gateway meets later agents, so these messages may be added to but never changed.
"""

import json
import struct
from dataclasses import asdict, dataclass, field
from typing import Any, Self

VERSION = 1
"""Each request has this as its `version`."""
OFFER_TIMEOUT = 30
"""A connection of the pod waits for so many seconds until an agent accepts or refuses it."""
MOST_CONNECTIONS = 512
"""A pod has at most so many relayed connections at a time, in each direction."""
MOST_PORTS = 512
"""A catalogue has at most so many different port numbers."""
LINE_LIMIT = 4 * 2**20
_LENGTH = struct.Struct("!I")


@dataclass(frozen=True, kw_only=True)
class Catalogue:
    """This is all of the cluster that one pod may see and reach.

    Names are in lower case and fully qualified, with no dot at the end.
    """

    domain: str
    """The gateway answers for names under this domain, and asks the host's resolver for others."""
    ports: dict[str, list[int]] = field(default_factory=dict)
    """These TCP ports of these IPv4 addresses are relayed by the agent."""
    addresses: dict[str, list[str]] = field(default_factory=dict)
    """These are the A records, by name."""
    aliases: dict[str, str] = field(default_factory=dict)
    """These are the CNAME records, by name. The target may be outside the domain."""
    servers: dict[str, list[tuple[str, int]]] = field(default_factory=dict)
    """These are the SRV records, by name: each is a target and a port."""

    def encode(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def decode(cls, fields: dict[str, Any]) -> Self:
        """Read a catalogue, and pass over any key that a later release has added."""
        servers = {
            name: [(target, port) for target, port in records]
            for name, records in fields["servers"].items()
        }
        return cls(
            domain=fields["domain"],
            ports=fields["ports"],
            addresses=fields["addresses"],
            aliases=fields["aliases"],
            servers=servers,
        )


def encode_line(**fields: object) -> bytes:
    return json.dumps(fields).encode() + b"\n"


def encode_piece(data: bytes) -> bytes:
    return _LENGTH.pack(len(data)) + data


class PieceDecoder:
    """This takes the lengths out of a stream of pieces. It keeps none of their data."""

    def __init__(self) -> None:
        self._length = b""  # these are the bytes of the next length that have come so far
        self._missing = 0
        self.has_ended = False

    def feed(self, received: bytes) -> bytes:
        """Return the data in the next bytes of the stream."""
        rest = memoryview(received)
        parts = []
        while rest and not self.has_ended:
            if self._missing:
                part = rest[: self._missing]
                parts.append(part)
                self._missing -= len(part)
            else:
                part = rest[: _LENGTH.size - len(self._length)]
                self._take_length(part)
            rest = rest[len(part) :]
        return b"".join(parts)

    def _take_length(self, part: memoryview) -> None:
        self._length += part
        if len(self._length) == _LENGTH.size:
            (self._missing,) = _LENGTH.unpack(self._length)
            self._length = b""
            self.has_ended = not self._missing
