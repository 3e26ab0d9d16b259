"""The cluster provider's tests share one remote. Its node is an agent with the process provider."""

import json

import pytest

from tests.support.agents import AgentProcess
from tests.support.remote import Burst, RemotePlane
from tests.support.tools import tool_dir
from tests.support.waiting import until


@pytest.fixture(scope="session")
def remote(control_plane, api, tmp_path_factory):
    """Like an older cluster, it lacks two features that are on by default from Kubernetes 1.33."""
    directory = tmp_path_factory.mktemp("remote")
    config = {"namespaces": "*", "bubblewrap": str(tool_dir("bubblewrap") / "bwrap")}
    config["isolation"] = "none"  # its pods use the tests' Python and files
    (directory / "config.json").write_text(json.dumps(config))
    has_both = int(api.get("/version")["minor"]) >= 33
    gates = ["UserNamespacesSupport", "SupplementalGroupsPolicy"] if has_both else []
    with RemotePlane(control_plane.bin_dir, gates) as plane:
        settings = {
            "kubeconfig": plane.kubeconfig,
            "provider": "process",
            "provider_config": directory / "config.json",
            "state_dir": plane.kubeconfig.with_name("state"),  # its workloads end with it
            "capacity": "cpu=8",
            "disable_taint": True,
            "full_resync_period": "1s",
            "metrics_addr": "off",
            "kubelet_port": 0,
        }
        agent = AgentProcess(settings, directory / "log")
        try:
            plane.api.wait_ready("vknode")
            yield plane
        finally:
            agent.kill()


@pytest.fixture
def burst(remote, space, start_agent, api, name):
    """Each test also checks that deleting its pods leaves none in the remote."""
    burst = Burst(remote, start_agent, name)
    burst.start()
    api.wait_ready(name)
    yield burst
    space.clear()
    if not burst.agent.running:
        burst.start()
    until(lambda: not burst.objects("pods"), "the remote pods to go")
