"""A back end that is slow, limits its rate, fails and pre-empts."""

import time

import pytest

from tests.support.api import condition
from tests.support.space import container, status_of, terminated, waiting
from tests.support.waiting import until
from vknode import Ended, PermanentError, RetryLater, Running
from vknode.backend.rules import retries
from vknode.concurrency import controller
from vknode.pods import state


def test_a_rate_limit_shows_and_is_waited_out(space, start_agent, cloud):
    cloud.faults["start"] = [RetryLater("quota", after=1.5, reason="RateLimited")]
    start_agent(cloud.provider)
    began = time.monotonic()
    space.run(restartPolicy="Never")
    assert waiting(space.wait_reason("RateLimited"))["message"] == "quota"
    assert space.wait_ready()["status"]["podIP"] == "198.51.100.7"
    assert time.monotonic() - began >= 1.5
    assert cloud.calls["start"] == 2


def test_a_permanent_error_fails_the_pod_whatever_its_policy(space, start_agent, cloud):
    cloud.faults["start"] = [PermanentError("no such GPU")]
    start_agent(cloud.provider)
    space.run()
    assert space.wait_phase("Failed")["status"]["message"] == "no such GPU"


def test_pre_emption_fails_the_pod_as_a_disruption(space, start_agent, cloud):
    cloud.provider.poll_interval = 3600  # only the hint can bring the news
    start_agent(cloud.provider)
    space.run()
    space.wait_ready()
    cloud.set_all(Ended(preempted=True, message="outbid"))
    assert condition(space.wait_phase("Failed"), "DisruptionTarget")["message"] == "outbid"
    until(lambda: cloud.calls["stop"], "the ended run to be stopped too")
    assert len(cloud.created) == 1


def test_restarts_by_the_back_end_itself_are_counted(space, start_agent, cloud):
    start_agent(cloud.provider)
    space.run()
    space.wait_ready()
    cloud.set_all(Running(restarts=2, previous=Ended(exit_code=9)))
    pod = space.wait(lambda pod: status_of(pod)["restartCount"] == 2, "the count")
    assert status_of(pod)["lastState"]["terminated"]["exitCode"] == 9


def test_a_create_that_raises_yet_took_effect_is_adopted_and_its_message_shows(
    control_plane, space, start_agent, cloud
):
    cloud.faults["after start"] = [RuntimeError("502 from the gateway")]
    start_agent(cloud.provider)
    space.run(restartPolicy="Never")
    space.wait_ready()
    until(lambda: space.events("ProviderError"), "the Event")
    assert "502 from the gateway" in control_plane.kubectl("-n", space.name, "describe", "pod", "p")
    assert len(cloud.created) == 1


def test_a_create_that_raises_and_had_no_effect_is_tried_under_a_new_key(space, start_agent, cloud):
    cloud.faults["start"] = [RuntimeError("502")]
    start_agent(cloud.provider)
    space.run()
    assert status_of(space.wait_ready())["restartCount"] == 0
    assert [key[-2:] for key in cloud.instances] == ["-1"]


def test_fifty_failed_creates_and_deletes_converge(space, start_agent, cloud, monkeypatch):
    monkeypatch.setattr(state, "POD_ACTION", retries.RetrySchedule((0.001, 0.01)))
    monkeypatch.setattr(retries, "_LEAST_DELAY", 0.001)
    monkeypatch.setattr(controller, "_ERROR_DELAYS", (0.001, 0.01))
    cloud.provider.idempotent_start = True
    cloud.faults.update({step: [RuntimeError("down")] * 50 for step in ("start", "stop", "remove")})
    start_agent(cloud.provider)
    space.run()
    space.wait_ready()
    space.delete()
    space.wait_gone()
    assert (cloud.calls["start"], cloud.calls["stop"], cloud.instances) == (51, 51, {})


def test_a_pod_goes_when_its_run_has_ended_not_when_its_grace_has(space, start_agent, cloud):
    cloud.stop_takes, cloud.provider.poll_interval = 1, 3600
    start_agent(cloud.provider)
    space.run()
    space.wait_ready()
    space.delete(grace=300)
    space.wait_gone()
    assert (cloud.graces[0], cloud.instances) == (300, {})


def test_a_run_that_outlasts_its_grace_is_killed_and_the_end_is_published_first(
    space, start_agent, cloud
):
    cloud.stop_takes = 3600
    start_agent(cloud.provider)
    space.run(metadata={"finalizers": ["example.com/hold"]})
    space.wait_ready()
    space.delete(grace=60)
    until(lambda: cloud.graces, "the first stop")
    space.delete(grace=2)
    pod = space.wait(lambda pod: pod["metadata"]["deletionGracePeriodSeconds"] == 0, "the delete")
    assert (pod["status"]["phase"], terminated(pod)["exitCode"]) == ("Failed", 143)
    assert (cloud.graces[0], cloud.graces[-1]) == (60, 0)


