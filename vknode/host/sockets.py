"""The listening TCP sockets of this network, as Linux lists them. This blocks.

Netlink is asked first, as `ss` does. A read of `/proc/net/tcp` makes the kernel walk its whole
table of connections, which takes several milliseconds even when that is empty. `listeners.py` goes
on to find out whose the sockets are.
"""

import os
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path

_AF_NETLINK = 16
_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_DUMP_REQUEST = 0x301  # NLM_F_REQUEST | NLM_F_DUMP
_TCP_LISTEN = 10
_BUFFER_SIZE = 64 * 1024
_ADDRESS_SIZES = {socket.AF_INET: 4, socket.AF_INET6: 16}

_HEADER = struct.Struct("=IH10x")
"""This is the length and the type of an `nlmsghdr`."""
_REQUEST = struct.Struct("=IHH8xBB2xI48x")
"""This is an `nlmsghdr` with flags, then the family, protocol and states of `inet_diag_req_v2`."""
_ANSWER = struct.Struct("=4x2s2x16s40xII")
"""This is the port, address, user and inode of an `inet_diag_msg`."""
_ERROR = struct.Struct("=i")
"""This is the body of the last message: a negated error number, or 0."""


@dataclass(frozen=True)
class Socket:
    """This is a listening socket. A process that has it open shows its inode in `/proc`."""

    address: str
    port: int
    user: int
    inode: int


def listening_on(port: int) -> list[Socket]:
    """Return the sockets that listen on a port, at any address, with those of IPv4 first."""
    try:
        found = [*_from_netlink(socket.AF_INET), *_from_netlink(socket.AF_INET6)]
    except OSError:  # the kernel lacks the module, or a filter forbids the call
        found = [*_from_proc("tcp"), *_from_proc("tcp6")]
    return [entry for entry in found if entry.port == port]


def _from_netlink(family: socket.AddressFamily) -> Iterator[Socket]:
    states = 1 << _TCP_LISTEN
    request = _REQUEST.pack(
        _REQUEST.size, _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST, family, socket.IPPROTO_TCP, states
    )
    with socket.socket(_AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(request)
        unread = b""
        while True:
            if not unread:  # each datagram holds some whole messages
                unread = kernel.recv(_BUFFER_SIZE)
            length, kind = _HEADER.unpack_from(unread)
            if kind != _SOCK_DIAG_BY_FAMILY:
                _check_last_message(unread)
                return
            port, padded_address, user, inode = _ANSWER.unpack_from(unread, _HEADER.size)
            address = ip_address(padded_address[: _ADDRESS_SIZES[family]])
            yield Socket(str(address), int.from_bytes(port), user, inode)
            unread = unread[length:]


def _check_last_message(message: bytes) -> None:
    (negated,) = _ERROR.unpack_from(message, _HEADER.size)
    if negated:
        raise OSError(-negated, os.strerror(-negated))


def _from_proc(table: str) -> Iterator[Socket]:
    # A host without IPv6 has no table for it.
    with suppress(FileNotFoundError), Path("/proc/self/net", table).open() as lines:
        next(lines)  # the first line has the headings
        for line in lines:
            _, local, _, state, _, _, _, user, _, inode, *_ = line.split()
            if int(state, 16) == _TCP_LISTEN:
                address, _, port = local.partition(":")
                yield Socket(_decode_address(address), int(port, 16), int(user), int(inode))


def _decode_address(printed: str) -> str:
    """Decode an address that is printed as 32-bit words in the host's byte order."""
    words = struct.iter_unpack(">I", bytes.fromhex(printed))
    packed = b"".join(struct.pack("=I", word) for (word,) in words)
    return str(ip_address(packed))
