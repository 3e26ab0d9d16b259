"""The mock under the real scheduler and controllers."""

import time
from ipaddress import ip_address, ip_network

from tests.support.api import audit, condition
from tests.support.space import container, status_of, terminated, waiting
from tests.support.waiting import until

NEVER = {"restartPolicy": "Never"}


def test_the_mock_keeps_to_its_own_range_on_a_node_that_the_cluster_gives_one(space, start_agent):
    start_agent()
    space.api.wait_ready(space.name)
    space.api.patch(f"/api/v1/nodes/{space.name}", {"spec": {"podCIDR": "10.244.1.0/24"}})
    for name in ("a", "b"):  # the watch has brought the Node by the time of the second
        space.run(name)
        assert ip_address(space.wait_ready(name)["status"]["podIP"]) in ip_network("198.18.0.0/15")


def test_a_deployment_rolls_out_updates_and_scales_to_zero(control_plane, space, start_agent):
    def rolled_out():
        control_plane.kubectl("-n", space.name, "rollout", "status", "deploy/web", "--timeout=30s")

    start_agent(provider_config={"podCIDR": "198.51.100.0/29"})
    space.workload("deployments", "web", replicas=3)
    rolled_out()
    addresses = {ip_address(pod["status"]["podIP"]) for pod in space.pods()}
    assert len(addresses & set(ip_network("198.51.100.0/29").hosts())) == 3

    control_plane.kubectl("-n", space.name, "set", "image", "deploy/web", "main=new")
    rolled_out()
    until(lambda: [status_of(pod).get("image") for pod in space.pods()] == ["new"] * 3, "new pods")
    control_plane.kubectl("-n", space.name, "scale", "deploy/web", "--replicas=0")
    until(lambda: not space.pods(), "no pods")
    requests = audit(control_plane, f"system:node:{space.name}")
    assert [request for request in requests if request["responseStatus"]["code"] == 403] == []


def test_a_statefulset_replaces_a_pod_and_a_drain_finishes(control_plane, space, start_agent):
    start_agent()
    space.workload("statefulsets", "db", replicas=2)
    old = space.wait_ready("db-1")["metadata"]["uid"]
    space.delete("db-1")
    space.wait(lambda pod: pod["metadata"]["uid"] != old, "a new pod", "db-1")
    space.wait_ready("db-1")
    control_plane.kubectl("drain", space.name, "--timeout=30s")
    assert [pod for pod in space.pods() if "nodeName" in pod["spec"]] == []


def test_a_job_completes_and_a_failing_job_reaches_its_back_off_limit(space, start_agent):
    start_agent()
    inits = [container("init"), container("side", restartPolicy="Always")]
    space.workload("jobs", "good", NEVER | {"initContainers": inits})
    failing = {"mock.vknode/exit-code": "3", "mock.vknode/run-for": "100ms"}
    space.workload("jobs", "bad", {"restartPolicy": "OnFailure"}, failing, backoffLimit=1)
    until(lambda: condition(space.get("jobs", "good"), "Complete"), "the good Job")
    failed = until(lambda: condition(space.get("jobs", "bad"), "Failed"), "the bad Job")
    assert failed["reason"] == "BackoffLimitExceeded"
    (pod,) = (pod for pod in space.pods() if pod["metadata"]["labels"]["app"] == "good")
    assert terminated(pod, "init")["finishedAt"] <= terminated(pod, "main")["startedAt"]


def test_a_crash_loop_shows_in_kubectl(control_plane, space, start_agent):
    start_agent()
    space.run(
        metadata={"annotations": {"mock.vknode/exit-code": "2", "mock.vknode/run-for": "0.1"}}
    )
    pod = space.wait_reason("CrashLoopBackOff")
    assert (pod["status"]["phase"], status_of(pod)["restartCount"]) == ("Running", 1)
    assert status_of(pod)["lastState"]["terminated"]["exitCode"] == 2
    assert "CrashLoopBackOff" in control_plane.kubectl("-n", space.name, "get", "pods")


def test_a_gpu_pod_lands_only_where_the_capacity_offers_one(api, space, start_agent):
    agent = start_agent()
    api.wait_ready(space.name)
    space.workload("statefulsets", "plain")
    space.wait_ready("plain-0")  # so the scheduler knows that the node is in service
    gpu = container(resources={"limits": {"nvidia.com/gpu": 1}})
    space.workload("statefulsets", "gpu", {"containers": [gpu]})
    space.wait(
        lambda pod: (
            "Insufficient nvidia.com/gpu" in condition(pod, "PodScheduled").get("message", "")
        ),
        "the scheduler's refusal",
        "gpu-0",
    )
    agent.stop()
    start_agent(capacity="nvidia.com/gpu=1")
    space.wait_ready("gpu-0")


