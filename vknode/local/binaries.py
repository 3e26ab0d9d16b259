"""Finding the control plane's programs, or fetching them once from conda-forge."""

import fcntl
import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from vknode.errors import ConfigError, FatalError
from vknode.local import fetch

DEFAULT_VERSION = "1.34"
PROGRAMS = ("etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubectl")


def find_binaries(version: str | None = None, bin_dir: Path | None = None) -> Path:
    """A directory that holds all of PROGRAMS."""
    if bin_dir:
        if missing := [name for name in PROGRAMS if not shutil.which(name, path=bin_dir)]:
            raise ConfigError(f"--bin-dir {bin_dir}: it is missing {', '.join(missing)}")
        return bin_dir.absolute()

    version = (version or DEFAULT_VERSION).lower().removeprefix("v")
    if not re.fullmatch(r"1\.[0-9]+(\.[0-9]+)?", version):
        raise ConfigError(f"--kubernetes-version {version!r}: must be like 1.34 or 1.34.3")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "vknode"
    prefix = cache / f"kubernetes-{version}"
    if prefix.exists():
        return prefix / "bin"
    if not find_spec("rattler"):
        raise FatalError(
            "fetching a control plane needs vknode's `local` extra"
            ' (pip install ".[local]" in its source), or use --bin-dir'
        )
    try:
        _fetch_once(version, prefix)
    except OSError as error:
        raise FatalError(
            f"cannot fetch Kubernetes {version} from conda-forge: {error}\n"
            "Check the network and --kubernetes-version, or use --bin-dir with a directory of "
            + ", ".join(PROGRAMS)
        ) from error
    return prefix / "bin"


def _fetch_once(version: str, prefix: Path) -> None:
    """`prefix` appears only when it is complete. Another process may be fetching it too."""
    cache, partial = prefix.parent, prefix.parent / "partial"
    specs = [f"kubernetes-server {version}.*", f"kubernetes-client {version}.*", "etcd"]
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / "fetch.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if prefix.exists():
            return
        print(f"Fetching Kubernetes {version} and etcd into {cache} (once)", file=sys.stderr)
        shutil.rmtree(partial, ignore_errors=True)
        done = subprocess.run(
            [sys.executable, "-P", "-m", fetch.__name__, partial, *specs],
            stdout=subprocess.PIPE,
            text=True,
            pass_fds=[lock.fileno()],  # so that it holds the lock even if we are killed
        )
        if done.returncode:
            raise OSError(done.stdout.strip() or f"the download ended with {done.returncode}")
        partial.rename(prefix)
