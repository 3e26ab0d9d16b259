"""The login helper's side of `formats/handshake.py`, by which a bridge connects back. This blocks.

The listener exists only between two lines of the bridge, and only on the address at which Slurm
reaches `srun`. It never waits for a caller, so a stranger cannot stall it. One who floods it can at
worst make the channel use the standard I/O.
"""

import hmac
import ipaddress
import os
import secrets
import select
import socket
import time
from contextlib import ExitStack, suppress

from vknode.providers.slurm.formats import handshake
from vknode.providers.slurm.site.failures import Failure

_START_TIMEOUT = 120
_ANSWER_TIMEOUT = 20
_LONGEST_LINE = 4096
_BACKLOG = 1024


def meet_bridge(from_srun: int, to_srun: int) -> socket.socket | None:
    """Return the bridge's direct connection, or None if the frames are to go through `srun`.

    Raise EOFError or BrokenPipeError if `srun` ends first, and Failure if it takes too long.
    """
    address = _read_greeting(from_srun)
    deadline = time.monotonic() + _ANSWER_TIMEOUT
    listener = _listen(address)
    if not listener:
        os.write(to_srun, b"\n")
        _read_line(from_srun, deadline)
        return None
    with listener:
        invitation = handshake.Invitation(
            port=listener.getsockname()[1],
            bridge_proof=secrets.token_bytes(handshake.PROOF_SIZE),
            helper_proof=secrets.token_bytes(handshake.PROOF_SIZE),
        )
        os.write(to_srun, invitation.encode() + b"\n")
        connection = None
        while not connection and from_srun not in _wait(deadline, from_srun, listener.fileno()):
            connection = _accept(listener, invitation)
    with ExitStack() as unless_used:
        if connection:
            unless_used.enter_context(connection)
        if _read_line(from_srun, deadline) != handshake.DIRECT:
            return None
        unless_used.pop_all()
    return connection


def _read_greeting(from_srun: int) -> str:
    """Pass over whatever the site's prolog prints, and return the address that the bridge names."""
    deadline = time.monotonic() + _START_TIMEOUT
    while True:
        line = _read_line(from_srun, deadline)
        if line.startswith(handshake.GREETING):
            return line.removeprefix(handshake.GREETING).decode(errors="replace")


def _listen(address: str) -> socket.socket | None:
    """Return a listener, or None if the address is not this host's, as behind NAT."""
    try:
        parsed = ipaddress.ip_address(address)
        if parsed.is_unspecified:
            return None
        family = socket.AF_INET6 if parsed.version == 6 else socket.AF_INET
        listener = socket.create_server((address, 0), family=family, backlog=_BACKLOG)
    except (OSError, ValueError):
        return None
    listener.setblocking(False)
    # The kernel keeps a caller to itself until that has sent something.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, _ANSWER_TIMEOUT)
    return listener


def _accept(listener: socket.socket, invitation: handshake.Invitation) -> socket.socket | None:
    """Take the next caller, and return its connection if it has already sent the bridge's proof."""
    try:
        connection, _ = listener.accept()
    except OSError:
        return None
    with suppress(OSError):
        proof = connection.recv(handshake.PROOF_SIZE, socket.MSG_DONTWAIT)
        if hmac.compare_digest(proof, invitation.bridge_proof):
            for option in handshake.SOCKET_OPTIONS:
                connection.setsockopt(*option)
            connection.sendall(invitation.helper_proof)
            return connection
    connection.close()
    return None


def _read_line(descriptor: int, deadline: float) -> bytes:
    """Return a line, or a part of a long one. Read by the byte, to leave all that follows it."""
    line = b""
    while len(line) < _LONGEST_LINE:
        _wait(deadline, descriptor)
        byte = os.read(descriptor, 1)
        if not byte:
            raise EOFError
        if byte == b"\n":
            break
        line += byte
    return line


def _wait(deadline: float, *descriptors: int) -> list[int]:
    """Return those of the descriptors that can be read, as soon as there is one."""
    poller = select.poll()
    for descriptor in descriptors:
        poller.register(descriptor, select.POLLIN)
    milliseconds = 1000 * (deadline - time.monotonic())
    ready = poller.poll(milliseconds) if milliseconds > 0 else []
    if not ready:
        raise Failure("srun has not reached the pod's job in time")
    return [descriptor for descriptor, _ in ready]
