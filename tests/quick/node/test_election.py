"""Failover between real agents."""

import time
from datetime import datetime, timedelta

import anyio
import pytest

from tests.support.waiting import until
from vknode.concurrency.calls import Calls
from vknode.concurrency.leader_deadline import leader_deadline


@pytest.fixture
def leases(space):
    return f"/apis/coordination.k8s.io/v1/namespaces/{space.name}/leases"


@pytest.mark.parametrize("hours", [-1, 1])
def test_a_wall_clock_an_hour_off_changes_nothing(
    control_plane, api, space, start_agent, leases, logs, hours
):
    def renewed():
        now = datetime.now().astimezone() + timedelta(hours=hours)
        renewal = now.isoformat(timespec="microseconds")
        return {"spec": {"holderIdentity": "x_1", "leaseDurationSeconds": 2, "renewTime": renewal}}

    api.create(leases, {"metadata": {"name": f"vknode-{space.name}"}, **renewed()})
    start_agent(
        kubeconfig=control_plane.kubeconfig, leader_elect=True, leader_elect_namespace=space.name
    )
    for _ in range(15):
        api.patch(f"{leases}/vknode-{space.name}", renewed())
        time.sleep(0.2)
    assert (len(logs.named("election.standing_by")), logs.named("election.won")) == (1, [])
    until(lambda: logs.named("election.won"), "the take-over", timeout=10)


async def test_no_call_begins_once_the_leader_deadline_has_passed_even_before_its_timer_fires():
    called = []

    async def call():
        called.append(anyio.current_time())

    with leader_deadline(10) as term:
        await Calls().call("lane", call, 5)
        term._deadline = 0  # as after a pause: the time has come, but the timer has not run
        await Calls().call("lane", call, 60)
    assert called == [0]
