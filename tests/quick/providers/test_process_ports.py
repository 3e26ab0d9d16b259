"""Which listeners a pod under a shim may be probed at. The test's process is the stranger."""

import os
import socket
import sys
from contextlib import asynccontextmanager
from dataclasses import replace
from types import SimpleNamespace

import anyio
import psutil
import pytest

from tests.support.raw_http import raw_server, redirect
from vknode import Run
from vknode.dev.control_plane.ports import reserve_port
from vknode.host import listeners, sockets
from vknode.host.listeners import Listener, reached_at
from vknode.host.runtime import ShimRuntime
from vknode.providers.process import descendants

pytestmark = pytest.mark.real_time

POD = Run(key=f"vk1-{'0' * 10}-{'0' * 16}-0")
MAIN = Run(key=f"{POD.key}-0-0", container="main")
TAKEN = "belongs to another process"
SERVER = """
import os, socket, sys
address, port, answer, directory = sys.argv[1:]
if os.fork():
    os.execvp("sleep", ["sleep", "60"])
os.setsid()
if os.fork():
    sys.exit()
family = socket.AF_INET6 if ":" in address else socket.AF_INET
server = socket.create_server((address, int(port)), family=family, reuse_port=True)
open(f"{directory}/up", "w").close()
server.settimeout(60)
while True:
    peer = server.accept()[0]
    peer.send(answer.encode())
"""


class Runtime(ShimRuntime):
    def shim_config(self, pod, name, work):
        work.mkdir(parents=True)
        unset = dict.fromkeys(("namespaces", "user", "capabilities", "no_new_privileges"))
        streams = dict.fromkeys(("tty", "stdin", "stdin_once"), False)
        logs = {"log_size": 1000, "log_files": 2}
        return unset | streams | logs | {"command": pod, "cwd": "/", "env": {"HOME": str(work)}}


class WithoutProc(Runtime):
    def _listeners(self, run, port):
        return descendants.listeners_on(port, self._containers_of_pod(run))


@pytest.fixture
def port():
    return reserve_port()


@pytest.fixture(params=[Runtime, WithoutProc] if sys.platform == "linux" else [WithoutProc])
def serving(request, tmp_path, port, monkeypatch):
    """Runs a pod whose server is a daemon at an address, and gives its runtime."""

    @asynccontextmanager
    async def serving(address, answer="own"):
        context = SimpleNamespace(
            state_dir=tmp_path,
            node_addresses=("127.0.0.2",),
            node={}.get,
            event=print,
            changed=print,
        )
        runtime = request.param(context)
        command = [sys.executable, "-IS", "-c", SERVER, address, str(port), answer, str(tmp_path)]
        async with runtime.lifespan():
            await runtime.start(MAIN, command)
            try:
                with anyio.fail_after(30):
                    while not (tmp_path / "up").exists():  # noqa: ASYNC110
                        await anyio.sleep(0.01)
                if sys.platform == "linux":  # there, psutil takes long over each process
                    pids = [os.getpid(), *processes_of(runtime)]
                    monkeypatch.setattr(psutil, "pids", lambda: pids)
                yield runtime
            finally:
                await runtime.stop(MAIN, 0)

    return serving


def processes_of(runtime):
    shim = psutil.Process(runtime._container(MAIN).status().shim)
    return {process.pid for process in shim.children(recursive=True)}


async def probe(runtime, host, port, kind="tcpSocket"):
    action = {"host": host, "port": port, "scheme": "HTTP"}
    return await runtime.perform(MAIN, {kind: action, "periodSeconds": 1}) or "passed"


async def test_each_address_of_a_port_has_its_own_owner(serving, port):
    with socket.create_server(("127.0.0.1", port)):
        async with serving("::1") as runtime:
            for kind in ("tcpSocket", "httpGet", "grpc"):
                with anyio.fail_after(10):
                    assert TAKEN in await probe(runtime, "127.0.0.1", port, kind)
            assert TAKEN in await probe(runtime, "localhost", port)
            assert await probe(runtime, "::1", port) == "passed"
            assert "does not listen" in await probe(runtime, "127.0.0.2", port)
            with anyio.fail_after(10):
                async with await runtime.port_forward(POD, port) as stream:
                    assert await stream.receive() == b"own"


