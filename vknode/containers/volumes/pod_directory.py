"""One pod's directory, and the volumes in it. This blocks.

    volumes/NAME    a volume on disk
    memory/NAME     a volume that is a tmpfs
    shm             a link to a private directory in /dev/shm, if the agent cannot mount a tmpfs
    shm/NAME        a volume there
    host/NAME       an empty file, once a volume that is a path of the host has been set up
    etc/            the pod's `hosts` and `resolv.conf`
    KEY.message     a container's termination message
    ended           an empty file, once the pod has ended and its volumes are to go

A volume that belongs in memory, as a Secret does, gets the first place that can be had: a tmpfs of
its own (`tmpfs.py`), a directory in the host's (`shared_memory.py`), or the disk. It then stays
there. Nothing but the directory records the choice, so a later agent finds the same volumes.
"""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from vknode.containers.volumes.files import make_directories, set_access, write_files
from vknode.containers.volumes.host_paths import HOST_KINDS, give_to_group, host_path
from vknode.containers.volumes.shared_memory import linked_directory, make_linked_directory
from vknode.containers.volumes.tmpfs import host_tmpfs_suits, mount_tmpfs, unmount
from vknode.contract.pod import Pod, Volume
from vknode.podspec.containers import ephemeral_containers_of
from vknode.podspec.resources import Amounts, peak_of
from vknode.podspec.values import parse_quantity
from vknode.system.trees import mounts, remove_tree

WITH_FILES = ("configMap", "secret", "downwardAPI", "projected")
"""These are the kinds of volume whose files vknode writes, and keeps up to date."""
_KINDS_IN_MEMORY = ("secret", "downwardAPI", "projected")
# The host's tmpfs takes a volume of files, or an emptyDir, only if it has this much room.
_ROOM_FOR_FILES = 4 * 2**20
_ROOM_FOR_SCRATCH = 2**30
_ANY_EXECUTE_BIT = 0o111


class PodDirectory:
    """This is the directory of one pod, which need not exist yet.

    A tmpfs is used only if the process `mounter_pid` can see it. With `host_roots`, a volume that
    is a path of the host must be below one of them.
    """

    def __init__(
        self, path: Path, mounter_pid: int | None, host_roots: Sequence[Path] | None = None
    ) -> None:
        self.path = path
        self._mounter_pid = mounter_pid
        self._host_roots = host_roots

    def write(self, pod: Pod) -> None:
        """Make each volume that is missing, and bring its files up to date."""
        if (self.path / "ended").exists():
            return
        make_directories(self.path / "volumes", 0o700)
        security = pod.manifest["spec"].get("securityContext", {})
        group = security.get("fsGroup")
        for name, volume in pod.volumes.items():
            if volume.kind == "emptyDir" or volume.kind in WITH_FILES:
                self._make_volume(pod, name, group)
            if volume.kind in WITH_FILES:
                write_files(self.own_root(name), volume.files, group, _private_tokens(pod, volume))

        # These come last, so that a failure of theirs holds back no update of files.
        for name, volume in pod.volumes.items():
            if volume.kind in HOST_KINDS:
                self._set_up_host_volume(name, volume, security)

    def root(self, name: str, volume: Volume) -> Path:
        """Return where a volume of any kind is, with no link in the path.

        A path of the host is checked each time, and made if its type says so.
        """
        if volume.kind in HOST_KINDS:
            return host_path(volume.kind, volume.source, self._host_roots)
        return self.own_root(name)

    def own_root(self, name: str) -> Path:
        """Return where a volume is that vknode has made, with no link in the path."""
        base = self.path.resolve()
        tmpfs = base / "memory" / name
        if tmpfs.is_mount():
            return tmpfs
        in_host_tmpfs = self._in_host_tmpfs()
        if in_host_tmpfs and (in_host_tmpfs / name).exists():
            return in_host_tmpfs / name
        return base / "volumes" / name

    def is_intact(self) -> bool:
        """Say whether the directory has escaped an `rm -rf`.

        That leaves only the mount points, which prove nothing about what has run.
        """
        try:
            names = [child.name for child in self.path.iterdir()]
        except OSError:
            return True
        return names != ["memory"]

    def free_memory(self) -> None:
        """Remove the volumes that are in memory, which removing the directory would not do."""
        for path in self.path.glob("memory/*"):
            unmount(path)
        in_host_tmpfs = self._in_host_tmpfs()
        if in_host_tmpfs:
            remove_tree(in_host_tmpfs)

    def end(self) -> None:
        """Remove the volumes of a pod that has ended, as far as we may, and make none again."""
        with suppress(OSError):  # the disk may be full, or the directory gone
            (self.path / "ended").touch()
        self.free_memory()
        remove_tree(self.path / "volumes")

    def remains(self) -> list[Path]:
        """Return the directories that `end` could not remove, unless something is mounted there."""
        places = (self.path.resolve() / "volumes", self._in_host_tmpfs())
        return [place for place in places if place and place.exists() and not _has_mounts(place)]

    def _in_host_tmpfs(self) -> Path | None:
        """Return the pod's private directory in `/dev/shm`, if it has one."""
        return linked_directory(self.path / "shm")

    def _make_volume(self, pod: Pod, name: str, group: int | None) -> None:
        """Make a volume's empty root, unless it has one. A container may be using that."""
        volume = pod.volumes[name]
        root = self.own_root(name)
        if root.exists():
            return
        medium = volume.source.get("medium", "")
        if medium not in ("", "Memory"):
            raise ValueError(f"volume {name} has the medium {medium}, which is not supported")

        is_scratch = medium == "Memory"
        belongs_in_memory = is_scratch or volume.kind in _KINDS_IN_MEMORY
        if belongs_in_memory and self._mounter_pid:
            size = _tmpfs_size(pod, volume)
            tmpfs = self.path / "memory" / name
            make_directories(tmpfs, 0o700)
            if mount_tmpfs(tmpfs, size, self._mounter_pid, plain_files=not is_scratch):
                set_access(tmpfs, 0o1777, group)
                return
            tmpfs.rmdir()
            if _fits_host_tmpfs(volume, size, self._mounter_pid, is_scratch=is_scratch):
                in_host_tmpfs = self._in_host_tmpfs() or make_linked_directory(self.path / "shm")
                root = in_host_tmpfs / name
        root.mkdir()
        set_access(root, 0o777, group)

    def _set_up_host_volume(self, name: str, volume: Volume, security: Mapping[str, Any]) -> None:
        """Check a path of the host, and apply the fsGroup to a claim's. This is done only once."""
        done = self.path / "host" / name
        if done.exists():
            return
        root = self.root(name, volume)
        group = security.get("fsGroup")
        if volume.kind == "local" and group is not None and not volume.source["readOnly"]:
            give_to_group(root, group, security.get("fsGroupChangePolicy"))
        make_directories(done.parent, 0o700)
        done.touch()


