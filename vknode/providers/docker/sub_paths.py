"""Mounting a subPath that another container could swap for a link out of its volume.

The engine takes a path, and follows it some time after vknode has checked it. So the pod's
containers that could write on the way to it, its rivals, are paused from a last check until the
new container runs. Most pods have no rivals: the owner of `a` cannot touch `b`.

Each pod with a subPath has a lock, which is held during a start. It keeps a rival from starting
meanwhile, from being woken by a signal, and from failing an exec because it is paused.

With `allowedHostPaths`, a host path is guarded in the same way, and its rivals may be in any pod
of the node. So such containers start one at a time, and hold the locks of their rivals' pods too.
`host_paths.py` finds those rivals.
"""

import os
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from itertools import permutations
from pathlib import PurePosixPath
from typing import Any
from weakref import WeakValueDictionary

import anyio
from anyio.to_thread import run_sync

from vknode.containers.volumes.pod_directory import WITH_FILES
from vknode.contract.pod import Mount, Pod
from vknode.contract.run import Run, parse_key
from vknode.contract.state import RetryLater
from vknode.podspec.containers import all_containers_of
from vknode.providers.docker import host_paths
from vknode.providers.docker.containers import ALIVE, EngineContainers
from vknode.providers.docker.engine import Engine, EngineError

_Spec = Mapping[str, Any]
_RESUME_DEADLINE = 10
_UNPAUSED = ("running", "stopping")
"""A container with one of these statuses can write at this moment."""


class SubPathGuard:
    """The guard pauses a container's rivals while it starts, and keeps the locks for that."""

    def __init__(
        self, engine: Engine, containers: EngineContainers, *, guards_host_paths: bool
    ) -> None:
        self._engine = engine
        self._containers = containers
        self._guards_host_paths = guards_host_paths
        self._host_lock = anyio.Lock()
        # A pod's lock exists only while somebody holds it or waits for it.
        self._locks: WeakValueDictionary[str, anyio.Lock] = WeakValueDictionary()

    def lock(self, run: Run) -> anyio.Lock:
        """Return the pod's lock. While it is held, nobody else pauses a container of the pod."""
        return self._locks.setdefault(run.pod_key, anyio.Lock())

    def may_pause(self, run: Run) -> bool:
        """Say whether a container of the pod may ever be paused for another's start."""
        has_host_paths = self._guards_host_paths and host_paths.may_have_any(run.manifest)
        return has_host_paths or has_rivals(run.manifest)

    async def labels_for(self, run: Run, pod: Pod) -> dict[str, str]:
        """Return the labels with which the container must be created."""
        mounts = self._host_mounts(run, pod)
        if not mounts:
            return {}
        label = await run_sync(host_paths.label_for, mounts)
        return {host_paths.LABEL: label}

    @asynccontextmanager
    async def starting(self, run: Run, pod: Pod) -> AsyncIterator[None]:
        """Surround the start of a container. Raises RetryLater if that would not be safe."""
        manifest = run.manifest or {}
        on_host = self._host_mounts(run, pod)
        has_sub_paths = any(_sub_paths(manifest, spec) for spec in all_containers_of(manifest))
        if not (on_host or has_sub_paths):
            yield
            return
        async with AsyncExitStack() as held:
            if on_host:
                await held.enter_async_context(self._host_lock)
            await held.enter_async_context(self.lock(run))
            rivals = await self._running_rivals(run, pod)
            for name in rivals:
                await self._pause(name, held)
            if on_host:
                await self._pause_writers_above(on_host, run, set(rivals), held)
                info = await self._engine.call("GET", f"/containers/{run.key}/json")
                await run_sync(host_paths.check, on_host, info["Config"]["Labels"])
            await run_sync(_check_for_links, pod, run.container)
            yield

    async def resume_if_forgotten(self, run: Run) -> None:
        """Resume a container that is paused because an agent died during a start."""
        lock = self.lock(run)
        if self.may_pause(run) and not lock.locked():
            async with lock:
                await self._resume(run.key)

    def _host_mounts(self, run: Run, pod: Pod) -> list[Mount]:
        """Return the container's mounts of host paths, if such paths are guarded."""
        if not self._guards_host_paths:
            return []
        return host_paths.mounts_of(pod, run.container)

    async def _pause_writers_above(
        self, mounts: list[Mount], run: Run, paused: set[str], held: AsyncExitStack
    ) -> None:
        """Pause each container of the node that can write above a mount, until `held` is closed.

        This looks again after each pause, since until then a writer can move directories.
        """
        listed = await self._containers.by_name()
        alive = {name: entry for name, entry in listed.items() if entry["State"] in ALIVE}
        locked = {run.pod_key}
        while True:
            writers = await run_sync(host_paths.writers_above, mounts, alive)
            if paused.issuperset(writers):
                return
            writer = Run(key=min(set(writers) - paused))
            if writer.pod_key not in locked:
                await held.enter_async_context(self.lock(writer))
                locked.add(writer.pod_key)
            await self._pause(writer.key, held)
            paused.add(writer.key)

    async def _running_rivals(self, run: Run, pod: Pod) -> list[str]:
        """Return the names of the pod's containers that could now swap a subPath of this one."""
        manifest = run.manifest or {}
        # The resolved mounts count, since a link may have led deeper than the manifest says.
        mounts = pod.container(run.container).mounts
        volume_mounts = [{"name": mount.volume, "subPath": mount.sub_path} for mount in mounts]
        ours = {"volumeMounts": volume_mounts}
        if not _sub_paths(manifest, ours):
            return []
        # Any other position is a rival's, or that of an ephemeral container that was just added.
        harmless = {
            position
            for position, theirs in enumerate(all_containers_of(manifest))
            if not _is_rival(manifest, theirs, ours)
        }
        listed = await self._containers.by_name()
        rivals = []
        for name, entry in listed.items():
            if entry["State"] not in _UNPAUSED or name == run.key:
                continue
            position = _position_in(run.pod_key, name)
            if position is not None and position not in harmless:
                rivals.append(name)
        return rivals

    async def _pause(self, name: str, until: AsyncExitStack) -> None:
        """Pause a container until a stack is closed, or raise RetryLater if it goes on running."""
        until.push_async_callback(self._resume, name)
        try:
            await self._engine.call("POST", f"/containers/{name}/pause")
        except EngineError as error:  # also raised for a container that has just ended
            info = await self._containers.inspect(name)
            if info and info["State"]["Status"] in _UNPAUSED:
                message = (
                    f"a container that could swap a link into its path cannot be paused"
                    f" ({error}): make that container's mount of the volume readOnly"
                )
                raise RetryLater(message, reason="CreateContainerError") from error

    async def _resume(self, name: str) -> None:
        """Resume a container. Errors are ignored, since `resume_if_forgotten` tries again."""
        with anyio.move_on_after(_RESUME_DEADLINE, shield=True), suppress(EngineError, OSError):
            await self._engine.call("POST", f"/containers/{name}/unpause")


