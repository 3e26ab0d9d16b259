"""How a remote pod's end gets here, and the finalizer that keeps the pod until it has."""

import os
import re
import subprocess
import time
from datetime import UTC, datetime

import pytest

from tests.support.agents import ROOT
from tests.support.api import condition, seconds
from tests.support.remote import IDLE, rule, sh
from tests.support.space import status_of, terminated
from tests.support.waiting import until
from vknode import Ended, Running
from vknode.providers.cluster.inbound import is_being_interrupted, state_of

pytestmark = pytest.mark.xdist_group("remote")

UNTIL_TOLD = "until [ -e /v/end ]; do sleep 0.1; done; sleep 0.5"  # lets the exec return


def run_until_told(space, policy):
    mounts, volumes = [{"name": "v", "mountPath": "/v"}], [{"name": "v", "emptyDir": {}}]
    space.run(containers=sh(UNTIL_TOLD, volumeMounts=mounts), volumes=volumes, restartPolicy=policy)
    space.wait_ready()


def finish(burst, remote):
    metadata = burst.pod()["metadata"]
    where = ("--namespace", metadata["namespace"], metadata["name"])
    remote.kubectl("exec", *where, "--", "touch", "/v/end")
    burst.wait_phase("Succeeded")


def evict(burst, remote):
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction"}
    metadata = {"name": burst.pod()["metadata"]["name"]}
    remote.api.create(f"{burst.pod_path()}/eviction", eviction | {"metadata": metadata})


@pytest.mark.parametrize("policy", ["Never", "OnFailure"])
def test_a_pod_that_succeeds_and_is_deleted_while_the_agent_is_away_has_succeeded(
    space, burst, remote, policy
):
    run_until_told(space, policy)
    burst.agent.stop()
    finish(burst, remote)
    remote.api.delete(burst.pod_path(), grace=0)
    burst.start()
    status = status_of(space.wait_phase("Succeeded"))
    assert (status["state"]["terminated"]["exitCode"], status["restartCount"]) == (0, 0)
    until(lambda: not burst.objects("pods"), "the remote pod to be let go")


def test_a_drain_after_a_pod_has_succeeded_does_not_fail_it(space, burst, remote):
    run_until_told(space, "Never")
    burst.agent.stop()
    finish(burst, remote)
    finished = seconds(terminated(burst.pod())["finishedAt"])
    until(lambda: time.time() > finished + 1, "the next second")  # the API's times are that coarse
    evict(burst, remote)
    assert condition(burst.pod(), "DisruptionTarget")["status"] == "True"
    burst.start()
    assert not condition(space.wait_phase("Succeeded"), "DisruptionTarget")


def test_a_pod_that_exits_0_on_an_eviction_while_the_agent_is_away_has_failed(space, burst, remote):
    space.run(containers=sh(IDLE), restartPolicy="Never")
    space.wait_ready()
    burst.agent.stop()
    evict(burst, remote)
    burst.wait_phase("Succeeded")
    burst.start()
    assert condition(space.wait_phase("Failed"), "DisruptionTarget")["status"] == "True"


def test_a_deleted_remote_pod_is_left_to_its_restart_policy(space, burst, remote):
    for policy in ("Always", "Never"):
        space.run(policy.lower(), containers=sh(IDLE), restartPolicy=policy)
    space.run(
        "unplaced",
        containers=sh(IDLE, resources={"requests": {"cpu": "99"}}),
        restartPolicy="Never",
    )
    space.wait_ready("always")
    space.wait_ready("never")
    space.wait_reason("Unschedulable", "unplaced")
    for pod in burst.objects("pods"):
        remote.api.delete(f"{burst.namespace}/pods/{pod}")
    assert terminated(space.wait_phase("Failed", "never"))["exitCode"] != 0
    space.wait_phase("Failed", "unplaced")
    space.wait(
        lambda pod: status_of(pod)["restartCount"] == 1 and status_of(pod)["ready"],
        "a restart",
        "always",
    )
    until(lambda: len(burst.objects("pods")) == 1, "the deleted pods to be let go")


