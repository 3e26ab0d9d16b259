"""Choosing a port on loopback for a program that cannot choose its own.

Between our choice and the program's start, the system could give the port to somebody else. The
two ways of choosing here each make that unlikely.
"""

import random
import socket
from contextlib import suppress

LOOPBACK = "127.0.0.1"

_BELOW_EPHEMERAL_PORTS = range(20000, 30000)  # by default, Linux gives clients those from 32768
_ATTEMPTS = 100


def reserve_port() -> int:
    """Return a port that a server can take, but that the system gives nobody else for a minute."""
    with (
        socket.create_server((LOOPBACK, 0)) as server,
        socket.create_connection(server.getsockname()),
    ):
        accepted, _ = server.accept()
        accepted.close()  # the side that closes first is left in TIME_WAIT
        return int(server.getsockname()[1])


def lasting_port() -> int:
    """Return a free port that is likely to stay free, since the system gives it to no client."""
    for port in random.sample(_BELOW_EPHEMERAL_PORTS, _ATTEMPTS):
        with suppress(OSError), socket.create_server((LOOPBACK, port)):
            return port
    return reserve_port()


def https_url(port: int) -> str:
    """Return the URL of a server that listens on this port of loopback."""
    return f"https://{LOOPBACK}:{port}"
