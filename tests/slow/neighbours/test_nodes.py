"""What the agent's Nodes look like to the rest of the cluster, and which Nodes it leaves alone."""

import time

from tests.support.api import seconds
from tests.support.cloud import Cloud
from tests.support.waiting import until


def test_a_stopped_agent_can_come_back_to_a_node_that_the_mock_matches(
    api, name, manage, start_agent, logs
):
    cloud = Cloud()
    own = {"node_labels": f"pool={name}", "lease_duration": "1s"}
    first = start_agent(cloud.provider, **own)
    until(lambda: api.lease(name), "the lease")
    first.stop()
    manage(lease_duration="1s")
    until(lambda: logs.named("node.left_alone"), "the mock to decline")
    time.sleep(2.5)  # the lease has now been silent for longer than it lasts
    returned_at = time.time()
    again = start_agent(cloud.provider, **own)
    until(lambda: seconds(api.lease(name)["spec"]["renewTime"]) > returned_at + 1, "its renewals")
    assert again.running
    assert not logs.named("node.taken")
