"""The system calls of Linux that are needed here and that Python 3.11 lacks. Each raises OSError.

The constants have the names and the values that they have in the kernel's headers.
"""

import ctypes
import os
import struct
from collections.abc import Collection
from pathlib import Path

MS_RDONLY = 1
MS_NOSUID = 2
MS_NODEV = 4
MS_REMOUNT = 32
MS_BIND = 4096
MS_MOVE = 8192
MS_REC = 16384
MS_SLAVE = 1 << 19
_MNT_DETACH = 2

CLONE_NEWNS = 0x20000
CLONE_NEWUTS = 0x4000000
CLONE_NEWUSER = 0x10000000
CLONE_NEWNET = 0x40000000

PR_SET_PDEATHSIG = 1
PR_SET_DUMPABLE = 4
PR_SET_SECCOMP = 22
PR_SET_CHILD_SUBREAPER = 36
PR_SET_NO_NEW_PRIVS = 38
_PR_CAPBSET_DROP = 24
_PR_CAP_AMBIENT = 47
_PR_CAP_AMBIENT_RAISE = 2

_LINUX_CAPABILITY_VERSION_3 = 0x20080522
_THIS_PROCESS = 0
_CAPABILITY_SETS = struct.Struct("6I")
"""These are the low words of the effective, permitted and inheritable sets, and then the high."""
_BITS_PER_WORD = 32
_ANY_KIND_OF_NAMESPACE = 0

_libc = ctypes.CDLL(None, use_errno=True)


def prctl(option: int, value: int, address: int = 0) -> None:
    """Set an option of this process. A few options also take the address of a structure."""
    arguments = map(ctypes.c_ulong, (value, address, 0, 0))
    _check(_libc.prctl(option, *arguments), "prctl")


def setns(namespace: int) -> None:
    """Enter the namespace that a file descriptor refers to."""
    _check(_libc.setns(namespace, _ANY_KIND_OF_NAMESPACE), "cannot enter a namespace")


def unshare(kinds: int) -> None:
    """Move this process into new namespaces of these kinds."""
    _check(_libc.unshare(kinds), "unshare")


def mount(source: Path | str, target: Path, flags: int, kind: str = "", options: str = "") -> None:
    """Mount a file system of some kind, or with no kind bind, move or change a mount."""
    result = _libc.mount(
        os.fsencode(source),
        os.fsencode(target),
        kind.encode(),
        ctypes.c_ulong(flags),
        options.encode(),
    )
    what = kind or "a path"
    _check(result, f"cannot mount {what} at {target}")


def unmount(target: Path) -> None:
    """Detach a mount, even if it is in use."""
    _check(_libc.umount2(os.fsencode(target), _MNT_DETACH), f"cannot unmount {target}")


def make_read_only(point: Path) -> None:
    """Make one mount read-only. Its other restrictions stay, as a user namespace demands."""
    # These three flags of statvfs have the same values as those of mount.
    kept = os.statvfs(point).f_flag & (os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC)
    mount("", point, MS_REMOUNT | MS_BIND | MS_RDONLY | kept)


def use_files_as(user: int) -> None:
    """Have access to files checked for this user and group. Only 0 overrides permissions."""
    for set_id in (_libc.setfsgid, _libc.setfsuid):
        set_id(user)
        # It reports no error, only the previous id. So a second call shows what the first did.
        if set_id(user) != user:
            raise OSError(f"cannot act as the user {user}")


def limit_capabilities(kept: Collection[int]) -> None:
    """Let no later program gain a capability other than these."""
    last = int(Path("/proc/sys/kernel/cap_last_cap").read_bytes())
    for number in range(last + 1):
        if number not in kept:
            prctl(_PR_CAPBSET_DROP, number)


def drop_capabilities(kept: Collection[int]) -> None:
    """Give up every capability of this process other than these."""
    packed_header = struct.pack("Ii", _LINUX_CAPABILITY_VERSION_3, _THIS_PROCESS)
    header = ctypes.create_string_buffer(packed_header)
    old_sets = ctypes.create_string_buffer(_CAPABILITY_SETS.size)
    _check(_libc.capget(header, old_sets), "capget")
    _, permitted_low, _, _, permitted_high, _ = _CAPABILITY_SETS.unpack(old_sets.raw)

    mask = sum(1 << number for number in kept)
    low = permitted_low & mask
    high = permitted_high & (mask >> _BITS_PER_WORD)
    new_sets = _CAPABILITY_SETS.pack(low, low, 0, high, high, 0)  # none is inheritable
    _check(_libc.capset(header, new_sets), "capset")


def pass_on_capability(number: int) -> None:
    """Keep only this capability, which is one of the first 32, and let the next program have it."""
    packed_header = struct.pack("Ii", _LINUX_CAPABILITY_VERSION_3, _THIS_PROCESS)
    header = ctypes.create_string_buffer(packed_header)
    bit = 1 << number
    _check(_libc.capset(header, _CAPABILITY_SETS.pack(bit, bit, bit, 0, 0, 0)), "capset")
    prctl(_PR_CAP_AMBIENT, _PR_CAP_AMBIENT_RAISE, number)


def _check(result: int, what: str) -> None:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{what}: {os.strerror(number)}")
