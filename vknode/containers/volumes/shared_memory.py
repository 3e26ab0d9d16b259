"""The private directories in `/dev/shm` that hold volumes where no tmpfs can be mounted.

A pod's directory links to its own. If that link is lost, as when a state directory is wiped, only
the record in the private directory says whose it was. Any agent or Slurm runner of the same user
then removes it, once no process has a part of it mounted. This blocks.
"""

import json
import os
import stat
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from vknode.containers.volumes.tmpfs import HOST_TMPFS
from vknode.system.trees import remove_tree

_PREFIX = "vknode-"
_RECORD = ".owner"  # no volume's name begins with a dot
_VERSION = 1
# These characters are written as octal numbers in the paths of `mountinfo`.
_ESCAPES = {code: f"\\{code:03o}" for code in b" \t\n\\"}


def linked_directory(link: Path) -> Path | None:
    """Return the private directory that a pod's link leads to, if there is one."""
    with suppress(OSError):
        directory = link.readlink()
        if _is_private(directory):  # after a reboot, anyone may have made another of its name
            return directory
    return None


def make_linked_directory(link: Path) -> Path:
    """Make a private directory and the link to it. The record is last, so no sweep comes early."""
    directory = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=HOST_TMPFS))
    real_link = link.parent.resolve() / link.name
    record = {"version": _VERSION, "link": str(real_link), "mount": _mount_of(real_link)}
    try:
        link.unlink(missing_ok=True)
        link.symlink_to(directory)
        (directory / _RECORD).write_text(json.dumps(record))
    except OSError:
        remove_tree(directory)
        raise
    return directory


def sweep() -> None:
    """Remove this user's private directories that have lost their pod and are not in use."""
    if sys.platform != "linux" or not os.access(HOST_TMPFS, os.R_OK):
        return
    for directory in HOST_TMPFS.glob(f"{_PREFIX}*"):
        with suppress(OSError, ValueError, LookupError, TypeError):  # in doubt, it stays
            if _is_private(directory) and _is_abandoned(directory) and not _is_mounted(directory):
                remove_tree(directory)


def _is_private(directory: Path) -> bool:
    """Say whether a path is a real directory of our own user's, which nobody else may enter."""
    found = directory.lstat()
    return found.st_uid == os.geteuid() and found.st_mode == stat.S_IFDIR | 0o700


def _is_abandoned(directory: Path) -> bool:
    """Say whether the link that a private directory's record names is certainly gone."""
    record = json.loads((directory / _RECORD).read_bytes())
    link = Path(record["link"])
    with suppress(FileNotFoundError):
        if link.readlink() == directory:
            return False
    if record["version"] != _VERSION:
        return False
    # The link may only be out of sight: in another container, or on a disk that is not mounted.
    return bool(record["mount"] == _mount_of(link))


def _mount_of(path: Path) -> list[str]:
    """Name the mount that holds a path by its root, place, type and source, which all last."""
    escaped_path = Path(str(path).translate(_ESCAPES))
    table = os.fsdecode(Path("/proc/self/mountinfo").read_bytes())
    holder: list[str] = []
    depth = 0
    for line in table.split("\n")[:-1]:
        _, _, _, root, point, *_, kind, source, _ = line.split(" ")
        # The deepest mount holds it, and of those at one place the latest.
        if escaped_path.is_relative_to(point) and len(point) >= depth:
            holder = [root, point, kind, source]
            depth = len(point)
    return holder


def _is_mounted(directory: Path) -> bool:
    """Say whether any process has a mount of something in a private directory."""
    part_of_path = os.fsencode(f"/{directory.name}/")
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # it has just ended
            if part_of_path in (process / "mountinfo").read_bytes():
                return True
    return False
