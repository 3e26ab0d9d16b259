"""Hosts that are made of namespaces, and that leave the machine's own mounts and network alone.

A host lasts until its standard input closes, so it ends even if the tests are killed. Its
processes, mounts and links go with its namespaces. `cluster.py` makes a Slurm site of three.
"""

import ctypes
import os
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.support.engines import required, run
from tests.support.site.system import OTHER_UID
from tests.support.waiting import has_ended

_NAMESPACES = ("--net", "--mount", "--uts", "--ipc", "--pid")
_SEARCH_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
_UP = "up\n"
# Apptainer makes user namespaces, which the kernel refuses after a chroot. Hence pivot_root.
_BOOT = f"""
system=$1 own=$2 name=$3
shift 3
hostname "$name"
ip link set lo up

mount -t tmpfs tmpfs "$own/memory"
cd "$own/memory"
mkdir -m 755 upper work root
mount -t overlay -o "lowerdir=$system,upperdir=upper,workdir=work" overlay root
cd root
mount -t proc proc proc
mount -t sysfs -o ro sysfs sys

mount -t tmpfs -o mode=755 tmpfs dev
mknod -m 666 dev/null c 1 3
mknod -m 666 dev/zero c 1 5
mknod -m 666 dev/full c 1 7
mknod -m 666 dev/random c 1 8
mknod -m 666 dev/urandom c 1 9
mknod -m 666 dev/tty c 5 0
mknod -m 666 dev/fuse c 10 229
mkdir dev/net dev/pts dev/shm
mknod -m 666 dev/net/tun c 10 200
mount -t devpts -o newinstance,ptmxmode=666,gid=5 devpts dev/pts
mount -t tmpfs tmpfs dev/shm
ln -s pts/ptmx dev/ptmx
ln -s /proc/self/fd dev/fd
ln -s fd/0 dev/stdin
ln -s fd/1 dev/stdout
ln -s fd/2 dev/stderr

while [ $# != 0 ]; do
    mkdir -p ".$1"
    mount --bind "$2" ".$1"
    shift 2
done

mkdir old
pivot_root . old
cd /
umount --lazy /old
exec catatonit -- sh -c 'printf "{_UP}"; exec cat'
"""


@dataclass(frozen=True)
class Workspace:
    """This temporary directory is removed once nobody has `lease` open."""

    path: Path
    lease: int


@contextmanager
def workspace():
    """Yields a Workspace on a disk. It is outside /tmp, since each host has a /tmp of its own."""
    path = Path(tempfile.mkdtemp(prefix="slurm-site-", dir="/var/tmp"))
    command = ["sh", "-c", 'cat; rm -rf --one-file-system "$0"', path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as remover:
        yield Workspace(path, remover.stdin.fileno())


class Host:
    """A host boots when it is made. Call it with a command, which it runs as root."""

    def __init__(self, name, system, workspace, mounts):
        """`mounts` maps paths on the host to the directories of this machine that appear there."""
        self.name = name
        own = workspace.path / name
        self.tmp = own / "tmp"
        """This is the host's /tmp, as the tests reach it."""
        self.local = own / "local"
        """This is the host's /local, another disk of its own that anybody can write to."""
        for directory in (self.tmp, self.local):
            directory.mkdir(parents=True)
            directory.chmod(0o1777)
        (own / "memory").mkdir()
        required("ip", "iproute2")
        unshare = [required("unshare", "util-linux"), *_NAMESPACES, "--fork", "--kill-child"]
        arguments = [system, own, name]
        for inside, outside in {"/tmp": self.tmp, "/local": self.local, **mounts}.items():
            arguments += [inside, outside]
        self._unshare = subprocess.Popen(
            [*unshare, "sh", "-ec", _BOOT, "sh", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env={"PATH": _SEARCH_PATH},
            start_new_session=True,
            pass_fds=[workspace.lease],
        )
        first_line = self._unshare.stdout.readline()
        assert first_line == _UP, f"{name} did not boot: {first_line}{self.halt()}"
        (self._init,) = psutil.Process(self._unshare.pid).children()

    def __call__(self, *command, **options):
        return run(*self.entering(), *command, stdin=subprocess.DEVNULL, **options).strip()

    def as_user(self, uid, *command, **options):
        """Runs a command on this host as an ordinary user, whose group has the same number."""
        identity = [f"--reuid={uid}", f"--regid={uid}", "--clear-groups"]
        return self("setpriv", *identity, *command, **options)

    def as_other_user(self, *command, **options):
        """Runs a command on this host as bob, who owns none of the jobs."""
        return self.as_user(OTHER_UID, *command, **options)

    @property
    def pid(self):
        """This is the id that the host's process 1 has on this machine."""
        return self._init.pid

    def entering(self):
        """Returns the words that make the command after them run on this host."""
        nsenter = [required("nsenter", "util-linux"), f"--target={self.pid}", *_NAMESPACES]
        return [*nsenter, "env", "--ignore-environment", f"PATH={_SEARCH_PATH}"]

    def path(self, inside):
        """Returns the path by which the tests reach a file of this host."""
        return Path(f"/proc/{self.pid}/root{inside}")

    def processes(self, *names):
        """Returns the host's live processes, or only those that have one of `names`."""
        found = []
        for process in self._init.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if not has_ended(process) and (not names or process.name() in names):
                    found.append(process)
        return found

    def in_network(self, function, *arguments):
        """Calls a function so that the sockets and threads it makes are in this host's network."""

        def call():
            with Path(f"/proc/{self.pid}/ns/net").open() as namespace:
                if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
                    raise OSError(os.strerror(ctypes.get_errno()))
            return function(*arguments)

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(call).result()

    def halt(self):
        """Ends the host with all its processes, and returns what it printed."""
        return self._unshare.communicate(timeout=60)[0]
