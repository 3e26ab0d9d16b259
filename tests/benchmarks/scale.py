"""The largest fleet and a tenth of it: what each costs, and how a new agent adopts it."""

import asyncio
import sys
import time
from collections import Counter

from tests.benchmarks.arena import arena


async def scale(contestant, most_nodes):
    figures = {}
    for nodes in (most_nodes // 10, most_nodes):
        count = 2 * nodes
        for name, value in (await _run(contestant, nodes, count)).items():
            figures[f"{nodes} nodes, {count} pods: {name}"] = value
    return figures


async def _run(contestant, nodes, count):
    async with arena(contestant, nodes) as ring:
        figures = {"to Ready with leases, s": ring.time_to_join, "CPU to join, s": ring.cpu()}
        resting = await ring.cpu_at_rest()
        figures |= {"CPU at rest, %": 100 * resting, "memory with the nodes, MiB": ring.mebibytes()}
        figures["longest gap between renewals so far, s"] = ring.longest_gap(0)
        cpu, began, since = ring.cpu(), time.monotonic(), time.time()
        _, ready = await ring.load.run_pods(count)
        took = time.monotonic() - began
        figures |= {"pods that are Ready": len(ready), "until then, s": took}
        figures["CPU for them, less that at rest, s"] = ring.cpu() - cpu - resting * took
        figures["memory with the pods, MiB"] = ring.mebibytes()
        figures["longest gap under the pods, s"] = ring.longest_gap(since)
        await asyncio.sleep(15)  # for the last Events
        print(figures, file=sys.stderr, flush=True)  # in case the restart fails
        return figures | await _restart(ring)


async def _restart(ring):
    """A new pod waits its turn behind those that are adopted, and is left out of the writes."""
    ring.stop()
    since, began = time.time(), time.monotonic()
    await ring.start()
    _, ready = await ring.load.run_pods(1, timeout=300)
    if not ready:
        raise TimeoutError("the new agent has not started a pod")
    (probe,) = ready
    async with asyncio.timeout(600):
        while ring.metric("vknode_pod_queue_depth"):  # noqa: ASYNC110
            await asyncio.sleep(0.5)
    adopted = time.monotonic() - began
    await asyncio.sleep(15)
    others = (resource for _, resource, name in ring.writes(since) if probe not in (name or ""))
    writes = Counter(others)
    print("its writes:", dict(writes), file=sys.stderr, flush=True)
    return {
        "a new agent adopts them, s": adopted,
        "its writes of Nodes": writes["nodes"] + writes["nodes/status"],
        "its other writes, bar leases": writes.total()
        - sum(writes[resource] for resource in ("leases", "nodes", "nodes/status")),
        "longest gap across the restart, s": ring.longest_gap(since),
    }
