from datetime import UTC, datetime

from prometheus_client import generate_latest

from tests.support.kubelet import samples
from vknode import Run, Stats, Usage
from vknode.kubelet_api.usage import Report, running_containers


def test_an_idle_container_is_no_zero_which_metrics_server_would_drop():
    running = {"name": "main", "state": {"running": {"startedAt": "2030-01-01T00:00:00Z"}}}
    metadata = {"namespace": "ns", "name": "p", "uid": "u"}
    run = Run(key="k", manifest={"metadata": metadata, "status": {"containerStatuses": [running]}})
    stats = Stats(containers={("k", "main"): Usage(cpu_seconds=0, memory_bytes=0)})
    report = Report("n", running_containers([run]), stats, datetime(2030, 1, 2, tzinfo=UTC))
    found = samples(generate_latest(report).decode())
    for level, of in (("node", None), ("container", "main")):
        assert 1e-9 <= found[f"{level}_cpu_usage_seconds_total", of].value < 1e-3
        assert found[f"{level}_memory_working_set_bytes", of].value == 1
