"""A provider's usage figures, in the two forms that a kubelet gives them. No I/O."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from vknode.contract.access import Stats, Usage
from vknode.contract.run import Run
from vknode.kube.objects import Object, container_statuses_of
from vknode.values import timestamp


def running_containers(runs: Iterable[Run]) -> list[Run]:
    return [replace(run, container=name) for run in runs for name in _start_times(run)]


@dataclass(frozen=True)
class Report:
    node: str
    containers: Sequence[Run]
    stats: Stats
    now: datetime

    def summary(self) -> Object:
        """For `/stats/summary`."""
        pods = [
            {
                "podRef": _reference(measured[0][0]),
                "containers": [
                    {"name": run.container, "startTime": _start_times(run)[run.container]}
                    | self._figures(usage)
                    for run, usage in measured
                ],
                **self._figures(_total(usage for _, usage in measured)),
            }
            for measured in self._by_pod()
        ]
        return {"node": {"nodeName": self.node, **self._figures(self.node_usage())}, "pods": pods}

    def collect(self) -> Iterator[Metric]:
        """For `/metrics/resource`."""
        names, now = ["namespace", "pod", "container"], self.now.timestamp()
        levels: dict[str, list[tuple[list[str], Usage]]] = {"node": [([], self.node_usage())]}
        levels |= {"pod": [], "container": []}
        starts = GaugeMetricFamily("container_start_time_seconds", "Since 1970.", labels=names)
        for measured in self._by_pod():
            pod = [_reference(measured[0][0])[key] for key in ("namespace", "name")]
            levels["pod"].append((pod, _total(usage for _, usage in measured)))
            for run, usage in measured:
                levels["container"].append(([*pod, run.container], usage))
                began = datetime.fromisoformat(_start_times(run)[run.container])
                starts.add_metric([*pod, run.container], began.timestamp(), now)
        for level, samples in levels.items():
            cpu = CounterMetricFamily(f"{level}_cpu_usage_seconds", "CPU time.", labels=names)
            memory = GaugeMetricFamily(f"{level}_memory_working_set_bytes", "Now.", labels=names)
            for labels, usage in samples:
                # To metrics-server a zero means unmeasured, and it drops that whole pod or node.
                cpu.add_metric(labels, max(usage.cpu_seconds, 1e-6), timestamp=now)
                memory.add_metric(labels, max(usage.memory_bytes, 1), now)
            yield from (cpu, memory)
        yield starts

    def _by_pod(self) -> Iterable[list[tuple[Run, Usage]]]:
        pods = defaultdict(list)
        for run in self.containers:
            if usage := self.stats.containers.get((run.key, run.container)):
                pods[run.key].append((run, usage))
        return pods.values()

    def node_usage(self) -> Usage:
        return self.stats.node or _total(self.stats.containers.values())

    def _figures(self, usage: Usage) -> Object:
        time = timestamp(self.now)
        rate = {} if usage.cpu_cores is None else {"usageNanoCores": round(usage.cpu_cores * 1e9)}
        return {
            "cpu": {"time": time, "usageCoreNanoSeconds": int(usage.cpu_seconds * 1e9), **rate},
            "memory": {"time": time, "workingSetBytes": int(usage.memory_bytes)},
        }


def _total(usages: Iterable[Usage]) -> Usage:
    every = list(usages)
    rates = [usage.cpu_cores for usage in every if usage.cpu_cores is not None]
    return Usage(
        cpu_cores=sum(rates) if len(rates) == len(every) else None,
        cpu_seconds=sum(usage.cpu_seconds for usage in every),
        memory_bytes=sum(usage.memory_bytes for usage in every),
    )


def _start_times(run: Run) -> dict[str, str]:
    states = {name: status["state"] for name, status in container_statuses_of(run.manifest).items()}
    return {
        name: state["running"]["startedAt"] for name, state in states.items() if "running" in state
    }


def _reference(run: Run) -> dict[str, str]:
    return {key: (run.manifest or {})["metadata"][key] for key in ("name", "namespace", "uid")}
