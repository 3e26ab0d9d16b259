"""A pod's volumes on the agent's own host, in `pods/KEY` of the state directory."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import anyio
from anyio.to_thread import run_sync

from vknode.contract.pod import Container, Mount, Pod, Volume
from vknode.contract.run import Run
from vknode.contract.state import RetryLater
from vknode.runtime.base import ContainerRuntime
from vknode.runtime.etc import etc_mounts
from vknode.runtime.files import make_directories
from vknode.runtime.pod_directory import WITH_FILES, PodDirectory

_MESSAGE_LIMIT = 4096


class LocalVolumes:
    """Calls for one pod must not overlap, except those about termination messages."""

    def __init__(self, runtime: ContainerRuntime) -> None:
        self._runtime = runtime
        self._context = runtime.context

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
        await run_sync(lambda: make_directories(self._directory(whole).path, 0o700))

    async def update(self, whole: Run, pod: Pod) -> None:
        await run_sync(self._directory(whole).write, pod)

    async def remove(self, whole: Run) -> None:
        await run_sync((directory := self._directory(whole)).unmount)
        await self._context.remove_tree(directory.path)

    async def keys(self) -> dict[str, bool]:
        """Of the pods that have a directory, each with whether that is intact."""
        return await run_sync(
            lambda: {
                path.name: PodDirectory(path, None).is_intact() for path in self._root().iterdir()
            }
        )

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

    def _directory(self, run: Run) -> PodDirectory:
        return PodDirectory(self._root() / run.pod_key, self._runtime.mounter_pid)

    def _message_file(self, run: Run) -> Path:
        return self._directory(run).path / f"{run.key}.message"

    def _mount(self, whole: Run, pod: Pod, run: Run) -> Container:
        directory, container = self._directory(whole), pod.container(run.container)
        directory.write(pod)
        mounts = [_sourced(m, pod.volumes[m.volume], directory) for m in container.mounts]
        mounts += etc_mounts(directory.path / "etc", run, pod, self._context)
        if path := container.manifest.get("terminationMessagePath"):
            (file := self._message_file(run)).touch()
            file.chmod(0o666)
            mounts.append(Mount(volume="", path=path, local_path=file))
        sealed = [name for name, volume in pod.volumes.items() if volume.kind in WITH_FILES]
        for outer in mounts:
            if outer.volume in sealed and not outer.sub_path:
                _make_mount_points(outer, mounts)
        return replace(container, mounts=mounts)


def _sourced(mount: Mount, volume: Volume, directory: PodDirectory) -> Mount:
    root = directory.root(mount.volume, volume)
    source, fixed = root / mount.sub_path, volume.kind in WITH_FILES
    real = Path(os.path.realpath(source))
    if ".." in Path(mount.sub_path).parts or not real.is_relative_to(root.resolve()):
        raise _bad_sub_path(mount, "leads out of")
    if volume.kind == "emptyDir" and real != root.resolve() / mount.sub_path:
        raise _bad_sub_path(mount, "follows a link in")
    try:
        if not real.exists():  # an empty directory, as on a kubelet
            source = real = directory.path / "nothing" if fixed else real
            make_directories(real, root.stat().st_mode & 0o7777)
    except OSError as error:
        raise _bad_sub_path(mount, f"cannot be made ({error.strerror}) in") from error
    read_only = mount.read_only or fixed or volume.source.get("readOnly", False)
    # Keep our own links, which follow updates. Resolve a workload's, which it could redirect.
    return replace(mount, local_path=source if fixed else real, read_only=read_only)


def _bad_sub_path(mount: Mount, problem: str) -> RetryLater:
    message = f"the subPath {mount.sub_path!r} {problem} volume {mount.volume}"
    return RetryLater(message, reason="CreateContainerConfigError")


def _make_mount_points(outer: Mount, mounts: list[Mount]) -> None:
    """For the mounts inside a read-only one, where an engine could not make them."""
    for inner in mounts:
        path = Path(os.path.normpath(inner.path))
        if outer.local_path and inner.local_path and path.is_relative_to(outer.path):
            point = outer.local_path / path.relative_to(outer.path)
            make_directories(point if inner.local_path.is_dir() else point.parent, 0o755)
            if not point.exists():
                point.touch()