def has_rivals(manifest: _Spec | None) -> bool:
    """Say whether a container of the pod could swap another's subPath."""
    if not manifest:
        return False
    pairs = permutations(all_containers_of(manifest), 2)
    return any(_is_rival(manifest, theirs, ours) for theirs, ours in pairs)


def _is_rival(manifest: _Spec, theirs: _Spec, ours: _Spec) -> bool:
    """Say whether the container `theirs` could write to a directory above a subPath of `ours`.

    Above a subPath of one part there is only the volume's root. Any directory may lie above a
    deeper one, since it may have been moved there after it was mounted.
    """
    for our_mount in _sub_paths(manifest, ours):
        for mount in theirs.get("volumeMounts", ()):
            if mount["name"] != our_mount["name"] or mount.get("readOnly"):
                continue
            ours_may_be_deep = _depth(our_mount) != 1
            theirs_may_be_the_root = _depth(mount) in (0, None)
            if ours_may_be_deep or theirs_may_be_the_root:
                return True
    return False


def _sub_paths(manifest: _Spec, container: _Spec) -> list[_Spec]:
    """Return the container's mounts of a part of a volume that containers can write to."""
    volumes = manifest["spec"].get("volumes", ())
    writable = [volume["name"] for volume in volumes if volume.keys().isdisjoint(WITH_FILES)]
    mounts = container.get("volumeMounts", ())
    return [mount for mount in mounts if mount["name"] in writable and _depth(mount) != 0]


def _depth(mount: _Spec) -> int | None:
    """Return the number of parts in a mount's subPath, or None if variables decide it."""
    if mount.get("subPathExpr"):
        return None
    return len(PurePosixPath(mount.get("subPath", "")).parts)


def _position_in(pod_key: str, name: str) -> int | None:
    """Return a named container's position in a pod, or None if it is not one of that pod's."""
    parts = parse_key(name)
    if not parts or parts.pod_key != pod_key or not parts.container:
        return None
    position, _ = parts.container
    return position


def _check_for_links(pod: Pod, container: str) -> None:
    """Check that the paths, which had no link in them when they were made, still have none."""
    for mount in pod.container(container).mounts:
        if not mount.sub_path or pod.volumes[mount.volume].kind in WITH_FILES:
            continue
        if os.path.realpath(mount.local_path or "") != str(mount.local_path):
            message = f"the subPath {mount.sub_path!r} follows a link in volume {mount.volume}"
            raise RetryLater(message, reason="CreateContainerConfigError")
