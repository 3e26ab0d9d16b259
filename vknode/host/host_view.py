"""How bubblewrap shows all the host's files, plus a container's mounts, with `isolation: none`.

A mount point cannot be made on the host. So a directory that needs one is rebuilt: it is replaced
by an empty one, into which its children are bound one by one. Writes to a rebuilt directory never
reach the host, so it ends up read-only, unless it is for temporary files, as `/tmp` is.

`shim_config.py` hands the arguments to the shim. `sandbox.py` is the counterpart for a sandbox.
"""

import os
import re
import shutil
import stat
import subprocess
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

import anyio

from vknode.contract.pod import Mount

_ROOT = Path("/")
_DEVICES = Path("/dev")
# These devices are those that bubblewrap makes itself, and the consoles, of which there are many.
_NOT_BOUND = re.compile(
    r"null|zero|full|u?random|std(in|out|err)|fd|core|pts|ptmx|console|tty[0-9]*|vcs.*"
)
# `--perms` is the newest option that is needed, and came with bubblewrap 0.5.
_TRIAL = ("--dev-bind", "/", "/", "--perms", "755", "--tmpfs", "/dev", "true")


async def usable_bubblewrap(name: str) -> str | None:
    """Return the path of bubblewrap, if it is there and works. Some hosts forbid its namespaces."""
    path = shutil.which(name)
    if not path:
        return None
    # A shim could not enter the namespaces of a setuid bubblewrap, which belong to root.
    if os.geteuid() != 0 and await _is_setuid(path):
        return None
    try:
        await anyio.run_process([path, *_TRIAL])
    except subprocess.CalledProcessError:
        return None
    return path


async def _is_setuid(path: str) -> bool:
    found = await anyio.Path(path).stat()
    return bool(found.st_mode & stat.S_ISUID)


def host_view_arguments(
    mounts: Sequence[Mount], scratch: Path, *, read_only: bool, recursive: Collection[str]
) -> list[str]:
    """Return the arguments with which bubblewrap shows the host and these mounts. This blocks.

    `scratch` is a directory of the container's own, and `read_only` is for the host's files. The
    mounts at the `recursive` paths are read-only together with any mounts in them.
    """
    targets = _by_real_path(mounts)
    rebuilt = _directories_to_rebuild(targets)
    temporary = set()
    if not read_only:
        temporary = {directory for directory in rebuilt if _is_sticky(directory)}

    arguments: list[str] = []
    for number, directory in enumerate(sorted(rebuilt)):
        is_temporary = directory in temporary
        if directory == _DEVICES:
            arguments += ["--dev", str(directory)]
        elif is_temporary:
            arguments += _replace_on_disk(directory, scratch / f"temporary-{number}")
        elif directory != _ROOT:  # bubblewrap begins with an empty root
            arguments += _replace_in_memory(directory)
        arguments += _bind_children(directory, targets, read_only=read_only, links=not is_temporary)

    for path, mount in sorted(targets.items()):
        bind = "--ro-bind" if mount.path in recursive else "--dev-bind"
        # A bind would make missing parents with mode 700, which `runAsUser` could not enter.
        arguments += ["--dir", str(path.parent)]
        arguments += [bind, str(mount.local_path), str(path)]

    # This comes last, since a mount point cannot be made in a read-only directory.
    read_only_mounts = {path for path, mount in targets.items() if mount.read_only}
    for path in sorted(read_only_mounts | (rebuilt - temporary)):
        arguments += ["--remount-ro", str(path)]
    return arguments


def _by_real_path(mounts: Sequence[Mount]) -> dict[Path, Mount]:
    """Index mounts by their paths with the host's links resolved, such as /var/run.

    A volume covers what the host has at its path, so no link counts inside another mount.
    """
    by_path = {_normalised(mount.path): mount for mount in mounts}
    real_paths: dict[Path, Path] = {}
    for path in sorted(by_path):
        mounts_around = [parent for parent in path.parents if parent in real_paths]
        if mounts_around:
            nearest = mounts_around[0]
            real_paths[path] = real_paths[nearest] / path.relative_to(nearest)
        else:
            real_paths[path] = path.resolve()
    return {real_paths[path]: mount for path, mount in by_path.items()}


def _normalised(mount_path: str) -> Path:
    return _ROOT / os.path.normpath(mount_path).lstrip("/")


def _directories_to_rebuild(targets: Collection[Path]) -> set[Path]:
    """Return the root, `/dev`, and each directory of the host that lacks a mount point."""
    rebuilt = {_ROOT, _DEVICES}
    for path in targets:
        is_in_a_volume = any(parent in targets for parent in path.parents)
        if not is_in_a_volume and not os.path.lexists(path):
            nearest_existing = next(parent for parent in path.parents if parent.exists())
            rebuilt.add(nearest_existing)
    return rebuilt


def _is_sticky(directory: Path) -> bool:
    return bool(directory.stat().st_mode & stat.S_ISVTX)


def _replace_on_disk(directory: Path, replacement: Path) -> list[str]:
    """Make the replacement of a directory for temporary files, and return its arguments."""
    replacement.mkdir(exist_ok=True)
    replacement.chmod(0o1777)
    return ["--bind", str(replacement), str(directory)]


def _replace_in_memory(directory: Path) -> list[str]:
    mode = stat.S_IMODE(directory.stat().st_mode)
    return ["--perms", f"{mode:o}", "--tmpfs", str(directory)]


def _bind_children(
    directory: Path, targets: Mapping[Path, Mount], *, read_only: bool, links: bool
) -> Iterator[str]:
    """Yield the arguments that fill a rebuilt directory. With `links`, a link stays a link."""
    has_devices = directory == _DEVICES
    bind = "--ro-bind-try" if read_only and not has_devices else "--dev-bind-try"
    for child in directory.iterdir():
        if child in targets or child == _DEVICES:
            continue
        if has_devices and _NOT_BOUND.fullmatch(child.name):
            continue
        if links and child.is_symlink():
            yield from ("--symlink", str(child.readlink()), str(child))
        else:
            yield from (bind, str(child), str(child))
