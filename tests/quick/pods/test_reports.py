"""What a whole-pod provider reports, right or wrong, and what the pod then shows."""

import json
import time

import pytest

from tests.support.api import audit, condition
from tests.support.space import container, status_of, terminated, waiting
from tests.support.waiting import until
from vknode import Ended, RetryLater, Running, Waiting

OK = Ended(exit_code=0)
ADDRESS = "198.51.100.9"


def warnings(space):
    return [e for e in space.api.get(space.path("events"))["items"] if e["type"] == "Warning"]


@pytest.mark.parametrize("policy", ["Never", "Always"])
def test_a_failure_fails_the_pod_and_keeps_the_true_exit_code(space, start_agent, cloud, policy):
    cloud.first_state = Ended(exit_code=0, failure="TimeLimit", message="out of time")
    start_agent(cloud.provider)
    space.run(restartPolicy=policy)
    pod = space.wait_phase("Failed")
    assert (pod["status"]["reason"], pod["status"]["message"]) == ("TimeLimit", "out of time")
    assert (terminated(pod)["exitCode"], len(cloud.created)) == (0, 1)


def test_a_container_that_succeeded_stays_terminated_when_its_pod_runs_again(
    space, start_agent, cloud
):
    cloud.provider.runs_init_containers = True
    done = {"init": OK, "quick": OK}
    cloud.first_state = Running(containers=done)
    start_agent(cloud.provider)
    mains = [container("quick"), container("slow")]
    space.run(restartPolicy="OnFailure", initContainers=[container("init")], containers=mains)
    space.wait(lambda pod: terminated(pod, "quick"), "the quick one")
    cloud.first_state = Running(addresses=[ADDRESS], containers={"init": Running()})
    cloud.set_all(Ended(exit_code=1, containers=done))
    pod = space.wait(lambda pod: pod["status"].get("podIP") == ADDRESS, "the second run")
    assert [terminated(pod, name)["exitCode"] for name in done] == [0, 0]
    assert (
        "running" in status_of(pod, "slow")["state"],
        status_of(pod, "slow")["restartCount"],
    ) == (True, 1)
    assert not space.events("StatusRefused")


def test_an_init_container_is_not_shown_as_done_unless_somebody_said_so(space, start_agent, cloud):
    cloud.provider.runs_init_containers, cloud.first_state = True, Running()
    start_agent(cloud.provider)
    space.run(restartPolicy="Never", initContainers=[container("init")])
    assert not terminated(space.wait_ready(), "init")
    cloud.set_all(Running(addresses=[ADDRESS], containers={"init": Running(), "main": Waiting()}))
    pod = space.wait(lambda pod: pod["status"].get("podIP") == ADDRESS, "the address")
    assert ("running" in status_of(pod, "init")["state"], bool(waiting(pod, "main"))) == (
        True,
        True,
    )
    assert not space.events("StatusRefused")


def test_the_exit_code_of_a_whole_pod_is_shown_as_that(space, start_agent, cloud):
    cloud.provider.runs_init_containers, cloud.first_state = True, Waiting()
    start_agent(cloud.provider)
    space.run("init", restartPolicy="Never", initContainers=[container("init")])
    until(lambda: cloud.instances, "the first run")
    cloud.first_state = Running()
    space.run("two", restartPolicy="Never", containers=[container("a"), container("b")])
    space.wait_ready("two")
    cloud.set_all(Ended(exit_code=1))
    init, two = space.wait_phase("Failed", "init"), space.wait_phase("Failed", "two")
    assert waiting(init, "main") == {"reason": "PodInitializing"}
    for end in (terminated(init, "init"), terminated(two, "a"), terminated(two, "b")):
        assert (end["exitCode"], "whole pod" in end["message"]) == (1, True)


def test_probes_and_hooks_that_are_not_carried_out_get_one_warning(space, start_agent, cloud):
    failing = {"exec": {"command": ["false"]}}
    start_agent(cloud.provider, full_resync_period="100ms")
    space.run("probe", containers=[container(readinessProbe=failing)])
    space.run("hook", containers=[container(lifecycle={"postStart": failing})])
    space.run("plain")
    for name in ("probe", "hook", "plain"):
        space.wait_ready(name)
    until(lambda: len(space.events("Started")) == 3, "the Events")
    found = [(e["involvedObject"]["name"], e["reason"], e["count"]) for e in warnings(space)]
    assert sorted(found) == [("hook", "ProbesIgnored", 1), ("probe", "ProbesIgnored", 1)]


