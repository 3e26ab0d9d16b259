"""Accepting connections within a budget, so that callers cannot use up the agent's descriptors.

A connection counts from the moment it is accepted, before any TLS handshake. When the budget is
spent, the one that has been idle longest is closed. If all are busy, the new one is.
"""

import asyncio
import resource
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from ssl import SSLContext

import anyio

_DESCRIPTORS_EACH = 10  # an exec needs five, and half of all are kept for pods and the API server
_MOST_CONNECTIONS = 10_000
_MOST_DESCRIPTORS = 1_000_000
_HANDSHAKE_TIMEOUT = 10
_RETRY = 0.1


def raise_descriptor_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MOST_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _MOST_DESCRIPTORS)
    if 0 <= soft < wanted:
        with suppress(OSError, ValueError):  # macOS allows less than its hard limit says
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def connection_budget() -> int:
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return min(soft // _DESCRIPTORS_EACH, _MOST_CONNECTIONS) if soft > 0 else _MOST_CONNECTIONS


class Connections:
    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._idle: dict[int, socket.socket] = {}  # by descriptor, the longest idle first
        self._busy = 0

    async def serve(
        self,
        listener: socket.socket,
        protocol: Callable[[], asyncio.Protocol],
        tls: SSLContext | None = None,
    ) -> None:
        loop, timeout = asyncio.get_running_loop(), _HANDSHAKE_TIMEOUT if tls else None

        async def shake_hands(peer: socket.socket) -> None:
            with suppress(OSError):
                await loop.connect_accepted_socket(
                    protocol, peer, ssl=tls, ssl_handshake_timeout=timeout
                )

        listener.setblocking(False)
        async with anyio.create_task_group() as handshakes:
            while True:
                await anyio.wait_readable(listener)
                try:
                    peer, _ = listener.accept()
                except OSError:  # the caller has left, or something else has all the descriptors
                    await anyio.sleep(_RETRY)
                    continue
                self._idle.pop(peer.fileno(), None)  # a closed one had this number
                if self._make_room():
                    self._idle[peer.fileno()] = peer
                    handshakes.start_soon(shake_hands, peer)
                else:
                    peer.close()

    @contextmanager
    def in_use(self, transport: asyncio.BaseTransport | None) -> Iterator[None]:
        """Keep a connection from being closed for another's sake, while it has a request."""
        held = transport.get_extra_info("socket") if transport else None
        peer = self._idle.pop(held.fileno(), None) if held else None
        self._busy += 1
        try:
            yield
        finally:
            self._busy -= 1
            if peer and peer.fileno() >= 0:
                self._idle[peer.fileno()] = peer

    @contextmanager
    def outgoing(self) -> Iterator[None]:
        """Count a connection that is made for a caller. Raises ConnectionError if none is free."""
        if not self._make_room():
            raise ConnectionError(f"all {self._budget} of the agent's connections are in use")
        with self.in_use(None):
            yield

    def _make_room(self) -> bool:
        if len(self._idle) + self._busy >= self._budget:
            self._idle = {number: peer for number, peer in self._idle.items() if peer.fileno() >= 0}
        if self._idle and len(self._idle) + self._busy >= self._budget:
            with suppress(OSError):  # its transport sees the end, and closes it
                self._idle.pop(next(iter(self._idle))).shutdown(socket.SHUT_RDWR)
        return len(self._idle) + self._busy < self._budget
