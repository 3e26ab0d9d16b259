"""Stand-ins for the two images that kind's users pull: a node's, and the Dockerfile's base.

Both are one Debian system with files added. The node's has the real programs of Kubernetes and
containerd, an image for each pod of the control plane, and what is in the directory `node`.
"""

import re
import shutil
from pathlib import Path

from tests.kind.lab.wheels import wheels
from tests.support.agents import ROOT
from tests.support.engines import run
from tests.support.lab import debian, oci
from tests.support.lab.kernel import KUBELET_SETTINGS
from tests.support.tools import cached, lab_binaries

NODE = "localhost/kind-node:1"

_SUITE = "trixie"
_PYTHON = "3.13"  # that suite's
_INSTALLED = (
    "bubblewrap",
    "iproute2",
    "iptables",
    "openssh-client",
    "passt",
    "python3",
    "python3-venv",
)
_UNPACKED = ("catatonit", "containerd", "containernetworking-plugins", "etcd-server", "runc")
_PATH = "PATH=/usr/local/bin:/usr/sbin:/usr/bin"
_NODE_FILES = Path(__file__).with_name("node")
_KUBERNETES_IMAGES = ("kube-apiserver", "kube-controller-manager", "kube-proxy", "kube-scheduler")


def system():
    """Returns the tar file of the Debian system, and makes it if need be."""

    def fill(directory):
        debian.bootstrap(_SUITE, _INSTALLED, directory / "root.tar")
        debian.trim(directory / "root.tar", prefix="./")

    return cached("+".join(("system", _SUITE, *_INSTALLED)), fill) / "root.tar"


def node_programs():
    """Returns the root of the packages that only a node needs, and fetches them if need be."""
    return debian.unpacked(_SUITE, _UNPACKED)


def image_wheels(source):
    """Returns the wheels that the Dockerfile of the checkout `source` installs."""
    return wheels(source, "otel", _PYTHON)


def import_base(docker, sources, scratch):
    """Gives Docker the Dockerfile's base, with the wheels of each checkout in `sources`."""
    files = {"etc/pip.conf": b"[global]\nno-index = true\nfind-links = /wheels\n"}
    for source in sources:
        for wheel in image_wheels(source).glob("*.whl"):
            files[f"wheels/{wheel.name}"] = wheel
    name = re.search(r"^ARG BASE_IMAGE=(.+)", (ROOT / "Dockerfile").read_text(), re.M)[1]
    _import(docker, name, files, scratch)


def import_node(docker, scratch):
    """Gives Docker the image NODE."""
    version = run(lab_binaries() / "kubeadm", "version", "--output=short").strip()
    oci.save(_pod_images(version, scratch), scratch / "images.tar")
    files = {
        "etc/containerd/config.toml": _NODE_FILES / "containerd.toml",
        "kind/images.tar": scratch / "images.tar",
        "kind/init.py": _NODE_FILES / "init.py",
        "kind/manifests/default-cni.yaml": _NODE_FILES / "kindnet.yaml",
        "kind/version": version.encode(),
        "usr/local/bin/runc": node_programs() / "usr/sbin/runc",
    }
    for name in ("kubeadm", "kubectl", "kubelet"):
        files[f"usr/local/bin/{name}"] = lab_binaries() / name
    for name in ("catatonit", "containerd", "containerd-shim-runc-v2", "ctr"):
        files[f"usr/local/bin/{name}"] = node_programs() / "usr/bin" / name
    for name in ("host-local", "loopback", "ptp"):
        files[f"usr/lib/cni/{name}"] = node_programs() / "usr/lib/cni" / name
    for name, value in KUBELET_SETTINGS.items():
        files[f"kind/settings/{name}"] = f"{value}\n".encode()
    entry_point = '--change=ENTRYPOINT ["catatonit", "--", "python3", "/kind/init.py"]'
    _import(docker, NODE, files, scratch, entry_point)


def _pod_images(version, scratch):
    """Returns the images that a node starts with, by the names that its configuration uses."""
    base = oci.Layer(system())

    def layer(program):
        archive = scratch / f"{program.name}.tar"
        oci.append(archive, {f"usr/local/bin/{program.name}": program})
        return oci.Layer(archive)

    def image(layers, *entry_point):
        return oci.Image(layers, {"Env": [_PATH], "Entrypoint": entry_point})

    pause = layer(node_programs() / "usr/bin/catatonit")
    etcd = layer(node_programs() / "usr/bin/etcd")
    kindnet = layer(_NODE_FILES / "kindnet.py")
    images = {
        "localhost/pause:1": image([pause], "catatonit", "-P"),
        "localhost/etcd:3.5.0": image([base, etcd], "etcd"),
        "localhost/kindnet:1": image([base, kindnet], "python3", "/usr/local/bin/kindnet.py"),
    }
    for name in _KUBERNETES_IMAGES:
        images[f"localhost/{name}:{version}"] = image([base, layer(lab_binaries() / name)], name)
    return images


def _import(docker, name, files, scratch, *options):
    archive = shutil.copy(system(), scratch / "root.tar")
    oci.append(archive, files)
    with archive.open("rb") as root:
        docker("docker", "import", f"--change=ENV {_PATH}", *options, "-", name, stdin=root)
