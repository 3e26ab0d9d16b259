from tests.support.agents import metric
from tests.support.waiting import until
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
    cloud.faults["started"] = [RuntimeError("502")]
    start_agent(cloud.provider, metrics_addr="127.0.0.1:0")
    space.run()
    space.wait_ready()
    assert metric(logs.named("health.listening")[0]["port"], ERRORS, method="start") == before + 1
