"""Phase, conditions and times, as a kubelet derives them."""

import pytest

from tests.support.api import condition
from tests.support.space import container, terminated
from vknode import Ended, Running, Waiting
from vknode.pods.status.containers import StatusContext
from vknode.pods.status.pod import pod_status, status_patch

OK, FAILED = Ended(exit_code=0), Ended(exit_code=1)
LOOPING = Waiting(reason="CrashLoopBackOff", previous=FAILED)
SPEC = {
    "initContainers": [container("init"), container("side", restartPolicy="Always")],
    "containers": [container("a"), container("b")],
}


def published(state, held=None, now="t1"):
    pod = {"metadata": {}, "spec": SPEC, "status": held["status"] if held else {}}
    return pod | {"status": pod_status(pod, state, None, StatusContext("p", now, 0), ["127.0.0.1"])}


def facts(kind, init=OK, side=None, a=None, b=None):
    return kind(
        containers={
            "init": init,
            "side": side or Running(),
            "a": a or Running(),
            "b": b or Running(),
        }
    )


@pytest.mark.parametrize(
    ("state", "phase", "true_conditions"),
    [
        (Waiting(), "Pending", ""),
        (Running(), "Running", "Initialized ContainersReady Ready"),
        (Running(ready=False), "Running", "Initialized"),
        (facts(Running, Running(), Waiting(), Waiting(), Waiting()), "Pending", ""),
        (facts(Running, LOOPING, Waiting(), Waiting(), Waiting()), "Pending", ""),
        (facts(Running, side=Running(started=False), a=Waiting(), b=Waiting()), "Pending", ""),
        (facts(Running, b=Waiting()), "Pending", "Initialized"),
        (facts(Running, a=LOOPING, b=LOOPING), "Running", "Initialized"),
        (facts(Running, a=OK), "Running", "Initialized"),
        (facts(Running, side=LOOPING), "Running", "Initialized"),
        (facts(Ended, side=FAILED, a=OK, b=OK), "Succeeded", "Initialized"),
        (facts(Ended, FAILED, Waiting(), Waiting(), Waiting()), "Failed", ""),
        (OK, "Succeeded", "Initialized"),
        (Ended(), "Failed", ""),
    ],
)
def test_phase_and_conditions(state, phase, true_conditions):
    pod = published(state)
    kinds = ("Initialized", "ContainersReady", "Ready")
    assert pod["status"]["phase"] == phase
    assert [k for k in kinds if condition(pod, k)["status"] == "True"] == true_conditions.split()


def test_times_that_the_provider_does_not_give_are_set_once():
    running = published(Running(containers={"init": OK}))
    assert status_patch(running, published(Running(), running, "t2")["status"], "t2") is None
    ended = published(Ended(), running, "t3")
    assert terminated(ended, "a") == {
        "exitCode": 137,
        "reason": "ContainerStatusUnknown",
        "startedAt": "t1",
        "finishedAt": "t3",
    }
    assert (ended["status"]["startTime"], terminated(ended, "init")["exitCode"]) == ("t1", 0)
    assert condition(ended, "Initialized")["status"] == "True"


def test_a_pod_that_is_stopped_during_its_back_off_keeps_its_real_exit_code():
    looping = published(facts(Running, a=LOOPING))
    assert terminated(published(Ended(), looping), "a")["exitCode"] == 1


def test_termination_messages_share_twelve_kibibytes_and_are_cut_between_characters():
    ended = Ended(exit_code=1, message="x" + "é" * 1750)
    looping = Waiting(reason="CrashLoopBackOff", previous=ended)
    pod = published(facts(Running, a=ended, b=looping))
    first, second = pod["status"]["containerStatuses"]
    quarter = "x" + "é" * 1535
    assert first["state"]["terminated"]["message"] == quarter
    assert second["lastState"]["terminated"]["message"] == quarter
    assert published(facts(Running, a=ended, b=looping), pod) == pod
