"""Every metric. The names are public, and no label grows with the number of nodes or pods."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)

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
PODS = Gauge(
    "vknode_pods",
    "Pods on the agent's nodes.",
    ["phase"],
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
