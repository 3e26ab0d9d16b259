"""Callers of the agent's ports cannot use up its descriptors."""

import resource
import socket
import subprocess
from contextlib import ExitStack, closing

import psutil
import pytest

from tests.support.agents import AgentProcess, http_get
from tests.support.echo import Echo
from tests.support.waiting import until
from vknode.connections import raise_descriptor_limit
from vknode.kubelet_api import server


@pytest.fixture
def limited(agent_settings, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 1024))

    settings = agent_settings | {"metrics_addr": "127.0.0.1:0", "provider": "mock"}
    with AgentProcess(settings, tmp_path / "log", preexec_fn=limit) as agent:
        yield agent
        agent.kill()


def test_a_flood_of_silent_callers_leaves_room_for_pods_and_for_other_callers(
    limited, space, kubelet
):
    raise_descriptor_limit()
    port, health = (
        limited.wait_logged(f"{name}.listening")["port"] for name in ("kubelet_api", "health")
    )
    agent, client = psutil.Process(limited.pid), kubelet(port)
    assert agent.rlimit(resource.RLIMIT_NOFILE) == (1024, 1024)
    space.run("first")
    space.wait_ready("first")
    with ExitStack() as stack:
        follow = stack.enter_context(closing(client.connect()))
        follow.request("GET", f"/containerLogs/{space.name}/first/main?follow=true")
        log = follow.getresponse()
        for number in range(1100):
            stack.enter_context(socket.create_connection(("127.0.0.1", health), timeout=30))
            peer = stack.enter_context(socket.create_connection(("127.0.0.1", port), timeout=30))
            if number % 5 == 0:
                stack.enter_context(client.tls.wrap_socket(peer))
        assert (client.get("/healthz")[0], http_get(health, "/healthz")[0]) == (200, 200)
        assert agent.num_fds() < 256
        space.run("second")
        space.wait_ready("second")
        space.delete("first")
        assert b"has exited" in log.read(), "a connection with a request was closed"


def test_forwarded_connections_count_and_are_given_back(
    start_agent, space, port_forward, monkeypatch
):
    monkeypatch.setattr(server, "connection_budget", lambda: 3)
    start_agent(Echo)
    space.run()
    space.wait_ready()
    kubectl, port = port_forward()
    for _ in range(5):
        with socket.create_connection(("127.0.0.1", port), timeout=30) as peer:
            peer.sendall(b"hello")
            assert peer.makefile("rb").read() == b"hello"
    with ExitStack() as stack:
        for _ in range(3):
            stack.enter_context(socket.create_connection(("127.0.0.1", port), timeout=30))
        until(lambda: kubectl.poll() is not None, "kubectl to give up")
    assert "all 3 of the agent's connections are in use" in kubectl.stderr.read()


@pytest.fixture
def port_forward(control_plane, space):
    def start():
        command = [control_plane.bin_dir / "kubectl", f"--kubeconfig={control_plane.kubeconfig}"]
        command += [f"--cache-dir={control_plane.kubeconfig.parent}/cache", "-n", space.name]
        command += ["port-forward", "--address=127.0.0.1", "p", ":7"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        kubectl = stack.enter_context(subprocess.Popen(command, **pipes))
        stack.callback(kubectl.kill)
        return kubectl, int(kubectl.stdout.readline().split(":")[1].split()[0])

    with ExitStack() as stack:
        yield start
