"""Pods that tolerate every taint, and so land on a virtual node that they were never meant for."""

import pytest

from tests.support.api import condition
from tests.support.cloud import Cloud
from tests.support.neighbours import EVERYTHING, only_pod
from tests.support.space import TOLERATION, container, status_of, waiting
from tests.support.waiting import until
from vknode import MockProvider


class Picky(MockProvider):
    simulates = False

    def refusal(self, manifest):
        return "it takes no pod"


def roll_out(control_plane, space):
    """Restart the DaemonSet `daemon`, and wait as a person would."""
    for action in (["status", "--timeout=20s"], ["restart"], ["status", "--timeout=20s"]):
        control_plane.kubectl("--namespace", space.name, "rollout", *action, "daemonset/daemon")


@pytest.mark.parametrize(
    ("provider", "settings", "reason"),
    [(MockProvider, {}, "NotTolerated"), (Picky, {"disable_taint": True}, "Refused")],
)
def test_a_daemonset_that_did_not_ask_for_the_node_finishes_its_rollout(
    control_plane, space, start_agent, provider, settings, reason
):
    start_agent(provider, **settings)
    space.workload("daemonsets", "daemon", {"tolerations": EVERYTHING, "hostNetwork": True})
    only_pod(space, waiting, "the first pod to be held")
    roll_out(control_plane, space)

    (pod,) = space.pods()
    assert (pod["status"]["phase"], waiting(pod)["reason"]) == ("Pending", reason)
    assert "podIP" not in pod["status"]
    assert not status_of(pod)["ready"]
    assert condition(pod, "ContainersReady")["status"] == "False"
    assert (condition(pod)["status"], condition(pod)["reason"]) == ("True", "Declined")


def test_a_daemonset_that_asked_for_the_node_and_is_refused_stays_unready(space, start_agent):
    start_agent(Picky)
    space.workload("daemonsets", "daemon", {"tolerations": [*EVERYTHING, TOLERATION]})
    pod = only_pod(space, waiting, "the pod to be refused")
    assert (waiting(pod)["reason"], condition(pod)["status"]) == ("Refused", "False")


def test_an_outage_of_the_back_end_holds_up_no_rollout(api, control_plane, space, start_agent):
    class Away(MockProvider):
        survives_outage = True

        async def ping(self):
            raise OSError("the site is down")

    start_agent(Away, ping_failure_threshold=1)
    space.workload("daemonsets", "daemon", {"tolerations": EVERYTHING})
    pod = only_pod(space, waiting, "the pod to be held")
    assert waiting(pod)["reason"] == "ProviderNotReady"
    roll_out(control_plane, space)


def test_the_mock_reports_no_job_as_done_that_only_tolerates_everything(space, start_agent):
    start_agent()
    job = {"restartPolicy": "Never", "containers": [container(command=["false"])]}
    space.workload("jobs", "stray", job | {"tolerations": EVERYTHING})
    space.workload("jobs", "meant", job)
    until(lambda: space.get("jobs", "meant")["status"].get("succeeded"), "the one that is meant")
    (pod,) = (pod for pod in space.pods() if pod["metadata"]["labels"]["app"] == "stray")
    assert (pod["status"]["phase"], waiting(pod).get("reason")) == ("Pending", "NotTolerated")
    assert "virtual-kubelet.io/provider" in waiting(pod)["message"]
    assert condition(pod)["status"] == "False"


def test_the_taint_of_a_node_that_others_create_counts_too(
    api, control_plane, name, space, start_agent
):
    taint = {"key": "kwok.x-k8s.io/node", "value": "fake", "effect": "NoSchedule"}
    node = {"metadata": {"name": name, "labels": {"pool": name}}, "spec": {"taints": [taint]}}
    api.create("/api/v1/nodes", node)
    start_agent(kubeconfig=control_plane.kubeconfig, manage_nodes=f"pool={name}")
    space.run("stray", tolerations=EVERYTHING)
    space.run("meant", tolerations=[{"key": taint["key"], "operator": "Exists"}])
    space.wait_ready("meant")
    space.wait_reason("NotTolerated", "stray")


def test_a_back_end_that_really_runs_pods_takes_one_that_tolerates_everything(space, start_agent):
    start_agent(Cloud().provider)
    space.run(tolerations=EVERYTHING)
    space.wait_ready()
