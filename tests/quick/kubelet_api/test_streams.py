"""Exec, attach and port-forward at the kubelet port, with a provider that echoes."""

from contextlib import closing, suppress

import aiohttp
import anyio
import pytest

from tests.support.echo import Echo
from vknode.kubelet_api import commands


@pytest.fixture
def serve(start_agent, api, name, space, kubelet):
    def serve(**settings):
        start_agent(Echo, **settings)
        node = api.wait_ready(name)
        space.run()
        space.wait_ready()
        return kubelet(node["status"]["daemonEndpoints"]["kubeletEndpoint"]["Port"])

    return serve


@pytest.mark.real_time
async def test_port_forward_over_websocket_has_data_and_errors_for_each_port(serve, name):
    client, received = serve(), dict.fromkeys(range(4), b"")
    url = f"wss://127.0.0.1:{client.port}/portForward/{name}/p?port=7,258"
    with anyio.fail_after(30):
        async with (
            aiohttp.ClientSession() as session,
            session.ws_connect(url, protocols=["v4.channel.k8s.io"], ssl=client.tls) as socket,
        ):
            await socket.send_bytes(b"\0hello")
            async for message in socket:
                received[message.data[0]] += message.data[1:]
    assert received == {
        0: b"\7\0hello",
        1: b"\7\0",
        2: b"\2\1",
        3: b"\2\1cannot forward to port 258: only 7 echoes",
    }


@pytest.mark.real_time
@pytest.mark.parametrize(("size", "echoed"), [(2**20 - 10, True), (2**20 + 10, False)])
async def test_a_websocket_message_past_the_limit_ends_the_connection(serve, name, size, echoed):
    client, received = serve(), b""
    url = f"wss://127.0.0.1:{client.port}/exec/{name}/p/main?command=echo&input=1&output=1"
    with anyio.fail_after(30), suppress(ConnectionError):
        async with (
            aiohttp.ClientSession() as session,
            session.ws_connect(url, protocols=["v4.channel.k8s.io"], ssl=client.tls) as socket,
        ):
            await socket.send_bytes(b"\0" + b"x" * size)
            async for message in socket:
                received += message.data if message.type is aiohttp.WSMsgType.BINARY else b""
    assert (b"xxx" in received) == echoed


def test_an_exec_in_which_nothing_passes_is_ended_with_the_reason(serve, control_plane, name):
    serve(stream_idle_timeout="1s")
    with pytest.raises(RuntimeError, match="no data has passed for 1s"):
        control_plane.kubectl("--namespace", name, "exec", "p", "--", "hang")


def test_a_spdy_client_that_opens_no_streams_is_hung_up_on(serve, name, monkeypatch):
    monkeypatch.setattr(commands, "HANDSHAKE_TIMEOUT", 0.2)
    with closing(serve().connect()) as server:
        server.connect()
        server.sock.sendall(
            f"POST /exec/{name}/p/main?command=hang&output=1 HTTP/1.1\r\nHost: node\r\n"
            "Connection: Upgrade\r\nUpgrade: SPDY/3.1\r\n"
            "X-Stream-Protocol-Version: v4.channel.k8s.io\r\n\r\n".encode()
        )
        with server.sock.makefile("rb") as answer:
            assert answer.read().startswith(b"HTTP/1.1 101 ")
