"""How a probe or a hook connects to a pod whose address only the pod itself can reach.

The runtime hands out sockets that belong to the pod's network. A connection from one of them is
like any other, and takes no place among those that the pod's gateway relays.
"""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from vknode.containers.probes.verdicts import CheckFailed
from vknode.contract.run import Run


@dataclass(frozen=True)
class WayIntoPod:
    """This leads to one host in a pod's own network."""

    addresses: Sequence[str]
    """These are the host's addresses there, in the order in which to try them."""
    new_sockets: Callable[[], Awaitable[list[socket.socket]]]
    """This returns an unconnected socket for each IP version. Its errors are no verdict."""

    async def connect(self, port: int) -> socket.socket:
        """Return a connected socket, or raise CheckFailed."""
        spare = await self.new_sockets()
        causes: list[OSError] = []
        try:
            for address in self.addresses:
                try:
                    return await _connected(take_socket(spare, address), address, port)
                except OSError as error:
                    causes.append(error)
        finally:
            close_sockets(spare)
        raise CheckFailed(str(causes[0]))


@runtime_checkable
class OwnNetwork(Protocol):
    """A runtime whose pods may have such a network implements this."""

    def _way_into_pod(self, run: Run, host: str) -> WayIntoPod | None:
        """Return the way to a host in the pod's network, or None to connect from this host."""


def take_socket(spare: list[socket.socket], address: str) -> socket.socket:
    """Remove the socket that suits an address from a list, and return it. Raises OSError."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    for candidate in spare:
        if candidate.family == family:
            spare.remove(candidate)
            return candidate
    raise OSError(f"the pod's network cannot reach {address}")


def close_sockets(spare: list[socket.socket]) -> None:
    while spare:
        spare.pop().close()


async def _connected(connection: socket.socket, address: str, port: int) -> socket.socket:
    try:
        await asyncio.get_running_loop().sock_connect(connection, (address, port))
    except BaseException:
        connection.close()
        raise
    return connection
