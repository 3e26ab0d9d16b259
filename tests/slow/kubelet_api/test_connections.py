"""Callers of the agent's ports cannot use up its descriptors."""

import resource
import socket
from contextlib import ExitStack, closing

import psutil
import pytest

from tests.support.agents import AgentProcess, http_get
from vknode.system.connections import raise_descriptor_limit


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
