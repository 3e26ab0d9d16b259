"""What a container sees with `isolation: sandbox`, as a plan for its shim. This blocks.

Its root is an empty directory of its own, to which only the paths that are listed here are added.
A plan has two halves. bubblewrap's arguments make the namespaces and show the host's paths, and
`shim/namespaces.py` runs them. The layout has the steps that are only safe or possible from inside,
and `shim/layout.py` takes those.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vknode.contract.pod import Mount
from vknode.contract.state import RetryLater
from vknode.host.shim.layout import EMPTY, STAGE

ROOT = "root"
"""This is the name of a container's root in its directory."""
_PROGRAMS = ("usr", "bin", "sbin", "lib", "lib32", "lib64", "libx32", "opt", "nix/store")
# No overlay can be made of /sys, so user 0 gets only what describes the processors and the memory.
_HARDWARE = ("sys/devices/system/cpu", "sys/devices/system/node", "sys/kernel/mm")
# Programs need these parts of /etc in order to run. The rest may hold credentials.
_SETTINGS = (
    *("passwd", "group", "nsswitch.conf", "hosts", "host.conf", "resolv.conf", "gai.conf"),
    *("services", "protocols", "networks", "localtime", "timezone", "locale.alias", "locale.conf"),
    *("os-release", "debian_version", "lsb-release", "redhat-release", "mime.types", "magic"),
    *("ld.so.cache", "ld.so.conf", "ld.so.conf.d", "ld-musl-*", "alternatives", "shells"),
    *("ssl/certs", "ssl/cert.pem", "ssl/openssl.cnf", "ca-certificates", "crypto-policies"),
    *("pki/ca-trust", "pki/tls/certs", "pki/tls/cert.pem", "pki/tls/openssl.cnf", "pki/java"),
    *("profile", "bash.bashrc", "bashrc", "inputrc", "terminfo", "fonts", "ImageMagick-*"),
    *("python3*", "perl", "java*", "R", "php", "texmf", "matplotlibrc", "OpenCL", "libibverbs.d"),
)
# Every root begins with these directories, each with its mode, and with these links.
_OWN_DIRECTORIES = {
    ".": 0o755,
    "etc": 0o755,
    "run": 0o755,
    "var": 0o755,
    "tmp": 0o1777,
    "var/tmp": 0o1777,
}
_OWN_LINKS = {"var/run": "../run", "etc/mtab": "../proc/self/mounts"}
# Even a privileged container does not get these devices from the host.
_OWN_DEVICES = ("pts", "ptmx", "shm", "tty", "console")


@dataclass(frozen=True, kw_only=True)
class Sharing:
    """This names the namespaces that a container does not have to itself."""

    host_processes: bool = False
    host_ipc: bool = False
    neighbour: Path | None = None
    """This is the directory of a running container of the pod, whose IPC namespace it joins."""
    neighbours_processes: bool = False
    """This says whether it joins the neighbour's PID namespace too."""

    @property
    def has_own_processes(self) -> bool:
        """Say whether the container gets a PID namespace, in which its holder is process 1."""
        return not (self.host_processes or self.neighbours_processes)