def test_quick_refusals_neither_flicker_nor_write(control_plane, space, start_agent, cloud):
    cloud.faults["start"] = [RetryLater("the queue is full", after=0.3)] * 10
    start_agent(cloud.provider)
    space.run(restartPolicy="Never")
    space.wait_ready()
    until(lambda: space.events("Started"), "the last Event")
    requests = audit(control_plane, f"system:node:{space.name}")
    assert len([r for r in requests if "/pods/p/status" in r["requestURI"]]) <= 4
    assert [event["reason"] for event in warnings(space)] == ["ProviderBusy"]
    assert (cloud.calls["start"], len(cloud.created)) == (11, 1)


def test_slow_refusals_count_up_one_event(space, start_agent, cloud):
    cloud.faults["start"] = [RetryLater("the queue is full", after=1)] * 3
    start_agent(cloud.provider)
    space.run(restartPolicy="Never")
    space.wait_ready()
    until(lambda: [event["count"] for event in warnings(space)] == [3], "one Event, three times")


@pytest.mark.parametrize(("reason", "kind"), [("Queued", "Normal"), ("ErrNoQuota", "Warning")])
def test_queueing_is_normal(space, start_agent, cloud, reason, kind):
    cloud.first_state = Waiting(reason=reason, message="waiting for a free slot")
    start_agent(cloud.provider)
    space.run()
    assert until(lambda: space.events(reason), "the Event")[0]["type"] == kind


def test_sys_exit_is_an_error_of_its_call(space, start_agent, cloud):
    cloud.faults.update(start=[SystemExit(3)], observe=[SystemExit(3)])
    agent = start_agent(cloud.provider)
    space.run()
    space.wait_ready()
    assert "sys.exit(3)" in until(lambda: space.events("ProviderError"), "the Event")[0]["message"]
    assert (agent.running, cloud.faults["observe"]) == (True, [])


def test_an_answer_that_is_no_state_affects_only_its_own_pod(space, start_agent, cloud):
    start_agent(cloud.provider)
    for name in ("bad", "good"):
        space.run(name, restartPolicy="Never")
        space.wait_ready(name)
    for instance in cloud.instances.values():
        instance.state = "RUNNING" if instance.pod.name == "bad" else OK
    space.wait_phase("Succeeded", "good")
    (event,) = until(lambda: warnings(space), "the Warning")
    assert (event["involvedObject"]["name"], "'RUNNING'" in event["message"]) == ("bad", True)
    assert space.pod("bad")["status"]["phase"] == "Running"


@pytest.mark.parametrize(
    ("field", "value", "phase"),
    [
        ("exit_code", "0", "Failed"),
        ("exit_code", 1.5, "Failed"),
        ("finished_at", time.time(), "Succeeded"),
    ],
    ids=["text", "fraction", "timestamp"],
)
def test_a_bad_field_is_named_and_the_pod_ends_and_goes(
    space, start_agent, cloud, field, value, phase
):
    start_agent(cloud.provider)
    space.run(restartPolicy="Never")
    space.wait_ready()
    cloud.set_all(Ended(**{"exit_code": 0, field: value}))
    assert terminated(space.wait_phase(phase))
    (event,) = until(lambda: warnings(space), "the Warning")
    assert event["message"].startswith(f"the provider's {field} is {value!r}")
    space.delete()
    space.wait_gone()


def test_a_checkpoint_with_a_bad_field_is_named_and_its_pod_goes(space, start_agent):
    agent = start_agent()
    space.run()
    stored = condition(space.wait_ready(), "vknode/Run")
    agent.stop()
    stored["message"] = json.dumps(json.loads(stored["message"]) | {"ran": "x"})
    space.api.patch(space.path("pods", "p/status"), {"status": {"conditions": [stored]}})
    start_agent()
    assert "ran" in until(lambda: space.events("InvalidCheckpoint"), "the Warning")[0]["message"]
    space.delete()
    space.wait_gone()
    assert [event["reason"] for event in warnings(space)] == ["InvalidCheckpoint"]
