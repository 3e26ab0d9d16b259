"""A provider's usage figures, in the two forms that a kubelet gives them. This does no I/O.

`/stats/summary` is JSON, and `/metrics/resource` is the Prometheus text that metrics-server reads
for `kubectl top`. Each has figures for the node, for its pods and for their containers. A provider
measures containers, and perhaps the node; the rest are sums. `scrapes.py` has a third form.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import TypeAlias

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from vknode.contract.access import Stats, Usage
from vknode.contract.run import Run
from vknode.kube.objects import Object, container_statuses_of
from vknode.podspec.values import timestamp

_MeasuredContainers: TypeAlias = list[tuple[Run, Usage]]
_LabelledUsages: TypeAlias = list[tuple[list[str], Usage]]

# A pod's samples have only the first two of these labels, and the node's have none.
_LABEL_NAMES = ("namespace", "pod", "container")
_NANO = 1e9
# To metrics-server a zero means unmeasured, and it drops that whole pod or node.
_LEAST_CPU_SECONDS = 1e-6
_LEAST_MEMORY_BYTES = 1


def running_containers(runs: Iterable[Run]) -> list[Run]:
    """Return a copy of a pod's run for each of its running containers, with `container` set."""
    return [replace(run, container=name) for run in runs for name in _start_times(run)]


def pod_reference(run: Run) -> dict[str, str]:
    """Return the `name`, `namespace` and `uid` of the pod that a run belongs to."""
    assert run.manifest
    metadata = run.manifest["metadata"]
    return {key: metadata[key] for key in ("name", "namespace", "uid")}


@dataclass(frozen=True)
class Report:
    """A report is one reading of a node's usage. It is also a Prometheus collector."""

    node: str
    containers: Sequence[Run]
    """These come from `running_containers`. One that `stats` has no figures for is left out."""
    stats: Stats
    now: datetime

    def node_usage(self) -> Usage:
        """Return the provider's figures for the node, or else the sum of the containers."""
        return self.stats.node or _total(self.stats.containers.values())

    def summary(self) -> Object:
        """Return the body of `/stats/summary`."""
        pods = [self._pod_summary(measured) for measured in self._measured_by_pod()]
        node = {"nodeName": self.node, **self._figures(self.node_usage())}
        return {"node": node, "pods": pods}

    def collect(self) -> Iterator[Metric]:
        """Yield the metrics of `/metrics/resource`."""
        now = self.now.timestamp()
        pods: _LabelledUsages = []
        containers: _LabelledUsages = []
        starts = GaugeMetricFamily(
            "container_start_time_seconds", "Since 1970.", labels=_LABEL_NAMES
        )
        for measured in self._measured_by_pod():
            reference = _reference_of(measured)
            pod_labels = [reference["namespace"], reference["name"]]
            pods.append((pod_labels, _total_of(measured)))
            for run, usage in measured:
                labels = [*pod_labels, run.container]
                containers.append((labels, usage))
                started = datetime.fromisoformat(_start_time(run))
                starts.add_metric(labels, started.timestamp(), timestamp=now)
        yield from _usage_metrics("node", [([], self.node_usage())], now)
        yield from _usage_metrics("pod", pods, now)
        yield from _usage_metrics("container", containers, now)
        yield starts

    def _measured_by_pod(self) -> Iterable[_MeasuredContainers]:
        """Group the containers that have figures by their pod. No group is empty."""
        by_key = defaultdict(list)
        for run in self.containers:
            usage = self.stats.containers.get((run.key, run.container))
            if usage:
                by_key[run.key].append((run, usage))
        return by_key.values()

    def _pod_summary(self, measured: _MeasuredContainers) -> Object:
        containers = [
            {"name": run.container, "startTime": _start_time(run), **self._figures(usage)}
            for run, usage in measured
        ]
        figures = self._figures(_total_of(measured))
        return {"podRef": _reference_of(measured), "containers": containers, **figures}

    def _figures(self, usage: Usage) -> Object:
        """Return the `cpu` and `memory` fields, which each level of a summary has alike."""
        time = timestamp(self.now)
        cpu = {"time": time, "usageCoreNanoSeconds": int(usage.cpu_seconds * _NANO)}
        if usage.cpu_cores is not None:
            cpu["usageNanoCores"] = round(usage.cpu_cores * _NANO)
        memory = {"time": time, "workingSetBytes": int(usage.memory_bytes)}
        return {"cpu": cpu, "memory": memory}


def _usage_metrics(level: str, usages: _LabelledUsages, now: float) -> Iterator[Metric]:
    """Yield the CPU and memory metrics of one level: `node`, `pod` or `container`."""
    cpu = CounterMetricFamily(f"{level}_cpu_usage_seconds", "CPU time.", labels=_LABEL_NAMES)
    memory = GaugeMetricFamily(f"{level}_memory_working_set_bytes", "Now.", labels=_LABEL_NAMES)
    for labels, usage in usages:
        cpu.add_metric(labels, max(usage.cpu_seconds, _LEAST_CPU_SECONDS), timestamp=now)
        memory.add_metric(labels, max(usage.memory_bytes, _LEAST_MEMORY_BYTES), timestamp=now)
    yield cpu
    yield memory


def _reference_of(measured: _MeasuredContainers) -> dict[str, str]:
    first_run, _ = measured[0]
    return pod_reference(first_run)


def _total_of(measured: _MeasuredContainers) -> Usage:
    return _total(usage for _, usage in measured)


def _total(usages: Iterable[Usage]) -> Usage:
    """Add up usages. The sum has a rate of CPU use only if each of its parts has one."""
    parts = list(usages)
    rates = [usage.cpu_cores for usage in parts if usage.cpu_cores is not None]
    total_rate = sum(rates) if len(rates) == len(parts) else None
    return Usage(
        cpu_cores=total_rate,
        cpu_seconds=sum(usage.cpu_seconds for usage in parts),
        memory_bytes=sum(usage.memory_bytes for usage in parts),
    )


def _start_time(run: Run) -> str:
    return _start_times(run)[run.container]


def _start_times(run: Run) -> dict[str, str]:
    """Return when each running container of a pod was started, by the container's name."""
    start_times = {}
    for name, status in container_statuses_of(run.manifest).items():
        state = status["state"]
        if "running" in state:
            start_times[name] = state["running"]["startedAt"]
    return start_times
