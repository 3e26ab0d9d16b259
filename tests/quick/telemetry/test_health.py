import socket

from tests.support.agents import http_get, metric
from tests.support.waiting import until


def test_liveness_outlasts_the_api_server_while_readiness_and_metrics_tell(
    start_agent, proxy, logs
):
    start_agent(kubeconfig=proxy.kubeconfig, metrics_addr="127.0.0.1:0", lease_duration="1s")
    port = until(lambda: logs.named("health.listening"), "the server")[0]["port"]
    until(lambda: http_get(port, "/readyz")[0] == 200, "readiness")
    assert metric(port, "vknode_pings_total", result="success") >= 1
    assert metric(port, "vknode_api_requests_total", verb="POST", code="201") >= 2
    assert metric(port, "vknode_lease_renew_duration_seconds_count") >= 1

    proxy.cut()
    until(lambda: metric(port, "vknode_lease_age_seconds") > 1, "the lease to age")
    status, text = http_get(port, "/readyz")
    assert (status, "cannot reach" in text) == (503, True)
    assert http_get(port, "/healthz")[0] == 200
    assert metric(port, "vknode_event_loop_lag_seconds_count") >= 1


def test_a_port_in_use_names_the_flag(start_agent):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        error = start_agent(metrics_addr=taken.getsockname()).failure()
    assert "--metrics-addr" in str(error)
