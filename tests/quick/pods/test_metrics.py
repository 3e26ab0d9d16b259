from functools import partial
from importlib.metadata import version
from types import SimpleNamespace

from tests.support.agents import metric
from tests.support.space import container
from tests.support.waiting import until
from vknode.pods.measures import by_waiting_reason
from vknode.telemetry.metrics import REGISTRY

DEPTH, ERRORS = "vknode_pod_queue_depth", "vknode_provider_call_errors_total"


def test_pods_queue_for_the_workers_and_the_depth_shows_it(space, start_agent, hold_up, logs):
    hold_up("pods/status")
    for number in range(8):
        space.run(f"p{number}", {"labels": {"kubernetes.io/hostname": space.name}})
    start_agent(pod_sync_workers=1, metrics_addr="127.0.0.1:0")
    port = until(lambda: logs.named("health.listening"), "the server")[0]["port"]
    until(lambda: metric(port, DEPTH) > 0, "pods to wait behind the held write")


def test_failed_calls_are_counted_by_method(space, start_agent, cloud, logs):
    before = REGISTRY.get_sample_value(ERRORS, {"method": "start"}) or 0
    cloud.faults["after start"] = [RuntimeError("502")]
    start_agent(cloud.provider, metrics_addr="127.0.0.1:0")
    space.run()
    space.wait_ready()
    assert metric(logs.named("health.listening")[0]["port"], ERRORS, method="start") == before + 1


def test_an_operator_sees_nodes_starts_waits_and_restarts(api, space, spawn_agent):
    port = spawn_agent(metrics_addr="127.0.0.1:0").wait_logged("health.listening")["port"]
    space.run("slow", {"annotations": {"mock.vknode/start-delay": "1500ms"}})
    space.run("crashed", {"annotations": {"mock.vknode/crashes": "1"}})
    space.run("unpulled", {"annotations": {"mock.vknode/pull-error": "not found"}})
    missing = container(envFrom=[{"configMapRef": {"name": "missing"}}])
    space.run("unconfigured", containers=[missing])
    space.wait_ready("slow")

    def shows(value, name, **labels):
        until(lambda: metric(port, f"vknode_{name}", **labels) == value, f"{name} to be {value}")

    shows(1, "build_info", version=version("vknode"))
    shows(1, "container_restarts_total")
    shows(1, "pods_waiting", reason="ImagePullBackOff")
    shows(1, "pods_waiting", reason="CreateContainerConfigError")
    shows(2, "pod_start_duration_seconds_count")
    assert metric(port, "vknode_pod_start_duration_seconds_sum") > 1.5
    shows(1, "nodes", ready="true")
    not_ready = {"metadata": {"annotations": {"mock.vknode/not-ready": "true"}}}
    api.patch(f"/api/v1/nodes/{space.name}", not_ready)
    shows(1, "nodes", ready="false")
    shows(0, "nodes", ready="true")
    space.delete("unconfigured")
    shows(None, "pods_waiting", reason="CreateContainerConfigError")


def test_failed_status_writes_are_counted_by_kind(api, space, spawn_agent, hold_up):
    agent = spawn_agent(status_interval="1s", metrics_addr="127.0.0.1:0")
    port = agent.wait_logged("health.listening")["port"]
    errors = partial(metric, port, "vknode_status_write_errors_total")
    api.wait_ready(space.name)
    hold_up("*/status").close()  # so that the webhook fails at once
    until(lambda: errors(kind="Node"), "a write of the Node to fail")
    assert not errors(kind="Pod")
    space.run(metadata={"labels": {"kubernetes.io/hostname": space.name}})
    until(lambda: errors(kind="Pod"), "a write of the pod to fail")


def test_a_provider_with_a_reason_for_each_pod_adds_few_series():
    def pod(reason):
        statuses = [{"name": "main", "state": {"waiting": {"reason": reason}}}]
        return SimpleNamespace(in_api=True, manifest={"status": {"containerStatuses": statuses}})

    counts = by_waiting_reason(map(pod, [*(f"Behind{n}" for n in range(100)), *["Priority"] * 5]))
    assert (len(counts), counts["Priority"], counts["Other"]) == (21, 5, 81)
