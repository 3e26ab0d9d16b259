"""One pod's directory, and the volumes in it. This blocks.

volumes/NAME    a volume on disk
memory/NAME     a volume that is a tmpfs
host/NAME       an empty file, once a volume that is a path of the host has been set up
etc/            the pod's `hosts` and `resolv.conf`
KEY.message     a container's termination message
"""

import os
from contextlib import suppress
from pathlib import Path

from vknode.contract.pod import Pod, Volume
from vknode.contract.restarts import is_sidecar
from vknode.runtime.files import make_directories, set_access, write_files
from vknode.runtime.host_paths import HOST_KINDS, give_to_group, host_path
from vknode.runtime.tmpfs import mount_tmpfs, unmount
from vknode.values import parse_quantity

WITH_FILES = ("configMap", "secret", "downwardAPI", "projected")
_IN_MEMORY = ("secret", "downwardAPI", "projected")


class PodDirectory:
    def __init__(self, path: Path, mounter_pid: int | None) -> None:
        """A tmpfs is used only if that process can see it."""
        self.path = path
        self._mounter_pid = mounter_pid

    def write(self, pod: Pod) -> None:
        """Make each volume that is missing, and bring its files up to date."""
        make_directories(self.path / "volumes", 0o700)
        security = pod.manifest["spec"].get("securityContext", {})
        group, policy = security.get("fsGroup"), security.get("fsGroupChangePolicy")
        for name, volume in pod.volumes.items():
            if volume.kind == "emptyDir" or volume.kind in WITH_FILES:
                self._make(pod, name, group)
            if volume.kind in WITH_FILES:
                write_files(self.root(name, volume), volume.files, group, _tokens(pod, volume))
        for name, volume in pod.volumes.items():  # last, so that they hold back no update
            if volume.kind in HOST_KINDS and not (done := self.path / "host" / name).exists():
                root = self.root(name, volume)
                if volume.kind == "local" and group is not None and not volume.source["readOnly"]:
                    give_to_group(root, group, policy)
                make_directories(done.parent, 0o700)
                done.touch()

    def root(self, name: str, volume: Volume) -> Path:
        if volume.kind in HOST_KINDS:
            return host_path(volume.kind, volume.source)
        in_memory = self.path / "memory" / name
        return in_memory if in_memory.is_mount() else self.path / "volumes" / name

    def is_intact(self) -> bool:
        """`rm -rf` leaves only the mount points, which prove nothing about what has run."""
        with suppress(OSError):
            return [child.name for child in self.path.iterdir()] != ["memory"]
        return True

    def unmount(self) -> None:
        for path in self.path.glob("memory/*"):
            unmount(path)

    def _make(self, pod: Pod, name: str, group: int | None) -> None:
        """A volume that is on disk stays there, since a container may be using it."""
        volume = pod.volumes[name]
        if (on_disk := self.root(name, volume)).exists():
            return
        if (medium := volume.source.get("medium", "")) not in ("", "Memory"):
            raise ValueError(f"volume {name} has the medium {medium}, which is not supported")
        if (medium or volume.kind in _IN_MEMORY) and (pid := self._mounter_pid):
            make_directories(path := self.path / "memory" / name, 0o700)
            if mount_tmpfs(path, _size(pod, volume), pid, plain_files=not medium):
                return set_access(path, 0o1777, group)
            path.rmdir()
        on_disk.mkdir()
        set_access(on_disk, 0o777, group)


def _size(pod: Pod, volume: Volume) -> int:
    """Of a tmpfs: the least of its `sizeLimit`, the pod's memory limit and the host's memory."""
    bounds = (
        parse_quantity(volume.source.get("sizeLimit", "0")),
        pod.limits.get("memory") or _sum_of_memory_limits(pod),
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
    )
    return max(1, min(int(bound) for bound in bounds if bound))


def _sum_of_memory_limits(pod: Pod) -> float:
    """At its peak. 0 if a container has no limit."""
    if not all(c.limits.get("memory") for c in (*pod.init_containers, *pod.containers)):
        return 0
    sidecars = peak = 0.0
    for container in pod.init_containers:
        peak = max(peak, sidecars + container.limits["memory"])
        sidecars += container.limits["memory"] if is_sidecar(container.manifest) else 0
    return max(peak, sidecars + sum(container.limits["memory"] for container in pod.containers))


def _tokens(pod: Pod, volume: Volume) -> dict[str, int | None]:
    """The paths of the tokens that can be private to the pod, each with its owner.

    That takes an `fsGroup`, or one `runAsUser` for all containers.
    """
    spec = pod.manifest["spec"]
    security, ephemeral = spec.get("securityContext", {}), spec.get("ephemeralContainers", ())
    users = {
        container.manifest.get("securityContext", {}).get("runAsUser", security.get("runAsUser"))
        for container in (*pod.init_containers, *pod.containers)
        if container.manifest not in ephemeral
    }
    owner = users.pop() if len(users) == 1 else None
    if owner is None and "fsGroup" not in security:
        return {}
    tokens = (source.get("serviceAccountToken") for source in volume.source.get("sources") or ())
    return {token["path"]: owner for token in tokens if token}
