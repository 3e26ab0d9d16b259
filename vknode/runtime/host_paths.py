"""Volumes that are paths of the host: hostPath, and a claim's local volume. This blocks."""

import os
import stat
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from vknode.runtime.files import make_directories

HOST_KINDS = ("hostPath", "local")
_TESTS = {
    "Directory": Path.is_dir,
    "File": Path.is_file,
    "Socket": Path.is_socket,
    "CharDevice": Path.is_char_device,
    "BlockDevice": Path.is_block_device,
}


def host_path(kind: str, source: Mapping[str, Any]) -> Path:
    """Made if its type says so. Raises OSError, or ValueError if it is not of its type."""
    path, wanted = Path(source["path"]), "Directory" if kind == "local" else source.get("type")
    if wanted == "FileOrCreate" and not path.exists():
        path.touch()
        path.chmod(0o644)
    elif not wanted or wanted == "DirectoryOrCreate":
        make_directories(path, 0o755)
    if wanted and not _TESTS[wanted.removesuffix("OrCreate")](path):
        raise ValueError(f"the {kind} volume at {path} is not of type {wanted}")
    return path


def give_to_group(root: Path, group: int, policy: str | None) -> None:
    """Apply an `fsGroup`, as far as we may. `policy` is the `fsGroupChangePolicy`."""
    found = root.stat()
    if policy == "OnRootMismatch" and (found.st_gid, found.st_mode & 0o2770) == (group, 0o2770):
        return
    for _, _, files, directory in os.fwalk(root.resolve(), topdown=False):
        for name in (*files, "."):
            # Python changes no link's mode, and says so with one of the last two.
            with suppress(PermissionError, FileNotFoundError, NotImplementedError, ValueError):
                mode = os.stat(name, dir_fd=directory, follow_symlinks=False).st_mode
                if not stat.S_ISLNK(mode):
                    mode = stat.S_IMODE(mode) | (0o2770 if stat.S_ISDIR(mode) else 0o660)
                    os.chown(name, -1, group, dir_fd=directory, follow_symlinks=False)
                    os.chmod(name, mode, dir_fd=directory, follow_symlinks=False)
