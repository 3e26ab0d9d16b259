"""A lab with a real kubelet that stays up, for tests that run outside it but in its network.

`python -m tests.kubelet.lab.standing` is the lab's side.
"""

import ctypes
import os
import shutil
import signal
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.kubelet.lab import images, layout, programs
from tests.kubelet.lab.cluster import Cluster
from tests.kubelet.lab.nodes import Kubelet
from tests.kubelet.lab.supervisor import exclusive, supervised
from tests.support.lab.supervisor import first_process
from tests.support.tools import lab_binaries
from tests.support.waiting import until

_START_TIMEOUT = 300


@dataclass(frozen=True)
class StandingCluster:
    """This has as much of a `ControlPlane` as kubectl needs."""

    kubeconfig: Path
    bin_dir: Path


@contextmanager
def standing_cluster(logs):
    """Yields a cluster. Meanwhile this thread, and all that it starts, is in the lab's network."""
    programs.prepare()  # these may download, which the lab cannot
    images.catalogue()
    bin_dir = lab_binaries()
    kubeconfig = logs / "kubeconfig"
    with exclusive() as lock, supervised([sys.executable, "-m", __spec__.name], logs, lock) as lab:

        def is_up():
            assert lab.poll() is None, (logs / "lab.log").read_text()
            return kubeconfig.exists()

        until(is_up, "the real kubelet", _START_TIMEOUT)
        with _in_network_of(first_process(lab)):
            yield StandingCluster(kubeconfig, bin_dir)


@contextmanager
def _in_network_of(pid):
    with Path("/proc/thread-self/ns/net").open() as own, Path(f"/proc/{pid}/ns/net").open() as labs:
        _enter(labs)
        try:
            yield
        finally:
            _enter(own)


def _enter(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
        raise OSError(os.strerror(ctypes.get_errno()))


def main():
    cluster = Cluster()
    Kubelet(cluster)
    partial_copy = shutil.copy(cluster.control_plane.kubeconfig, layout.LOGS / "partial")
    partial_copy.rename(layout.LOGS / "kubeconfig")
    signal.pause()


if __name__ == "__main__":
    main()
