"""Probes and hooks that talk to real servers."""

import socket
from types import SimpleNamespace

import aiohttp
import anyio
import pytest
from aiohttp import web
from grpclib.health.check import ServiceStatus
from grpclib.health.service import Health
from grpclib.server import Server

from vknode import Run
from vknode.containers.probes.handlers import perform
from vknode.containers.probes.verdicts import CheckFailed

pytestmark = pytest.mark.real_time


class Named:
    def __mapping__(self):
        return {"/app/Method": None}


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


def target(listener, **fields):
    return {"host": "127.0.0.1", "port": listener.getsockname()[1], **fields}


async def test_a_grpc_probe_passes_only_while_its_service_is_serving(listener):
    status = ServiceStatus()
    server = Server([Health({Named(): [status]})])
    await server.start(sock=listener)
    probe, unknown = ({"grpc": target(listener, service=name)} for name in ("app", "other"))
    try:
        status.set(True)
        await perform(None, None, probe)
        status.set(False)
        with pytest.raises(CheckFailed, match="NOT_SERVING"):
            await perform(None, None, probe)
        with pytest.raises(CheckFailed, match="NOT_FOUND"):
            await perform(None, None, unknown)
    finally:
        server.close()
        await server.wait_closed()
    with pytest.raises(CheckFailed, match="Connect call failed"):
        await perform(None, None, probe)


async def test_an_http_hook_has_no_time_limit_of_its_own(listener, monkeypatch):
    async def slowly(request):
        await anyio.sleep(0.3)
        answered.set()
        return web.Response()

    monkeypatch.setattr(aiohttp.client, "DEFAULT_TIMEOUT", aiohttp.ClientTimeout(total=0.01))
    runner, answered = web.ServerRunner(web.Server(slowly)), anyio.Event()
    await runner.setup()
    await web.SockSite(runner, listener).start()
    try:
        runtime = SimpleNamespace(context=SimpleNamespace(node={}.get, event=print))
        await perform(runtime, Run(key="k"), {"httpGet": target(listener, scheme="HTTP")})
        assert answered.is_set()
    finally:
        await runner.cleanup()
