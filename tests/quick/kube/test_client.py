"""Answers that a load balancer or an overloaded server gives."""

from contextlib import asynccontextmanager

import anyio
import pytest
from aiohttp import test_utils, web

from vknode.kube.connection import connect
from vknode.kube.errors import ApiError
from vknode.kube.kubeconfig import Target

pytestmark = pytest.mark.real_time


@asynccontextmanager
async def client_of(*answers):
    times = []

    async def answer(request):
        times.append(anyio.current_time())
        return web.Response(**answers[len(times) - 1])

    async with (
        test_utils.RawTestServer(answer, host="127.0.0.1") as server,
        connect(lambda: Target("c", {"server": str(server.make_url("/"))}, {}), 2) as connection,
    ):
        yield connection.heartbeats, times


def busy(seconds):
    return {"status": 429, "text": "Too many requests", "headers": {"Retry-After": seconds}}


async def test_retry_after_is_waited_out():
    async with client_of(busy("1"), {"text": '{"a": 1}'}) as (client, times):
        assert await client.get("/x") == {"a": 1}
    assert times[1] - times[0] >= 1


async def test_a_retry_after_past_the_deadline_is_an_error():
    async with client_of(busy("3600")) as (client, _):
        with pytest.raises(ApiError, match="429: Too many requests"), anyio.fail_after(30):
            await client.get("/x")


async def test_a_server_of_another_kind_is_named_as_such():
    async with client_of({"text": "<html>"}) as (client, _):
        with pytest.raises(ApiError, match="does not answer like an API server"):
            await client.get("/version")
