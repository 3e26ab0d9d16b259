"""Writing a volume's files, so that a reader sees all of the old ones or all of the new.

Each version is a hidden directory. `..data` links to the current one, and each visible name links
into `..data`: the layout that programs which watch their configuration expect. This blocks.
"""

import hashlib
import os
import shutil
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from types import MappingProxyType

from vknode.contract.pod import File

_CURRENT = "..data"


def write_files(
    volume: Path,
    files: Mapping[str, File],
    group: int | None,
    private: Mapping[str, int | None] = MappingProxyType({}),
) -> None:
    """`group` is the pod's fsGroup. The `private` files are only for it and for their owners.

    Raises ValueError for a path that leads out of the volume.
    """
    owners = {_inside(path): owner for path, owner in private.items()}
    paths = {_inside(path): file for path, file in files.items()}
    facts = sorted((str(path), file.mode, file.data) for path, file in paths.items())
    version = volume / f"..{hashlib.sha256(repr(facts).encode()).hexdigest()[:16]}"
    make_directories(volume, 0o755)
    if (volume / _CURRENT).resolve() != version.resolve():
        shutil.rmtree(version, ignore_errors=True)  # half written, before a crash
        make_directories(version, 0o755)
        for directory in sorted({parent for path in paths for parent in path.parents}):
            (version / directory).mkdir(exist_ok=True)
            set_access(version / directory, 0o755, group)
        for path, file in paths.items():
            (version / path).write_bytes(file.data)
            mode = 0o600 if path in owners else file.mode
            set_access(version / path, mode, group, owners.get(path))
        (link := volume / "..next").unlink(missing_ok=True)
        link.symlink_to(version.name)
        link.replace(volume / _CURRENT)

    names = {path.parts[0] for path in paths}
    for entry in volume.iterdir():  # what else is there is the mount point of another volume
        if entry.is_symlink() and entry.name not in (_CURRENT, *names):
            entry.unlink()
        elif entry.name.startswith("..") and entry.name not in (_CURRENT, version.name):
            shutil.rmtree(entry)
    for name in names:
        if not os.path.lexists(volume / name):
            (volume / name).symlink_to(f"{_CURRENT}/{name}")


def make_directories(path: Path, mode: int) -> None:
    """The directory and any missing parents, each with exactly this mode."""
    for directory in (*reversed(path.parents), path):
        if not directory.exists():
            directory.mkdir()
            directory.chmod(mode)


def set_access(path: Path, mode: int, group: int | None, owner: int | None = None) -> None:
    try:
        if owner is not None:
            os.chown(path, owner, -1)
        if group is not None:
            os.chown(path, -1, group)
            mode |= 0o2000 if path.is_dir() else 0o440
    except OSError:  # we are not root, or our user namespace lacks that id
        mode |= 0o444  # only the pod can reach it, since the directory above is private
    path.chmod(mode)


def _inside(text: str) -> PurePosixPath:
    path = PurePosixPath(text)
    if path.is_absolute() or not path.parts or ".." in path.parts or path.parts[0][:2] == "..":
        raise ValueError(f"the path {text!r} does not stay inside its volume")
    return path
