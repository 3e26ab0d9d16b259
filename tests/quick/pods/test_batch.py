"""At most once, with a back end that can only be polled and that forgets."""

import json

import pytest

from tests.support.batch import Batch, Scheduler
from tests.support.space import status_of, terminated
from tests.support.waiting import until
from vknode.telemetry.metrics import ORPHANS_REMOVED


@pytest.fixture
def scheduler(tmp_path):
    return Scheduler(tmp_path / "jobs")


@pytest.fixture
def start_batch(start_agent, tmp_path):
    def start(fault="", **settings):
        config = {"directory": tmp_path / "jobs", "fault": fault}
        return start_agent(Batch, provider_config=config, **settings)

    return start


@pytest.mark.parametrize(
    ("step", "phase", "submits"),
    [
        ("before submit", "Failed", 0),
        ("after submit", "Running", 1),
        ("after return", "Running", 1),
        ("at the first poll", "Running", 1),
    ],
)
def test_a_crash_at_any_step_of_a_start_never_runs_the_pod_twice(
    space, spawn_agent, start_batch, scheduler, tmp_path, step, phase, submits
):
    config = tmp_path / "config.json"
    config.write_text(json.dumps({"directory": str(tmp_path / "jobs"), "fault": step}))
    space.run(restartPolicy="Never")
    crashing = spawn_agent(provider="tests.support.batch:Batch", provider_config=config)
    assert crashing.wait(timeout=30) == -9
    start_batch()
    space.wait_phase(phase)
    space.delete()
    space.wait_gone()
    assert (len(scheduler.history()), scheduler.jobs()) == (submits, {})


def test_a_submit_that_times_out_yet_succeeds_is_adopted(space, start_batch, scheduler):
    start_batch("submit hangs")
    space.run(restartPolicy="Never")
    pod = space.wait_ready()
    (job,) = scheduler.jobs()
    assert status_of(pod)["containerID"] == f"batch://{job}"
    scheduler.finish(job, 0)
    space.wait_phase("Succeeded")
    until(lambda: not scheduler.jobs(), "the finished job to be stopped too")
    assert len(scheduler.history()) == 1


@pytest.mark.parametrize("agent_is_down", [False, True])
def test_a_job_that_vanishes_fails_and_is_not_run_again(
    space, start_batch, scheduler, agent_is_down
):
    agent = start_batch()
    space.run(restartPolicy="Never")
    space.wait_ready()
    if agent_is_down:
        agent.stop()
    scheduler.forget(*scheduler.jobs())
    if agent_is_down:
        start_batch()
    ended = terminated(space.wait_phase("Failed"))
    assert (ended["exitCode"], ended["reason"]) == (137, "ContainerStatusUnknown")
    assert len(scheduler.history()) == 1


def test_an_ended_run_restarts_under_a_new_key_and_its_back_off_outlasts_the_agent(
    api, space, start_batch, scheduler
):
    agent = start_batch()
    space.run(restartPolicy="OnFailure")
    space.wait_ready()
    scheduler.finish(*scheduler.jobs(), 5)
    space.wait(lambda pod: status_of(pod)["restartCount"] == 1, "the restart")
    assert status_of(space.wait_ready())["lastState"]["terminated"]["exitCode"] == 5
    scheduler.finish(*scheduler.jobs(), 6)
    before = space.wait_reason("CrashLoopBackOff")
    assert (before["status"]["phase"], status_of(before)["restartCount"]) == ("Running", 1)

    agent.stop()
    start_batch(lease_duration="1s")
    api.renewals(space.name, 4)
    assert space.pod() == before
    assert status_of(before)["lastState"]["terminated"]["exitCode"] == 6
    assert len(set(scheduler.history())) == 2


def test_only_our_own_orphans_are_swept(space, start_batch, scheduler):
    agent = start_batch()
    for name in ("kept", "orphan"):
        space.run(name)
        space.wait_ready(name)
    kept, _ = scheduler.history()
    agent.stop()
    space.delete("orphan", grace=0)
    others = {"vk1-0000000000-0000000000000000-0", "payroll"}
    for name in others:
        scheduler.submit(name)

    def removed():
        return ORPHANS_REMOVED.collect()[0].samples[0].value

    before = removed()
    start_batch(full_resync_period="100ms")
    until(lambda: len(scheduler.jobs()) == 3 and removed() == before + 1, "the sweep")
    assert {facts["name"] for facts in scheduler.jobs().values()} == {kept, *others}


def test_two_live_agents_start_a_pod_only_once(api, space, start_batch, scheduler):
    start_batch()
    api.wait_ready(space.name)
    start_batch()
    for number in range(10):
        space.run(f"p{number}", restartPolicy="Never")
    until(lambda: all(pod["status"]["phase"] == "Running" for pod in space.pods()), "the pods")
    assert len(scheduler.history()) == 10
