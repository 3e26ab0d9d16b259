"""The chart in clusters that differ from a plain one."""

import itertools
import json
import re

import pytest

from tests.support.api import condition
from tests.support.deploy.chart import CHART, helm, only, pod_template, rendered
from tests.support.neighbours import become_openshift
from tests.support.waiting import until
from vknode.podspec.label_selector import LabelSelector

NODES = "/api/v1/nodes"
CAPACITY = {"cpu": "8", "memory": "8Gi", "pods": "10"}


def install(cluster, **values):
    helm("install", "vknode", CHART, f"--kubeconfig={cluster.kubeconfig}", values=values)


def pods(cluster):
    return cluster.api.get("/api/v1/namespaces/default/pods")["items"]


def add_ready_node(api, name, **metadata):
    status = {"capacity": CAPACITY, "conditions": [{"type": "Ready", "status": "True"}]}
    api.create(NODES, {"metadata": {"name": name, **metadata}, "status": status})
    until(lambda: not api.node(name)["spec"].get("taints"), f"{name} to be untainted")


def expect_agents_only_on_a_real_node(cluster):
    def decided():
        return [condition(pod, "PodScheduled").get("status") for pod in pods(cluster)]

    until(lambda: len(list(filter(None, decided()))) == 2, "the scheduler's decisions")
    assert decided() == ["False", "False"]
    add_ready_node(cluster.api, "real")
    until(lambda: decided() == ["True", "True"], "both pods to be scheduled")
    assert {pod["spec"]["nodeName"] for pod in pods(cluster)} == {"real"}


def test_the_agents_pods_avoid_a_node_that_matches_their_selector(cluster):
    add_ready_node(cluster.api, "fake", labels={"pool": "fake"})
    install(cluster, settings={"manage-nodes": "pool=fake"})
    expect_agents_only_on_a_real_node(cluster)


def test_the_agents_pods_avoid_a_node_that_is_managed_by_its_annotation(cluster, start_agent):
    api = cluster.api
    api.create(NODES, {"metadata": {"name": "fake", "annotations": {"fake": "yes"}}})
    start_agent(kubeconfig=cluster.kubeconfig, manage_nodes_annotation="fake=yes")
    api.wait_ready("fake")
    until(lambda: not api.node("fake")["spec"].get("taints"), "the Node to be untainted")
    install(cluster, settings={"manage-nodes-annotation": "fake=yes"})
    expect_agents_only_on_a_real_node(cluster)


def allows(terms, labels):
    def holds(key, operator, values=()):
        found = (
            key in labels if operator.endswith(("Exists", "Exist")) else labels.get(key) in values
        )
        return found != ("Not" in operator)

    return any(all(holds(**rule) for rule in term["matchExpressions"]) for term in terms)


@pytest.mark.parametrize(
    "selector", ["a==1, b != 2", " a in (1, 2),!b,", "a NotIn(1,2) , b", "a=", "a=1,b in(2)"]
)
def test_the_affinity_is_the_opposite_of_any_selector(selector):
    pod = pod_template(rendered(settings={"manage-nodes": selector}))["spec"]
    required = pod["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    for values in itertools.product([None, "", "1", "2", "3"], repeat=2):
        labels = {key: value for key, value in zip("ab", values, strict=True) if value is not None}
        matches = LabelSelector(selector).matches(labels)
        assert allows(required["nodeSelectorTerms"], labels) != matches, labels


def test_each_replica_of_a_fleet_has_groups_of_its_own(cluster, tmp_path, spawn_agent):
    objects = rendered(mode="fleet", settings={"node-groups": [{"name": "gpu", "count": 2}]})
    config = tmp_path / "settings.yaml"
    config.write_text(only("ConfigMap", objects)["data"]["settings.yaml"])
    arguments = " ".join(pod_template(objects)["spec"]["containers"][0]["args"])
    replicas = []
    for number in "01":
        given = dict(re.findall(r"--(\S+)=(\S+)", arguments.replace("$(REPLICA)", number)))
        settings = {name.replace("-", "_"): value for name, value in given.items()}
        ours = {"kubeconfig": cluster.kubeconfig, "config": config, "metrics_addr": "off"}
        replicas.append(spawn_agent(**settings | ours))
    for node in ("gpu-0", "gpu-1", "gpu-r1-0", "gpu-r1-1"):
        cluster.api.wait_ready(node, timeout=60)
    assert [replica.poll() for replica in replicas] == [None, None]


def test_the_chart_installs_on_openshift(cluster):
    def refuses_a_fixed_group():
        overrides = json.dumps({"spec": {"securityContext": {"fsGroup": 65532}}})
        try:
            cluster.kubectl("run", "p", "--image=x", "--dry-run=server", f"--overrides={overrides}")
        except RuntimeError as error:
            return "restricted-v2" in str(error)

    become_openshift(cluster.api)
    until(refuses_a_fixed_group, "the rule to be in force")
    install(cluster)
    until(lambda: len(pods(cluster)) == 2, "both pods to be admitted", timeout=15)


def test_each_key_of_the_security_contexts_can_be_replaced_or_removed():
    values = {
        "podSecurityContext": {"fsGroup": None, "runAsUser": 1000680000},
        "securityContext": {"readOnlyRootFilesystem": False},
    }
    pod = pod_template(rendered(**values))["spec"]
    assert pod["securityContext"] == {
        "runAsNonRoot": True,
        "runAsUser": 1000680000,
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    assert pod["containers"][0]["securityContext"] == {
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "readOnlyRootFilesystem": False,
    }
    assert pod_template(rendered())["spec"]["securityContext"]["fsGroup"] == 65532
