"""The kubelet lab's host name, network and cgroups. `tests.support.lab.supervisor` runs it."""

import fcntl
from contextlib import contextmanager
from pathlib import Path

from tests.kubelet.lab import layout, programs
from tests.support.lab import kernel, supervisor
from tests.support.tools import CACHE

# The default route leads to a link with nobody on it.
_SET_UP = f"""
hostname {layout.NODE}
printf '127.0.0.1 localhost\\n{layout.NODE_IP} {layout.NODE}\\n' > /etc/hosts
printf 'nameserver 10.77.0.2\\nsearch host.test\\noptions attempts:1\\n' > /etc/resolv.conf

ip link add lab0 type veth peer name lab1
ip address add {layout.NODE_IP}/24 dev lab0
ip link set lab0 up
ip link set lab1 up
ip route add default dev lab0
echo 1 > /proc/sys/net/ipv4/ip_forward
"""


@contextmanager
def exclusive():
    """Waits until no other kubelet lab runs on this machine. Yields the lock's descriptor."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / "kubelet-lab.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield lock.fileno()


def supervised(command, logs, lock):
    """Runs `command` in a lab during a `with` block, which is given the supervisor."""
    lab = supervisor.Lab(
        name="kubelet-lab",
        search_path=programs.search_path(),
        set_up=_SET_UP,
        cgroups=[str(directory) for directory in cgroups()],
    )
    return supervisor.supervised(lab, command, logs, locks=[lock])


def cgroups():
    """The lab's directory in each cgroup hierarchy."""
    return [Path(f"{hierarchy.path}{layout.CGROUP}") for hierarchy in kernel.hierarchies()]