@dataclass(frozen=True, kw_only=True)
class Sandboxes:
    """This is what the sandboxes of one agent have in common."""

    bubblewrap: str
    visible: Sequence[Path]
    """These are the paths that the operator shows to pods, beside the host's programs."""
    private: Sequence[Path]
    """These hold the agent's state and credentials, and are hidden even in a visible directory."""

    def plan(
        self,
        directory: Path,
        mounts: Sequence[Mount],
        sharing: Sharing,
        *,
        hostname: str = "",
        owner: tuple[int, int] | None = None,
        memory_limit: int = 0,
        spec: Mapping[str, Any],
    ) -> dict[str, Any]:
        """Make the root in a container's directory, and return the shim's `namespaces`.

        `owner` is the user and group that get the root, and `spec` is the container's.
        """
        security = spec.get("securityContext", {})
        privileged = security.get("privileged", False)
        shown = self._shown_paths()
        root = directory / ROOT
        _make_root(root, owner)

        arguments = [self.bubblewrap, *_namespace_arguments(sharing, hostname)]
        arguments += ["--bind", str(root), "/"]
        arguments += ["--proc", "/proc"]
        arguments += _device_arguments(sharing, privileged=privileged)
        for path in shown:
            arguments += _arguments_to_show(path, shown)

        arguments += ["--tmpfs", str(STAGE), "--dir", str(EMPTY)]
        volumes = []
        outer_first = sorted(mounts, key=lambda mount: Path("/", mount.path))
        for number, mount in enumerate(outer_first):
            staged = str(STAGE / str(number))
            arguments += _arguments_to_stage(mount, staged, spec)
            volumes.append({"staged": staged, "path": f"/{mount.path}", "inode": _inode_of(mount)})

        bound = [path for path in shown if _is_bound_read_only(path, shown)]
        layout = {
            "as_nobody": _trees_to_cover(bound, privileged=privileged),
            "hidden": [str(path) for path in self._paths_to_hide(bound)],
            "sizes": _tmpfs_sizes(sharing, shown, memory_limit),
            "volumes": volumes,
            "read_only": security.get("readOnlyRootFilesystem", False),
        }
        return {
            "bubblewrap": arguments,
            "is_process_1": sharing.has_own_processes,
            "join": str(sharing.neighbour) if sharing.neighbour else None,
            "join_processes": sharing.neighbours_processes,
            "filter": _filter_options(security),
            "layout": layout,
        }

    def _shown_paths(self) -> list[Path]:
        """Return the paths of the host that pods see, except those that are inside another."""
        hardware = _HARDWARE if _agent_is_root() else ("sys",)
        wanted = [Path("/", name) for name in (*_PROGRAMS, *hardware)]
        for pattern in _SETTINGS:
            wanted += Path("/etc").glob(pattern)
        for path in self.visible:
            wanted += [path, path.resolve()]  # a link is shown under both of its names
        # Unlike `Path.exists`, this raises no error for a path that we may not reach.
        paths = set(filter(os.path.exists, wanted))
        return sorted(path for path in paths if paths.isdisjoint(path.parents))

    def _paths_to_hide(self, bound: Sequence[Path]) -> Iterator[Path]:
        """Yield the places in the bound trees where something private would show."""
        private = {path.resolve() for path in self.private}
        home = Path(os.path.expanduser("~")).resolve()  # noqa: PTH111 (there may be no home)
        is_home_wanted = any(path.resolve().is_relative_to(home) for path in self.visible)
        is_real_home = home.name not in ("", *_PROGRAMS)  # some accounts live in / or /usr/sbin
        if is_real_home and not is_home_wanted:
            private.add(home)

        for tree in bound:
            real_tree = tree.resolve()
            for path in sorted(private):
                if path.is_relative_to(real_tree):
                    yield tree / path.relative_to(real_tree)


def recursively_read_only(spec: Mapping[str, Any]) -> set[str]:
    """Return the paths of a container's mounts that are read-only with all mounts in them."""
    return {
        mount["mountPath"]
        for mount in spec.get("volumeMounts", ())
        if mount.get("recursiveReadOnly", "Disabled") != "Disabled"
    }


def _make_root(root: Path, owner: tuple[int, int] | None) -> None:
    for name, mode in _OWN_DIRECTORIES.items():
        (root / name).mkdir(parents=True, exist_ok=True)
        (root / name).chmod(mode)
    for name, target in _OWN_LINKS.items():
        (root / name).unlink(missing_ok=True)
        (root / name).symlink_to(target)
    if owner:
        os.chown(root, *owner)


# bubblewrap's arguments


def _namespace_arguments(sharing: Sharing, hostname: str) -> Iterator[str]:
    if sharing.has_own_processes:
        # Any other holder keeps its capabilities, which keeps the processes around it out of it.
        yield from ("--unshare-pid", "--as-pid-1", "--cap-drop", "ALL")
    if not (sharing.host_ipc or sharing.neighbour):
        yield "--unshare-ipc"
    yield "--unshare-uts"
    if hostname:
        yield from ("--hostname", hostname)


