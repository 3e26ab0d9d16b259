"""Pods of `process` with `network: pod`, under a real agent that is root or an ordinary user."""

import os
import shlex
import socket
import subprocess
import sys
from contextlib import suppress
from urllib.parse import urlsplit

import pytest
import yaml

from tests.support import agents
from tests.support.host import checked_host
from tests.support.network_host import (
    AS_ORDINARY_USER,
    HOST_ADDRESS,
    NetworkHost,
    wait_until_ended,
)
from tests.support.space import status_of, waiting
from tests.support.tools import tool_dir
from tests.support.waiting import until
from vknode.dev.control_plane.ports import reserve_port
from vknode.host.network.addresses import NAME_SERVER_ADDRESS, POD_ADDRESS
from vknode.host.network.protocol import VERSION, Catalogue, encode_line
from vknode.host.shim.network import short_address

POD_IP = [{"name": "IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}]
OFTEN = {"periodSeconds": 1, "timeoutSeconds": 20}
GRPC_SERVER = """
import asyncio
from grpclib.health.service import Health
from grpclib.server import Server
async def main():
    await Server([Health()]).start("0.0.0.0", 9000)
    await asyncio.sleep(600)
asyncio.run(main())
"""


@pytest.fixture
def machine(tmp_path_factory):
    with NetworkHost(tmp_path_factory.mktemp("host")) as machine:
        yield machine


@pytest.fixture
def user():
    return "root"


@pytest.fixture
def node(request, machine, user, agent_settings, tmp_path, monkeypatch):
    """Gives a Host whose agent runs on the machine, and checks that no gateway is left."""
    words = [*machine.enter, *(AS_ORDINARY_USER if user == "ordinary" else ()), agents.VKNODE]
    wrapper = tmp_path / "wrapped"
    wrapper.write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
    wrapper.chmod(0o755)
    monkeypatch.setattr(agents, "VKNODE", str(wrapper))
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/pasta").symlink_to(tool_dir("passt") / "pasta")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)

    agent_settings |= {"kubelet_port": reserve_port(), "node_ip": "127.0.0.1"}
    machine.lead_in(agent_settings["kubelet_port"])
    machine.lead_out(urlsplit(server_of(agent_settings["kubeconfig"])).port)
    yield from checked_host(request, network="pod")
    until(lambda: not machine.helpers(), "the gateways to end")


def server_of(kubeconfig):
    return yaml.safe_load(kubeconfig.read_text())["clusters"][0]["cluster"]["server"]


def send_catalogues(node):
    """Gives each gateway a catalogue, for which its containers wait."""
    catalogue = Catalogue(domain="cluster.local").encode()
    for path in node.state.glob("gateways/*"):
        with suppress(OSError), socket.socket(socket.AF_UNIX) as peer:
            peer.settimeout(30)
            with short_address(path) as address:
                peer.connect(address)
            peer.sendall(encode_line(version=VERSION, serve=True))
            peer.sendall(encode_line(catalogue=catalogue))
            peer.recv(100)


def ready(node, name="p", restarts=0):
    def is_ready():
        send_catalogues(node)
        statuses = node.space.pod(name)["status"].get("containerStatuses", ())
        are_ready = [status["ready"] and status["restartCount"] == restarts for status in statuses]
        return are_ready and all(are_ready)

    try:
        until(is_ready, f"pod {name} to be ready", 60)
    except AssertionError as error:
        raise AssertionError(node.space.pod(name)["status"]) from error
    return node.space.pod(name)


def shown(node, script, *options, pod="p"):
    done = node.kubectl("exec", pod, *options, "--", "sh", "-c", script)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode()


def server(node, text, address="80", name="main", **fields):
    script = f"echo {text} > index.html; busybox httpd -f -p {address} &"
    return node.idler(script, name, **fields)


def forwarded_page(node, port):
    forward = node.begin("port-forward", "p", f":{port}")
    local_port = int(forward.stdout.readline().split()[2].split(b":")[1])
    _, text = agents.http_get(local_port, "/")
    return text


@pytest.mark.parametrize(
    ("confinement", "user"),
    [
        ("sandbox", "ordinary"),
        ("none", "root"),
        ("none", "ordinary"),
        ("no bubblewrap", "root"),
        ("no bubblewrap", "ordinary"),
    ],
)
def test_each_pod_has_its_own_ports_and_localhost_and_reaches_what_the_host_does(
    node, machine, user, confinement
):
    config = {"isolation": "sandbox" if confinement == "sandbox" else "none"}
    if confinement == "no bubblewrap":
        config["bubblewrap"] = "not-installed"
    node.start(**config)
    outside = machine.listen(HOST_ADDRESS)
    private = machine.listen("127.0.0.1")
    probe = {"readinessProbe": {"httpGet": {"port": 80}} | OFTEN}
    unprivileged = {"capabilities": {"drop": ["NET_ADMIN"]}}
    beside = node.idler(name="beside", env=POD_IP, securityContext=unprivileged)
    node.run(server(node, "first", **probe), beside)
    node.run(server(node, "second", **probe), name="other", dnsPolicy="Default")
    assert "podIP" not in ready(node)["status"]
    ready(node, "other")

    script = f"""
        id -u; echo $IP; getent ahostsv4 $(hostname) | head -1 | cut -d' ' -f1
        busybox wget -qO- http://127.0.0.1; busybox wget -qO- http://$IP
        getent hosts files | cut -d' ' -f1
        busybox nc 127.0.0.1 {private.getsockname()[1]} </dev/null || echo refused
        busybox ip link set lo down || echo denied
        echo hello | busybox nc -w1 {HOST_ADDRESS} {outside.getsockname()[1]} >/dev/null 2>&1 &
    """
    uid = "0" if user == "root" else "1000"
    expected = [uid, POD_ADDRESS, POD_ADDRESS, "first", "first", "192.0.2.7", "refused", "denied"]
    assert shown(node, script, "-c", "beside").split() == expected
    with outside.accept()[0] as caller:
        assert caller.recv(100) == b"hello\n"
    searches = f"{node.space.name}.svc.cluster.local svc.cluster.local cluster.local site.test"
    cluster_first = f"search {searches}\nnameserver {NAME_SERVER_ADDRESS}\noptions ndots:5\n"
    assert shown(node, "cat /etc/resolv.conf", "-c", "main") == cluster_first
    script = "busybox wget -qO- http://127.0.0.1; cat /etc/resolv.conf"
    default = f"search site.test\nnameserver {NAME_SERVER_ADDRESS}\n"
    assert shown(node, script, pod="other") == f"second\n{default}"


def test_probes_hooks_and_port_forward_reach_the_pod_also_under_the_next_agent(node, machine):
    of_host = machine.listen(HOST_ADDRESS)
    machine.listen("127.0.0.1", 82)
    grpc = node.sh("", "grpc", readinessProbe={"grpc": {"port": 9000}} | OFTEN)
    grpc["command"] = [sys.executable, "-c", GRPC_SERVER]
    on_loopback = server(
        node,
        "private",
        "127.0.0.1:81",
        "loopback",
        startupProbe={"tcpSocket": {"host": "localhost", "port": 81}, "failureThreshold": 60}
        | OFTEN,
        readinessProbe={"httpGet": {"host": "localhost", "port": 81}} | OFTEN,
    )
    to_host = {"tcpSocket": {"host": HOST_ADDRESS, "port": of_host.getsockname()[1]}}
    main = node.idler(
        "mkdir sub; touch sub/index.html; busybox httpd -f -vv -p 80 &",
        startupProbe=to_host | OFTEN,
        readinessProbe={"httpGet": {"port": 80, "path": "/sub"}} | OFTEN,  # it is redirected
        lifecycle={"preStop": {"httpGet": {"port": 80, "path": "/goodbye"}}},
        securityContext={"runAsUser": 1234},
    )
    own_resolver = {"dnsPolicy": "None", "dnsConfig": {"nameservers": ["192.0.2.53"]}}
    node.run(main, on_loopback, grpc, terminationGracePeriodSeconds=2, **own_resolver)
    elsewhere = {"tcpSocket": {"host": "127.0.0.1", "port": 82}} | OFTEN
    node.run(node.idler(readinessProbe=elsewhere), name="deaf")
    ready(node)
    assert shown(node, "id -u; cat /etc/resolv.conf") == "1234\nnameserver 192.0.2.53\n"
    until(lambda: "deaf" in str(node.space.events("Unhealthy")), "the other pod's probe to fail")
    assert not status_of(node.space.pod("deaf"))["ready"]

    node.agent.kill()
    node.start(network="host")
    probed = node.logs("-c", "main").count("url:/sub/")
    until(lambda: node.logs("-c", "main").count("url:/sub/") > probed, "another probe")
    assert forwarded_page(node, 81) == "private\n"
    assert "podIP" not in ready(node)["status"]
    log = node.begin("logs", "--follow", "p", "-c", "main")
    log.stdout.readline()
    node.space.delete()
    assert b"url:/goodbye" in log.stdout.read()


def test_a_pod_on_the_hosts_network_stays_there_when_the_config_changes(node, machine):
    node.start(network="host")
    main = node.sh("readlink /proc/self/ns/net; until test -e go; do sleep 0.1; done")
    node.run(main)
    ready(node)
    before = until(node.logs, "its output")
    node.agent.kill()
    node.start()
    node.kubectl("exec", "p", "--", "touch", "go")
    assert ready(node, restarts=1)["status"]["podIP"] == "127.0.0.1"
    assert until(node.logs, "its output") == before
    assert not machine.helpers()


@pytest.mark.parametrize("user", ["ordinary"])
def test_a_pod_whose_gateway_dies_starts_afresh_and_an_orphans_gateway_is_swept(node, machine):
    probe = {"readinessProbe": {"tcpSocket": {"port": 80}} | OFTEN}
    first = [node.sh("true", "first")]
    node.run(server(node, "up", **probe), node.idler(name="beside"), initContainers=first)
    ready(node)
    helpers = machine.helpers()
    (gateway,) = [process for process in helpers if process.children()]
    gateway.kill()
    wait_until_ended(helpers)
    pod = ready(node, restarts=1)
    assert pod["status"]["initContainerStatuses"][0]["restartCount"] == 1
    assert shown(node, "busybox wget -qO- http://127.0.0.1", "-c", "beside") == "up\n"

    helpers = machine.helpers()
    node.agent.kill()
    node.space.delete(grace=0)
    node.start()
    wait_until_ended(helpers)


def test_a_host_that_lacks_something_holds_pods_and_doctor_says_what(node, machine, agent_settings):
    node.start(allowHostNamespaces=True)
    node.run(node.idler(ports=[{"containerPort": 80, "hostPort": 8080}]), name="port")
    assert "hostPort" in waiting(node.space.wait_reason("Refused", "port"))["message"]
    subprocess.run([*machine.enter, "mount", "-t", "tmpfs", "tmpfs", "/dev/net"], check=True)
    node.run(node.idler(), name="late")
    events = until(lambda: node.space.events("FailedCreatePodSandBox"), "the Event")
    assert "/dev/net/tun cannot be opened" in str(events)

    node.agent.kill()
    config = {"provider": "process", "provider_config": node.directory / "provider.json"}
    report = agents.run_vknode("doctor", *agents.flags(agent_settings | config)).stdout
    (line,) = [line for line in report.splitlines() if "/dev/net/tun cannot be opened" in line]
    assert "FAIL" in line
    node.start(allowHostNamespaces=True)
    node.run(node.idler())
    node.run(node.idler(), name="host", hostNetwork=True)
    assert "module tun" in waiting(node.space.wait_reason("Refused"))["message"]
    node.space.wait_ready("host")
