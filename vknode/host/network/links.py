"""The links of a pod's network: one to all that the host reaches, and one to the gateway.

    the host's network ◄── pasta ── eth0 [ the pod ] cluster0 ── veth ── pod0 [ the cluster's side ]

pasta turns the pod's packets into ordinary sockets of the host. It forwards no port inwards, and
nothing to the host's loopback. The cluster's side is a second namespace, in which every address is
local. The gateway listens there, so it takes none of the pod's ports, and the pod has a route there
for each address of the catalogue. This blocks, for as long as `ip` or pasta takes to start.
"""

import fcntl
import os
import signal
import socket
import struct
import subprocess
import time
from collections.abc import Set
from contextlib import suppress
from pathlib import Path

from vknode.host.network.addresses import (
    NAME_SERVER_ADDRESS,
    POD_ADDRESS,
    POD_IPV6_ADDRESS,
    PREFIX_LENGTH,
    ROUTER_ADDRESS,
    ROUTER_IPV6_ADDRESS,
)
from vknode.host.network.holders import NamespaceHolder
from vknode.host.shim import linux

_MTU = 65520  # this is the most that pasta takes
# With fixed neighbours, the veth works whatever ARP settings the namespaces inherit from the host.
_POD_MAC = "02:76:6b:00:00:02"
_GATEWAY_MAC = "02:76:6b:00:00:53"
_ROUTER_MAC = "02:76:6b:00:00:01"

_OUTER_LINK = (
    "link set lo up",
    "tuntap add dev eth0 mode tap",
    f"link set eth0 mtu {_MTU} up",
    f"address add {POD_ADDRESS}/{PREFIX_LENGTH} dev eth0",
    f"route add default via {ROUTER_ADDRESS} dev eth0",
)
_OUTER_IPV6 = (
    f"address add {POD_IPV6_ADDRESS}/64 dev eth0 nodad",
    f"route add ::/0 via {ROUTER_IPV6_ADDRESS} dev eth0",
)
_PODS_END = (
    f"link set cluster0 address {_POD_MAC} mtu {_MTU} up",
    f"route add {NAME_SERVER_ADDRESS} dev cluster0 src {POD_ADDRESS}",
    f"neighbour add {NAME_SERVER_ADDRESS} lladdr {_GATEWAY_MAC} dev cluster0 nud permanent",
)
_GATEWAYS_END = (
    "link set lo up",
    f"link set pod0 address {_GATEWAY_MAC} mtu {_MTU} up",
    f"address add {NAME_SERVER_ADDRESS}/32 dev pod0",
    f"route add {POD_ADDRESS} dev pod0 table local",
    f"neighbour add {POD_ADDRESS} lladdr {_POD_MAC} dev pod0 nud permanent",
    "route add local 0.0.0.0/0 dev lo",
)
# Every pasta since March 2023 has these options.
_PASTA_OPTIONS = (
    *("--foreground", "--quiet", "--ns-ifname=eth0", f"--mac-addr={_ROUTER_MAC}"),
    *(f"--address={POD_ADDRESS}", f"--netmask={PREFIX_LENGTH}", f"--gateway={ROUTER_ADDRESS}"),
    *("--tcp-ports=none", "--udp-ports=none", "--tcp-ns=none", "--udp-ns=none", "--no-map-gw"),
    *("--no-dhcp", "--no-dhcpv6", "--no-ra"),
)
_GLOBAL_SCOPE = "00"
_DHCP_PORT = 67
_SIOCGIFFLAGS = 0x8913
_IFF_RUNNING = 0x40
_INTERFACE_FLAGS = struct.Struct("16sH22x")
_COMPLAINT_LIMIT = 64 * 1024
# These are in seconds.
_PASTA_TIMEOUT = 20
_POLL_INTERVAL = 0.005


