"""Async tests run in virtual time unless marked `real_time`. Cluster tests are plain functions."""

import base64
import os
import signal
import socket
import uuid
from datetime import UTC, datetime, timedelta

import anyio
import hypothesis
import pytest
import structlog

# This comes before their first import, so that a failed assertion there shows its values.
pytest.register_assert_rewrite("tests.shared", "tests.support")

from tests.support.agents import AgentProcess, AgentThread
from tests.support.api import Api
from tests.support.cloud import Cloud
from tests.support.host import checked_host
from tests.support.kubelet import Kubelet
from tests.support.proxy import Proxy
from tests.support.space import Space
from tests.support.virtual_time import VirtualTimeLoop
from vknode.dev.control_plane.ports import reserve_port
from vknode.settings.sources import GO_SPELLINGS
from vknode.system import clock

WEBHOOKS = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations"

# Under nohup, the programs that the tests start would otherwise ignore this signal too.
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture
def anyio_backend(request):
    if request.node.get_closest_marker("real_time"):
        return "asyncio"
    return "asyncio", {"loop_factory": VirtualTimeLoop}


@pytest.fixture(autouse=True)
def _clean_environment(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith(("VKNODE_", "KUBERNETES_", "OTEL_")) or name in GO_SPELLINGS:
            monkeypatch.delenv(name)
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "no-kubeconfig"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


class Logs(list):
    def named(self, event):
        return [line for line in self if line["event"] == event]


@pytest.fixture(autouse=True)
def logs():
    """What this process logs, at info and above."""
    lines = Logs()

    def keep(_, level, line):
        lines.append(line)
        print(level, line)
        raise structlog.DropEvent

    structlog.configure(
        processors=[structlog.processors.format_exc_info, keep],
        wrapper_class=structlog.make_filtering_bound_logger("info"),
    )
    return lines


@pytest.fixture(scope="session")
def api(control_plane):
    return Api(control_plane.kubeconfig)


@pytest.fixture
def name(api):
    """A node name of this test's own."""
    name = f"n-{uuid.uuid4().hex[:8]}"
    yield name
    api.delete(f"/api/v1/nodes/{name}")


@pytest.fixture
def node_kubeconfig(control_plane, name):
    return control_plane.kubeconfig_for(f"system:node:{name}", groups=["system:nodes"])


@pytest.fixture
def agent_settings(name, node_kubeconfig):
    ports = {"metrics_addr": "off", "kubelet_port": 0}
    return {"kubeconfig": node_kubeconfig, "node_name": name, **ports}


@pytest.fixture
def start_agent(agent_settings, logs):
    """Starts `vknode.serve` in a thread, as `system:node:NAME`."""
    agents = []

    def start(provider=None, **settings):
        agents.append(AgentThread(provider, agent_settings | settings))
        return agents[-1]

    yield start
    for agent in agents:
        agent.stop()
    assert [line for line in logs.named("task.crashed") if line["task"] != "provider"] == []


@pytest.fixture
def spawn_agent(agent_settings, tmp_path):
    """Starts the `vknode` command, as `system:node:NAME`."""
    agents = []

    def spawn(variables=None, **settings):
        log, env = tmp_path / f"log-{len(agents)}", os.environ | (variables or {})
        agents.append(AgentProcess(agent_settings | settings, log, env=env))
        return agents[-1]

    yield spawn
    for agent in agents:
        agent.kill()
        print(agent.output)


@pytest.fixture
def proxy(node_kubeconfig, tmp_path):
    """A faulty path to the API server, with a kubeconfig that takes it."""
    with Proxy.for_kubeconfig(node_kubeconfig, tmp_path / "proxied") as proxy:
        yield proxy


@pytest.fixture
def hold_up(control_plane, api, name):
    """Makes updates of a resource hang, for objects with our node's hostname label."""

    def hold_up(resource):
        ca = (control_plane.kubeconfig.parent / "ca.crt").read_bytes()
        rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["UPDATE"]}
        webhook = {
            "name": "mute.example.com",
            "clientConfig": {
                "url": f"https://127.0.0.1:{mute.getsockname()[1]}",
                "caBundle": base64.b64encode(ca).decode(),
            },
            "objectSelector": {"matchLabels": {"kubernetes.io/hostname": name}},
            "rules": [rule | {"resources": [resource]}],
            "timeoutSeconds": 30,
            "sideEffects": "None",
            "admissionReviewVersions": ["v1"],
        }
        api.create(WEBHOOKS, {"metadata": {"name": name}, "webhooks": [webhook]})
        return mute

    with socket.create_server(("127.0.0.1", 0)) as mute:
        mute.settimeout(30)
        yield hold_up
        api.delete(f"{WEBHOOKS}/{name}")


@pytest.fixture
def space(api, name):
    """A namespace of this test's own, whose pods go to this test's node."""
    space = Space(api, name)
    yield space
    space.clear()


@pytest.fixture
def virtual_clock(monkeypatch):
    """Makes the wall clock follow the event loop's."""
    epoch = datetime(2030, 1, 1, tzinfo=UTC)
    monkeypatch.setattr(clock, "now", lambda: epoch + timedelta(seconds=anyio.current_time()))


@pytest.fixture
def kubelet(control_plane):
    """Makes an administrator's client of a kubelet port."""
    return lambda port: Kubelet(port, control_plane.kubeconfig)


@pytest.fixture
def manage(control_plane, name, start_agent):
    """Starts an agent that manages the Nodes with the label `pool=NAME`."""
    settings = {"kubeconfig": control_plane.kubeconfig, "manage_nodes": f"pool={name}"}
    return lambda **more: start_agent(**settings, **more)


@pytest.fixture
def cloud():
    cloud = Cloud()
    yield cloud
    assert cloud.overlaps == [], "calls for one run overlapped"


@pytest.fixture
def process(request):
    """Its pods have no sandbox, so that they can share files with the test."""
    yield from checked_host(request, isolation="none")


@pytest.fixture
def sandboxed(request):
    yield from checked_host(request)


@pytest.fixture
def port():
    return reserve_port()


@pytest.fixture
def is_root():
    return os.geteuid() == 0
