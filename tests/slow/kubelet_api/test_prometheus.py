"""A real Prometheus, which finds and scrapes the node as it would any kubelet."""

import json
import subprocess
from contextlib import suppress
from urllib.parse import quote

import pytest

from tests.support.agents import http_get
from tests.support.kubelet import Kubelet
from tests.support.tools import tool_dir
from tests.support.waiting import until

PATHS = ("/metrics", "/metrics/cadvisor", "/metrics/probes", "/metrics/resource", "/metrics/slis")


@pytest.fixture
def query(process, control_plane, api, port):
    namespace = process.space.name
    rules = [
        {"apiGroups": [""], "resources": ["nodes"], "verbs": ["list", "watch"]},
        {"apiGroups": [""], "resources": ["nodes/metrics"], "verbs": ["get"]},
    ]
    api.grant(f"system:serviceaccount:{namespace}:default", rules)
    token = control_plane.kubectl("-n", namespace, "create", "token", "default").strip()
    access = {"authorization": {"credentials": token}, "tls_config": {"insecure_skip_verify": True}}
    nodes = {
        "role": "node",
        "api_server": f"https://127.0.0.1:{api.port}",
        "selectors": [{"role": "node", "field": f"metadata.name={namespace}"}],
    }
    job = {"scheme": "https", "kubernetes_sd_configs": [nodes | access], **access}
    jobs = [{"job_name": path, "metrics_path": path, **job} for path in PATHS]
    config = process.directory / "prometheus.json"
    config.write_text(json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": jobs}))

    def query(expression):
        with suppress(ConnectionError, ValueError):  # it is still starting
            answer = json.loads(http_get(port, f"/api/v1/query?query={quote(expression)}")[1])
            return [float(sample["value"][1]) for sample in answer["data"]["result"]]

    process.start()
    flags = [f"--config.file={config}", f"--web.listen-address=127.0.0.1:{port}"]
    command = [tool_dir("prometheus") / "prometheus", *flags, "--log.level=warn"]
    with subprocess.Popen(command, cwd=process.directory) as server:
        yield query
        server.kill()


def test_every_target_is_up_and_has_the_containers_usage(process, query):
    probe = {"exec": {"command": ["true"]}, "periodSeconds": 1, "timeoutSeconds": 10}
    process.run(process.idler(readinessProbe=probe))
    until(lambda: query("up") == [1] * len(PATHS), "all targets to be up", 60)
    ours = '{job="/metrics/cadvisor", pod="p", container="main", image!=""}'
    for expression in (
        f"container_cpu_usage_seconds_total{ours}",
        f"container_memory_working_set_bytes{ours} > 100000",
        'prober_probe_total{pod="p", probe_type="Readiness", result="successful"} > 1',
        'kubernetes_healthcheck{name="provider"} == 1',
        'vknode_pods{phase="Running"} == 1',
    ):
        until(lambda expression=expression: query(expression), expression)
    assert [Kubelet(process.port).get(path)[0] for path in PATHS] == [401] * len(PATHS)
