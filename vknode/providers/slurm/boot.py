"""The first program on the login node. It installs vknode there, and starts `login/main.py`.

`connection.py` sends this file's text for `python -c`. The arguments are the work directory, the
runner's directory, the node's directory, and the name of the Slurm cluster. The program prints
`HAS_RUNNER` or `NEEDS_RUNNER` on a line. After the latter, it reads what `encode_archive` returns.

An old Python must get as far as saying that it is too old, so keep to the syntax of Python 3.6.
"""

import sys

if __name__ == "__main__":
    # `-c` puts the current directory on the path, and that is the user's home directory.
    sys.path = [entry for entry in sys.path if entry]
    if sys.hexversion < 0x030B0000:
        sys.exit(sys.executable + " is older than 3.11: set `python`, or load a module in `setup`")

import importlib
import io
import os
import stat
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path

HAS_RUNNER = b"vknode has"
NEEDS_RUNNER = b"vknode needs"


def encode_archive(archive: bytes) -> bytes:
    """Return a zip archive after a line that gives its length."""
    return b"%d\n" % len(archive) + archive


def _read_archive() -> zipfile.ZipFile:
    length = int(sys.stdin.buffer.readline())
    return zipfile.ZipFile(io.BytesIO(sys.stdin.buffer.read(length)))


def _say(words: bytes) -> None:
    # A login script may have printed half a line.
    print("\n" + words.decode(), flush=True)


def _make_private_directory(path: Path) -> None:
    """Make a directory, or make sure that no other user can put code in the one that is there."""
    path.mkdir(parents=True, exist_ok=True)
    status = path.stat()
    if status.st_uid != os.getuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise OSError(f"{path} can be changed by another user")


def _install(runner: Path) -> None:
    """Get this copy of vknode from the agent, unless the work directory has it already."""
    _make_private_directory(runner.parent)
    if runner.exists():
        _say(HAS_RUNNER)
        os.utime(runner)  # `login/cleaning.py` takes this for the time of its latest use
        return
    _say(NEEDS_RUNNER)
    archive = _read_archive()
    with tempfile.TemporaryDirectory(dir=runner.parent) as scratch:
        unpacked = Path(scratch, "new")
        archive.extractall(unpacked)
        with suppress(OSError):  # another agent was quicker
            unpacked.rename(runner)


def main(work_dir: str, runner: str, root: str, cluster: str) -> None:
    os.umask(0o077)
    try:
        _install(Path(runner))
    except OSError as error:
        sys.exit(f"set `workDir` to a directory that this user can write to: {error}")
    sys.path.insert(0, str(Path(runner)))
    helper = importlib.import_module("vknode.providers.slurm.login.main")
    helper.main(Path(work_dir), Path(runner), Path(root), cluster)


if __name__ == "__main__":
    main(*sys.argv[1:])
