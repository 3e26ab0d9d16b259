"""Every metric of the agent itself. `health.py` serves them.

The names are public, and no label grows with the number of nodes or pods. The figures that a
kubelet gives about its containers are not here, but in `kubelet_api/`.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, ProcessCollector


class Tally(Gauge):
    """A tally is a gauge with one label, whose values are counted anew at each scrape."""

    _count: Callable[[], Mapping[str, int]] = dict  # `dict()` counts nothing

    @contextmanager
    def counted_by(self, count: Callable[[], Mapping[str, int]]) -> Iterator[None]:
        """Within the block, have each scrape call `count` for the number under each label value."""
        self._count = count
        try:
            yield
        finally:
            self._count = dict

    def collect(self) -> Iterable[Metric]:
        self.clear()
        for label_value, number in self._count().items():
            self.labels(label_value).set(number)
        return super().collect()


REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)

BUILD_INFO = Gauge(
    "vknode_build_info",
    "Always 1.",
    ["version"],
    registry=REGISTRY,
)
AGENT_INFO = Gauge(
    "vknode_agent_info",
    "Always 1, while leading and while standing by.",
    ["node_name", "provider", "leader_elect"],
    registry=REGISTRY,
)
API_REQUESTS = Counter(
    "vknode_api_requests_total",
    "Requests to the API server. The code is `error` when there was no answer.",
    ["verb", "code"],
    registry=REGISTRY,
)
LEASE_AGE = Gauge(
    "vknode_lease_age_seconds",
    "Time since the last renewal of a node's lease: the longest, in a fleet.",
    registry=REGISTRY,
)
LEASE_LATENCY = Histogram(
    "vknode_lease_renew_duration_seconds",
    "Time that a successful renewal took.",
    registry=REGISTRY,
)
PINGS = Counter(
    "vknode_pings_total",
    "Pings of the provider, by `success` or `failure`.",
    ["result"],
    registry=REGISTRY,
)
LOOP_LAG = Histogram(
    "vknode_event_loop_lag_seconds",
    "How late a timer fired on the event loop.",
    registry=REGISTRY,
)
QUEUE_DEPTH = Gauge(
    "vknode_pod_queue_depth",
    "Pods that wait for a worker.",
    registry=REGISTRY,
)
QUEUE_WAIT = Histogram(
    "vknode_pod_queue_wait_seconds",
    "How long a pod waited for a worker.",
    registry=REGISTRY,
)
PROVIDER_CALLS = Histogram(
    "vknode_provider_call_duration_seconds",
    "Time that a call of the provider took.",
    ["method"],
    buckets=(0.01, 0.05, 0.25, 1, 5, 30, 120),
    registry=REGISTRY,
)
PROVIDER_ERRORS = Counter(
    "vknode_provider_call_errors_total",
    "Calls of the provider that raised or timed out.",
    ["method"],
    registry=REGISTRY,
)
NODES_BY_READINESS = Tally(
    "vknode_nodes",
    "The agent's nodes, by whether their Ready condition is True.",
    ["ready"],
    registry=REGISTRY,
)
PODS = Tally(
    "vknode_pods",
    "Pods on the agent's nodes.",
    ["phase"],
    registry=REGISTRY,
)
PODS_WAITING = Tally(
    "vknode_pods_waiting",
    "Pods with a container that waits. Past the 20 commonest reasons, the reason is `Other`.",
    ["reason"],
    registry=REGISTRY,
)
POD_START = Histogram(
    "vknode_pod_start_duration_seconds",
    "Time from the agent's first sight of a bound pod until its phase is Running or Succeeded.",
    buckets=(0.05, 0.25, 1, 2.5, 5, 10, 30, 60, 300, 1800, 7200),
    registry=REGISTRY,
)
CONTAINER_RESTARTS = Counter(
    "vknode_container_restarts_total",
    "Restarts of containers.",
    registry=REGISTRY,
)
STATUS_WRITE_ERRORS = Counter(
    "vknode_status_write_errors_total",
    "Failed writes of the status of a `Node` or a `Pod`, except conflicts and deleted objects.",
    ["kind"],
    registry=REGISTRY,
)
ORPHANS_REMOVED = Counter(
    "vknode_orphans_removed_total",
    "Runs that belonged to no pod, and were killed and removed.",
    registry=REGISTRY,
)
LEADER = Gauge(
    "vknode_leader",
    "1 while this agent manages its nodes, and 0 while it stands by.",
    registry=REGISTRY,
)
TASKS = Gauge(
    "vknode_tasks",
    "Tasks on the event loop. It should not grow while nodes and pods do not.",
    registry=REGISTRY,
)
