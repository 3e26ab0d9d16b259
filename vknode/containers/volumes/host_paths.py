"""Volumes that are paths of the host: hostPath, and a claim's local volume. This blocks.

The guards have checked the path that a pod names. But other pods may write there, and make links.
So the path is checked again here with its links resolved, and nothing that is made follows a link.
"""

import os
import stat
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from vknode.containers.volumes.files import make_directories, make_directories_below
from vknode.contract.state import RetryLater

HOST_KINDS = ("hostPath", "local")
_TEST_BY_TYPE = {
    "Directory": Path.is_dir,
    "File": Path.is_file,
    "Socket": Path.is_socket,
    "CharDevice": Path.is_char_device,
    "BlockDevice": Path.is_block_device,
}
# A kubelet adds these bits to what it gives to an fsGroup.
_FILE_BITS = 0o660
_DIRECTORY_BITS = 0o770 | stat.S_ISGID
_SAME_OWNER = -1


def host_path(kind: str, source: Mapping[str, Any], roots: Sequence[Path] | None) -> Path:
    """Return the volume's path with no link in it, and make it if its type says so.

    With `roots`, it must be below one of them, or this raises RetryLater. Raises ValueError if the
    path is not of its type, and OSError if it cannot be made.
    """
    path = Path(os.path.realpath(source["path"]))
    real_roots = [root.resolve() for root in roots or ()]
    roots_above = [root for root in real_roots if path.is_relative_to(root)]
    if roots is not None and not roots_above:
        message = f"a link leads from {source['path']} out of `allowedHostPaths`"
        raise RetryLater(message, reason="Refused")

    wanted_type = "Directory" if kind == "local" else source.get("type")
    may_make_directory = not wanted_type or wanted_type == "DirectoryOrCreate"
    if wanted_type == "FileOrCreate" and not path.exists():
        with path.open("x") as file:  # this follows no link that a pod has just put there
            os.fchmod(file.fileno(), 0o644)
    elif may_make_directory and not path.exists():
        outermost = min(roots_above, default=path)  # below it, a pod may be swapping in links
        make_directories(outermost, 0o755)
        make_directories_below(outermost, path.relative_to(outermost), 0o755)

    if wanted_type:
        is_of_type = _TEST_BY_TYPE[wanted_type.removesuffix("OrCreate")]
        if not is_of_type(path):
            raise ValueError(f"the {kind} volume at {source['path']} is not of type {wanted_type}")
    return path


def give_to_group(root: Path, group: int, policy: str | None) -> None:
    """Apply an `fsGroup` to a tree, as far as we may. `policy` is the `fsGroupChangePolicy`."""
    found = root.stat()
    root_matches = found.st_gid == group and found.st_mode & _DIRECTORY_BITS == _DIRECTORY_BITS
    if policy == "OnRootMismatch" and root_matches:
        return
    # The root comes last, so it matches only once the whole tree has been done.
    for _, _, files, directory in os.fwalk(root, topdown=False):
        for name in (*files, "."):
            # Python changes no link's mode, and says so with one of the last two.
            with suppress(PermissionError, FileNotFoundError, NotImplementedError, ValueError):
                _give_entry_to_group(directory, name, group)


def _give_entry_to_group(directory: int, name: str, group: int) -> None:
    mode = os.stat(name, dir_fd=directory, follow_symlinks=False).st_mode
    if stat.S_ISLNK(mode):
        return
    added_bits = _DIRECTORY_BITS if stat.S_ISDIR(mode) else _FILE_BITS
    os.chown(name, _SAME_OWNER, group, dir_fd=directory, follow_symlinks=False)
    os.chmod(name, stat.S_IMODE(mode) | added_bits, dir_fd=directory, follow_symlinks=False)
