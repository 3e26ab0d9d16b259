"""Other people's clients, through the real API server. They bring sniffio along, which changes
what anyio allows outside a task, so every test of this suite runs with it installed."""

import base64
import http.client
import json
import socket
from collections import defaultdict
from contextlib import closing
from urllib.parse import urlencode

import aiohttp
import anyio
import kr8s
import pytest
import sniffio  # noqa: F401
from kubernetes import client, config, stream

from tests.support.agents import http_get
from tests.support.api import tls_of
from tests.support.waiting import until
from vknode.dev.control_plane.ports import reserve_port

SCRIPT = ["sh", "-c", "read x; echo $x; echo err >&2; exit 7"]


@pytest.fixture
def served(process, port):
    """A pod that serves HTTP on `port`."""
    process.run(process.sh(f"exec {process.serve(port)}"), terminationGracePeriodSeconds=1)
    process.space.wait_ready()

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    until(listens, "the server")
    return process


def test_the_official_client_execs_and_forwards(served, control_plane, port):
    with config.new_client_from_config(str(control_plane.kubeconfig)) as connection:
        pods, where = client.CoreV1Api(connection), ("p", served.space.name)
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), True)
        shell = stream.stream(
            pods.connect_get_namespaced_pod_exec,
            *where,
            command=SCRIPT,
            _preload_content=False,
            **streams,
        )
        shell.write_stdin("hello\n")
        shell.run_forever(timeout=30)
        assert (shell.read_stdout(), shell.read_stderr(), shell.returncode) == (
            "hello\n",
            "err\n",
            7,
        )

        forward = pods.connect_get_namespaced_pod_portforward
        tunnel = stream.portforward(forward, *where, ports=str(port))
        with closing(http.client.HTTPConnection("pod")) as server:
            server.sock = tunnel.socket(port)
            server.request("GET", "/")
            assert server.getresponse().status == 200


def test_kr8s_execs_and_forwards(served, control_plane, port):
    api = kr8s.api(kubeconfig=str(control_plane.kubeconfig), namespace=served.space.name)
    pod = kr8s.objects.Pod.get("p", api=api)
    done = pod.exec(["sh", "-c", "echo out; echo err >&2; exit 7"], check=False)
    assert (done.stdout, done.stderr, done.returncode) == (b"out\n", b"err\n", 7)
    # With "auto", kr8s may pick a port that a client's connection is using.
    with pod.portforward(port, local_port=reserve_port()) as local:
        assert http_get(local, "/")[0] == 200


async def converse(control_plane, space, path, protocol, request):
    """Send `request` on channel 0, and return what each channel brings until the end."""
    url = f"wss://127.0.0.1:{space.api.port}{space.path('pods', 'p')}/{path}"
    options = {"protocols": [protocol] * bool(protocol), "ssl": tls_of(control_plane.kubeconfig)}
    received, as_text = defaultdict(bytes), "base64" in protocol
    with anyio.fail_after(30):
        async with aiohttp.ClientSession() as session, session.ws_connect(url, **options) as peer:
            if as_text:
                await peer.send_str(f"0{base64.b64encode(request).decode()}")
            else:
                await peer.send_bytes(b"\0" + request)
            async for message in peer:
                assert isinstance(message.data, str) == as_text
                channel, data = int(message.data[0]), message.data[1:]
                received[channel] += base64.b64decode(data) if as_text else data
    return received


@pytest.mark.real_time
async def test_every_websocket_protocol_of_a_kubelet_works(served, control_plane, port):
    async def run(protocol, command):
        query = {"command": command, "stdin": 1, "stdout": 1, "stderr": 1}
        path = f"exec?{urlencode(query, doseq=True)}"
        return await converse(control_plane, served.space, path, protocol, b"hi\n")

    for protocol in ("v4.base64.channel.k8s.io", "channel.k8s.io", "base64.channel.k8s.io", ""):
        failed, succeeded = await run(protocol, SCRIPT), await run(protocol, ["head", "-n1"])
        assert (failed[1], failed[2], succeeded[1]) == (b"hi\n", b"err\n", b"hi\n")
        if protocol.startswith("v4"):
            assert json.loads(failed[3])["details"]["causes"][0]["message"] == "7"
            assert json.loads(succeeded[3])["status"] == "Success"
        else:
            assert (failed[3], succeeded[3]) == (b"command terminated with exit code 7", b"")

    forward = (control_plane, served.space, f"portforward?ports={port}")
    for protocol in ("v4.base64.channel.k8s.io", ""):
        received = await converse(*forward, protocol, b"GET / HTTP/1.0\r\n\r\n")
        assert received[0].startswith(port.to_bytes(2, "little") + b"HTTP/1.0 200")
        assert received[1] == port.to_bytes(2, "little")
    with pytest.raises(aiohttp.WSServerHandshakeError):
        await converse(*forward, "channel.k8s.io", b"")
