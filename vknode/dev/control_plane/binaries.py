"""Finding the control plane's programs, or fetching them once from conda-forge.

Each version of Kubernetes has a directory in the user's cache. That appears only when it is
complete, so its existence is all that a later run checks. `fetch.py` does the download.
"""

import fcntl
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from vknode.dev.control_plane import fetch
from vknode.errors import ConfigError, FatalError
from vknode.system.files import write_atomically

PROGRAMS = ("etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubectl")

_SUPPORTED = ">=1.29,<1.38"
_DEFAULT_FILE = "default-version"
_DEFAULT_OF_0_2 = "1.34"  # that release cached its default with no record of it
_VERSION = re.compile(r"1\.([0-9]+)(\.[0-9]+)?")
_WITH_BIN_DIR = f"use --bin-dir with a directory of {', '.join(PROGRAMS)}"


def choose_version(version: str | None) -> str:
    """Return a version in its plain form, or the default. Raises ConfigError or FatalError.

    The default is the newest supported version that exists for this platform when it is first
    needed. It is recorded in the cache, so that it then stays the same.
    """
    if version:
        plain = version.lower().removeprefix("v")
        if not _VERSION.fullmatch(plain):
            raise ConfigError(f"--kubernetes-version {plain!r}: must be like 1.34 or 1.34.3")
        return plain
    record = _cache() / _DEFAULT_FILE
    if record.exists():
        return record.read_text().strip()
    if (_cache() / f"kubernetes-{_DEFAULT_OF_0_2}").exists():
        return _DEFAULT_OF_0_2
    with _fetching("Kubernetes", _WITH_BIN_DIR) as lock:
        newest = _run_fetch([fetch.NEWEST, f"kubernetes-server {_SUPPORTED}"], lock)
        default = ".".join(newest.split(".")[:2])
        write_atomically(record, default.encode(), mode=0o644)
    print(f"The default version of Kubernetes here is {default}", file=sys.stderr)
    return default


def find_binaries(version: str | None = None, bin_dir: Path | None = None) -> Path:
    """Return a directory that holds all of PROGRAMS: `bin_dir` if it is given, or a cached one.

    Raises ConfigError if an argument is wrong, and FatalError if the programs cannot be fetched.
    """
    if bin_dir:
        missing = [name for name in PROGRAMS if not shutil.which(name, path=bin_dir)]
        if missing:
            raise ConfigError(f"--bin-dir {bin_dir}: it is missing {', '.join(missing)}")
        return bin_dir.absolute()

    version = choose_version(version)
    specs = [f"kubernetes-server {version}.*", f"kubernetes-client {version}.*", "etcd"]
    way_out = f"choose another --kubernetes-version, or {_WITH_BIN_DIR}"
    return _cached(f"kubernetes-{version}", specs, f"Kubernetes {version}", way_out)


def fetch_package(name: str) -> Path:
    """Return a cached directory with the programs of one package. Raises FatalError."""
    return _cached(f"package-{name}", [name], name, "install it with your system's packages")


def minor_version(version: str | None, bin_dir: Path) -> int | None:
    """Return the 34 of 1.34. Without a version, the API server in `bin_dir` is asked for it."""
    if not version:
        command = [str(bin_dir / "kube-apiserver"), "--version"]
        version = subprocess.run(command, capture_output=True, text=True).stdout
    found = _VERSION.search(version)
    return int(found[1]) if found else None


def _cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "vknode"


def _cached(name: str, specs: Sequence[str], what: str, way_out: str) -> Path:
    """Return the `bin` of a directory in the cache, which is filled unless it exists."""
    prefix = _cache() / name
    if prefix.exists():
        return prefix / "bin"
    with _fetching(what, way_out) as lock:
        if not prefix.exists():  # another process may have had the lock first
            print(f"Fetching {what} into {prefix.parent} (once)", file=sys.stderr)
            partial = prefix.with_name("partial")
            shutil.rmtree(partial, ignore_errors=True)
            _run_fetch([str(partial), *specs], lock)
            partial.rename(prefix)
    return prefix / "bin"


class _NotForThisPlatform(Exception):
    """conda-forge has answered, and has no such package for the platform in the message."""


@contextmanager
def _fetching(what: str, way_out: str) -> Iterator[int]:
    """Hold the cache's lock and give its descriptor. A failure becomes a FatalError."""
    if not find_spec("rattler"):
        raise FatalError(
            f"fetching {what} needs vknode's `local` extra"
            f' (pip install ".[local]" in its source), or {way_out}'
        )
    try:
        _cache().mkdir(parents=True, exist_ok=True)
        with (_cache() / "fetch.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield lock.fileno()
    except _NotForThisPlatform as error:
        raise FatalError(f"conda-forge has no {what} for {error}: {way_out}") from error
    except OSError as error:
        raise FatalError(
            f"cannot fetch {what} from conda-forge: {error}\nCheck the network, or {way_out}"
        ) from error


def _run_fetch(arguments: Sequence[str], lock: int) -> str:
    """Run `fetch.py`, and return its answer."""
    done = subprocess.run(
        # With -P, no module in the user's working directory is imported by mistake.
        [sys.executable, "-P", "-m", fetch.__name__, *arguments],
        stdout=subprocess.PIPE,
        text=True,
        pass_fds=[lock],  # so that it holds the lock even if we are killed
    )
    answer = done.stdout.strip()
    if done.returncode == fetch.NOT_FOUND:
        raise _NotForThisPlatform(answer)
    if done.returncode:
        raise OSError(answer or f"the download ended with {done.returncode}")
    return answer
