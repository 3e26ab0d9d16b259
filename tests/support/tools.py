"""Programs from conda-forge, fetched once into the user's cache directory.

`python -m tests.support.tools actionlint` prints the directory, for use from make.
"""

import fcntl
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import SkipTest

from vknode.dev.control_plane.binaries import find_binaries

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "vknode" / "tools"
_ONLY_ON_LINUX = {"bubblewrap", "passt"}


def cached(name, fill):
    """A directory that `fill(directory)` has filled, once among all processes."""
    # It is filled in place and then marked, since conda writes the directory's path into programs.
    directory, whole = CACHE / name, CACHE / name / ".whole"
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not whole.exists():
            shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir()
            fill(directory)
            whole.touch()
    return directory


def tool_dir(*packages):
    """The `bin` directory of an environment that holds `packages`."""

    if sys.platform != "linux" and not _ONLY_ON_LINUX.isdisjoint(packages):
        raise SkipTest(f"only Linux has {' and '.join(packages)}")

    def fill(prefix):
        command = [sys.executable, "-m", "vknode.dev.control_plane.fetch", prefix, *packages]
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=600)
        assert done.returncode == 0, f"cannot fetch {packages} from conda-forge: {done.stdout}"

    return cached("+".join(sorted(packages)), fill) / "bin"


def lab_binaries():
    """The control plane of the labs with a real kubelet, whatever version `dev` would choose."""
    return find_binaries("1.34")


if __name__ == "__main__":
    print(tool_dir(*sys.argv[1:]))
