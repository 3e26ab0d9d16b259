"""Runs a lab in namespaces of its own, and removes what it leaves.

The supervisor is a process in a session of its own. It ends the lab when its standard input closes,
so it cleans up even if the tests are killed. Processes, mounts and networks go with the namespaces;
only the temporary directory and the cgroups need removing.
"""

import fcntl
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.kubelet.lab import layout, programs
from tests.support.agents import ROOT
from tests.support.tools import CACHE

_NAMESPACES = ["--net", "--mount", "--uts", "--ipc", "--pid", "--fork", "--mount-proc"]
# The overlays take what Docker, containerd and the kubelet write outside their own directories.
# The default route leads to a link with nobody on it.
_SET_UP = f"""
mount -t tmpfs tmpfs /run
mkdir {layout.ROOT} /run/tmp
mount --bind "$1" {layout.ROOT}
mkdir {layout.LOGS}
mount --bind "$2" {layout.LOGS}
for top in /etc /opt /tmp /var; do
    mkdir -p /run/upper$top /run/work$top
    chmod --reference=$top /run/upper$top
    mount -t overlay -o lowerdir=$top,upperdir=/run/upper$top,workdir=/run/work$top overlay $top
done
mount --make-rshared /

hostname {layout.NODE}
rm -f /etc/hosts /etc/resolv.conf
printf '127.0.0.1 localhost\\n{layout.NODE_IP} {layout.NODE}\\n' > /etc/hosts
printf 'nameserver 10.77.0.2\\nsearch host.test\\noptions attempts:1\\n' > /etc/resolv.conf

ip link set lo up
ip link add lab0 type veth peer name lab1
ip address add {layout.NODE_IP}/24 dev lab0
ip link set lab0 up
ip link set lab1 up
ip route add default dev lab0
echo 1 > /proc/sys/net/ipv4/ip_forward

shift 2
exec "$@"
"""


@contextmanager
def exclusive():
    """Waits until no other lab runs on this machine. Yields the lock's descriptor."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / "kubelet-lab.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield lock.fileno()


@contextmanager
def supervised(command, logs, lock):
    """Runs `command` in new namespaces, with its output in `logs`. Yields the supervisor."""
    with (logs / "lab.log").open("wb") as log:
        supervisor = subprocess.Popen(
            [sys.executable, "-m", __spec__.name, logs, *command],
            cwd=ROOT,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            start_new_session=True,
            pass_fds=[lock],  # held until the clean-up is over, even if we are killed
        )
    try:
        yield supervisor
    finally:
        supervisor.communicate()


def cgroups():
    """The lab's directory in each cgroup hierarchy."""
    mounts = (line.split() for line in Path("/proc/mounts").read_text().splitlines())
    return [Path(mount[1] + layout.CGROUP) for mount in mounts if mount[2] in ("cgroup", "cgroup2")]


def _remove_cgroups():
    for top in cgroups():
        for directory, _, _ in os.walk(top, topdown=False):
            Path(directory).rmdir()


def _run(directory, logs, command):
    environment = {
        "PATH": programs.search_path(),
        "HOME": "/run/tmp",
        "TMPDIR": "/run/tmp",
        "XDG_CACHE_HOME": str(CACHE.parents[1]),
    }
    set_up = ["sh", "-ec", _SET_UP, "sh", directory, logs]
    unshare = subprocess.Popen(
        ["unshare", *_NAMESPACES, "--kill-child", *set_up, "catatonit", "--", *command],
        env=environment,
        stdin=subprocess.DEVNULL,
    )
    try:
        select.select([sys.stdin, os.pidfd_open(unshare.pid)], [], [])
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        # When the first process of a PID namespace has been reaped, all the others are gone.
        while unshare.poll() is None:
            with suppress(psutil.NoSuchProcess, subprocess.TimeoutExpired):
                for init in psutil.Process(unshare.pid).children():
                    init.kill()
                unshare.wait(1)
    return unshare.returncode


def main(logs, *command):
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    directory = tempfile.mkdtemp(prefix="kubelet-lab-")
    try:
        return _run(directory, logs, command)
    finally:
        shutil.rmtree(directory)
        _remove_cgroups()


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
