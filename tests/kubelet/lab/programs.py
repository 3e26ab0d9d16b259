"""The lab's programs. `prepare` fetches them beforehand, since a lab has no way out."""

import os

from tests.support.engines import require_root, required, run
from tests.support.tools import cached, tool_dir
from vknode.local.binaries import find_binaries

_DEBIAN = ("catatonit", "containerd", "containernetworking-plugins", "docker.io", "runc")
_INSTALLED = {
    "busybox": "busybox-static",
    "conntrack": "conntrack",
    "ip": "iproute2",
    "iptables": "iptables",
    "setpriv": "util-linux",
    "unshare": "util-linux",
}


def prepare():
    require_root()
    for program, package in _INSTALLED.items():
        required(program, package)
    search_path()


def debian():
    """The root of the system's packages that are unpacked and not installed."""

    def unpack(directory):
        run(required("apt-get", "apt"), "download", *_DEBIAN, cwd=directory)
        for package in list(directory.glob("*.deb")):
            run("dpkg", "--extract", package, directory)
            package.unlink()

    return cached("+".join(_DEBIAN), unpack)


def search_path():
    directories = [
        debian() / "usr/bin",
        debian() / "usr/sbin",
        find_binaries(),
        tool_dir("kubernetes-node=1.34.3", "coredns"),
        tool_dir("bubblewrap"),
        os.environ["PATH"],
        "/usr/sbin",
    ]
    return os.pathsep.join(map(str, directories))
