"""The arguments with which bubblewrap shows the host's files, plus a container's mounts.

A mount point cannot be made on the host. So a directory that needs one is replaced by an empty one,
into which its children are bound one by one.
"""

import os
import re
import shutil
import stat
import subprocess
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import anyio

from vknode.contract.pod import Mount

_DEVICES = Path("/dev")
# What bubblewrap makes itself, and the consoles, of which there are many.
_NOT_BOUND = re.compile(
    r"null|zero|full|u?random|std(in|out|err)|fd|core|pts|ptmx|console|tty[0-9]*|vcs.*"
)
_TRIAL = ("--dev-bind", "/", "/", "--perms", "755", "--tmpfs", "/dev", "true")


async def usable_bubblewrap(name: str) -> str | None:
    """Its path, if it is installed and works. Some hosts forbid user namespaces."""
    if path := shutil.which(name):
        with suppress(subprocess.CalledProcessError):
            await anyio.run_process([path, *_TRIAL])
            return path
    return None


def sandbox_arguments(
    mounts: Sequence[Mount], cwd: str, scratch: Path, *, read_only: bool, recursive: Collection[str]
) -> list[str]:
    """`scratch` is a directory of the container's own. This blocks.

    The mounts at the `recursive` paths are read-only together with any mounts in them.
    """
    targets = _targets(mounts)
    outermost = [path for path in targets if not any(parent in targets for parent in path.parents)]
    rebuilt = {Path("/"), _DEVICES} | {
        next(parent for parent in path.parents if parent.exists())
        for path in outermost
        if not os.path.lexists(path)
    }
    # Writes to a replaced directory never reach the host, so only those like /tmp allow them.
    temporary = {path for path in rebuilt if not read_only and path.stat().st_mode & stat.S_ISVTX}
    arguments: list[str] = []
    for at, directory in enumerate(sorted(rebuilt)):
        if directory == _DEVICES:
            arguments += ["--dev", str(directory)]
        elif directory in temporary:  # on disk, so that an exec sees the same files
            (own := scratch / f"temporary-{at}").mkdir(exist_ok=True)
            own.chmod(0o1777)
            arguments += ["--bind", str(own), str(directory)]
        elif directory.parent != directory:
            mode = stat.S_IMODE(directory.stat().st_mode)
            arguments += ["--perms", f"{mode:o}", "--tmpfs", str(directory)]
        arguments += _children(
            directory, targets, read_only=read_only, links=directory not in temporary
        )
    for path, mount in sorted(targets.items()):
        bind = "--ro-bind" if mount.path in recursive else "--dev-bind"
        # A bind would make missing parents with mode 700, which `runAsUser` could not enter.
        arguments += ["--dir", str(path.parent), bind, str(mount.local_path), str(path)]
    sealed = {path for path, mount in targets.items() if mount.read_only}
    for path in sorted(sealed | (rebuilt - temporary)):
        arguments += ["--remount-ro", str(path)]
    return [*arguments, "--chdir", cwd, "--"]


def _targets(mounts: Sequence[Mount]) -> dict[Path, Mount]:
    """Mount paths without the host's links, such as /var/run. Inside a volume, none count."""
    found: dict[Path, Path] = {}
    by_path = {Path("/", os.path.normpath(mount.path).lstrip("/")): mount for mount in mounts}
    for path in sorted(by_path):
        outer = next((parent for parent in path.parents if parent in found), None)
        found[path] = found[outer] / path.relative_to(outer) if outer else path.resolve()
    return {found[path]: mount for path, mount in by_path.items()}


def _children(
    directory: Path, targets: dict[Path, Mount], *, read_only: bool, links: bool
) -> Iterator[str]:
    for child in directory.iterdir():
        made = directory == _DEVICES and _NOT_BOUND.fullmatch(child.name)
        if made or child in targets or child == _DEVICES:
            continue
        if links and child.is_symlink():
            yield from ("--symlink", str(child.readlink()), str(child))
        else:
            sealed = read_only and directory != _DEVICES
            yield from ("--ro-bind-try" if sealed else "--dev-bind-try", str(child), str(child))
