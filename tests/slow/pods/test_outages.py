"""Work that the back end keeps running is not evicted while its agent is away."""

import pytest

from tests.support.agents import flags, run_vknode
from tests.support.cloud import Cloud
from tests.support.deploy.chart import permissions, rendered
from tests.support.space import TOLERATION
from tests.support.tolerations import NOT_READY, UNREACHABLE, toleration
from tests.support.waiting import until

Remote = Cloud(survives_outage=True).provider


def test_a_job_outlasts_an_outage_of_its_agent_and_a_server_fails_over(
    api, control_plane, name, space, start_agent
):
    cloud = Cloud(survives_outage=True)
    # One second stands for the five minutes that Kubernetes gives each pod.
    brief = [
        TOLERATION,
        *(toleration(key, tolerationSeconds=1) for key in (NOT_READY, UNREACHABLE)),
    ]
    agent = start_agent(cloud.provider, kubeconfig=control_plane.kubeconfig)
    api.wait_ready(name)
    for policy in ("Never", "OnFailure", "Always"):
        space.run(policy.lower(), restartPolicy=policy, tolerations=brief)
        space.wait_ready(policy.lower())
    agent.stop()

    def is_evicted(pod):
        # The node controller takes the taint away, until it finds the Node silent itself.
        taint = {"key": UNREACHABLE, "effect": "NoExecute"}
        api.set_condition(f"/api/v1/nodes/{name}", "Ready", "Unknown")
        api.patch(f"/api/v1/nodes/{name}", {"spec": {"taints": [taint]}})
        return "deletionTimestamp" in space.pod(pod)["metadata"]

    until(lambda: is_evicted("always"), "the eviction")
    assert not is_evicted("never")
    assert not is_evicted("onfailure")
    start_agent(cloud.provider, kubeconfig=control_plane.kubeconfig)
    space.wait_gone("always")
    assert [pod["status"]["phase"] for pod in space.pods()] == ["Running", "Running"]
    assert len(cloud.instances) == 2


def test_doctor_names_the_permission(agent_settings):
    done = run_vknode(
        "doctor", *flags(agent_settings), "--provider=tests.slow.pods.test_outages:Remote"
    )
    assert "cannot patch pods, so an outage of the agent" in done.stdout


@pytest.mark.parametrize(
    ("values", "granted"),
    [
        ({}, False),
        ({"provider": "slurm"}, True),
        ({"provider": "cluster"}, True),
        ({"provider": "farm:Farm", "rbac": {"patchPods": True}}, True),
    ],
)
def test_the_chart_grants_it_only_to_providers_that_need_it(values, granted):
    assert ((None, "", "pods", "patch") in permissions(rendered(**values))) == granted
