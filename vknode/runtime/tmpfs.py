"""Mounting a tmpfs where the runtime can see it. This blocks."""

import ctypes
import os
import sys
from contextlib import suppress
from pathlib import Path

from vknode.trees import mounts

_MS_NOSUID, _MS_NODEV = 2, 4
_MNT_DETACH, _UMOUNT_NOFOLLOW = 2, 8


def mount_tmpfs(path: Path, size: int, mounter_pid: int, *, plain_files: bool) -> bool:
    """Mount one on a directory, if we may and if it shows in that process's mount namespace.

    With `plain_files`, it is nosuid and nodev.
    """
    if sys.platform != "linux":
        return False
    libc, target = ctypes.CDLL(None), os.fsencode(path)
    flags = ctypes.c_ulong(_MS_NOSUID | _MS_NODEV if plain_files else 0)
    for options in (f"size={size},noswap", f"size={size}"):  # noswap needs Linux 6.4
        if libc.mount(b"tmpfs", target, b"tmpfs", flags, options.encode()) == 0:
            with suppress(OSError):
                if (path.resolve(), path.stat().st_dev) in mounts(str(mounter_pid)):
                    return True
            unmount(path)
            break
    return False


def unmount(path: Path) -> None:
    """Unmount it if we may. Open files do not prevent that."""
    if sys.platform == "linux":
        ctypes.CDLL(None).umount2(os.fsencode(path), _MNT_DETACH | _UMOUNT_NOFOLLOW)
