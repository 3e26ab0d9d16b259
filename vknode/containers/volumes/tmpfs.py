"""Mounting a tmpfs, or finding the host's, where the runtime can see it. This blocks.

The agent may have a mount namespace of its own, in a container or under systemd. Whoever mounts the
volumes into containers would then see an empty directory in place of our tmpfs. So a runtime names
that process as its `mounter_pid`, and a tmpfs counts only if it shows in that process's mounts.
"""

import ctypes
import os
import sys
from contextlib import suppress
from pathlib import Path

from vknode.system.trees import mounts

HOST_TMPFS = Path("/dev/shm")
_MS_NOSUID = 2
_MS_NODEV = 4
_MNT_DETACH = 2
_UMOUNT_NOFOLLOW = 8


def mount_tmpfs(path: Path, size: int, mounter_pid: int, *, plain_files: bool) -> bool:
    """Mount a tmpfs on a directory if we may and the mounter sees it, and say whether that worked.

    With `plain_files`, it is nosuid and nodev.
    """
    if sys.platform != "linux":
        return False
    flags = 0
    if plain_files:
        flags = _MS_NOSUID | _MS_NODEV
    is_mounted = _mount(path, flags, f"size={size},noswap")
    if not is_mounted:  # noswap needs Linux 6.4
        is_mounted = _mount(path, flags, f"size={size}")
    if not is_mounted:
        return False

    with suppress(OSError):
        if _is_seen_by(mounter_pid, path.resolve()):
            return True
    unmount(path)
    return False


def host_tmpfs_suits(size: int, mounter_pid: int, *, executable: bool) -> bool:
    """Say whether `HOST_TMPFS` has room for a volume, and is the same for the mounter.

    With `executable`, it must also let programs run.
    """
    try:
        disk = os.statvfs(HOST_TMPFS)
        is_seen = _is_seen_by(mounter_pid, HOST_TMPFS)
    except OSError:
        return False
    if not is_seen or not os.access(HOST_TMPFS, os.W_OK):
        return False
    if executable and disk.f_flag & os.ST_NOEXEC:
        return False
    return disk.f_bavail * disk.f_frsize >= size


def unmount(path: Path) -> None:
    """Unmount what is mounted at a path, if we may. Open files do not prevent that."""
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc.umount2(os.fsencode(path), _MNT_DETACH | _UMOUNT_NOFOLLOW)


def _mount(path: Path, flags: int, options: str) -> bool:
    libc = ctypes.CDLL(None)
    target = os.fsencode(path)
    result: int = libc.mount(b"tmpfs", target, b"tmpfs", ctypes.c_ulong(flags), options.encode())
    return result == 0


def _is_seen_by(pid: int, mount_point: Path) -> bool:
    """Say whether a process has the same file system mounted at this path as we have."""
    device = mount_point.stat().st_dev
    return (mount_point, device) in mounts(str(pid))
