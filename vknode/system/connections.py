"""Accepting connections within a budget, so that callers cannot use up the agent's descriptors.

A connection counts from the moment it is accepted, before any TLS handshake. It is busy while it
has a request, and idle otherwise. When the budget is spent, the one that has been idle longest is
closed. If all are busy, the new one is. The kubelet API and the health server are the users.
"""

import asyncio
import resource
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from ssl import SSLContext

import anyio

# An exec needs five descriptors, and half of all are kept for pods and the API server.
_DESCRIPTORS_PER_CONNECTION = 10
_MOST_CONNECTIONS = 10_000
_MOST_DESCRIPTORS = 1_000_000
_HANDSHAKE_TIMEOUT = 10
_PAUSE_AFTER_FAILED_ACCEPT = 0.1


def raise_descriptor_limit() -> None:
    """Raise this process's soft limit on open files as far as its hard limit allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MOST_DESCRIPTORS
    if hard != resource.RLIM_INFINITY:
        wanted = min(hard, wanted)
    if 0 <= soft < wanted:  # Linux gives "unlimited" as a negative number
        with suppress(OSError, ValueError):  # macOS allows less than its hard limit says
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def connection_budget() -> int:
    """Return how many connections this process can afford under its limit on open files."""
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft <= 0:  # there is no limit
        return _MOST_CONNECTIONS
    return min(soft // _DESCRIPTORS_PER_CONNECTION, _MOST_CONNECTIONS)


class Connections:
    """This accepts a server's connections, and keeps their number within a budget."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        # These are by descriptor, with the longest idle first. Nothing tells us when one closes,
        # so closed sockets stay here until room is needed or their descriptor is used again.
        self._idle: dict[int, socket.socket] = {}
        self._busy = 0

    async def serve(
        self,
        listener: socket.socket,
        protocol: Callable[[], asyncio.Protocol],
        tls: SSLContext | None = None,
        on_handshake_error: Callable[[str, OSError], None] = lambda address, error: None,
    ) -> None:
        """Accept connections until cancelled, and hand each to a new instance of the protocol."""
        loop = asyncio.get_running_loop()
        timeout = _HANDSHAKE_TIMEOUT if tls else None

        async def shake_hands(peer: socket.socket, address: str) -> None:
            try:
                await loop.connect_accepted_socket(
                    protocol, peer, ssl=tls, ssl_handshake_timeout=timeout
                )
            except OSError as error:
                on_handshake_error(address, error)

        listener.setblocking(False)
        async with anyio.create_task_group() as handshakes:
            while True:
                await anyio.wait_readable(listener)
                try:
                    peer, (address, *_) = listener.accept()
                except OSError:  # the caller has left, or something else has all the descriptors
                    await anyio.sleep(_PAUSE_AFTER_FAILED_ACCEPT)
                    continue
                self._idle.pop(peer.fileno(), None)  # a closed one had this descriptor
                if self._make_room():
                    self._idle[peer.fileno()] = peer
                    handshakes.start_soon(shake_hands, peer, address)
                else:
                    peer.close()

    @contextmanager
    def in_use(self, transport: asyncio.BaseTransport | None) -> Iterator[None]:
        """Keep a connection from being closed for another's sake, while it has a request."""
        peer = self._take_from_idle(transport)
        self._busy += 1
        try:
            yield
        finally:
            self._busy -= 1
            if peer and _is_open(peer):
                self._idle[peer.fileno()] = peer

    @contextmanager
    def outgoing(self) -> Iterator[None]:
        """Count a connection that is made for a caller. Raises ConnectionError if none is free."""
        if not self._make_room():
            raise ConnectionError(f"all {self._budget} of the agent's connections are in use")
        with self.in_use(None):
            yield

    def _take_from_idle(self, transport: asyncio.BaseTransport | None) -> socket.socket | None:
        if not transport:
            return None
        its_socket = transport.get_extra_info("socket")
        if not its_socket:
            return None
        return self._idle.pop(its_socket.fileno(), None)

    def _make_room(self) -> bool:
        """Close an idle connection if the budget is spent, and say whether one more fits."""
        if self._is_full():
            self._idle = {number: peer for number, peer in self._idle.items() if _is_open(peer)}
        if self._is_full() and self._idle:
            longest_idle = next(iter(self._idle))
            peer = self._idle.pop(longest_idle)
            with suppress(OSError):
                peer.shutdown(socket.SHUT_RDWR)  # its transport sees the end, and closes it
        return not self._is_full()

    def _is_full(self) -> bool:
        return len(self._idle) + self._busy >= self._budget


def _is_open(peer: socket.socket) -> bool:
    return peer.fileno() >= 0
