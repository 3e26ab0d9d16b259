import os
import re

import pytest

from tests.support.agents import ROOT
from tests.support.api import condition
from tests.support.deploy.cluster import ACCOUNT, DEPLOY
from tests.support.waiting import until


def allowed(cluster, verb, resource, namespace="default", **more):
    attributes = {"verb": verb, "resource": resource, "namespace": namespace, **more}
    review = {"spec": {"user": ACCOUNT, "resourceAttributes": attributes}}
    path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
    return cluster.api.create(path, review)["status"]["allowed"]


@pytest.mark.parametrize(("overlay", "trusted"), [("base", False), ("kind", True), ("slurm", True)])
def test_it_applies_cleanly_and_secrets_are_opt_in(cluster, overlay, trusted):
    cluster.apply(DEPLOY / overlay)
    labels = cluster.api.get("/api/v1/namespaces/vknode")["metadata"]["labels"]
    assert labels["pod-security.kubernetes.io/enforce"] == "restricted"
    until(lambda: len(cluster.agent_pods()) == 2, "both pods to be admitted")
    budget = "/apis/policy/v1/namespaces/vknode/poddisruptionbudgets/vknode"
    until(lambda: cluster.api.get(budget)["status"]["expectedPods"] == 2, "the budget to see them")

    assert allowed(cluster, "get", "secrets") == trusted
    assert allowed(cluster, "create", "serviceaccounts", subresource="token") == trusted
    assert not allowed(cluster, "list", "secrets")
    assert not allowed(cluster, "delete", "nodes", "")
    assert not allowed(cluster, "update", "leases", "kube-system", group="coordination.k8s.io")


def test_the_documented_overlay_applies_cleanly(cluster, tmp_path):
    text = re.search(
        r"```yaml\n(resources:.*?)```", (ROOT / "docs/deploying.md").read_text(), re.S
    )[1]
    overlay = text.replace("../", f"{os.path.relpath(DEPLOY, tmp_path)}/")
    (tmp_path / "kustomization.yaml").write_text(overlay)
    cluster.apply(tmp_path)
    container = cluster.container()
    assert container["image"].startswith("registry.example/")
    assert container["args"][1:3] == ["--node-name=farm", "--provider=farm"]
    assert allowed(cluster, "get", "secrets")


def test_the_agent_is_never_scheduled_on_a_virtual_node(cluster):
    def add_node(name, labels):
        capacity = {"cpu": "8", "memory": "8Gi", "pods": "10"}
        status = {"capacity": capacity, "conditions": [{"type": "Ready", "status": "True"}]}
        node = {"metadata": {"name": name, "labels": labels}, "status": status}
        cluster.api.create("/api/v1/nodes", node)
        until(lambda: not cluster.api.node(name)["spec"].get("taints"), f"{name} to be untainted")

    def refused():
        messages = [condition(pod, "PodScheduled").get("message") for pod in cluster.agent_pods()]
        return ["node affinity" in str(message) for message in messages] == [True, True]

    def hosts():
        return [pod["spec"].get("nodeName") for pod in cluster.agent_pods()]

    add_node("virtual", {"type": "virtual-kubelet"})
    cluster.apply(DEPLOY / "base")
    until(refused, "the scheduler to refuse both pods")
    add_node("real", {})
    until(lambda: hosts() == ["real", "real"], "both pods to land on the real node")


def test_the_fleet_overlay_gives_each_replica_its_own_node_names(cluster):
    cluster.apply(DEPLOY / "fleet")
    until(lambda: len(cluster.agent_pods()) == 2, "both pods to be admitted")
    assert not cluster.api.get("/apis/apps/v1/namespaces/vknode/deployments")["items"]
    container = cluster.agent_pods()[0]["spec"]["containers"][0]
    assert "--nodes=1000" in container["args"]
    sources = {variable["name"]: variable.get("valueFrom") for variable in container["env"]}
    assert sources["VKNODE_NODE_NAME"]["fieldRef"]["fieldPath"] == "metadata.name"
