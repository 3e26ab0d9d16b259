"""A pod's volumes on the agent's own host, in `pods/KEY` of the state directory.

This is the async face of the package, which the runner calls. It does its blocking work in threads,
through `pod_directory.py`. A parameter named `whole` is the run that stands for the whole pod.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import anyio
from anyio.to_thread import run_sync

from vknode.containers.volumes.env_files import with_file_variables
from vknode.containers.volumes.etc import etc_mounts
from vknode.containers.volumes.files import make_directories, make_directories_below
from vknode.containers.volumes.peers import write_peers
from vknode.containers.volumes.pod_directory import WITH_FILES, PodDirectory
from vknode.contract.pod import Container, Mount, Pod, Volume
from vknode.contract.run import Run
from vknode.contract.runtime import ContainerRuntime
from vknode.contract.state import FAILED_MOUNT, RetryLater
from vknode.errors import explain
from vknode.system.disks import bytes_in
from vknode.telemetry.failures import FailureLog

_MESSAGE_LIMIT = 4096
_EMPTYING_DEADLINE = 60
_SHARED_MEMORY = Mount(volume="dev.shm", path="/dev/shm")  # no volume's name can have a dot
_IN_MEMORY = Volume(kind="emptyDir", source={"medium": "Memory"}, files={})


class LocalVolumes:
    """Keeps pods' volumes. Calls for one pod must not overlap, except those about messages."""

    def __init__(self, runtime: ContainerRuntime, call_timeout: float) -> None:
        self._runtime = runtime
        self._context = runtime.context
        self._call_timeout = call_timeout
        self._failures = FailureLog("volumes.measure")

    async def create(self, whole: Run) -> None:
        """Make the pod's directory, with nothing in it."""
        await run_sync(lambda: make_directories(self._directory(whole).path, 0o700))

    async def update(self, whole: Run, pod: Pod) -> None:
        """Bring the files of the pod's volumes up to date, and the names of its peers."""
        directory = self._directory(whole)
        await run_sync(directory.write, pod)
        if self._runtime._names_peers:
            await run_sync(write_peers, directory.path / "etc", pod._peers)

    async def mount(self, whole: Run, pod: Pod, run: Run) -> Pod:
        """Write the volumes, and return the pod with a local path for each mount of `run`."""
        try:
            container = await run_sync(self._mount, whole, pod, run)
        except (OSError, ValueError) as error:
            raise RetryLater(str(error), reason=FAILED_MOUNT) from error

        def updated(containers: Sequence[Container]) -> list[Container]:
            return [container if old.name == container.name else old for old in containers]

        return replace(
            pod, init_containers=updated(pod.init_containers), containers=updated(pod.containers)
        )

    async def end(self, whole: Run) -> None:
        """Empty the volumes of a pod that has ended. The runtime helps with other users' files."""
        directory = await run_sync(self._directory, whole)
        await run_sync(directory.end)
        remains = await run_sync(directory.remains)
        if not remains:
            return
        try:
            with anyio.fail_after(_EMPTYING_DEADLINE):
                for path in remains:
                    await self._runtime._empty_locked(whole, path)
        except Exception as error:  # it must not keep the pod from ending
            self._context.log.warning("volumes.not_emptied", key=whole.key, error=explain(error))
        await run_sync(directory.end)

    async def remove(self, whole: Run) -> None:
        """Remove the pod's directory."""
        directory = self._directory(whole)
        await run_sync(directory.free_memory)
        await self._context.remove_tree(directory.path)

    async def usage(self, whole: Run, names: Sequence[str]) -> dict[str, int]:
        """Return the bytes in each of these emptyDirs."""
        locked: dict[str, Path] = {}  # the volumes with a directory that we cannot read

        def measure(name: str) -> int:
            root = self._directory(whole).own_root(name)
            return bytes_in(root, on_locked=lambda: locked.update({name: root}))

        used = {name: await run_sync(measure, name, abandon_on_cancel=True) for name in names}
        for name, root in locked.items():
            try:
                with anyio.fail_after(self._call_timeout):
                    seen_by_runtime = await self._runtime._measure_locked(whole, root)
                used[name] = max(used[name], seen_by_runtime)
            except Exception as error:  # what could be read still counts
                self._failures.failed(explain(error))
        return used

    async def keys(self) -> dict[str, bool]:
        """Return the key of each pod that has a directory, with whether that is intact."""

        def list_directories() -> dict[str, bool]:
            paths = self._root().iterdir()
            return {path.name: PodDirectory(path, None).is_intact() for path in paths}

        return await run_sync(list_directories)

    async def message(self, run: Run) -> bytes:
        """Return the end of what a container has written as its termination message."""

        def read() -> bytes:
            with suppress(OSError), self._message_file(run).open("rb") as file:
                size = file.seek(0, os.SEEK_END)
                file.seek(max(0, size - _MESSAGE_LIMIT))
                return file.read(_MESSAGE_LIMIT)
            return b""

        return await run_sync(read)

    async def drop_message(self, run: Run) -> None:
        await anyio.Path(self._message_file(run)).unlink(missing_ok=True)

    def _root(self) -> Path:
        root = self._context.state_dir / "pods"
        root.mkdir(mode=0o700, exist_ok=True)
        return root

    def _directory(self, run: Run) -> PodDirectory:
        path = self._root() / run.pod_key
        return PodDirectory(path, self._runtime.mounter_pid, self._runtime._host_roots())

    def _message_file(self, run: Run) -> Path:
        return self._directory(run).path / f"{run.key}.message"

    def _mount(self, whole: Run, pod: Pod, run: Run) -> Container:
        """Return the container of `run` with all of its mounts, vknode's own too. This blocks."""
        directory = self._directory(whole)
        container = pod.container(run.container)
        if self._runtime._shares_memory(pod):
            pod = replace(pod, volumes={**pod.volumes, _SHARED_MEMORY.volume: _IN_MEMORY})
            if all(Path(mount.path) != Path(_SHARED_MEMORY.path) for mount in container.mounts):
                container = replace(container, mounts=[*container.mounts, _SHARED_MEMORY])
        directory.write(pod)
        container = with_file_variables(container, directory.own_root)

        mounts = [
            _with_local_path(mount, pod.volumes[mount.volume], directory)
            for mount in container.mounts
        ]
        mounts += etc_mounts(directory.path / "etc", run, pod, self._context)
        if self._runtime._names_peers:
            write_peers(directory.path / "etc", pod._peers)
        message_path = container.manifest.get("terminationMessagePath")
        if message_path:
            file = self._message_file(run)
            file.touch()
            file.chmod(0o666)  # the container may run as any user
            mounts.append(Mount(volume="", path=message_path, local_path=file))

        read_only = [name for name, volume in pod.volumes.items() if volume.kind in WITH_FILES]
        for outer in mounts:
            if outer.volume in read_only and not outer.sub_path:
                _make_mount_points(outer, mounts)
        return replace(container, mounts=mounts)


