"""What containers use of CPU, memory and disk, as the engine measures it.

This is also how a pod's own memory limit is held, which is for the sum of its containers. An engine
has no cgroup for a pod. So each container gets the pod's limit from the engine (`specs.py`), and
the sum is measured whenever the pod is observed.
"""

from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from anyio.to_thread import run_sync

from vknode.contract.access import Usage
from vknode.contract.run import Run
from vknode.podspec.values import parse_quantity
from vknode.providers.docker.engine import Engine, EngineError
from vknode.system.disks import bytes_in

_NANOSECONDS = 1e9
_LOCAL_LOGS = "containers/{id}/local-logs"
"""Docker's `local` log driver writes here, below the engine's directory. No answer names it."""


async def usage_of(engine: Engine, name: str) -> Usage | None:
    """Return a container's use of CPU and memory, or None if it has just ended."""
    stats = await _read_stats(engine, name)
    cpu = stats.get("cpu_stats", {}).get("cpu_usage", {})
    nanoseconds = cpu.get("total_usage", 0)
    memory = stats.get("memory_stats") or {}  # which is empty on a host with no memory cgroup
    if not nanoseconds and not memory:
        return None
    # podman gives no figure for the cache, and has left it out of the usage already.
    cache = _memory_detail(memory, v1="total_inactive_file", v2="inactive_file")
    working_set = max(0, memory.get("usage", 0) - cache)
    return Usage(cpu_seconds=nanoseconds / _NANOSECONDS, memory_bytes=working_set)


async def greediest_of_full_pods(engine: Engine, running: Iterable[Run]) -> AsyncIterator[Run]:
    """Yield the largest container of each pod whose containers exceed its limit together."""
    limited_pods = defaultdict(list)
    for run in running:
        if _pod_memory_limit(run):
            limited_pods[run.pod_key].append(run)
    for runs in limited_pods.values():
        if len(runs) == 1:  # the engine holds a single container to the limit
            continue
        used = [await _unreclaimable_memory(engine, run.key) for run in runs]
        if sum(used) > _pod_memory_limit(runs[0]):
            yield runs[used.index(max(used))]


def _pod_memory_limit(run: Run) -> float:
    """Return the memory limit that a run's pod has as a whole, or 0 if it has none."""
    if not run.manifest:
        return 0
    limits = run.manifest["spec"].get("resources", {}).get("limits", {})
    return float(parse_quantity(limits.get("memory", "0")))


async def _unreclaimable_memory(engine: Engine, name: str) -> int:
    """Return the bytes that no file backs, or 0 if the engine does not say, as podman does not."""
    stats = await _read_stats(engine, name)
    memory = stats.get("memory_stats") or {}
    return _memory_detail(memory, v1="total_rss", v2="anon")


def _memory_detail(memory: Mapping[str, Any], *, v1: str, v2: str) -> int:
    """Return a figure of the memory cgroup, given its name in each version of cgroups, or 0."""
    details = memory.get("stats") or {}
    if v1 in details:
        return int(details[v1])
    return int(details.get(v2, 0))


async def _read_stats(engine: Engine, name: str) -> dict[str, Any]:
    """Take one sample of a container's figures. It is empty if the container has just ended."""
    once = {"stream": "0", "one-shot": "1"}
    try:
        stats = await engine.call("GET", f"/containers/{name}/stats", None, **once)
    except EngineError:
        return {}
    return stats or {}


def engine_disks(host: Mapping[str, Any]) -> list[Path]:
    """Return the directory of the engine's images and containers, from its answer to `/info`."""
    root = host.get("DockerRootDir")
    return [Path(root)] if root else []


async def container_bytes(engine: Engine, name: str, roots: Sequence[Path]) -> int:
    """Return the size of a container's writable layer, and of its log if the agent may see that.

    `roots` are the engine's directories. A container that has been removed takes no space.
    """
    try:
        info = await engine.call("GET", f"/containers/{name}/json", size="true")
    except EngineError:
        if await engine.find(f"/containers/{name}/json"):
            raise
        return 0
    layer_bytes = int(info.get("SizeRw") or 0)
    log_bytes = await run_sync(_log_bytes, info, roots)
    return layer_bytes + log_bytes


def _log_bytes(info: dict[str, Any], roots: Sequence[Path]) -> int:
    """Return the size of a container's log files, rotated ones included. This blocks."""
    files = [root / _LOCAL_LOGS.format(id=info["Id"]) for root in roots]
    named = info.get("LogPath") or info["HostConfig"].get("LogConfig", {}).get("Path")
    if named:
        current = Path(named)
        with suppress(OSError):
            files = list(current.parent.glob(f"{current.name}*"))
    return sum(map(bytes_in, files))