def test_a_plain_pod_takes_one_write_and_none_at_rest_or_across_a_kill(
    control_plane, api, space, spawn_agent
):
    def pod_requests():
        requests = audit(control_plane, f"system:node:{space.name}")
        return [
            request["verb"]
            for request in requests
            if f"/{space.name}/" in request["requestURI"]
            and "/events" not in request["requestURI"]
            and "/nodes/" not in request["requestURI"]
        ]

    settings = {"full_resync_period": "200ms", "lease_duration": "1s"}
    agent = spawn_agent(**settings)
    api.wait_ready(space.name)
    space.run("plain")
    space.wait_ready("plain")
    api.renewals(space.name, 3)
    assert pod_requests() == ["patch"]

    space.run("rich", initContainers=[container("i"), container("s", restartPolicy="Always")])
    space.run("done", {"annotations": {"mock.vknode/run-for": "0s"}}, **NEVER)
    space.wait_ready("rich")
    space.wait_phase("Succeeded", "done")
    before = space.pods()
    agent.kill()
    spawn_agent(**settings)
    space.run("later")
    later = space.wait_ready("later")
    api.renewals(space.name, 4)
    assert [pod for pod in space.pods() if pod["metadata"]["name"] != "later"] == before
    assert later["status"]["podIP"] not in {pod["status"]["podIP"] for pod in before}


def test_the_mock_carries_on_after_a_restart_and_hands_out_no_address_twice(space, start_agent):
    config = {"podCIDR": "198.51.100.0/30"}
    agent = start_agent(provider_config=config)
    space.run("stays")
    space.run("ends", {"annotations": {"mock.vknode/run-for": "4s"}}, **NEVER)
    space.wait_ready("stays")
    address = space.wait_ready("ends")["status"]["podIP"]
    agent.stop()
    space.run("a-third")
    start_agent(provider_config=config)
    assert space.wait_ready("a-third")["status"]["podIP"] == address
    ended = space.pod("ends")
    assert (terminated(ended).get("exitCode"), status_of(ended)["restartCount"]) == (0, 0)


def test_a_start_delay_shows_and_a_bad_annotation_is_named(space, start_agent):
    start_agent()
    space.run("slow", {"annotations": {"mock.vknode/start-delay": "2s"}})
    space.run("typo", {"annotations": {"mock.vknode/run-for": "soon"}})
    space.wait_reason("ContainerCreating", "slow")
    assert "run-for: 'soon'" in waiting(space.wait_reason("InvalidAnnotation", "typo"))["message"]
    space.wait_ready("slow")


def test_the_mock_passes_probes_and_hooks_without_running_them(space, start_agent):
    failing = {"exec": {"command": ["false"]}}
    hooks = dict.fromkeys(("postStart", "preStop"), failing)
    start_agent()
    space.run(containers=[container(startupProbe=failing, readinessProbe=failing, lifecycle=hooks)])
    space.wait_ready()
    space.delete()
    space.wait_gone()


def test_a_daemonset_that_tolerates_everything_waits_with_one_event(space, start_agent):
    start_agent(full_resync_period="100ms")
    space.workload("daemonsets", "blanket", {"tolerations": [{"operator": "Exists"}]})
    space.workload("daemonsets", "meant")
    until(
        lambda: space.get("daemonsets", "meant")["status"]["numberReady"], "the one that is meant"
    )
    until(lambda: space.events("NotTolerated"), "the Event")
    time.sleep(0.5)
    (pod,) = (pod for pod in space.pods() if pod["metadata"]["labels"]["app"] == "blanket")
    assert (pod["status"]["phase"], pod["status"].get("podIP")) == ("Pending", None)
    assert [event["count"] for event in space.events("NotTolerated")] == [1]


def test_ready_is_restored_and_follows_its_gate_and_others_edits_survive(api, space, start_agent):
    start_agent()
    path = space.path("pods", "p")
    space.run(readinessGates=[{"conditionType": "example.com/gate"}])
    for number in range(10):
        api.patch(path, {"metadata": {"labels": {f"l{number}": "x"}}})
        api.set_condition(path, "example.com/gate", "False")
    space.wait(lambda pod: condition(pod).get("reason") == "ReadinessGatesNotReady", "the gate")
    api.set_condition(path, "example.com/gate", "True")
    space.wait_ready()
    api.set_condition(path, "Ready", "False")
    pod = space.wait_ready()
    assert "reason" not in condition(pod)
    assert (len(pod["metadata"]["labels"]), condition(pod, "example.com/gate")["status"]) == (
        10,
        "True",
    )


def test_a_terminal_phase_that_is_reverted_from_outside_comes_back(api, space, start_agent):
    start_agent()
    space.run(metadata={"annotations": {"mock.vknode/run-for": "0"}}, **NEVER)
    space.wait_phase("Succeeded")
    api.patch(space.path("pods", "p/status"), {"status": {"phase": "Running"}})
    assert status_of(space.wait_phase("Succeeded"))["restartCount"] == 0


def test_the_active_deadline_fails_the_pod(space, start_agent):
    start_agent()
    space.run(activeDeadlineSeconds=2)
    pod = space.wait_phase("Failed")
    assert pod["status"]["reason"] == "DeadlineExceeded"
    assert pod["status"].get("observedGeneration") == pod["metadata"].get("generation")


def test_deleting_the_node_restarts_no_workload(api, space, start_agent):
    start_agent(lease_duration="1s")
    space.run()
    before = status_of(space.wait_ready())
    api.delete(f"/api/v1/nodes/{space.name}")
    api.wait_ready(space.name)
    api.renewals(space.name, 2)
    assert status_of(space.wait_ready()) == before
