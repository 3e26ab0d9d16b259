"""How much of a disk a directory takes, and whether a disk is nearly full. This blocks.

A workload changes its directory while it is measured, and may try to hide files there. So the walk
goes from one open directory to the next, which no swapped link can mislead and no long path can
stop. `containers/volumes/limits.py` acts on the answers.
"""

import os
import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_BLOCK_SIZE = 512  # this is the unit of `st_blocks` on every file system
_MODE_TO_LIST = stat.S_IRUSR | stat.S_IXUSR
_ONLY_A_DIRECTORY = os.O_DIRECTORY | os.O_NOFOLLOW
# Each level takes an open file. What lies deeper cannot be measured, and so must not pass as empty.
_DEEPEST = 256
_OVER_ANY_LIMIT = 2**62

# The shares are a kubelet's. The caps keep a large disk with room to spare from counting as full.
_FREE_BYTE_SHARE = 0.10
_FREE_INODE_SHARE = 0.05
_ENOUGH_BYTES = 2 * 2**30
_ENOUGH_INODES = 50_000
_RECOVERY_MARGIN = 1.25


def bytes_in(path: Path, on_locked: Callable[[], None] = lambda: None) -> int:
    """Add up the blocks of a file or a tree. Links are not followed, and mounts not entered.

    `on_locked` is called for each directory of another user's that cannot be read.
    """
    try:
        walk = _TreeWalk(path.lstat().st_dev, on_locked)
        return walk.measure(str(path), parent=None, depth=0)
    except OSError:
        return 0


class _TreeWalk:
    """This is one walk through the files of one device, in which a hard link counts only once."""

    def __init__(self, device: int, on_locked: Callable[[], None]) -> None:
        self._device = device
        self._on_locked = on_locked
        self._counted_inodes: set[int] = set()

    def measure(self, name: str, parent: int | None, depth: int) -> int:
        """Return the bytes of one entry of the open directory `parent`, with all that is in it."""
        found = os.stat(name, dir_fd=parent, follow_symlinks=False)
        if found.st_dev != self._device or found.st_ino in self._counted_inodes:
            return 0
        total = found.st_blocks * _BLOCK_SIZE
        if not stat.S_ISDIR(found.st_mode):
            if found.st_nlink > 1:
                self._counted_inodes.add(found.st_ino)
            return total

        if depth > _DEEPEST:
            return _OVER_ANY_LIMIT
        is_anothers = found.st_uid != os.geteuid()
        if is_anothers and not os.access(name, os.R_OK | os.X_OK, dir_fd=parent):
            self._on_locked()
        with suppress(OSError), _opened(name, parent, found) as directory:
            for child in os.listdir(directory):  # noqa: PTH208 (it is a descriptor)
                with suppress(OSError):  # a workload may remove anything meanwhile
                    total += self.measure(child, directory, depth + 1)
        return total


@contextmanager
def _opened(name: str, parent: int | None, found: os.stat_result) -> Iterator[int]:
    """Open a directory. If it is ours and a workload has locked it, unlock it meanwhile."""
    mode = stat.S_IMODE(found.st_mode)
    unlocked_mode = mode | _MODE_TO_LIST
    user = os.geteuid()
    must_unlock = mode != unlocked_mode and found.st_uid == user and user != 0
    if must_unlock:
        _change_mode(name, parent, unlocked_mode)
    directory = os.open(name, os.O_RDONLY | _ONLY_A_DIRECTORY, dir_fd=parent)
    try:
        yield directory
    finally:
        with suppress(OSError):
            # If the workload has changed the mode meanwhile, its change stays.
            if must_unlock and stat.S_IMODE(os.fstat(directory).st_mode) == unlocked_mode:
                os.fchmod(directory, mode)
        os.close(directory)


def _change_mode(name: str, parent: int | None, mode: int) -> None:
    """Change a directory's mode, and follow no link that has taken its place."""
    if sys.platform != "linux":
        os.chmod(name, mode, dir_fd=parent, follow_symlinks=False)
        return
    # Linux's chmod always follows links, so it is given a path that can only mean this directory.
    descriptor = os.open(name, os.O_PATH | _ONLY_A_DIRECTORY, dir_fd=parent)
    try:
        Path("/proc/self/fd", str(descriptor)).chmod(mode)
    finally:
        os.close(descriptor)


def shortage(paths: Iterable[Path], *, was_short: bool) -> str:
    """Say which of the disks with these paths is nearly full. The answer is empty if none is.

    One that `was_short` needs a little more room to recover, so that the answer does not flap.
    """
    margin = _RECOVERY_MARGIN if was_short else 1
    for path in paths:
        try:
            disk = os.statvfs(path)
        except OSError:
            continue
        free_bytes = disk.f_bavail * disk.f_frsize
        wanted_bytes = min(_FREE_BYTE_SHARE * disk.f_blocks * disk.f_frsize, _ENOUGH_BYTES)
        if free_bytes < margin * wanted_bytes:
            return f"the disk of {path} is nearly full"
        wanted_inodes = min(_FREE_INODE_SHARE * disk.f_files, _ENOUGH_INODES)
        if disk.f_favail < margin * wanted_inodes:
            return f"the disk of {path} has few inodes left"
    return ""
