"""The usage of the agent's nodes and pods, as objects of the metrics API.

That API gives CPU as a rate, while a provider may only count the seconds used so far. A node is
then read twice, a moment apart. Nothing is measured until `metrics_api.py` gets a request.
"""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby

import anyio

from vknode.agent import Work
from vknode.backend.client import Unsupported
from vknode.contract.access import Usage
from vknode.contract.run import Run
from vknode.kube.objects import Object
from vknode.kubelet_api.usage import Report, running_containers
from vknode.podspec.values import timestamp
from vknode.system import clock

_WINDOW = 1  # the seconds between two readings
_NANOCORES_PER_CORE = 1e9


@dataclass(frozen=True)
class Measurement:
    """This holds two readings of one node. They are the same if the provider gives rates itself."""

    first: Report
    last: Report

    def of_node(self, node: Object) -> Object:
        """Return the NodeMetrics of the Node that was measured."""
        usage = self._quantities(self.first.node_usage(), self.last.node_usage())
        return self._common_fields(node) | {"kind": "NodeMetrics", "usage": usage}

    def of_pods(self) -> Iterator[Object]:
        """Yield the PodMetrics of each pod that has a container in both readings."""
        for _, grouped in groupby(self.last.containers, lambda run: run.key):
            runs = list(grouped)
            containers = list(self._of_containers(runs))
            if containers:
                manifest = dict(runs[0].manifest or {})
                fields = self._common_fields(manifest)
                yield fields | {"kind": "PodMetrics", "containers": containers}

    def _of_containers(self, runs: Iterable[Run]) -> Iterator[Object]:
        before = self.first.stats.containers
        after = self.last.stats.containers
        for run in runs:
            key = (run.key, run.container)
            if key in before and key in after:
                yield {"name": run.container, "usage": self._quantities(before[key], after[key])}

    def _common_fields(self, obj: Object) -> Object:
        """Return the fields that say which Node or pod was measured, and when."""
        now = timestamp(self.last.now)
        copied_keys = obj["metadata"].keys() & {"name", "namespace", "labels"}
        metadata = {key: obj["metadata"][key] for key in copied_keys}
        metadata["creationTimestamp"] = now
        return {"metadata": metadata, "timestamp": now, "window": f"{_WINDOW}s"}

    def _quantities(self, before: Usage, after: Usage) -> dict[str, str]:
        cores = after.cpu_cores
        if cores is None:
            elapsed = (self.last.now - self.first.now).total_seconds()
            used = max(0, after.cpu_seconds - before.cpu_seconds)  # a counter may start anew
            cores = used / max(elapsed, _WINDOW)
        nanocores = round(cores * _NANOCORES_PER_CORE)
        kibibytes = int(after.memory_bytes) // 1024
        return {"cpu": f"{nanocores}n", "memory": f"{kibibytes}Ki"}


async def measure(work: Work, nodes: Collection[str]) -> list[Measurement]:
    """Return a measurement of each node, or none at all if the provider has no `stats`."""
    with suppress(Unsupported):
        first = [await _read(work, node) for node in nodes]
        last = first
        if not all(map(_has_rates, first)):
            await anyio.sleep(_WINDOW)
            last = [await _read(work, node) for node in nodes]
        return list(map(Measurement, first, last))
    return []


def _has_rates(report: Report) -> bool:
    usages = [report.node_usage(), *report.stats.containers.values()]
    return all(usage.cpu_cores is not None for usage in usages)


async def _read(work: Work, node: str) -> Report:
    containers = running_containers(work.pods.runs_on(node))
    stats = await work.pods.runner.stats(node, containers)
    return Report(node, containers, stats, clock.now())
