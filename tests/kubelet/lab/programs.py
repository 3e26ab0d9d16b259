"""The lab's programs. `prepare` fetches them beforehand, since a lab has no way out."""

import os

from tests.support.engines import required
from tests.support.lab import docker
from tests.support.lab.debian import unpacked
from tests.support.lab.supervisor import check_machine
from tests.support.tools import lab_binaries, tool_dir

_DEBIAN = ("catatonit", "containerd", "containernetworking-plugins", "runc")


def prepare():
    check_machine()
    required("busybox", "busybox-static")
    required("conntrack", "conntrack")
    search_path()


def debian():
    """The root of unpacked packages. They are Debian 12's on any host, to fix the versions."""
    return unpacked("bookworm", _DEBIAN)


def search_path():
    directories = [
        debian() / "usr/bin",
        debian() / "usr/sbin",
        lab_binaries(),
        tool_dir("kubernetes-node=1.34.3", "coredns"),
        tool_dir("bubblewrap"),
        docker.search_path(),  # Debian 12's Docker can deadlock when many containers stop at once
    ]
    return os.pathsep.join(map(str, directories))