async def test_a_port_that_is_shared_with_a_stranger_is_not_the_pods(serving, port):
    async with serving("127.0.0.1") as runtime:
        assert await probe(runtime, "127.0.0.1", port) == "passed"
        with socket.create_server(("127.0.0.1", port), reuse_port=True):
            assert TAKEN in await probe(runtime, "127.0.0.1", port)
            with pytest.raises(ConnectionRefusedError, match=TAKEN):
                await runtime.port_forward(POD, port)


async def test_a_redirect_leads_to_no_strangers_port(serving, port):
    with raw_server("127.0.0.1", {}) as stranger:
        answer = redirect(f"http://127.0.0.1:{stranger.port}/").decode()
        async with serving("127.0.0.1", answer) as runtime:
            assert TAKEN in await probe(runtime, "127.0.0.1", port, "httpGet")


async def test_a_named_host_is_checked_only_at_a_port_that_the_pod_declares(serving, port):
    with socket.create_server(("::1", port), family=socket.AF_INET6):
        async with serving("127.0.0.1") as runtime:
            handler = {"tcpSocket": {"host": "::1", "port": port}}
            spec = {"name": "main", "readinessProbe": handler}
            run = replace(MAIN, manifest={"spec": {"containers": [spec]}})
            assert await runtime.perform(run, handler) is None
            spec["ports"] = [{"containerPort": port}]
            assert TAKEN in await runtime.perform(run, handler)


@pytest.mark.skipif(sys.platform != "linux", reason="it needs /proc")
def test_a_kernel_that_refuses_netlink_gives_the_same_sockets(port, monkeypatch):
    with (
        socket.create_server(("127.0.0.1", port)),
        socket.create_server(("::1", port), family=socket.AF_INET6),
    ):
        found = sockets.listening_on(port)
        assert [entry.address for entry in found] == ["127.0.0.1", "::1"]
        monkeypatch.setattr(sockets, "_NETLINK_SOCK_DIAG", -1)
        assert sockets.listening_on(port) == found


@pytest.mark.skipif(sys.platform != "linux", reason="it needs /proc")
@pytest.mark.parametrize("serving", [Runtime], indirect=True)
async def test_a_pod_that_hides_its_files_gets_only_what_no_other_has(serving, port, monkeypatch):
    def hiding(processes):
        ours = of_pod.intersection(processes)
        inodes, hidden = open_sockets(set(processes) - ours)
        return inodes, hidden | ours

    open_sockets = listeners._open_sockets
    monkeypatch.setattr(listeners, "_open_sockets", hiding)
    with socket.create_server(("::1", port), family=socket.AF_INET6):
        async with serving("127.0.0.1") as runtime:
            of_pod = processes_of(runtime)
            assert await probe(runtime, "127.0.0.1", port) == "passed"
            assert TAKEN in await probe(runtime, "::1", port)


@pytest.mark.parametrize(
    ("target", "bound", "reached"),
    [
        ("10.0.0.1", ["127.0.0.1", "0.0.0.0", "::"], "0.0.0.0"),
        ("10.0.0.1", ["0.0.0.0", "10.0.0.1"], "10.0.0.1"),
        ("10.0.0.1", ["::", "::ffff:a00:1"], "::ffff:a00:1"),
        ("10.0.0.1", ["::1", "::"], "::"),
        ("fd00::1", ["0.0.0.0", "::"], "::"),
    ],
)
def test_the_most_specific_listener_gets_a_connection(target, bound, reached):
    found = reached_at(target, [Listener(address, is_own=False) for address in bound])
    assert [listener.address for listener in found] == [reached]
