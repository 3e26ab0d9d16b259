"""The root file system that all the hosts of a site share: Debian 13, with Slurm 24.11.

Its packages are unpacked but never configured, which takes a fraction of the time. `_finish` does
the little of their scripts' work that matters here. `hosts.py` boots the result.
"""

import hashlib
import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.engines import required, run
from tests.support.tools import cached

USER = "alice"
UID = 4000
OTHER_USER = "bob"
"""This user has no part in the pods, and only shares the hosts with them."""
OTHER_UID = 4001
PYTHON = "/opt/python/bin/python3"
"""As at many sites, `python3` is on the PATH only once its module is loaded."""

_PACKAGES = (
    "bubblewrap",
    "busybox-static",
    "catatonit",
    "environment-modules",
    "iproute2",
    "libpmix2t64",
    "munge",
    "openssh-server",
    "passt",
    "procps",
    "python3",
    "slurm-client",
    "slurmctld",
    "slurmd",
    "socat",
)
_USERS = f"""\
root:x:0:0::/root:/bin/bash
sshd:x:100:65534::/run/sshd:/usr/sbin/nologin
{USER}:*:{UID}:{UID}::/home/{USER}:/bin/bash
{OTHER_USER}:*:{OTHER_UID}:{OTHER_UID}::/nonexistent:/bin/bash
nobody:x:65534:65534::/nonexistent:/usr/sbin/nologin
"""
_GROUPS = f"""\
root:x:0:
tty:x:5:
{USER}:x:{UID}:
{OTHER_USER}:x:{OTHER_UID}:
nogroup:x:65534:
"""
_MODULE = """\
#%Module
prepend-path PATH /opt/{name}/bin
"""
# The registries of the tests speak plain HTTP.
_PLAIN_HTTP = "setenv APPTAINER_NO_HTTPS 1\n"


def root():
    """Returns the cached directory that holds the system."""
    digest = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()
    return cached(f"slurm-site-{digest[:8]}", _build) / "root"


def _build(directory):
    target = directory / "root"
    target.mkdir()
    target.chmod(0o755)
    debootstrap = required("debootstrap", "debootstrap debian-archive-keyring")
    with tempfile.TemporaryDirectory(dir=directory) as downloads:
        options = ["--download-only", "--variant=minbase", f"--include={','.join(_PACKAGES)}"]
        run(debootstrap, *options, "trixie", downloads)
        packages = Path(downloads).glob("var/cache/apt/archives/*.deb")
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(lambda package: run("dpkg", "--extract", package, target), packages))
    _finish(target)


def _finish(target):
    (target / "etc/passwd").write_text(_USERS)
    (target / "etc/group").write_text(_GROUPS)
    shutil.copy(target / "usr/share/base-files/profile", target / "etc/profile")
    (target / "etc/localtime").symlink_to("/usr/share/zoneinfo/Etc/UTC")
    (target / "usr/bin/awk").symlink_to("mawk")
    for daemon in ("slurmctld", "slurmd", "slurmstepd"):
        (target / f"usr/sbin/{daemon}-wlm").rename(target / f"usr/sbin/{daemon}")

    python = target / PYTHON.removeprefix("/")
    python.parent.mkdir(parents=True)
    python.symlink_to("/usr/bin/python3.13")
    (target / "usr/bin/python3").unlink()

    modules = target / "usr/share/modules/modulefiles"
    (modules / "python").write_text(_MODULE.format(name="python"))
    (modules / "apptainer").write_text(_MODULE.format(name="apptainer") + _PLAIN_HTTP)

    chroot = required("chroot", "coreutils")
    run(chroot, target, "/usr/sbin/ldconfig")
    run(chroot, target, PYTHON, "-m", "compileall", "-q", "/usr/lib/python3.13")
