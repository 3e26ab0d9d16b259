"""The usage of the agent's nodes and pods, as objects of the metrics API."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby

import anyio

from vknode import clock
from vknode.agent import Work
from vknode.contract.access import Usage
from vknode.kube.objects import Object
from vknode.kubelet_api.usage import Report, running_containers
from vknode.provider_client import Unsupported
from vknode.values import timestamp

_WINDOW = 1


@dataclass(frozen=True)
class Measurement:
    """Two readings of one node. They are the same if the provider gives the rates itself."""

    first: Report
    last: Report

    def of_node(self, node: Object) -> Object:
        usage = self._figures(self.first.node_usage(), self.last.node_usage())
        return self._about(node) | {"kind": "NodeMetrics", "usage": usage}

    def of_pods(self) -> Iterator[Object]:
        before, after = self.first.stats.containers, self.last.stats.containers
        for _, grouped in groupby(self.last.containers, lambda run: run.key):
            runs = list(grouped)
            keys = [(run.key, run.container) for run in runs]
            containers = [
                {"name": key[1], "usage": self._figures(before[key], after[key])}
                for key in keys
                if key in before and key in after
            ]
            if containers:
                about = self._about(dict(runs[0].manifest or {}))
                yield about | {"kind": "PodMetrics", "containers": containers}

    def _about(self, obj: Object) -> Object:
        kept = obj["metadata"].keys() & {"name", "namespace", "labels"}
        now = timestamp(self.last.now)
        metadata = {key: obj["metadata"][key] for key in kept} | {"creationTimestamp": now}
        return {"metadata": metadata, "timestamp": now, "window": f"{_WINDOW}s"}

    def _figures(self, before: Usage, after: Usage) -> dict[str, str]:
        if (cores := after.cpu_cores) is None:
            seconds = (self.last.now - self.first.now).total_seconds()
            cores = max(0, after.cpu_seconds - before.cpu_seconds) / max(seconds, _WINDOW)
        return {"cpu": f"{round(cores * 1e9)}n", "memory": f"{int(after.memory_bytes) // 1024}Ki"}


async def measure(work: Work, nodes: Collection[str]) -> list[Measurement]:
    """Nothing is measured until somebody asks. A provider without `stats` gives none."""
    with suppress(Unsupported):
        first = last = [await _read(work, node) for node in nodes]
        usages = (u for r in first for u in (r.node_usage(), *r.stats.containers.values()))
        if any(usage.cpu_cores is None for usage in usages):
            await anyio.sleep(_WINDOW)
            last = [await _read(work, node) for node in nodes]
        return list(map(Measurement, first, last))
    return []


async def _read(work: Work, node: str) -> Report:
    containers = running_containers(work.pods.runs_on(node))
    return Report(node, containers, await work.provider.stats(node, containers), clock.now())
