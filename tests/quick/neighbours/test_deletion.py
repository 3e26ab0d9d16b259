"""`--delete-node-on-exit` leaves no Node behind in silence."""


def test_a_node_that_may_not_be_deleted_is_named(api, name, spawn_agent):
    agent = spawn_agent(delete_node_on_exit=True)
    api.wait_ready(name)
    agent.terminate()
    assert agent.wait(20) == 1
    assert f"`kubectl delete node`: {name}\n" in agent.output
    assert "a ServiceAccount can" in agent.output
