"""A control plane for one test, so that the manifests' pods and rules reach no other."""

from functools import cached_property

from tests.support.agents import ROOT
from tests.support.api import Api
from vknode.testing import ControlPlane

DEPLOY = ROOT / "deploy"
ACCOUNT = "system:serviceaccount:vknode:vknode"


class Cluster(ControlPlane):
    def __init__(self, pytestconfig):
        super().__init__(
            kubernetes_version=pytestconfig.getoption("kubernetes_version"),
            bin_dir=pytestconfig.getoption("kubernetes_bin_dir"),
        )

    @cached_property
    def api(self):
        return Api(self.kubeconfig)

    def apply(self, directory):
        """Any warning, such as one from PodSecurity, is an error."""
        self.kubectl("apply", "--warnings-as-errors", f"--kustomize={directory}")

    def token(self):
        return self.kubectl("--namespace=vknode", "create", "token", "vknode").strip()

    def agent_pods(self):
        return self.api.get("/api/v1/namespaces/vknode/pods")["items"]

    def container(self):
        deployment = self.api.get("/apis/apps/v1/namespaces/vknode/deployments/vknode")
        return deployment["spec"]["template"]["spec"]["containers"][0]


def arguments_of(container):
    """The container's own, and two more that move its ports to free ones on loopback."""
    return [*container["args"], "--metrics-addr=127.0.0.1:0", "--kubelet-port=0"]


def variables_of(container):
    """What a kubelet would set in a pod whose address is loopback."""
    fields = {"status.podIP": "127.0.0.1"}
    return {
        variable["name"]: variable.get("value")
        or fields[variable["valueFrom"]["fieldRef"]["fieldPath"]]
        for variable in container["env"]
    }