@pytest.mark.parametrize("grace", [30, 0])
def test_a_delete_during_creation_leaves_nothing(space, start_agent, cloud, grace):
    cloud.faults["start"] = [1]
    start_agent(cloud.provider)
    space.run()
    until(lambda: cloud.calls["start"], "the create to begin")
    space.delete(grace=grace)
    until(lambda: cloud.calls["remove"] and not cloud.instances, "the clean-up")
    space.wait_gone()
    assert len(cloud.created) == 1


def test_a_call_that_overruns_keeps_its_pod_busy_until_it_returns(space, start_agent, cloud):
    cloud.faults["start"], cloud.provider.call_timeout = [2], 0.2
    start_agent(cloud.provider)
    space.run(restartPolicy="Never")
    assert "no answer within" in waiting(space.wait_reason("ProviderError"))["message"]
    space.wait_ready()  # Gone during the overrun would have failed it
    assert len(cloud.created) == 1


def test_a_restart_while_listing_fails_or_is_slow_fails_and_deletes_nothing(
    space, start_agent, cloud
):
    agent = start_agent(cloud.provider)
    space.run(restartPolicy="Never")
    before = space.wait_ready()
    agent.stop()
    cloud.faults["observe"] = [RuntimeError("down"), 1, RuntimeError("down")]
    cloud.faults["discover"] = [RuntimeError("down"), 1]
    start_agent(cloud.provider, full_resync_period="200ms")
    until(lambda: cloud.calls["update"] and not any(cloud.faults.values()), "the adoption")
    assert (space.pod(), cloud.calls["stop"]) == (before, 0)


def test_while_the_ping_fails_running_pods_are_left_alone_and_new_ones_wait(
    api, space, start_agent, cloud
):
    start_agent(cloud.provider, ping_interval="50ms")
    space.run(restartPolicy="Never")
    space.wait_ready()
    cloud.faults["ping"] = [RuntimeError("unreachable")] * 10_000
    api.wait_ready(space.name, "False")
    instances, cloud.instances = cloud.instances, {}
    space.run("new")
    assert "unreachable" in waiting(space.wait_reason("ProviderNotReady", "new"))["message"]
    time.sleep(0.6)
    assert space.pod()["status"]["phase"] == "Running"
    cloud.instances, cloud.faults["ping"] = instances, []
    space.wait_ready("new")
    space.wait_ready()


def test_a_state_that_the_server_refuses_is_shown_once_and_deletion_works(
    space, start_agent, cloud
):
    cloud.first_state = Running(addresses=["not-an-address"])
    start_agent(cloud.provider, full_resync_period="100ms")
    space.run()
    until(lambda: space.events("StatusRefused"), "the Event")
    time.sleep(0.5)
    (event,) = space.events("StatusRefused")
    assert (event["count"], "not-an-address" in event["message"]) == (1, True)
    cloud.stop_takes = 3600
    space.delete(grace=60)
    until(lambda: cloud.graces, "the stop")
    cloud.set_all(Ended(exit_code=0, addresses=["not-an-address"]))
    space.wait_gone()


def test_what_the_provider_has_not_declared_is_refused_by_name(space, start_agent, cloud):
    start_agent(cloud.provider)
    space.run(initContainers=[container("i")], volumes=[{"name": "h", "hostPath": {"path": "/"}}])
    message = waiting(space.wait_reason("Unsupported"))["message"]
    assert message == "provider cloud does not support hostPath volumes (h), init containers"
    space.delete()
    space.wait_gone()
    assert cloud.calls["start"] == 0


def test_a_forced_delete_interrupts_a_stop_that_is_being_sat_out(space, start_agent, cloud):
    cloud.faults["stop"] = [300]
    start_agent(cloud.provider)
    space.run()
    space.wait_ready()
    space.delete(grace=300)
    until(lambda: cloud.calls["stop"], "the first stop")
    space.delete(grace=0)
    until(lambda: not cloud.instances, "the kill")
    assert cloud.graces == [0]


def test_an_observe_that_asks_for_a_pause_gets_it(space, start_agent, cloud):
    start_agent(cloud.provider)
    space.run()
    space.wait_ready()
    cloud.faults["observe"] = [RetryLater(after=600), RetryLater()]
    until(lambda: len(cloud.faults["observe"]) == 1, "the first refusal")
    time.sleep(1.5)
    assert len(cloud.faults["observe"]) == 1


def test_a_pod_that_is_failed_from_outside_is_stopped_and_stays_failed(space, start_agent, cloud):
    start_agent(cloud.provider)
    space.run()
    space.wait_ready()
    space.api.patch(space.path("pods", "p/status"), {"status": {"phase": "Failed"}})
    until(lambda: isinstance(cloud.only().state, Ended), "its run to be stopped", 10)
    assert (space.pod()["status"]["phase"], len(cloud.created)) == ("Failed", 1)
