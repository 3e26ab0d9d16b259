"""What Prometheus scrapes from a kubelet besides its own metrics, under a kubelet's names.

Each class here is a Prometheus collector for one path. `routes.py` makes one for each scrape, from
what is known at that moment. `/metrics/resource` is in `usage.py`, and the agent's own metrics are
in `telemetry/metrics.py`.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from vknode.contract.run import Run
from vknode.kube.objects import Object, container_statuses_of
from vknode.kubelet_api.usage import Report, pod_reference
from vknode.telemetry.metrics import PINGS

_CADVISOR_LABEL_NAMES = ("namespace", "pod", "container", "image", "id")
_CADVISOR_NODE_LABELS = ("", "", "", "", "/")  # the node is the root cgroup
_PROBE_LABEL_NAMES = ("namespace", "pod", "pod_uid", "container", "probe_type", "result")
_PROBE_RESULTS = {True: "successful", False: "failed", None: "unknown"}
_AGENT_CHECK = ("ping", "healthz")  # a check's name and type
_PROVIDER_CHECK = ("provider", "readyz")
_STATUS_OF_PING_RESULT = {"success": "success", "failure": "error"}


@dataclass(frozen=True)
class Cadvisor:
    """This collector serves `/metrics/cadvisor`, with the usage of the node and its containers.

    Common queries pick the containers by their label `image`, and the node by its `id`.
    """

    report: Report

    def collect(self) -> Iterator[Metric]:
        names = _CADVISOR_LABEL_NAMES
        cpu = CounterMetricFamily(
            "container_cpu_usage_seconds", "CPU time.", labels=[*names, "cpu"]
        )
        memory = GaugeMetricFamily("container_memory_working_set_bytes", "Now.", labels=names)
        starts = GaugeMetricFamily("container_start_time_seconds", "Since 1970.", labels=names)
        samples = [(list(_CADVISOR_NODE_LABELS), self.report.node_usage())]
        for run in self.report.containers:
            usage = self.report.stats.containers.get((run.key, run.container))
            if not usage:
                continue
            status = container_statuses_of(run.manifest)[run.container]
            labels = _cadvisor_labels(run, status)
            started = datetime.fromisoformat(status["state"]["running"]["startedAt"])
            starts.add_metric(labels, started.timestamp())
            samples.append((labels, usage))
        for labels, usage in samples:
            cpu.add_metric([*labels, "total"], usage.cpu_seconds)
            memory.add_metric(labels, usage.memory_bytes)
        yield cpu
        yield memory
        yield starts


def _cadvisor_labels(run: Run, status: Object) -> list[str]:
    """Return a container's labels. Its `id` looks like a cgroup, and changes with each restart."""
    reference = pod_reference(run)
    cgroup = f"/kubepods/pod{reference['uid']}/{run.container}-{status['restartCount']}"
    return [reference["namespace"], reference["name"], run.container, status["image"], cgroup]


@dataclass(frozen=True)
class Probes:
    """This collector serves `/metrics/probes`, with how often each probe has had each result."""

    pods: Sequence[tuple[Run, Mapping[tuple[str, str, bool | None], int]]]
    """Each pod's counts are by container, by kind of probe, and by whether the probe passed."""

    def collect(self) -> Iterator[Metric]:
        total = CounterMetricFamily(
            "prober_probe", "Probes, by their result.", labels=_PROBE_LABEL_NAMES
        )
        for run, counts in self.pods:
            reference = pod_reference(run)
            pod_labels = [reference["namespace"], reference["name"], reference["uid"]]
            for (container, kind, passed), count in counts.items():
                probe_type = kind.removesuffix("Probe").title()  # `livenessProbe` is `Liveness`
                labels = [*pod_labels, container, probe_type, _PROBE_RESULTS[passed]]
                total.add_metric(labels, count)
        yield total


@dataclass(frozen=True)
class HealthChecks:
    """This collector serves `/metrics/slis`, with each health check's state and past results.

    A kubelet reports each check of its `/healthz`. Ours has one, `ping`, which passes whenever the
    event loop answers. The provider's ping decides whether the Node is ready, so it is given too.
    """

    healthz_answers: int
    provider_is_healthy: bool

    def collect(self) -> Iterator[Metric]:
        states = GaugeMetricFamily(
            "kubernetes_healthcheck", "1 while the check passes.", labels=["name", "type"]
        )
        states.add_metric(_AGENT_CHECK, 1)
        states.add_metric(_PROVIDER_CHECK, self.provider_is_healthy)
        yield states

        totals = CounterMetricFamily(
            "kubernetes_healthchecks", "Checks, by their result.", labels=["name", "type", "status"]
        )
        totals.add_metric([*_AGENT_CHECK, "success"], self.healthz_answers)
        pings = _pings_by_result()
        for result, status in _STATUS_OF_PING_RESULT.items():
            totals.add_metric([*_PROVIDER_CHECK, status], pings.get(result, 0))
        yield totals


def _pings_by_result() -> dict[str, float]:
    """Return how many pings of the provider have had each result so far."""
    (family,) = PINGS.collect()
    totals = (sample for sample in family.samples if sample.name.endswith("_total"))
    return {sample.labels["result"]: sample.value for sample in totals}
