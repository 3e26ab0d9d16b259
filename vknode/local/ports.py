"""Choosing a port for a program that cannot choose its own."""

import socket


def reserve_port() -> int:
    """A port that a server can take, but that the system gives to nobody else for a minute."""
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()),
    ):
        server.accept()[0].close()  # the side that closes first is left in TIME_WAIT
        return int(server.getsockname()[1])
