"""An upgrade of the chart, and the end of the cluster. They come last, so one cluster serves."""

import pytest

from tests.kind.cluster import (
    REAL_NODES,
    addresses,
    documented,
    leader,
    refused_routes,
    run_of,
    uninstall_chart,
    wait_for_node,
    wait_for_successor,
)
from tests.support.releases import SECOND, checkout_of
from tests.support.waiting import until

pytestmark = pytest.mark.usefixtures("diagnosis")


@pytest.fixture
def old_release(machine):
    """Installs release 0.2.0 from its own chart, with the image of its own Dockerfile."""
    source = checkout_of(SECOND)
    machine.sh("make kind-load")
    machine.sh_on_kind(f"""
        docker build --tag=vknode:old {source}
        kind load docker-image --name=vknode vknode:old
        helm install vknode {source}/deploy/chart --namespace=vknode --create-namespace --wait \\
            --set=image.tag=old
    """)
    wait_for_node(machine, "vknode")
    yield
    uninstall_chart(machine)


def test_an_upgrade_gives_the_node_the_new_defaults_and_leaves_its_pod_alone(machine, old_release):
    machine.sh(documented("kubectl run hello"))
    old_node = machine.get("node/vknode")
    old_leader = leader(machine)
    run = run_of(machine, "hello")
    assert "providerID" not in old_node["spec"]
    assert refused_routes(machine), "the old release's address should be one that kindnet refuses"

    machine.sh_on_kind("helm upgrade vknode deploy/chart --namespace=vknode --reset-values --wait")

    def old_agents():
        pods = machine.items("pods", "--namespace=vknode")
        return [pod for pod in pods if pod["spec"]["containers"][0]["image"] == "vknode:old"]

    until(lambda: not old_agents(), "the old release's agents to be gone", timeout=90)
    node = wait_for_successor(machine, old_leader)
    assert node["metadata"]["uid"] == old_node["metadata"]["uid"]
    assert node["spec"]["providerID"] == "vknode://vknode"
    assert list(addresses(node)) == ["ExternalIP"]
    assert refused_routes(machine) == []
    machine.kubectl("logs", "hello")
    assert run_of(machine, "hello") == run


def test_kind_down_deletes_the_cluster_and_no_target_has_written_the_users_kubeconfig(machine):
    containers = "docker ps --all --format={{.Names}}"
    machine.sh("make kind-up")
    assert sorted(machine.sh(containers).split()) == list(REAL_NODES)
    machine.sh(documented("make kind-down"))
    assert machine.sh(containers) == ""
    assert machine.sh("find ~ -path '*/.kube/config'") == ""
