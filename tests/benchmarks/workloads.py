"""Each workload runs one contestant once, and returns its figures by name."""

import asyncio
import statistics
import time

from tests.benchmarks.arena import arena, has_fleets
from tests.benchmarks.slurm import slurm_jobs, slurm_queue


async def nodes(contestant):
    figures = {}
    for count in (500, 1000, 5000) if has_fleets(contestant) else ():
        async with arena(contestant, count) as ring:
            figures[f"{count} nodes to Ready, s"] = ring.registration_time()
            if count == 1000:
                await asyncio.sleep(15)  # until every node has fallen into step
                cpu, began = ring.cpu(), time.time()
                await asyncio.sleep(20)
                cpu, ended = ring.cpu() - cpu, time.time()
                renewals = sum(began < t < ended for t, _ in ring.writes(("update", "leases")))
                figures["CPU per renewal at 1000 nodes, µs"] = cpu / renewals * 1e6
    return figures


async def pods(contestant):
    async with arena(contestant, 1) as ring:
        figures = {"memory with one node, MiB": ring.mebibytes()}
        bound, ready = await ring.run_pods(300, pause=0.02)
        delays = [1000 * (ready[name] - bound[name]) for name in ready]
        figures["one pod to Ready, median ms"] = statistics.median(delays)
        figures["one pod to Ready, p99 ms"] = statistics.quantiles(
            delays, n=100, method="inclusive"
        )[98]
        for count in (200, 2000):
            await asyncio.sleep(2)
            figures |= await _burst(ring, count)
    return figures


async def _burst(ring, count):
    bound, ready = await ring.run_pods(count)
    if len(ready) < count:
        return {f"{count} pods: Ready when time ran out": len(ready)}
    return {f"{count} pods to Ready, s": max(ready.values()) - min(bound.values())}


async def rest(contestant):
    async with arena(contestant, 1) as ring:
        alone = ring.mebibytes()
    async with arena(contestant, 5000) as ring:
        began = time.time()
        await asyncio.sleep(300)
        return {
            "5000 nodes for 5 minutes, longest gap s": ring.longest_gap(began),
            "memory per further node, KiB": (ring.mebibytes() - alone) * 1024 / 4999,
        }


async def flood(contestant):
    async with arena(contestant, 100, as_account=True) as ring:
        before, began = ring.mebibytes(), time.time()
        figures = await _burst(ring, 5000)
        figures["5000 pods on 100 nodes, longest gap s"] = ring.longest_gap(began)
        await ring.run_pods(5000)
        await asyncio.sleep(65)  # a resync
        return figures | {
            "memory per pod at 10000, KiB": (ring.mebibytes() - before) * 1024 / 10_000
        }


async def churn(contestant):
    figures = {}
    async with arena(contestant, 10) as ring:
        for wave in range(101):
            if wave in (0, 2, 100):
                await asyncio.sleep(5)
                figures[f"after {wave * 500} pods, MiB"] = ring.mebibytes()
                figures[f"after {wave * 500} pods, tasks"] = ring.tasks()
            if wave < 100:
                _, ready = await ring.run_pods(500)
                await ring.delete_pods(ready)
    return figures


COMPARED = [slurm_jobs, nodes, pods]  # first, so that a missing Slurm is noticed at once
OURS_ALONE = [slurm_queue, rest, flood, churn]
