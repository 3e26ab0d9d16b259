"""Runs a lab in namespaces of its own, and removes what it leaves.

The supervisor is a process in a session of its own. It ends the lab when its standard input closes,
so it cleans up even if the tests are killed. Processes, mounts and networks go with the namespaces;
only the temporary directory and the cgroups need removing.
"""

import json
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

from tests.support.agents import ROOT
from tests.support.engines import require_root, required
from tests.support.tools import CACHE

DIRECTORY = Path("/run/lab")
"""The lab's temporary directory. It is on a disk, so that a tmpfs volume can be told from it."""
LOGS = DIRECTORY / "logs"
"""This directory outlives the lab."""
NAMESPACES = ("--net", "--mount", "--uts", "--ipc", "--pid")

_INSTALLED = {
    "ip": "iproute2",
    "iptables": "iptables",
    "setpriv": "util-linux",
    "unshare": "util-linux",
}
# The overlays take what Docker, containerd and the kubelet write outside their own directories.
_BEFORE_SET_UP = f"""
overlay() {{
    mkdir -p /run/upper$1 /run/work$1
    chmod --reference=$1 /run/upper$1
    mount -t overlay -o lowerdir=$1,upperdir=/run/upper$1,workdir=/run/work$1 overlay $1
}}

mount -t tmpfs tmpfs /run
mkdir {DIRECTORY} /run/tmp
mount --bind "$1" {DIRECTORY}
mkdir {LOGS}
mount --bind "$2" {LOGS}
shift 2
for top in /etc /opt /tmp /var; do
    overlay $top
done
rm -f /etc/hosts /etc/resolv.conf
ip link set lo up
"""
_AFTER_SET_UP = """
mount --make-rshared /
exec catatonit -- "$@"
"""


@dataclass(frozen=True)
class Lab:
    name: str
    """The name of the lab's temporary directory begins with this."""
    search_path: str
    """This is the lab's PATH, which must lead to catatonit."""
    set_up: str
    """These shell commands run first. They write /etc/hosts and /etc/resolv.conf."""
    cgroups: list[str]
    """These directories are removed at the end, with all the cgroups below them."""

    @property
    def environment(self):
        return {
            "PATH": self.search_path,
            "HOME": "/run/tmp",
            "TMPDIR": "/run/tmp",
            "XDG_CACHE_HOME": str(CACHE.parents[1]),
        }


def check_machine():
    """Fails with a message unless this machine has what every lab needs."""
    require_root()
    for program, package in _INSTALLED.items():
        required(program, package)


@contextmanager
def supervised(lab, command, logs, locks=()):
    """Runs `command` in new namespaces, with its output in `logs`. Yields the supervisor.

    The descriptors in `locks` stay open until the clean-up is over, even if the caller is killed.
    """
    with (logs / "lab.log").open("wb") as log:
        supervisor = subprocess.Popen(
            [sys.executable, "-m", __spec__.name, json.dumps(asdict(lab)), logs, *command],
            cwd=ROOT,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            start_new_session=True,
            pass_fds=locks,
        )
    try:
        yield supervisor
    finally:
        supervisor.communicate()


def first_process(supervisor):
    """Returns the id that process 1 of a running lab has on this machine."""
    (unshare,) = psutil.Process(supervisor.pid).children()
    (init,) = unshare.children()
    return init.pid


def _remove_cgroups(lab):
    for top in lab.cgroups:
        for directory, _, _ in os.walk(top, topdown=False):
            Path(directory).rmdir()


def _run(lab, directory, logs, command):
    script = _BEFORE_SET_UP + lab.set_up + _AFTER_SET_UP
    unshare = subprocess.Popen(
        [
            *("setpriv", "--pdeathsig=KILL"),  # in case the supervisor itself is killed
            *("unshare", *NAMESPACES, "--fork", "--mount-proc", "--kill-child"),
            *("sh", "-ec", script, "sh", directory, logs, *command),
        ],
        env=lab.environment,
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


def main(description, logs, *command):
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    lab = Lab(**json.loads(description))
    directory = tempfile.mkdtemp(prefix=f"{lab.name}-")
    try:
        return _run(lab, directory, logs, command)
    finally:
        shutil.rmtree(directory)
        _remove_cgroups(lab)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
