"""A pod's volumes on the agent's own host, in `pods/KEY` of the state directory."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import anyio
from anyio.to_thread import run_sync

from vknode.contract.context import Context
from vknode.contract.pod import Container, Mount, Pod, Volume
from vknode.contract.run import Run
from vknode.contract.state import RetryLater
from vknode.runtime.files import make_directories, remove_tree, set_access, write_files

_WITH_FILES = ("configMap", "secret", "downwardAPI", "projected")
_MESSAGE_LIMIT = 4096
_HOST_PATH_TESTS = {
    "Directory": Path.is_dir,
    "File": Path.is_file,
    "Socket": Path.is_socket,
    "CharDevice": Path.is_char_device,
    "BlockDevice": Path.is_block_device,
}


class LocalVolumes:
    """Calls for one pod must not overlap, except those about termination messages."""

    def __init__(self, context: Context) -> None:
        self._context = context

    async def mount(self, whole: Run, pod: Pod, run: Run) -> Pod:
        """Write the volumes, and return the pod with a local path for each mount of `run`."""
        try:
            container = await run_sync(self._mount, whole, pod, run)
        except (OSError, ValueError) as error:
            raise RetryLater(str(error), reason="FailedMount") from error

        def updated(containers: Sequence[Container]) -> list[Container]:
            return [container if old.name == container.name else old for old in containers]

        return replace(
            pod, init_containers=updated(pod.init_containers), containers=updated(pod.containers)
        )

    async def create(self, whole: Run) -> None:
        await run_sync(lambda: make_directories(self._directory(whole), 0o700))

    async def update(self, whole: Run, pod: Pod) -> None:
        await run_sync(self._write, self._directory(whole), pod)

    async def remove(self, whole: Run) -> None:
        if not await run_sync(remove_tree, directory := self._directory(whole)):
            # A container wrote files as another user. Move them, or each sweep would find them.
            left = await anyio.Path(directory).rename(self._context.state_dir / f"left-{whole.key}")
            self._context.log.warning("volumes.left_behind", path=str(left))

    async def keys(self) -> list[str]:
        """Of the pods that have a directory."""
        return await run_sync(os.listdir, self._root())

    async def message(self, run: Run) -> bytes:
        def read() -> bytes:
            with suppress(OSError), self._message_file(run).open("rb") as file:
                file.seek(max(0, file.seek(0, os.SEEK_END) - _MESSAGE_LIMIT))
                return file.read(_MESSAGE_LIMIT)
            return b""

        return await run_sync(read)

    async def drop_message(self, run: Run) -> None:
        await anyio.Path(self._message_file(run)).unlink(missing_ok=True)

    def _root(self) -> Path:
        (root := self._context.state_dir / "pods").mkdir(mode=0o700, exist_ok=True)
        return root

    def _directory(self, run: Run) -> Path:
        return self._root() / run.pod_key

    def _message_file(self, run: Run) -> Path:
        return self._directory(run) / f"{run.key}.message"

    def _write(self, directory: Path, pod: Pod) -> None:
        make_directories(directory / "volumes", 0o700)
        group = pod.manifest["spec"].get("securityContext", {}).get("fsGroup")
        for name, volume in pod.volumes.items():
            path = directory / "volumes" / name
            if volume.kind in _WITH_FILES:
                write_files(path, volume.files, group)
            elif volume.kind == "emptyDir" and not path.exists():
                path.mkdir()
                set_access(path, 0o777, group)

    def _mount(self, whole: Run, pod: Pod, run: Run) -> Container:
        directory, container = self._directory(whole), pod.container(run.container)
        self._write(directory, pod)
        mounts = [_sourced(m, pod.volumes[m.volume], directory) for m in container.mounts]
        if path := container.manifest.get("terminationMessagePath"):
            (file := self._message_file(run)).touch()
            file.chmod(0o666)
            mounts.append(Mount(volume="", path=path, local_path=file))
        sealed = [name for name, volume in pod.volumes.items() if volume.kind in _WITH_FILES]
        for outer in mounts:
            if outer.volume in sealed and not outer.sub_path:
                _make_mount_points(outer, mounts)
        return replace(container, mounts=mounts)


def _sourced(mount: Mount, volume: Volume, directory: Path) -> Mount:
    root = _host_path(volume) if volume.kind == "hostPath" else directory / "volumes" / mount.volume
    source, fixed = root / mount.sub_path, volume.kind in _WITH_FILES
    real = Path(os.path.realpath(source))
    if ".." in Path(mount.sub_path).parts or not real.is_relative_to(root.resolve()):
        raise ValueError(f"the subPath {mount.sub_path!r} leads out of volume {mount.volume}")
    if volume.kind == "emptyDir" and real != root.resolve() / mount.sub_path:
        raise ValueError(f"the subPath {mount.sub_path!r} of volume {mount.volume} follows a link")
    if not real.exists():  # an empty directory, as on a kubelet
        source = real = directory / "nothing" if fixed else real
        make_directories(real, root.stat().st_mode & 0o7777)
    # Keep our own links, which follow updates. Resolve a workload's, which it could redirect.
    return replace(mount, local_path=source if fixed else real, read_only=mount.read_only or fixed)


def _make_mount_points(outer: Mount, mounts: list[Mount]) -> None:
    """For the mounts inside a read-only one, where an engine could not make them."""
    for inner in mounts:
        path = Path(os.path.normpath(inner.path))
        if outer.local_path and inner.local_path and path.is_relative_to(outer.path):
            point = outer.local_path / path.relative_to(outer.path)
            make_directories(point if inner.local_path.is_dir() else point.parent, 0o755)
            if not point.exists():
                point.touch()


def _host_path(volume: Volume) -> Path:
    path, kind = Path(volume.source["path"]), volume.source.get("type") or ""
    if kind == "FileOrCreate" and not path.exists():
        path.touch(0o644)
    elif kind in ("", "DirectoryOrCreate"):
        make_directories(path, 0o755)
    if kind and not _HOST_PATH_TESTS[kind.removesuffix("OrCreate")](path):
        raise ValueError(f"the hostPath {path} is not of type {kind}")
    return path
