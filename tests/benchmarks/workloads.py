"""Each workload runs one contestant once, and returns its figures by name."""

import asyncio
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from tests.benchmarks.arena import arena, has_fleets
from tests.benchmarks.load import running
from tests.benchmarks.sandbox import process_flags

_SETTLE = 5  # for the writes that follow a burst, such as Events
_PROCESSES = 50


async def fleet(contestant):
    """1,000 nodes, and then 2,000 pods spread over them."""
    if not has_fleets(contestant):
        return {}
    async with arena(contestant, 1000) as ring:
        figures = {"1000 nodes to Ready with leases, s": ring.time_to_join}
        figures["CPU at rest, % of a core"] = 100 * await ring.cpu_at_rest()
        figures["memory with the nodes, MiB"] = ring.mebibytes()
        before, plane_before = ring.cpu(), ring.cpu_of_control_plane()
        figures["2000 pods on them to Ready, s"] = await ring.load.burst(2000)
        plane_spent = ring.cpu_of_control_plane() - plane_before
        figures["the control plane's CPU until then, ms per pod"] = 1000 * plane_spent / 2000
        await asyncio.sleep(_SETTLE)
        figures["CPU per pod, ms"] = 1000 * (ring.cpu() - before) / 2000
        return figures | {"memory with the pods, MiB": ring.mebibytes()}


async def pods(contestant):
    """On one node: first one after another, and then in a burst."""
    async with arena(contestant, 1) as ring:
        figures = {"memory with one node, MiB": ring.mebibytes()}
        median, p99 = await ring.load.one_by_one(300)
        figures |= {"one pod to Ready, median ms": median, "one pod to Ready, p99 ms": p99}
        await asyncio.sleep(2)
        return figures | {"200 pods to Ready, s": await ring.load.burst(200)}


async def processes(contestant):
    """Real processes. The memory is that of the agent and its shims, each page counted once."""
    with TemporaryDirectory() as directory:
        flags = [*process_flags(Path(directory), "sandbox"), f"--capacity=pods={2 * _PROCESSES}"]
        return await _processes(contestant, flags)


async def _processes(contestant, flags):
    async with arena(contestant, 1, flags=flags) as ring:
        before = ring.mebibytes()
        try:
            median, _ = await ring.load.one_by_one(_PROCESSES, running("sleep", "600"), pause=0.2)
            shims = sum(process.memory_full_info().pss for process in _shims()) / 2**20
            return {
                "process: one pod to Ready, median ms": median,
                "process: memory per pod, MiB": (ring.mebibytes() - before + shims) / _PROCESSES,
            }
        finally:
            await ring.load.delete_pods()


def _shims():
    """The agent's copy of the package is the installed one, so its path is not ours."""
    found = psutil.process_iter(["cmdline"])
    shims = [p for p in found if "host/shim/main.py" in " ".join(p.info["cmdline"] or ())]
    assert len(shims) >= _PROCESSES
    return shims


async def flood(contestant):
    """As a ServiceAccount, whose requests the API server may queue."""
    async with arena(contestant, 100, as_account=True) as ring:
        began = time.time()
        assert await ring.load.burst(5000)
        return {"5000 pods at once on 100 nodes, longest gap s": ring.longest_gap(began)}


async def churn(contestant):
    figures = {}
    async with arena(contestant, 10) as ring:
        for wave in range(41):
            if wave in (0, 2, 40):
                await asyncio.sleep(_SETTLE)
                figures[f"after {wave * 500} pods, MiB"] = ring.mebibytes()
                figures[f"after {wave * 500} pods, tasks"] = ring.metric("vknode_tasks")
            if wave < 40:
                assert await ring.load.burst(500)
                await ring.load.delete_pods()
    return figures
