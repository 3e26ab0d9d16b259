"""A sandbox that only its pod can reach, and the wait for its network, in virtual time."""

import anyio
import pytest

from tests.support.space import container
from vknode import Ended, Running, Sandbox


@pytest.fixture
def private(bench, monkeypatch):
    """Gives the bench a private sandbox whose network can be used after 40 s."""

    async def open_sandbox(self, run):
        return Sandbox(addresses=["192.0.2.2"], _name_server="192.0.2.53")

    async def wait_for_network(self, run):
        await anyio.sleep_until(40)

    monkeypatch.setattr(bench.runtime, "open_sandbox", open_sandbox)
    monkeypatch.setattr(bench.runtime, "_wait_for_network", wait_for_network)
    return bench


async def test_containers_wait_for_the_network_and_its_address_is_not_reported(private):
    async with private.pod(containers=[container()]):
        await anyio.sleep(60)
    assert private.order("start") == [(40, "main")]
    assert (type(private.state), private.state.addresses) == (Running, ())


async def test_a_pod_that_waits_for_its_network_stops_at_once(private):
    async with private.pod(containers=[container()]):
        await anyio.sleep_until(10)
        end = await private.provider.stop(private.run, 30)
        assert (type(end), anyio.current_time()) == (Ended, 10)
        await anyio.sleep(60)
    assert private.order("start") == []
