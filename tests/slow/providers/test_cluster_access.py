"""Port-forward, usage and the conformance suite.

A custom resource stands in for metrics-server, so that the remote's API server serves its API.
"""

import json
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import pytest

from tests.support.agents import http_get
from tests.support.kubelet import samples
from tests.support.remote import IDLE, rule, sh
from tests.support.waiting import until
from vknode import Run
from vknode.dev.control_plane.ports import reserve_port
from vknode.providers.cluster import ClusterProvider, forwarding
from vknode.providers.cluster.usage import UsageTotals
from vknode.testing import Conformance

pytestmark = pytest.mark.xdist_group("remote")

METRICS = "/apis/metrics.k8s.io/v1beta1"
SERVE = f"{sys.executable} -m http.server --bind 127.0.0.1 {{port}}"


@pytest.fixture(scope="module")
def report_usage(remote):
    """Sets the usage of a remote pod's container `main`."""
    schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    version = {"name": "v1beta1", "served": True, "storage": True}
    definition = {
        "metadata": {
            "name": "pods.metrics.k8s.io",
            "annotations": {"api-approved.kubernetes.io": "unapproved, a test"},
        },
        "spec": {
            "group": "metrics.k8s.io",
            "scope": "Namespaced",
            "names": {"plural": "pods", "kind": "PodMetrics"},
            "versions": [version | {"schema": {"openAPIV3Schema": schema}}],
        },
    }
    remote.api.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
    until(lambda: remote.api.get(f"{METRICS}/pods"), "the metrics API")

    def report_usage(pod):
        metadata = {key: pod["metadata"][key] for key in ("name", "namespace", "labels")}
        containers = [{"name": "main", "usage": {"cpu": "250000000n", "memory": "2048Ki"}}]
        kind = {"apiVersion": "metrics.k8s.io/v1beta1", "kind": "PodMetrics"}
        path = f"{METRICS}/namespaces/{metadata['namespace']}/pods"
        remote.api.create(path, kind | {"metadata": metadata, "containers": containers})

    return report_usage


class TestConformance(Conformance):
    provider, server_command = ClusterProvider, SERVE

    @pytest.fixture(autouse=True)
    def _remote(self, remote, name):
        self.config = {"kubeconfig": remote.kubeconfig, "namespacePrefix": f"{name}-"}

    def test_stats(self, tmp_path, remote, name, report_usage):
        def measure():
            pods = f"/api/v1/namespaces/{name}-default/pods"
            report_usage(until(lambda: remote.api.get(pods)["items"], "the pod")[0])

        with ThreadPoolExecutor(1) as threads:
            measured = threads.submit(measure)
            super().test_stats(tmp_path)
            measured.result()


@contextmanager
def port_forward(control_plane, space, port):
    """The kubectl process, and its local port."""
    command = [control_plane.bin_dir / "kubectl", f"--kubeconfig={control_plane.kubeconfig}"]
    command += ["--namespace", space.name, "port-forward", "--address=127.0.0.1", "p", f":{port}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as kubectl:
        try:
            yield kubectl, int(re.search(rb":(\d+) ->", kubectl.stdout.readline())[1])
        finally:
            kubectl.kill()


def answer(port, request):
    """All that comes back after a half-close."""
    with socket.create_connection(("127.0.0.1", port), timeout=30) as connection:
        connection.sendall(request)
        connection.shutdown(socket.SHUT_WR)
        with connection.makefile("rb") as stream:
            return stream.read()


def test_port_forward_names_its_permission_and_then_carries_data(
    space, burst, control_plane, monkeypatch
):
    port = reserve_port()
    probe = {"tcpSocket": {"port": port}, "periodSeconds": 1}
    script = f"seq 50000 > file; {SERVE.format(port=port)} & {IDLE}"
    space.run(containers=sh(script, readinessProbe=probe))
    space.wait_ready()
    with (
        port_forward(control_plane, space, port) as (kubectl, local),
        socket.create_connection(("127.0.0.1", local)),
    ):
        assert b"pods/portforward there" in kubectl.communicate(timeout=30)[1]

    burst.grant(rule("get create", "pods/portforward"))
    text = "".join(f"{n}\n" for n in range(1, 50001))
    with port_forward(control_plane, space, port) as (_, local):
        with ThreadPoolExecutor(4) as threads:
            assert set(threads.map(http_get, [local] * 4, ["/file"] * 4)) == {(200, text)}
        assert answer(local, b"GET /file HTTP/1.0\r\n\r\n").endswith(text.encode())
        monkeypatch.setattr(forwarding, "_LINGER", 0.1)
        assert answer(local, b"") == b""  # though the server would wait for ever


def test_usage_names_its_permission_and_then_gives_the_remotes_figures(
    space, burst, report_usage, api, name, kubelet
):
    space.run(containers=sh(IDLE))
    space.wait_ready()
    report_usage(burst.pod())
    node = kubelet(api.node(name)["status"]["daemonEndpoints"]["kubeletEndpoint"]["Port"])
    code, text = node.get("/metrics/resource")
    assert (code, 'cannot list resource "pods" in API group "metrics.k8s.io"' in text) == (
        500,
        True,
    )

    burst.grant(rule("list", "pods", "metrics.k8s.io"))
    found = samples(node.get("/metrics/resource")[1])
    memory = found["container_memory_working_set_bytes", "main"]
    assert (memory.labels["namespace"], memory.labels["pod"], memory.value) == (name, "p", 2**21)
    (pod,) = json.loads(node.get("/stats/summary")[1])["pods"]
    cpu = pod["containers"][0]["cpu"]["usageCoreNanoSeconds"] / 1e9
    assert cpu > found["container_cpu_usage_seconds_total", "main"].value


def test_cpu_totals_grow_at_the_remotes_rate_and_begin_again_with_the_container():
    epoch, meter = datetime(2030, 1, 1, tzinfo=UTC), UsageTotals()

    def totals(second, cpu, began=0):
        running = {"running": {"startedAt": (epoch + timedelta(seconds=began)).isoformat()}}
        manifest = {"status": {"containerStatuses": [{"name": "c", "state": running}]}}
        containers = [{"name": "c", "usage": {"cpu": cpu, "memory": "1"}}] if cpu else []
        metrics = [{"metadata": {"name": "k"}, "containers": containers}]
        runs = [Run(key="k", container="c", manifest=manifest)]
        stats = meter.stats(runs, metrics, epoch + timedelta(seconds=second))
        return [usage.cpu_seconds for usage in (*stats.containers.values(), stats.node)]

    assert totals(10, "500m") == [5, 0]
    assert totals(20, "2") == [25, 20]
    assert totals(25, None) == [20]
    assert totals(30, "1") == [35, 30]
    assert totals(40, "1", began=38) == [2, 30]
