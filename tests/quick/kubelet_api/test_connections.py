"""Callers of the agent's ports cannot use up its descriptors."""

import socket
import subprocess
from contextlib import ExitStack

import pytest

from tests.support.echo import Echo
from tests.support.waiting import until
from vknode.kubelet_api import server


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
