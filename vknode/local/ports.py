"""Choosing a port for a program that cannot choose its own."""

import random
import socket
from contextlib import suppress


def reserve_port() -> int:
    """A port that a server can take, but that the system gives to nobody else for a minute."""
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()),
    ):
        server.accept()[0].close()  # the side that closes first is left in TIME_WAIT
        return int(server.getsockname()[1])


def lasting_port() -> int:
    """A free port that is likely to stay free: the system gives none of these to a client."""
    for port in random.sample(range(20000, 30000), 100):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    return reserve_port()
