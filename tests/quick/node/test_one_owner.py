"""Each node has one agent, whatever other agents there are."""

import anyio
import pytest

from tests.support.leases import Agent, LeaseStore
from vknode import FatalError


@pytest.mark.parametrize("successor_has_left", [False, True])
async def test_an_agent_that_has_been_replaced_leaves(virtual_clock, successor_has_left):
    store = LeaseStore()
    first, second = Agent(store, "first"), Agent(store, "second")
    await first.waited()
    assert await second.waited() == 40
    if successor_has_left:
        await second.lease.release()
    await anyio.sleep(1)
    theirs = store.lease
    assert first.lease.tenure.is_overdue
    with pytest.raises(FatalError, match="another agent took over"):
        await first.lease.sync()
    assert store.lease is theirs
