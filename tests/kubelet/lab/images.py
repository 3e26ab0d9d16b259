"""Small images, made of this machine's programs. Their digests are the same in every lab."""

import hashlib
import shutil
import tempfile
from pathlib import Path

from tests.kubelet.lab import layout, programs
from tests.support.engines import required, run
from tests.support.lab.oci import Image, Layer, pack
from tests.support.tools import cached, lab_binaries

BUSYBOX = f"{layout.REGISTRY}/busybox:1"
PAUSE = f"{layout.REGISTRY}/pause:1"
ETCD = f"{layout.REGISTRY}/etcd:1"
APP = f"{layout.REGISTRY}/app:1"
"""It has an entry point, a command, a variable and a working directory."""
NUMERIC_USER = f"{layout.REGISTRY}/numeric-user:1"
NAMED_USER = f"{layout.REGISTRY}/named-user:1"
STOP_SIGNAL = f"{layout.REGISTRY}/stop-signal:1"
PRELOADED = (BUSYBOX, ETCD, APP, NUMERIC_USER, NAMED_USER, STOP_SIGNAL)
"""On the node before any scenario starts, so that no scenario's Events depend on another's pull."""

_USERS = """\
root:x:0:0::/root:/bin/sh
app:x:1000:1000::/home/app:/bin/sh
"""
_GROUPS = """\
root:x:0:
app:x:1000:
extra:x:5000:app
"""


def single_use(name, registry=layout.REGISTRY):
    """A busybox with a digest of its own, which the node has yet to pull."""
    return f"{registry}/single-use/{name}:1"


def catalogue():
    """Returns a function from a repository's name to its image, or None."""
    source = Path(__file__).read_bytes()
    directory = cached(f"kubelet-lab-layers-{hashlib.sha256(source).hexdigest()[:8]}", _make_layers)
    busybox, etcd, pause = (
        Layer(directory / f"{name}.tar") for name in ("busybox", "etcd", "pause")
    )

    def shell(*more, **config):
        return Image([busybox, *more], {"Env": ["PATH=/bin"], "Cmd": ["sh"], **config})

    images = {
        "pause": Image([pause], {"Entrypoint": ["/pause", "-P"], "User": "65535:65535"}),
        "busybox": shell(),
        "etcd": shell(etcd),
        "app": shell(
            Entrypoint=["echo", "entry"],
            Cmd=["default"],
            Env=["PATH=/bin", "FROM_IMAGE=image", "REPLACED=image"],
            WorkingDir="/home/app",
        ),
        "numeric-user": shell(User="1234"),
        "named-user": shell(User="app"),
        "stop-signal": shell(StopSignal="SIGUSR1"),
    }

    def find(name):
        return shell(Labels={"name": name}) if name.startswith("single-use/") else images.get(name)

    return find


def _make_layers(directory):
    for name, fill in {"busybox": _busybox, "etcd": _etcd, "pause": _pause}.items():
        with tempfile.TemporaryDirectory(dir=directory) as root:
            Path(root).chmod(0o755)
            fill(Path(root))
            pack(root, directory / f"{name}.tar")


def _busybox(root):
    for name in ("bin", "etc", "home/app", "root", "tmp"):
        (root / name).mkdir(parents=True)
    (root / "tmp").chmod(0o1777)
    (root / "etc/passwd").write_text(_USERS)
    (root / "etc/group").write_text(_GROUPS)
    shutil.copy(required("busybox", "busybox-static"), root / "bin")
    run(required("chroot", "coreutils"), root, "/bin/busybox", "--install", "-s", "/bin")


def _etcd(root):
    target = root / layout.ETCD.relative_to("/")
    target.parent.mkdir(parents=True)
    shutil.copy(lab_binaries() / "etcd", target)


def _pause(root):
    shutil.copy(programs.debian() / "usr/bin/catatonit", root / "pause")
