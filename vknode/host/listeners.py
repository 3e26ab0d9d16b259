"""Who listens on a TCP port, so that no pod is taken for another on the network that they share.

Linux lists each listening socket with its inode, and `sockets.py` reads that list. The socket is a
pod's own if a process below one of the pod's shims has that inode open. A shim adopts orphans, so
that includes a daemon. This blocks, and needs no psutil. For other systems,
`providers/process/descendants.py` has a `listeners_on` too.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path

from vknode.host.container import HostContainer
from vknode.host.shim.processes import parents_by_pid
from vknode.host.sockets import Socket, listening_on

# A socket that is bound to one of these gets connections to any address of this IP version.
_WILDCARDS_BY_VERSION: dict[int, list[IPv4Address | IPv6Address]] = {
    4: [IPv4Address("0.0.0.0"), IPv6Address("::")],
    6: [IPv6Address("::")],
}
_REAL_USER = re.compile(rb"^Uid:\s+([0-9]+)", re.MULTILINE)


@dataclass(frozen=True)
class Listener:
    """This is a socket that listens on the port in question, and whether the pod has it."""

    address: str
    is_own: bool


def reached_at(address: str, listeners: Sequence[Listener]) -> list[Listener]:
    """Return the listeners that may get a connection. There are several with SO_REUSEPORT."""
    target = _comparable(address)
    wildcards = _WILDCARDS_BY_VERSION[target.version]
    for bound in (target, *wildcards):  # the kernel prefers them in this order
        found = [listener for listener in listeners if _comparable(listener.address) == bound]
        if found:
            return found
    return []


def _comparable(address: str) -> IPv4Address | IPv6Address:
    """Parse an address without its zone, and as IPv4 if it is such an address mapped into IPv6."""
    without_zone, _, _ = address.partition("%")
    parsed = ip_address(without_zone)
    if isinstance(parsed, IPv6Address) and parsed.ipv4_mapped:
        return parsed.ipv4_mapped
    return parsed


def listeners_on(port: int, containers: Iterable[HostContainer], known: set[int]) -> list[Listener]:
    """Return a port's listeners, and say of each whether one of the containers has it.

    `known` collects the inodes that they were seen to have, which spares later calls the search.
    """
    sockets = listening_on(port)
    own = known
    if any(socket.inode not in known for socket in sockets):
        own = _search_for_own(sockets, containers, known)
    return [Listener(socket.address, is_own=socket.inode in own) for socket in sockets]


def _search_for_own(
    sockets: Sequence[Socket], containers: Iterable[HostContainer], known: set[int]
) -> set[int]:
    """Return the inodes that count as the containers' own, and add the certain ones to `known`."""
    parents = parents_by_pid()
    shims = [container.status().shim for container in containers if container.alive()]
    our_processes = _with_descendants(filter(None, shims), parents)
    our_inodes, secretive = _open_sockets(our_processes)
    known.update(socket.inode for socket in sockets if socket.inode in our_inodes)
    if not secretive:
        return known

    # A process may hide its files, as a setuid one does. It gets the benefit of the doubt for a
    # socket of its own user that no other process is seen to have.
    users = {os.geteuid(), *_users_of(secretive)}
    doubtful = {socket.inode for socket in sockets if socket.user in users} - known
    if doubtful:
        other_inodes, _ = _open_sockets(parents.keys() - our_processes)
        doubtful -= other_inodes
    return known | doubtful


def _with_descendants(ancestors: Iterable[int], parents: Mapping[int, int]) -> set[int]:
    children = defaultdict(list)
    for pid, parent in parents.items():
        children[parent].append(pid)
    found = list(ancestors)
    for parent in found:  # it grows meanwhile
        found += children.pop(parent, ())
    return set(found)


def _open_sockets(processes: Iterable[int]) -> tuple[set[int], set[int]]:
    """Return the inodes of the processes' sockets, and the processes that do not show theirs."""
    inodes: set[int] = set()
    secretive = set()
    for pid in processes:
        try:
            inodes.update(_socket_inodes_of(pid))
        except PermissionError:
            secretive.add(pid)
        except (FileNotFoundError, ProcessLookupError):  # it has just ended
            continue
    return inodes, secretive


def _socket_inodes_of(pid: int) -> Iterator[int]:
    for link in Path("/proc", str(pid), "fd").iterdir():
        with suppress(FileNotFoundError):  # it has just been closed
            kind, _, inode = str(link.readlink()).partition(":")  # such as `socket:[1234]`
            if kind == "socket":
                yield int(inode.strip("[]"))


def _users_of(processes: Iterable[int]) -> Iterator[int]:
    for pid in processes:
        with suppress(OSError):
            status = Path("/proc", str(pid), "status").read_bytes()
            yield from map(int, _REAL_USER.findall(status))
