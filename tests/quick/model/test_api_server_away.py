"""What goes on while the API server is away, in virtual time."""

import asyncio

import anyio
import pytest

from tests.support.model.agents import Agent
from tests.support.model.world import SingleContainers
from tests.support.space import container, status_of
from vknode.kube.errors import ApiError

pytestmark = pytest.mark.usefixtures("virtual_clock")

PROBE = {
    "exec": {"command": ["check"]},
    "periodSeconds": 10,
    "timeoutSeconds": 1,
    "successThreshold": 1,
    "failureThreshold": 1,
}
OUTAGE = range(20, 200)


def with_outage(request):
    async def unless_away(*arguments):
        if int(anyio.current_time()) in OUTAGE:
            raise ApiError(0, "no answer")
        return await request(*arguments)

    return unless_away


async def test_probes_go_on_and_restart_a_container(store, back_end):
    probed_at = []

    class Probed(SingleContainers):
        async def exec(self, run, command, streams):
            probed_at.append(anyio.current_time())
            return int(run.attempt == 0 and anyio.current_time() > 100)

    for verb in ("get", "patch", "delete"):
        setattr(store, verb, with_outage(getattr(store, verb)))
    for verb in ("find", "create", "replace"):
        setattr(store.leases, verb, with_outage(getattr(store.leases, verb)))
    store.create("a", "Always", containers=[container(livenessProbe=PROBE)])
    loop = asyncio.get_running_loop()
    agent = Agent(loop, store, back_end.provider(Probed), "only", healthy=True)
    try:
        await anyio.sleep(OUTAGE.stop - 1)
        assert (back_end.starts["a", "main"], status_of(store.pods["a"])["restartCount"]) == (2, 0)
        assert len([time for time in probed_at if time > OUTAGE.start]) >= 17
        await anyio.sleep(60)
        assert status_of(store.pods["a"])["restartCount"] == 1
    finally:
        agent.crash()
        await asyncio.wait([agent.task])