def _device_arguments(sharing: Sharing, *, privileged: bool) -> Iterator[str]:
    yield from ("--dev", "/dev")
    if privileged:
        for path in Path("/dev").iterdir():
            if path.name not in _OWN_DEVICES and not path.is_symlink():
                yield from ("--dev-bind-try", str(path), str(path))
    if sharing.host_ipc:
        yield from ("--bind", "/dev/shm", "/dev/shm")
    else:
        yield from ("--perms", "1777", "--tmpfs", "/dev/shm")


def _arguments_to_show(path: Path, shown: Sequence[Path]) -> Iterator[str]:
    # A bind would make missing parents with mode 700, which `runAsUser` could not enter.
    yield from ("--dir", str(path.parent))
    if _is_kept_as_link(path, shown):
        yield from ("--symlink", str(path.resolve()), str(path))
    elif _is_device(path):
        yield from ("--dev-bind", str(path), str(path))
    else:
        yield from ("--ro-bind", str(path), str(path))


def _arguments_to_stage(mount: Mount, staged: str, spec: Mapping[str, Any]) -> Iterator[str]:
    """Yield the arguments that bind a mount's source to its place on the stage."""
    source = str(mount.local_path)
    if mount.path in recursively_read_only(spec):
        yield from ("--ro-bind", source, staged)
        return
    if mount.local_path and _is_device(mount.local_path):
        yield from ("--dev-bind", source, staged)
    else:
        yield from ("--bind", source, staged)
    if mount.read_only:
        yield from ("--remount-ro", staged)


def _is_bound_read_only(path: Path, shown: Sequence[Path]) -> bool:
    return not _is_kept_as_link(path, shown) and not _is_device(path)


def _is_kept_as_link(path: Path, shown: Sequence[Path]) -> bool:
    """Say whether a path is a link, such as /bin, to something that is shown too."""
    if not path.is_symlink():
        return False
    target = path.resolve()
    return any(target.is_relative_to(tree) for tree in shown)


def _is_device(path: Path) -> bool:
    return path.is_relative_to("/dev")


# The layout and the filter


def _trees_to_cover(bound: Sequence[Path], *, privileged: bool) -> list[str]:
    """Return the trees that a pod must see as `nobody` would, because it may be the real user 0."""
    if privileged or not _agent_is_root():
        return []
    return [str(path) for path in bound if not path.is_relative_to("/sys")]


def _tmpfs_sizes(sharing: Sharing, shown: Sequence[Path], memory_limit: int) -> dict[str, int]:
    """Give each tmpfs of the sandbox the memory limit as its size, by its path.

    No measurement of processes sees the files in them.
    """
    if not memory_limit:
        return {}
    sizes = {"/dev": memory_limit}
    has_hosts_shm = sharing.host_ipc or Path("/dev/shm") in shown
    if not has_hosts_shm:
        sizes["/dev/shm"] = memory_limit
    return sizes


def _inode_of(mount: Mount) -> list[int] | None:
    """Identify a source that was checked, so that a link that a pod swaps in is noticed."""
    if not (mount.local_path and mount._is_resolved):
        return None
    descriptor = os.open(mount.local_path, os.O_PATH)
    try:
        opened = Path("/proc/self/fd", str(descriptor)).readlink()
        if opened != mount.local_path:
            message = f"a link has appeared in the path of volume {mount.volume}"
            raise RetryLater(message, reason="CreateContainerConfigError")
        found = os.fstat(descriptor)
        return [found.st_dev, found.st_ino]
    finally:
        os.close(descriptor)


def _filter_options(security: Mapping[str, Any]) -> dict[str, bool] | None:
    """Return the options for `shim/seccomp.py`, or None if the container gets no filter."""
    if security.get("privileged"):
        return None
    added = security.get("capabilities", {}).get("add") or ()
    may_mount = any("SYS_ADMIN" in name.upper() for name in added)
    # A user namespace is a way out only for root, and gives nothing new to one that may mount.
    return {"user_namespaces": may_mount or not _agent_is_root()}


def _agent_is_root() -> bool:
    return os.geteuid() == 0
