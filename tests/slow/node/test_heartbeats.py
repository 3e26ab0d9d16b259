"""The lease on a real API server, at rest and through faults."""

from tests.support.api import Api
from vknode.testing import ControlPlane


def test_lease_and_watch_resume_after_an_api_server_restart(name, start_agent):
    with ControlPlane() as own:
        agent = start_agent(kubeconfig=own.kubeconfig, lease_duration="8s")
        Api(own.kubeconfig).renewals(name, 1)
        own.stop_api_server()
        own.start_api_server()
        api = Api(own.kubeconfig)
        api.renewals(name, 1, timeout=2 + 2)
        api.set_condition(f"/api/v1/nodes/{name}", "Ready", "Unknown")
        api.wait_ready(name, timeout=15)
        agent.stop()
