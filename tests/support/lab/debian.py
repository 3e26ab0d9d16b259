"""Debian's packages, as programs to run or as the root of an image. Nothing is installed.

Each function names a suite, so the versions are the same on any host.
"""

import tempfile
from pathlib import Path

from tests.support.engines import required, run
from tests.support.tools import cached

_UNUSED = ("usr/share/doc", "usr/share/locale", "usr/share/man", "var/lib/apt")


def unpacked(suite, packages):
    """Returns a cached directory that holds the files of `packages`, without their dependencies."""

    def unpack(directory):
        with tempfile.TemporaryDirectory(dir=directory) as root:
            _debootstrap(suite, packages, root, "--download-only")
            for name in packages:
                (package,) = Path(root).glob(f"var/cache/apt/archives/{name}_*.deb")
                run("dpkg", "--extract", package, directory)

    return cached("+".join((suite, *packages)), unpack)


def bootstrap(suite, packages, archive):
    """Writes a tar file of a small system with `packages` and, as in slim images, no bytecode."""
    with tempfile.TemporaryDirectory(dir=archive.parent) as root:
        _debootstrap(suite, packages, root)
        left_out = ["--exclude=__pycache__", "--exclude=*.deb", "--exclude=./dev/*"]
        run("tar", "-C", root, *left_out, "-cf", archive, ".")


def trim(archive, prefix=""):
    """Removes the quarter of a system that no test uses. Its names in `archive` have `prefix`."""
    run("tar", "--delete", "-f", archive, *(prefix + name for name in _UNUSED))


def _debootstrap(suite, packages, root, *options):
    debootstrap = required("debootstrap", "debootstrap debian-archive-keyring")
    run(debootstrap, *options, "--variant=minbase", f"--include={','.join(packages)}", suite, root)
