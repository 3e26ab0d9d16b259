"""A Node of release 0.2.0 takes today's defaults in place."""

from tests.support.api import condition
from tests.support.neighbours import EVERYTHING, add_kindnet, only_pod, wait_for_addresses
from tests.support.releases import SECOND, code_of
from tests.support.space import Space, status_of, waiting
from tests.support.waiting import until


def test_the_node_changes_in_place_and_no_pod_is_restarted(cluster, name, spawn_agent):
    api = cluster.api
    space = Space(api, name)
    add_kindnet(api, "real")
    old = spawn_agent(code_of(SECOND), kubeconfig=cluster.kubeconfig)
    node = api.wait_ready(name)
    space.workload("daemonsets", "daemon", {"tolerations": EVERYTHING, "hostNetwork": True})
    held = only_pod(space, waiting, "the DaemonSet's pod to be held")
    space.run(tolerations=EVERYTHING)
    running = status_of(space.wait_ready())
    assert "providerID" not in node["spec"]
    assert (held["status"]["podIP"], condition(held)["status"]) == ("127.0.0.1", "False")
    old.terminate()
    assert old.wait(10) == 0

    spawn_agent(kubeconfig=cluster.kubeconfig)
    declined = space.wait_ready(held["metadata"]["name"])
    assert declined["status"].keys() & {"podIP", "podIPs"} == set()
    wait_for_addresses(api, name, [("ExternalIP", "127.0.0.1")])
    until(lambda: api.node(name)["spec"].get("providerID") == f"vknode://{name}", "the providerID")
    metadata = api.node(name)["metadata"]
    assert metadata["uid"] == node["metadata"]["uid"]
    assert metadata["labels"]["kubernetes.io/role"] == "agent"
    api.set_condition(space.path("pods", "p"), "Ready", "False")  # so that it must write the pod
    assert status_of(space.wait_ready()) == running