def _has_mounts(directory: Path) -> bool:
    return any(point.is_relative_to(directory) for point, _ in mounts())


def _fits_host_tmpfs(volume: Volume, size: int, mounter_pid: int, *, is_scratch: bool) -> bool:
    """Say whether the host's tmpfs has room for a volume, and would let its programs run."""
    if is_scratch:
        return host_tmpfs_suits(min(size, _ROOM_FOR_SCRATCH), mounter_pid, executable=True)
    has_programs = any(file.mode & _ANY_EXECUTE_BIT for file in volume.files.values())
    return host_tmpfs_suits(_ROOM_FOR_FILES, mounter_pid, executable=has_programs)


def _tmpfs_size(pod: Pod, volume: Volume) -> int:
    """Return the least of a volume's `sizeLimit`, the pod's memory limit and the host's memory."""
    size_limit = parse_quantity(volume.source.get("sizeLimit", "0"))
    memory_limit = pod.limits.get("memory") or _peak_of_memory_limits(pod)
    host_memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    least = min(int(bound) for bound in (size_limit, memory_limit, host_memory) if bound)
    return max(1, least)  # to a tmpfs, a size of 0 means that it has no limit


def _peak_of_memory_limits(pod: Pod) -> float:
    """Return the most bytes that a pod's containers may use at once, or 0 if one has no limit."""
    containers = (*pod.init_containers, *pod.containers)
    limits = {container.name: container.limits.get("memory", 0) for container in containers}
    if not all(limits.values()):
        return 0

    def thousandths_of(spec: Mapping[str, Any]) -> Amounts:
        return Counter(memory=round(limits[spec["name"]] * 1000))

    pod_spec = {
        "initContainers": [container.manifest for container in pod.init_containers],
        "containers": [container.manifest for container in pod.containers],
    }
    return peak_of(pod_spec, thousandths_of)["memory"] / 1000


def _private_tokens(pod: Pod, volume: Volume) -> dict[str, int | None]:
    """Return the paths of a volume's tokens that can be private to the pod, each with its owner.

    That takes an `fsGroup`, or one `runAsUser` for all containers.
    """
    security = pod.manifest["spec"].get("securityContext", {})
    owner = _common_user(pod, security.get("runAsUser"))
    if owner is None and "fsGroup" not in security:
        return {}
    sources = volume.source.get("sources") or ()
    tokens = [source.get("serviceAccountToken") for source in sources]
    return {token["path"]: owner for token in tokens if token}


def _common_user(pod: Pod, default: int | None) -> int | None:
    """Return the `runAsUser` that all of a pod's containers have, apart from ephemeral ones."""
    ephemeral = ephemeral_containers_of(pod.manifest)
    users: set[int | None] = set()
    for container in (*pod.init_containers, *pod.containers):
        if container.manifest not in ephemeral:
            security = container.manifest.get("securityContext", {})
            users.add(security.get("runAsUser", default))
    if len(users) != 1:
        return None
    return users.pop()
