"""The results of health checks, as kube-prometheus scrapes them from every node."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.kubelet import Kubelet
from tests.support.waiting import until
from vknode import MockProvider

KUBE_PROMETHEUS_PATHS = ("/metrics", "/metrics/cadvisor", "/metrics/probes", "/metrics/slis")


@pytest.fixture
def back_end():
    class BackEnd(MockProvider):
        down = False

        async def ping(self):
            if BackEnd.down:
                raise ConnectionError("it is down")

    return BackEnd


@pytest.fixture
def port(start_agent, api, name, back_end):
    start_agent(back_end, ping_interval="50ms")
    node = api.wait_ready(name)
    return node["status"]["daemonEndpoints"]["kubeletEndpoint"]["Port"]


def test_every_path_that_kube_prometheus_scrapes_needs_only_the_right_to_metrics(
    port, control_plane, api, name
):
    def codes(user):
        client = Kubelet(port, user and control_plane.kubeconfig_for(user))
        return {client.get(path)[0] for path in KUBE_PROMETHEUS_PATHS}

    rule = {"apiGroups": [""], "resources": ["nodes/metrics"], "verbs": ["get"]}
    api.grant(f"prometheus-{name}", [rule])
    assert codes(f"prometheus-{name}") == {200}
    assert codes(f"stranger-{name}") == {403}
    assert codes(None) == {401}


def test_the_health_checks_follow_healthz_and_the_providers_ping(port, kubelet, back_end):
    client = kubelet(port)

    def value(metric, **labels):
        code, text = client.get("/metrics/slis")
        assert code == 200
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                if (sample.name, sample.labels) == (f"kubernetes_{metric}", labels):
                    return sample.value

    agent = {"name": "ping", "type": "healthz"}
    provider = {"name": "provider", "type": "readyz"}
    client.get("/healthz")
    client.get("/healthz")
    assert value("healthchecks_total", **agent, status="success") == 2
    assert value("healthcheck", **provider) == 1
    assert value("healthchecks_total", **provider, status="success") >= 1

    errors = value("healthchecks_total", **provider, status="error")
    back_end.down = True
    until(lambda: value("healthcheck", **provider) == 0, "the provider's check to fail")
    assert value("healthchecks_total", **provider, status="error") >= errors + 3
    assert value("healthcheck", **agent) == 1