class PodLinks:
    """These are the two namespaces and their links. Making them may raise OSError.

    `pasta` and `ip` are the paths of those programs. All processes end when the caller does.
    """

    def __init__(self, pasta: str, ip: str) -> None:
        self._pasta_path = pasta
        self._ip = ip
        self._routed: Set[str] = set()
        self._ipv6_interface = _interface_with_ipv6()
        self.pod = NamespaceHolder()
        self.cluster_side = NamespaceHolder(self.pod)
        self._make_outer_link()
        self._make_veth()
        self._pasta = self._start_pasta(complaints=subprocess.PIPE)
        self._wait_for_pasta()

    def route(self, addresses: Set[str]) -> None:
        """Lead these IPv4 addresses to the cluster's side, and all others to pasta."""
        way = f"via {NAME_SERVER_ADDRESS} dev cluster0 src {POD_ADDRESS}"
        added = [f"route replace {address} {way}" for address in addresses - self._routed]
        removed = [f"route delete {address}" for address in self._routed - addresses]
        if added:
            self.pod.configure(self._ip, added)
        if removed:
            with suppress(OSError):  # a pod with NET_ADMIN may have deleted one itself
                self.pod.configure(self._ip, removed)
        self._routed = addresses

    def mend(self) -> bool:
        """Start pasta again if it has ended, and say whether the network can still be used."""
        if self._pasta.stderr:
            self._pasta.stderr.read(_COMPLAINT_LIMIT)  # or pasta would stop at a full pipe
        if self._pasta.poll() is not None:
            with suppress(OSError, subprocess.SubprocessError):
                self._pasta = self._start_pasta(complaints=subprocess.DEVNULL)
        return not (self.pod.has_ended() or self.cluster_side.has_ended())

    def end(self) -> None:
        self._pasta.kill()
        self._pasta.wait()
        self.pod.end()
        self.cluster_side.end()

    def _make_outer_link(self) -> None:
        """Make the pod's `eth0`. pasta only attaches to it, so it outlasts a pasta that ends."""
        try:
            self.pod.configure(self._ip, _OUTER_LINK)
        except OSError as error:
            raise OSError(
                f"no tap device can be set up ({error}): load the kernel's module tun, and give a"
                " root agent CAP_NET_ADMIN"
            ) from error
        if self._ipv6_interface:
            with suppress(OSError):  # the host may turn IPv6 off in new namespaces
                self.pod.configure(self._ip, _OUTER_IPV6)

    def _make_veth(self) -> None:
        make = f"link add cluster0 type veth peer name pod0 netns {self.cluster_side.pid}"
        try:
            self.pod.configure(self._ip, [make, *_PODS_END])
            self.cluster_side.configure(self._ip, _GATEWAYS_END)
        except OSError as error:
            problem = f"no veth pair can be set up ({error}): load the kernel's module veth"
            raise OSError(problem) from error

    def _start_pasta(self, *, complaints: int) -> subprocess.Popen[bytes]:
        # pasta wants an interface to copy settings from, and a compute node may have no default
        # route by which to choose one. It binds no socket to that interface.
        options = [*_PASTA_OPTIONS, f"--interface={self._ipv6_interface or 'lo'}"]
        if self._ipv6_interface:
            options += [f"--address={POD_IPV6_ADDRESS}", f"--gateway={ROUTER_IPV6_ADDRESS}"]
        else:
            options.append("--ipv4-only")
        if os.geteuid() == 0:  # as `nobody`, it could not enter a namespace of root's
            options += ["--runas=0:0", f"--netns=/proc/{self.pod.pid}/ns/net"]
        else:
            options.append(str(self.pod.pid))
        pasta = subprocess.Popen(
            [self._pasta_path, *options],
            bufsize=0,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=complaints,
            preexec_fn=_end_with_parent,
        )
        if pasta.stderr:
            os.set_blocking(pasta.stderr.fileno(), False)
        return pasta

    def _wait_for_pasta(self) -> None:
        """Return once pasta has answered ARP, which it does only when all of its set-up is over."""
        deadline = time.monotonic() + _PASTA_TIMEOUT
        neighbours = Path(f"/proc/{self.pod.pid}/net/arp")
        with self.pod.new_socket(kind=socket.SOCK_DGRAM) as probe:
            while _ROUTER_MAC not in neighbours.read_text():
                if self._pasta.poll() is not None or time.monotonic() > deadline:
                    raise OSError(f"pasta does not work ({self._complaint()}): try a newer passt")
                if _is_attached(probe):  # before that, ARP would fail and pause for a second
                    with suppress(OSError):
                        probe.sendto(b"", (ROUTER_ADDRESS, _DHCP_PORT))  # pasta drops this
                time.sleep(_POLL_INTERVAL)

    def _complaint(self) -> str:
        """Return the last lines that pasta has printed."""
        assert self._pasta.stderr
        printed = self._pasta.stderr.read(_COMPLAINT_LIMIT) or b"it gives no answer"
        lines = printed.decode(errors="replace").splitlines()
        relevant = [line for line in lines if line and "syslog" not in line]
        return "; ".join(relevant[-2:])


def _end_with_parent() -> None:
    linux.prctl(linux.PR_SET_PDEATHSIG, signal.SIGKILL)


def _is_attached(of_pod: socket.socket) -> bool:
    """Say whether a program has the other end of the pod's `eth0`."""
    answer = fcntl.ioctl(of_pod, _SIOCGIFFLAGS, _INTERFACE_FLAGS.pack(b"eth0", 0))
    _, flags = _INTERFACE_FLAGS.unpack(answer)
    return bool(flags & _IFF_RUNNING)


def _interface_with_ipv6() -> str | None:
    """Return an interface of the host that has an IPv6 address of more than its own link."""
    with suppress(FileNotFoundError):
        for line in Path("/proc/self/net/if_inet6").read_text().splitlines():
            _, _, _, scope, _, name = line.split()
            if scope == _GLOBAL_SCOPE and name != "lo":
                return name
    return None
