"""`--delete-node-on-exit` leaves no Node behind in silence."""

from tests.support.waiting import until


def nodes_of(api, name):
    names = (node["metadata"]["name"] for node in api.get("/api/v1/nodes")["items"])
    return [found for found in names if found.startswith(name)]


def test_no_node_stays_when_the_agent_is_stopped_while_it_registers(
    api, control_plane, name, spawn_agent
):
    agent = spawn_agent(kubeconfig=control_plane.kubeconfig, nodes=40, delete_node_on_exit=True)
    for _ in range(100_000):  # with no pause, so that the signal comes in the middle
        if api.node(f"{name}-0") or agent.poll() is not None:
            break
    agent.terminate()
    code = agent.wait(20)
    left = nodes_of(api, name)
    for node in left:
        api.delete(f"/api/v1/nodes/{node}")
    assert (code, left) == (0, [])


def test_a_node_that_cannot_be_deleted_in_time_is_named(api, name, proxy, spawn_agent):
    agent = spawn_agent(kubeconfig=proxy.kubeconfig, delete_node_on_exit=True)
    api.wait_ready(name)
    until(lambda: api.lease(name), "the lease")
    proxy.cut()
    agent.terminate()
    assert agent.wait(20) == 1
    assert f"`kubectl delete node`: {name}\n" in agent.output
