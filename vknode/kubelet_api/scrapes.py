"""What Prometheus scrapes from a kubelet besides its own metrics, under a kubelet's names."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from vknode.contract.run import Run
from vknode.kube.objects import container_statuses_of
from vknode.kubelet_api.usage import Report


@dataclass(frozen=True)
class Cadvisor:
    """For `/metrics/cadvisor`. Common queries pick containers by `image`, and the node by `id`."""

    report: Report

    def collect(self) -> Iterator[Metric]:
        names = ["namespace", "pod", "container", "image", "id"]
        cpu = CounterMetricFamily(
            "container_cpu_usage_seconds", "CPU time.", labels=[*names, "cpu"]
        )
        memory = GaugeMetricFamily("container_memory_working_set_bytes", "Now.", labels=names)
        starts = GaugeMetricFamily("container_start_time_seconds", "Since 1970.", labels=names)
        samples = [(["", "", "", "", "/"], self.report.node_usage())]
        for run in self.report.containers:
            if usage := self.report.stats.containers.get((run.key, run.container)):
                namespace, pod, uid = _identity(run)
                status = container_statuses_of(run.manifest)[run.container]
                path = f"/kubepods/pod{uid}/{run.container}-{status['restartCount']}"
                labels = [namespace, pod, run.container, status["image"], path]
                began = datetime.fromisoformat(status["state"]["running"]["startedAt"])
                starts.add_metric(labels, began.timestamp())
                samples.append((labels, usage))
        for labels, usage in samples:
            cpu.add_metric([*labels, "total"], usage.cpu_seconds)
            memory.add_metric(labels, usage.memory_bytes)
        yield from (cpu, memory, starts)


@dataclass(frozen=True)
class Probes:
    """For `/metrics/probes`. Each pod's counts are by container, kind of probe and result."""

    pods: Sequence[tuple[Run, Mapping[tuple[str, str, bool | None], int]]]

    def collect(self) -> Iterator[Metric]:
        names = ["namespace", "pod", "pod_uid", "container", "probe_type", "result"]
        results = {True: "successful", False: "failed", None: "unknown"}
        total = CounterMetricFamily("prober_probe", "Probes, by their result.", labels=names)
        for run, counts in self.pods:
            for (container, kind, passed), count in counts.items():
                probe = kind.removesuffix("Probe").title()
                total.add_metric([*_identity(run), container, probe, results[passed]], count)
        yield total


def _identity(run: Run) -> list[str]:
    return [(run.manifest or {})["metadata"][key] for key in ("namespace", "name", "uid")]
