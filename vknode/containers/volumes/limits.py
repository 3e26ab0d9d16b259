"""The limits on local storage: a pod that exceeds its own is evicted, and a full disk is reported.

As on a kubelet, nothing stops a write. Usage is measured every few seconds instead.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import anyio
from anyio.to_thread import run_sync

from vknode.containers.pod_worker import PodWorker
from vknode.containers.runtime_client import RuntimeClient
from vknode.containers.volumes.shared_memory import sweep
from vknode.contract.node import NodeCondition, NodeDescription
from vknode.errors import explain
from vknode.podspec.containers import containers_of
from vknode.podspec.resources import peak_of
from vknode.podspec.values import parse_quantity
from vknode.system.disks import shortage
from vknode.telemetry.failures import FailureLog

_INTERVAL = 5
_TURNS_PER_SWEEP = 6
_RESOURCE = "ephemeral-storage"
_PRESSURE = "DiskPressure"
_SUFFIXES = {1024: ("", "Ki", "Mi", "Gi", "Ti"), 1000: ("", "k", "M", "G", "T")}


class StorageWatch:
    """Watches the pods and the disks of a runtime with `local_volumes`."""

    def __init__(self, client: RuntimeClient, workers: Mapping[str, PodWorker]) -> None:
        """`workers` is the runner's own mapping, which changes as pods come and go."""
        self._client = client
        self._runtime = client.runtime
        self._workers = workers
        self._shortage = ""

    async def watch_pods(self) -> None:
        """Evict each pod that is found to be over a limit."""
        failures = FailureLog("storage.measure")
        while True:
            await anyio.sleep(_INTERVAL)
            for worker in list(self._workers.values()):
                try:
                    await self._check_pod(worker)
                except Exception as error:
                    failures.failed(explain(error))

    async def watch_disks(self) -> None:
        """Check the disks, and sweep `/dev/shm` at once and from time to time."""
        failures = FailureLog("storage.check_disks")
        for turn in count():
            if turn % _TURNS_PER_SWEEP == 0:
                await run_sync(sweep, abandon_on_cancel=True)
            await anyio.sleep(_INTERVAL)
            try:
                await self._check_disks()
            except Exception as error:
                failures.failed(explain(error))

    async def with_pressure(self, description: NodeDescription) -> NodeDescription:
        """Add DiskPressure to a description, unless the runtime reports that itself."""
        if any(condition.type == _PRESSURE for condition in description.conditions):
            return description
        await self._check_disks()
        if not self._shortage:
            return description
        pressure = NodeCondition(
            type=_PRESSURE, status=True, reason="KubeletHasDiskPressure", message=self._shortage
        )
        return replace(description, conditions=[*description.conditions, pressure])

    async def _check_disks(self) -> None:
        context = self._runtime.context
        state_dir = await run_sync(lambda: context.state_dir)
        paths = [state_dir, *self._runtime.disks]
        found = await run_sync(partial(shortage, paths, was_short=bool(self._shortage)))
        if found != self._shortage:
            self._shortage = found
            for name in context.node_names:
                context.node_changed(name)

    async def _check_pod(self, worker: PodWorker) -> None:
        manifest = worker.run.manifest
        local = self._client.volumes_of(worker.run)
        if not (manifest and worker.has_run and local):
            return
        has_pod_limit = _pod_limit(manifest) > 0
        sources = _empty_dirs(manifest)
        names = [name for name in sources if has_pod_limit or "sizeLimit" in sources[name]]
        if not (names or has_pod_limit):
            return
        volumes = await local.usage(worker.run, names)
        containers = {}
        if has_pod_limit:
            for run in worker.alive():
                with anyio.fail_after(self._client.capabilities.call_timeout):
                    containers[run.container] = await self._runtime.disk_usage(run)
        message = _excess(manifest, volumes, containers)
        if message:
            worker.evict(message)


def _excess(
    manifest: Mapping[str, Any], volumes: Mapping[str, int], containers: Mapping[str, int]
) -> str | None:
    """Return a kubelet's message about the first limit that is exceeded, given bytes by name."""
    on_disk = 0
    for name, source in _empty_dirs(manifest).items():
        used = volumes.get(name, 0)
        limit = source.get("sizeLimit", "0")
        if 0 < parse_quantity(limit) < used:
            return f'Usage of EmptyDir volume "{name}" exceeds the limit "{limit}". '
        if source.get("medium") != "Memory":
            on_disk += used
    total = _pod_limit(manifest)
    if 0 < total < on_disk + sum(containers.values()):
        limit = _as_quantity(total)
        return f"Pod ephemeral local storage usage exceeds the total limit of containers {limit}. "
    for spec in containers_of(manifest):
        name = spec["name"]
        limit = _limit_of(spec)
        if 0 < parse_quantity(limit) < containers.get(name, 0):
            return f'Container {name} exceeded its local ephemeral storage limit "{limit}". '
    return None


def _empty_dirs(manifest: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    volumes = manifest["spec"].get("volumes", ())
    return {volume["name"]: volume["emptyDir"] for volume in volumes if "emptyDir" in volume}


def _limit_of(container: Mapping[str, Any]) -> str:
    limits = container.get("resources", {}).get("limits", {})
    return str(limits.get(_RESOURCE, "0"))


def _pod_limit(manifest: Mapping[str, Any]) -> int:
    """Add up the limits of the containers that run at one time, at their peak, in bytes."""

    def limit_in_bytes(container: Mapping[str, Any]) -> Counter[str]:
        return Counter({_RESOURCE: int(parse_quantity(_limit_of(container)))})

    return peak_of(manifest["spec"], limit_in_bytes)[_RESOURCE]


def _as_quantity(size: int) -> str:
    """Spell a size with the largest suffix that leaves a whole number, as Kubernetes would."""
    spellings = []
    for base, suffixes in _SUFFIXES.items():
        for power, suffix in enumerate(suffixes):
            number, rest = divmod(size, base**power)
            if not rest:
                spellings.append((number, suffix))
    number, suffix = min(spellings)
    return f"{number}{suffix}"
