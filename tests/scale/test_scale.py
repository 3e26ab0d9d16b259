"""The manual's example of 500 Nodes. It fills a small machine, so no other test runs beside it."""

from tests.support.agents import metric
from tests.support.api import LEASES, condition
from tests.support.manual import blocks, running
from tests.support.waiting import until
from vknode.dev.control_plane.ports import reserve_port


def test_500_nodes_of_a_script_are_ready_run_pods_and_vanish(tmp_path):
    command, script = blocks("Nodes that others create")
    port = reserve_port()
    with running(f"{command} --metrics-addr=127.0.0.1:{port}", tmp_path) as dev:
        at_rest = metric(port, "vknode_tasks")
        dev.sh(script)
        nodes = dev.items("/api/v1/nodes")
        assert [condition(node)["status"] for node in nodes] == ["True"] * 500
        assert len({pod["spec"]["nodeName"] for pod in dev.items("/api/v1/pods")}) == 500

        for node in nodes:  # one request for them all can outlast its timeout
            dev.api.delete(f"/api/v1/nodes/{node['metadata']['name']}")
        dev.sh("kubectl delete deployment many")
        for path in ("/api/v1/nodes", LEASES, "/api/v1/pods"):
            until(lambda path=path: not dev.items(f"{path}?limit=1"), f"no {path}", timeout=120)
        until(lambda: metric(port, "vknode_tasks") <= at_rest + 5, "the nodes' tasks to end")
