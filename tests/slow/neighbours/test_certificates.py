"""An API server that verifies kubelets' certificates, as those of EKS, k3s and OpenShift do."""

import json

import pytest

from tests.support.agents import flags, run_vknode
from tests.support.api import edited
from tests.support.deploy.chart import CHART, helm
from tests.support.deploy.cluster import DEPLOY, Cluster
from tests.support.space import Space
from tests.support.waiting import until

pytestmark = pytest.mark.xdist_group("verifying")

REQUESTS = "/apis/certificates.k8s.io/v1/certificatesigningrequests"


class Verifying(Cluster):
    def _run(self, program, **flags):
        if program == "kube-apiserver":
            flags["kubelet_certificate_authority"] = self._directory / "ca.crt"
        super()._run(program, **flags)


@pytest.fixture(scope="module")
def cluster(pytestconfig):
    with Verifying(pytestconfig) as cluster:
        yield cluster


@pytest.fixture
def logs_of_a_pod(cluster, name):
    """Gives what `kubectl logs` prints for a pod on the node, or its error."""
    space = Space(cluster.api, name)
    space.run()

    def read():
        space.wait_ready()
        try:
            return cluster.kubectl("--namespace", name, "logs", "p")
        except RuntimeError as error:
            return str(error)

    return read


def account(cluster, namespace, name, directory):
    token = cluster.kubectl("--namespace", namespace, "create", "token", name).strip()
    return edited(cluster.kubeconfig, directory / "account", user={"token": token})


def install(cluster, name, directory, **values):
    """Install the chart, and return the settings that its pods would have."""
    where = f"--kubeconfig={cluster.kubeconfig}", "--namespace=default"
    helm("install", name, CHART, *where, values=values)
    config = cluster.api.get(f"/api/v1/namespaces/default/configmaps/{name}")
    (directory / "settings.yaml").write_text(config["data"]["settings.yaml"])
    return {
        "kubeconfig": account(cluster, "default", name, directory),
        "config": directory / "settings.yaml",
        "leader_elect": True,
        "leader_elect_namespace": "default",
    }


def test_a_refused_certificate_is_explained_on_the_node_in_the_log_and_by_doctor(
    cluster, name, agent_settings, spawn_agent, logs_of_a_pod
):
    agent = spawn_agent(kubeconfig=cluster.kubeconfig)
    assert "x509" in logs_of_a_pod()
    assert "x509" in logs_of_a_pod()

    def warnings():
        return [e for e in cluster.api.events(name) if e["reason"] == "CertificateRefused"]

    (event,) = until(warnings, "the Warning", timeout=10)
    assert "signedCertificate=true" in event["message"]
    (line,) = agent.logged("certificate.refused")
    assert "--rotate-server-certificates" in line["hint"]
    done = run_vknode("doctor", *flags(agent_settings | {"kubeconfig": cluster.kubeconfig}))
    assert done.returncode == 1
    assert "kubectl logs and exec will fail" in done.stdout


def test_one_chart_value_makes_logs_work_through_a_failover(
    cluster, name, tmp_path, spawn_agent, logs_of_a_pod
):
    settings = install(cluster, name, tmp_path, signedCertificate=True)
    leader = spawn_agent(**settings, node_ip="127.0.0.2")
    leader.wait_logged("certificate.issued")
    standby = spawn_agent(**settings, node_ip="127.0.0.3")
    assert "has started" in logs_of_a_pod()
    standby.wait_logged("election.standing_by")
    leader.terminate()
    standby.wait_logged("certificate.issued")
    until(lambda: "has started" in logs_of_a_pod(), "logs from the new leader")
    assert "127.0.0.3" in json.dumps(cluster.api.node(name)["status"]["addresses"])


def test_the_kustomize_component_does_the_same(cluster, tmp_path, spawn_agent, logs_of_a_pod):
    (tmp_path / "deploy").symlink_to(DEPLOY)
    overlay = {"resources": ["deploy/base"], "components": ["deploy/components/signed-certificate"]}
    (tmp_path / "kustomization.yaml").write_text(json.dumps(overlay))
    cluster.apply(tmp_path)
    assert "--rotate-server-certificates" in cluster.container()["args"]
    kubeconfig = account(cluster, "vknode", "vknode", tmp_path)
    agent = spawn_agent(kubeconfig=kubeconfig, rotate_server_certificates=True)
    agent.wait_logged("certificate.issued")
    assert "has started" in logs_of_a_pod()


def test_the_agent_approves_its_request_to_the_signer_that_is_set_and_to_no_other(
    cluster, name, tmp_path, spawn_agent
):
    signer = {"certificate-signer": "example.com/serving"}
    settings = install(cluster, name, tmp_path, signedCertificate=True, settings=signer)

    def decisions():
        return {
            request["spec"]["signerName"]: [
                c["type"] for c in request["status"].get("conditions", ())
            ]
            for request in cluster.api.get(REQUESTS)["items"]
            if name in request["metadata"]["name"]
        }

    agent = spawn_agent(**settings)
    until(lambda: decisions() == {"example.com/serving": ["Approved"]}, "the approval")
    agent.terminate()
    agent = spawn_agent(**settings, certificate_signer="kubernetes.io/kubelet-serving")
    agent.wait_logged("certificate.unapproved")
    assert decisions()["kubernetes.io/kubelet-serving"] == []
