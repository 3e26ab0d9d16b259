"""The work for one node and one pod, counted in function calls, which the load does not change."""

import asyncio
import re
import time
from collections import Counter

from tests.benchmarks.arena import arena

_NODES = 200
_PODS = 200
_RENEWAL_INTERVAL = 10
_SETTLE = 1
_PARTS = {
    "HTTP, TLS and JSON": "/(aiohttp|yarl|json|kubernetes_asyncio)/|/ssl",
    "the event loop and anyio": "/(asyncio|anyio)/|/selectors.py",
    "admission, resolution and status": "/vknode/pods/",
    "the containers' states": "/vknode/(containers|runtime)/",
}


async def calls(contestant):
    """Pods come one after another, so that none shares a read or a wake-up with the next."""
    async with arena(contestant, 1, counted=True) as ring:
        await asyncio.sleep(_SETTLE)
        to_start = await ring.profile()
        await ring.load.one_by_one(10)  # these pay for what is done only once
        await ring.profile()
        began = time.time()
        await ring.load.one_by_one(_PODS)
        await asyncio.sleep(_SETTLE)
        profile = await ring.profile(keep_as="pod")
        figures = {"calls per pod": profile.total_calls / _PODS}
        for part, count in sorted(_by_part(profile).items()):
            figures[f"of those, {part}"] = count / _PODS
        writes = [write for write in ring.writes(began) if write[1] != "leases"]
        figures["writes per pod"] = len(writes) / _PODS

    async with arena(contestant, 1 + _NODES, counted=True) as ring:
        await asyncio.sleep(_SETTLE)
        to_join = await ring.profile(keep_as="join")
        figures["calls per node, to join"] = (to_join.total_calls - to_start.total_calls) / _NODES
        await asyncio.sleep(1.5 * _RENEWAL_INTERVAL)  # until each node has fallen into step
        await ring.profile()
        await asyncio.sleep(_RENEWAL_INTERVAL)
        at_rest = await ring.profile(keep_as="rest")
        figures["calls per node, for 10 s of rest"] = at_rest.total_calls / _NODES
    return figures


def _by_part(profile):
    """A call of a built-in function counts for the file that makes it."""
    counts = Counter()
    for (file, _, _), (_, count, _, _, callers) in profile.stats.items():
        if file != "~":
            counts[_part_of(file)] += count
            continue
        for (caller, _, _), (from_caller, *_) in callers.items():
            counts[_part_of(caller)] += from_caller
    return counts


def _part_of(file):
    for part, pattern in _PARTS.items():
        if re.search(pattern, file):
            return part
    return "the rest of vknode and of Python"