def _with_local_path(mount: Mount, volume: Volume, directory: PodDirectory) -> Mount:
    """Return a mount with the path on this host that is to be bound, its subPath applied."""
    root = directory.root(mount.volume, volume)
    named = root / mount.sub_path
    real = Path(os.path.realpath(named))
    if ".." in Path(mount.sub_path).parts or not real.is_relative_to(root):
        raise _bad_sub_path(mount, "leads out of")

    if volume.kind in WITH_FILES:
        # Only vknode writes here. Its own links are kept, since they follow updates.
        nothing = directory.path / "nothing"
        is_missing = _make_if_missing(mount, real, nothing, base=directory.path, like=root)
        local_path = nothing if is_missing else named
        return replace(mount, local_path=local_path, read_only=True, _is_resolved=False)

    # A workload could redirect its links, so a runtime must bind, and guard, where they lead now.
    if mount.sub_path:
        mount = replace(mount, sub_path="/".join(real.relative_to(root).parts))
    _make_if_missing(mount, real, real, base=root, like=root)
    read_only = mount.read_only or volume.source.get("readOnly", False)
    return replace(mount, local_path=real, read_only=read_only, _is_resolved=True)


def _make_if_missing(mount: Mount, wanted: Path, new: Path, *, base: Path, like: Path) -> bool:
    """Say whether `wanted` is missing. If so, make `new` an empty directory, as a kubelet does.

    `new` is below `base`, and gets the mode of `like`.
    """
    try:
        if wanted.exists():
            return False
        make_directories_below(base, new.relative_to(base), like.stat().st_mode & 0o7777)
    except OSError as error:
        raise _bad_sub_path(mount, f"cannot be made ({error.strerror}) in") from error
    return True


def _bad_sub_path(mount: Mount, problem: str) -> RetryLater:
    message = f"the subPath {mount.sub_path!r} {problem} volume {mount.volume}"
    return RetryLater(message, reason="CreateContainerConfigError")


def _make_mount_points(outer: Mount, mounts: list[Mount]) -> None:
    """Make the points of the mounts inside a read-only one, where an engine could not."""
    for inner in mounts:
        path = Path(os.path.normpath(inner.path))
        if not (outer.local_path and inner.local_path and path.is_relative_to(outer.path)):
            continue
        point = outer.local_path / path.relative_to(outer.path)
        make_directories(point if inner.local_path.is_dir() else point.parent, 0o755)
        if not point.exists():
            point.touch()
