"""The last steps in making a sandbox's files, which a child of the shim takes from inside it.

bubblewrap follows links while the host's root is still in reach. So it only binds each volume to a
numbered place in `STAGE`, and the volumes are moved to their paths here, where no link leads out.

A pod of a root agent may be user 0, which owns the host's private files even with no capability.
So each directory of the host is covered with a read-only overlay of itself, mounted as `nobody`:
an overlay lets through only what its mounter may read.

`host/sandbox.py` plans these steps, and `namespaces.py` calls `finish`.
"""

import errno
import os
import stat
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from vknode.host.shim import linux
from vknode.system.trees import mounts

STAGE = Path("/.vknode")
"""The volumes wait in this directory of the sandbox, which is gone before any command runs."""
EMPTY = STAGE / "empty"
"""An overlay with no upper layer needs two lower ones, and this directory is the second."""

_ROOT = 0
_NOBODY = 65534
_NO_SPECIAL_FILES = linux.MS_NOSUID | linux.MS_NODEV
_SEALED = linux.MS_RDONLY | _NO_SPECIAL_FILES
# Beside /proc itself, these directories in it have files that only root may read.
_DEEPER_IN_PROC = ("tty", "sys/fs", "sys/kernel", "sys/net/core", "sys/net/ipv4", "sys/vm")


def finish(layout: Mapping[str, Any], cwd: str) -> None:
    """Carry out the `layout` that `sandbox.py` has planned, and make the working directory."""
    os.umask(0o022)
    for path, size in layout["sizes"].items():
        linux.mount("", Path(path), linux.MS_REMOUNT | _NO_SPECIAL_FILES, options=f"size={size}")

    if layout["as_nobody"]:
        _show_as_to_nobody([Path(tree) for tree in layout["as_nobody"]])
        _seal_kernel_files()
    for path in layout["hidden"]:
        with suppress(FileNotFoundError, PermissionError):  # the pod cannot reach it either
            _hide(Path(path))

    rebuilt: list[Path] = []
    for volume in layout["volumes"]:
        _place_volume(volume, rebuilt)
    _make_path(Path(os.path.realpath(cwd)), rebuilt, is_directory=True)

    linux.unmount(STAGE)
    STAGE.rmdir()
    for directory in rebuilt:
        linux.make_read_only(directory)
    if layout["read_only"]:
        linux.make_read_only(Path("/"))


def _show_as_to_nobody(trees: Sequence[Path]) -> None:
    """Cover the trees, and then each mount in them, since an overlay shows only one file system."""
    outermost = set(trees)
    inner = {point for point, _ in mounts() if not outermost.isdisjoint(point.parents)}

    # All are opened first, because covering a tree hides the mounts in it.
    originals = {}
    for point in sorted(outermost | inner):
        with suppress(FileNotFoundError, PermissionError):
            originals[point] = _lasting_path(point)

    os.setgroups([])
    for point, original in originals.items():
        try:
            _cover(point, original)
        except OSError:
            if point in outermost:  # any other is hidden by the overlay around it
                raise


def _cover(point: Path, original: Path) -> None:
    """Show at a mount point only as much of the original mount as `nobody` may read."""
    mode = original.stat().st_mode
    if stat.S_ISDIR(mode):
        _mount_overlay(point, original)
    elif not mode & stat.S_IROTH:
        _hide(point)
    elif not point.samefile(original):  # the overlay around it has covered this mounted file
        linux.mount(original, point, linux.MS_BIND)


def _mount_overlay(point: Path, original: Path) -> None:
    target = _lasting_path(point)  # `nobody` may be unable to reach it by its name
    linux.use_files_as(_NOBODY)
    try:
        linux.mount("overlay", target, _SEALED, "overlay", f"lowerdir={original}:{EMPTY}")
    except OSError as error:
        problem = os.strerror(error.errno or 0)
        raise OSError(f"cannot mount an overlay of {point}: {problem}") from error
    finally:
        linux.use_files_as(_ROOT)


def _seal_kernel_files() -> None:
    """Keep user 0 from the kernel's settings, and from the modes of the host's devices."""
    host_wide = [path for path in Path("/proc").iterdir() if not _describes_a_process(path)]
    devices = [path for path in Path("/dev").iterdir() if stat.S_ISCHR(path.lstat().st_mode)]
    for path in (*host_wide, *devices):
        linux.mount(path, path, linux.MS_BIND)
        linux.make_read_only(path)

    deeper: list[Path] = []
    for name in _DEEPER_IN_PROC:
        deeper += _children(Path("/proc", name))
    for path in (*host_wide, *deeper):
        mode = path.stat().st_mode
        only_root_may_read = mode & stat.S_IRUSR and not mode & stat.S_IROTH
        if only_root_may_read:
            _hide(path)


def _describes_a_process(entry_of_proc: Path) -> bool:
    """Say whether an entry of `/proc` is a PID's directory, or a link into one, as `self` is."""
    return entry_of_proc.name.isdigit() or entry_of_proc.is_symlink()


def _hide(path: Path) -> None:
    """Cover a directory with an empty one, or a file with `/dev/null`."""
    if stat.S_ISDIR(path.stat().st_mode):
        linux.mount("tmpfs", path, _SEALED, "tmpfs", "mode=755")
    else:
        linux.mount(os.devnull, path, linux.MS_BIND)
        linux.make_read_only(path)


def _place_volume(volume: Mapping[str, Any], rebuilt: list[Path]) -> None:
    """Move a volume from the stage to its path, if it is still the one that the agent checked."""
    staged = Path(volume["staged"])
    found = staged.stat()
    checked = volume["inode"]
    if checked is not None and checked != [found.st_dev, found.st_ino]:
        raise OSError(f"the source of the mount at {volume['path']} was replaced meanwhile")
    target = Path(os.path.realpath(volume["path"]))
    _make_path(target, rebuilt, is_directory=stat.S_ISDIR(found.st_mode))
    linux.mount(staged, target, linux.MS_MOVE)


def _make_path(path: Path, rebuilt: list[Path], *, is_directory: bool) -> None:
    """Make a missing path. A read-only directory in the way is rebuilt, and added to `rebuilt`."""
    if path.exists():
        return
    _make_path(path.parent, rebuilt, is_directory=True)
    create = path.mkdir if is_directory else path.touch
    try:
        create()
    except OSError as error:
        if error.errno != errno.EROFS:
            raise
        _rebuild(path.parent)
        rebuilt.append(path.parent)
        create()


def _rebuild(directory: Path) -> None:
    """Cover a directory with a writable one, into which its children are bound one by one."""
    original = _lasting_path(directory)
    children = list(_children(original))
    mode = stat.S_IMODE(original.stat().st_mode)
    linux.mount("tmpfs", directory, _NO_SPECIAL_FILES, "tmpfs", f"mode={mode:o}")
    for child in children:
        copy = directory / child.name
        if child.is_symlink():
            copy.symlink_to(child.readlink())
            continue
        if child.is_dir():
            copy.mkdir()
        else:
            copy.touch()
        linux.mount(child, copy, linux.MS_BIND | linux.MS_REC)


def _children(directory: Path) -> Iterator[Path]:
    """Yield the entries of a directory, or none if it is missing or may not be read."""
    with suppress(FileNotFoundError, PermissionError):
        yield from directory.iterdir()


def _lasting_path(path: Path) -> Path:
    """Return a path that leads to this file even after it has been covered."""
    descriptor = os.open(path, os.O_PATH)  # it stays open until this short-lived child ends
    return Path("/proc/self/fd", str(descriptor))