def test_the_finalizer_stays_until_the_end_is_published(
    space, burst, remote, control_plane, api, name
):
    user = f"{name}-here"
    others = "nodes nodes/status events services configmaps serviceaccounts/token pods"
    api.grant(user, [rule("*", others), rule("*", "leases", "coordination.k8s.io")])
    run_until_told(space, "Never")
    remote.api.patch(burst.pod_path(), {"metadata": {"finalizers": ["example.com/theirs"]}})
    burst.agent.stop()
    finish(burst, remote)
    burst.start({"kubeconfig": control_plane.kubeconfig_for(user)})
    until(lambda: space.events("FailedSync"), "a status write to be refused")
    assert len(burst.pod()["metadata"]["finalizers"]) == 2
    api.grant(user, [rule("patch", "pods/status")], f"{user}-status")
    space.wait_phase("Succeeded")
    until(lambda: burst.pod()["metadata"]["finalizers"] == ["example.com/theirs"], "ours to go")
    remote.api.patch(burst.pod_path(), {"metadata": {"finalizers": None}})


def test_a_remote_pod_without_the_finalizer_is_adopted_as_it_runs(space, burst, remote):
    space.run(metadata={"labels": {"a": "b"}}, containers=sh(IDLE), restartPolicy="Never")
    here = space.wait_ready()
    burst.agent.stop()
    older = {"finalizers": None, "annotations": {"vknode/copied": None}}
    there = remote.api.patch(burst.pod_path(), {"metadata": older})
    assert "finalizers" not in there["metadata"]
    burst.start()
    until(lambda: burst.pod()["metadata"].get("finalizers"), "the finalizer")
    assert burst.pod()["metadata"]["uid"] == there["metadata"]["uid"]
    assert (status_of(burst.pod()), status_of(space.pod())) == (status_of(there), status_of(here))
    space.api.patch(space.path("pods", "p"), {"metadata": {"labels": {"a": None}}})
    until(lambda: "a" not in burst.pod()["metadata"]["labels"], "the label to go")


def test_the_documented_commands_clean_up_after_an_agent_that_is_gone(
    space, burst, remote, tmp_path
):
    space.run(containers=sh(IDLE))
    space.wait_ready()
    burst.agent.stop()
    docs = (ROOT / "docs" / "built-in-providers.md").read_text()
    script = re.search(r"```sh\n([^`]*deleteFromPrimitiveList[^`]*)```", docs)[1]
    env = {
        "OWNER": burst.pod()["metadata"]["labels"]["vknode/owner"],
        "KUBECONFIG": remote.kubeconfig,
        "PATH": f"{remote.bin_dir}:{os.defpath}",
        "HOME": tmp_path,
    }
    subprocess.run(["sh", "-ec", script], env=env, check=True, timeout=120)
    assert not any(map(burst.objects, ("pods", "configmaps", "secrets")))


def at(hour):
    return datetime(2030, 1, 1, hour, tzinfo=UTC)


def deleted_pod(state, conditions, **metadata):
    """It was deleted on a node, with a deadline of one o'clock."""
    deadline = {"deletionTimestamp": at(1).isoformat()}
    return {
        "metadata": {"namespace": "n", "name": "p", **deadline, **metadata},
        "spec": {"nodeName": "n"},
        "status": {
            "phase": "Running",
            "conditions": [{"type": kind, "status": status} for kind, status in conditions.items()],
            "containerStatuses": [{"name": "c", "ready": True, "restartCount": 0, "state": state}],
        },
    }


def states(pod):
    """Before its deadline, and long after."""
    return [state_of(pod, at(hour), deleted_by=None, with_addresses=False) for hour in (0, 2)]


def test_a_pod_on_a_dead_remote_node_is_unready_and_then_pre_empted():
    conditions = {"Ready": "False", "ContainersReady": "True", "DisruptionTarget": "True"}
    early, late = states(deleted_pod({"running": {}}, conditions))
    assert (type(early), early.containers["c"].ready, late.preempted) == (Running, False, True)


@pytest.mark.parametrize(("grace", "late"), [(0, Ended), (30, Running)])
def test_only_a_forced_deletion_ends_a_pod_whose_kubelet_says_nothing(grace, late):
    pod = deleted_pod({"running": {}}, {}, deletionGracePeriodSeconds=grace)
    assert list(map(type, states(pod))) == [Running, late]


def test_a_deletion_does_not_interrupt_a_pod_in_which_only_an_added_container_runs():
    ended = {"terminated": {"exitCode": 0, "finishedAt": at(0).isoformat()}}
    pod = deleted_pod(ended, {}, annotations={"vknode/images": '{"c": "app"}'})
    pod["status"]["containerStatuses"].append({"name": "mesh", "state": {"running": {}}})
    assert not is_being_interrupted(pod)
    pod["metadata"]["annotations"]["vknode/images"] = '{"c": "app", "mesh": "proxy"}'
    assert is_being_interrupted(pod)
