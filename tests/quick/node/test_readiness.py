"""What the Node says when the provider is down, or when pods cannot be watched."""

import pytest

import vknode
from tests.support.api import audit, condition
from tests.support.space import status_of
from tests.support.waiting import until

FAST = {"ping_interval": "50ms", "lease_duration": "1s"}
NO_SCHEDULE = ("node.kubernetes.io/network-unavailable", "NoSchedule")


@pytest.fixture
def remote():
    """A provider whose runs go on while it cannot be reached."""

    class Remote(vknode.MockProvider):
        survives_outage = True
        down, describes, stops = False, True, 0

        async def ping(self):
            if Remote.down:
                raise ConnectionError("the login node is down")

        async def describe_node(self, name):
            if not Remote.describes:
                raise ConnectionError("no description")
            return await super().describe_node(name)

        async def stop(self, run, grace):
            Remote.stops += 1
            return await super().stop(run, grace)

    return Remote


def taints(node):
    return {(taint["key"], taint["effect"]) for taint in node["spec"].get("taints", ())}


def wait_network_unavailable(api, name, status):
    def reached():
        node = api.node(name)
        return condition(node, "NetworkUnavailable").get("status") == status and node

    return until(reached, f"NetworkUnavailable={status}")


def test_an_outage_that_runs_survive_keeps_new_pods_away_and_evicts_none(
    api, name, space, start_agent, remote
):
    start_agent(remote, disable_taint=True, **FAST)
    ready = condition(api.wait_ready(name))
    until(lambda: not taints(api.node(name)), "the taint of a new Node to go")
    impatient = {"key": "node.kubernetes.io/not-ready", "operator": "Exists"}
    impatient |= {"effect": "NoExecute", "tolerationSeconds": 0}
    space.run(restartPolicy="Never", tolerations=[impatient])
    before = space.wait_ready()

    remote.down = True
    node = wait_network_unavailable(api, name, "True")
    assert "the login node is down" in condition(node, "NetworkUnavailable")["message"]
    until(lambda: taints(api.node(name)) == {NO_SCHEDULE}, "the taint")
    space.run("new", nodeName="", nodeSelector={"kubernetes.io/hostname": name})
    space.wait(lambda pod: condition(pod, "PodScheduled").get("status") == "False", "no", "new")
    api.renewals(name, 24)  # longer than a round of the node controller, which evicts
    assert taints(api.node(name)) == {NO_SCHEDULE}

    remote.down = False
    space.wait_ready("new")
    node, pod = api.node(name), space.pod()
    assert (taints(node), condition(node)["status"]) == (set(), "True")
    assert condition(node)["lastTransitionTime"] == ready["lastTransitionTime"]
    assert "deletionTimestamp" not in pod["metadata"]
    assert (status_of(pod), remote.stops) == (status_of(before), 0)


@pytest.mark.parametrize("describes", [True, False])
def test_a_restart_during_an_outage_keeps_the_conditions(api, name, start_agent, remote, describes):
    def conditions():
        return {
            (entry["type"], entry["status"], entry["lastTransitionTime"])
            for entry in api.node(name)["status"]["conditions"]
        }

    agent = start_agent(remote, **FAST)
    api.wait_ready(name)
    remote.down, remote.describes = True, describes
    wait_network_unavailable(api, name, "True")
    agent.stop()
    before = conditions()
    start_agent(remote, ping_failure_threshold=10_000, **FAST)
    api.renewals(name, 6)
    assert conditions() == before
    remote.down, remote.describes = False, True
    assert condition(wait_network_unavailable(api, name, "False"))["status"] == "True"


def test_an_outage_shows_before_the_node_is_described(api, name, start_agent, remote):
    agent = start_agent(remote)
    api.wait_ready(name)
    agent.stop()
    api.set_condition(f"/api/v1/nodes/{name}", "Ready", "Unknown")
    remote.down, remote.describes = True, False
    start_agent(remote, **FAST)
    node = api.wait_ready(name)
    assert "the login node is down" in condition(node, "NetworkUnavailable")["message"]
    assert node["status"]["capacity"]["cpu"] == "64"


@pytest.mark.parametrize("exists", [False, True], ids=["a new Node", "a Ready Node"])
@pytest.mark.parametrize("withheld", ["pods", "services"])
def test_a_node_is_not_ready_until_pods_and_services_may_be_listed(
    control_plane, api, name, space, start_agent, withheld, exists
):
    if exists:
        agent = start_agent()
        api.wait_ready(name)
        agent.stop()
    core = {"apiGroups": [""], "verbs": ["*"]}
    resources = {"nodes", "nodes/status", "pods", "pods/status", "services", "events"} - {withheld}
    rules = [
        core | {"resources": sorted(resources)},
        core | {"resources": ["services"], "verbs": ["get"]},
        {"apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "verbs": ["*"]},
    ]
    api.grant(name, rules)
    start_agent(kubeconfig=control_plane.kubeconfig_for(name))
    ready = condition(api.wait_ready(name, "False"))
    assert ready["reason"] == "CannotListPods"
    assert f'cannot list resource "{withheld}"' in ready["message"]

    api.grant(name, [core | {"resources": [withheld]}], f"{name}-more")
    api.wait_ready(name)
    space.run()
    space.wait_ready()


def test_a_new_node_is_created_ready_with_no_further_write(control_plane, api, name, start_agent):
    start_agent(**FAST)
    api.renewals(name, 4)
    assert condition(api.node(name))["status"] == "True"
    assert "patch" not in {entry["verb"] for entry in audit(control_plane, f"system:node:{name}")}
