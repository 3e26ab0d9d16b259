"""Writing a volume's files, so that a reader sees all of the old ones or all of the new.

Each version is a hidden directory. `..data` links to the current one, and each visible name links
into `..data`: the layout that programs which watch their configuration expect. So an update writes
a new version, and then replaces that one link. This blocks.

The functions that make directories and set their modes serve the other kinds of volume too.
"""

import hashlib
import os
import shutil
import stat
from collections.abc import Collection, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path, PurePosixPath
from types import MappingProxyType

from vknode.contract.pod import File

_HIDDEN = ".."
"""The names that the layout itself uses in a volume begin with this."""
_CURRENT = "..data"
_NEXT = "..next"
_DIGEST_LENGTH = 16
_UNCHANGED = -1

_Files = Mapping[PurePosixPath, File]


def write_files(
    volume: Path,
    files: Mapping[str, File],
    group: int | None,
    private: Mapping[str, int | None] = MappingProxyType({}),
) -> None:
    """Make a volume hold exactly these files, which are by relative path.

    `group` is the pod's fsGroup. The files that `private` names are only for that group and for the
    owner that it gives each. Raises ValueError for a path that leads out of the volume.
    """
    owners = {_checked_path(path): owner for path, owner in private.items()}
    files_by_path = {_checked_path(path): file for path, file in files.items()}
    version = volume / _version_name(files_by_path)
    make_directories(volume, 0o755)

    is_current = (volume / _CURRENT).resolve() == version.resolve()
    if not is_current:
        _write_version(version, files_by_path, group, owners)
        _make_current(version)

    # These steps are taken each time, since a crash may have cut them short.
    visible_names = {path.parts[0] for path in files_by_path}
    _remove_outdated(version, visible_names)
    for name in visible_names:
        if not os.path.lexists(volume / name):
            (volume / name).symlink_to(f"{_CURRENT}/{name}")


def _checked_path(text: str) -> PurePosixPath:
    """Parse a file's path. Raises ValueError if it leaves its volume, or has a reserved name."""
    path = PurePosixPath(text)
    leads_out = path.is_absolute() or not path.parts or ".." in path.parts
    if leads_out or path.parts[0].startswith(_HIDDEN):
        raise ValueError(f"the path {text!r} does not stay inside its volume")
    return path


def _version_name(files: _Files) -> str:
    """Name a version by its content, so that files that have not changed are not written again."""
    content = sorted((str(path), file.mode, file.data) for path, file in files.items())
    digest = hashlib.sha256(repr(content).encode()).hexdigest()
    return _HIDDEN + digest[:_DIGEST_LENGTH]


def _write_version(
    version: Path, files: _Files, group: int | None, owners: Mapping[PurePosixPath, int | None]
) -> None:
    shutil.rmtree(version, ignore_errors=True)  # a crash may have left half of it
    make_directories(version, 0o755)
    directories = {parent for path in files for parent in path.parents}
    for directory in sorted(directories):
        (version / directory).mkdir(exist_ok=True)
        set_access(version / directory, 0o755, group)
    for path, file in files.items():
        (version / path).write_bytes(file.data)
        mode = 0o600 if path in owners else file.mode
        set_access(version / path, mode, group, owners.get(path))


def _make_current(version: Path) -> None:
    """Point `..data` at a version, in one step."""
    volume = version.parent
    link = volume / _NEXT
    link.unlink(missing_ok=True)
    link.symlink_to(version.name)
    link.replace(volume / _CURRENT)


def _remove_outdated(version: Path, visible_names: Collection[str]) -> None:
    """Remove a volume's other versions, and the links to files that this version lacks.

    Anything else that is there is the mount point of another volume, and stays.
    """
    for entry in version.parent.iterdir():
        if entry.name == _CURRENT:
            continue
        if entry.is_symlink() and entry.name not in visible_names:
            entry.unlink()
        elif entry.name.startswith(_HIDDEN) and entry.name != version.name:
            shutil.rmtree(entry)


def make_directories(path: Path, mode: int) -> None:
    """Make a directory and any missing parents, each with exactly this mode, whatever the umask."""
    for directory in (*reversed(path.parents), path):
        if not directory.exists():
            directory.mkdir()
            directory.chmod(mode)


def make_directories_below(root: Path, relative: Path, mode: int) -> None:
    """Make what is missing of a path below `root`, where a workload may be swapping in links.

    Each step starts from the open directory above it, and raises OSError if it meets a link.
    """
    flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
    with ExitStack() as descriptors:
        directory = os.open(root, flags)
        descriptors.callback(os.close, directory)
        for name in relative.parts:
            is_new = False
            with suppress(FileExistsError):
                os.mkdir(name, dir_fd=directory)
                is_new = True
            directory = os.open(name, flags, dir_fd=directory)
            descriptors.callback(os.close, directory)
            if is_new:
                os.fchmod(directory, mode)


def set_access(path: Path, mode: int, group: int | None, owner: int | None = None) -> None:
    """Give a path its mode, and make it readable for a pod's fsGroup and owner, if it has them."""
    try:
        if owner is not None:
            os.chown(path, owner, _UNCHANGED)
        if group is not None:
            os.chown(path, _UNCHANGED, group)
            if path.is_dir():
                mode |= stat.S_ISGID  # so what is made in it gets the group too
            else:
                mode |= 0o440
    except OSError:  # we are not root, or our user namespace lacks that id
        mode |= 0o444  # only the pod can reach it, since the directory above is private
    path.chmod(mode)
