"""The lab's programs. `prepare` fetches them beforehand, since a lab has no way out."""

import os
import tempfile
from pathlib import Path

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
    """The root of unpacked packages. They are Debian 12's on any host, to fix the versions."""

    def unpack(directory):
        debootstrap = required("debootstrap", "debootstrap debian-archive-keyring")
        options = ["--download-only", "--variant=minbase", f"--include={','.join(_DEBIAN)}"]
        with tempfile.TemporaryDirectory(dir=directory) as root:
            run(debootstrap, *options, "bookworm", root)
            for name in _DEBIAN:
                (package,) = Path(root).glob(f"var/cache/apt/archives/{name}_*.deb")
                run("dpkg", "--extract", package, directory)

    return cached("+".join(("bookworm", *_DEBIAN)), unpack)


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
