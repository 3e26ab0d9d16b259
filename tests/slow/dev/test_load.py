"""`--load`, with the dump of another cluster."""

import json

import pytest

from tests.support import servers
from tests.support.api import Api
from tests.support.waiting import until
from vknode.testing import DevCluster

PODS = "/api/v1/namespaces/shop/pods"
EVERYTHING = "nodes,pods,replicasets,deployments,jobs,services,pvc,pv,crd,shapes"
OBJECTS = """
{apiVersion: scheduling.k8s.io/v1, kind: PriorityClass, metadata: {name: high}, value: 7}
---
{apiVersion: v1, kind: ServiceAccount, metadata: {name: web}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: data}
spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec:
  replicas: 4
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}}
    spec: {serviceAccountName: web, priorityClassName: high, containers: [{name: web, image: web}]}
"""


@pytest.fixture(scope="module")
def dumps(tmp_path_factory):
    """Return a directory with dumps of a cluster that is gone, and what its pods were."""
    directory = tmp_path_factory.mktemp("dumps")
    with DevCluster(node_name="old", nodes=2, capacity="cpu=3") as old:

        def kubectl(*arguments, stdin=""):
            return old.kubectl("--namespace=shop", *arguments, stdin=stdin)

        kubectl("create", "namespace", "shop")
        kubectl("create", "-f-", stdin=OBJECTS)
        kubectl("expose", "deployment/web", "--port=80")
        kubectl("create", "job", "once", "--image=task")
        definition = servers.converted_kind()
        del definition["spec"]["conversion"]
        kubectl("create", "-f-", stdin=json.dumps(definition))
        kubectl("wait", "job/once", "--for=condition=Complete")
        kubectl("rollout", "status", "deployment/web")
        shape = {"apiVersion": "example.com/v1", "kind": "Shape", "metadata": {"name": "round"}}
        kubectl("create", "-f-", stdin=json.dumps(shape | {"status": {"sides": 0}}))
        # This would refuse the Service that `dev` itself creates after the load.
        webhook = servers.webhook(client_config={"service": {"namespace": "shop", "name": "web"}})
        del webhook["webhooks"][0]["objectSelector"]
        webhook["webhooks"][0]["rules"][0]["resources"] = ["services"]
        kubectl("create", "-f-", stdin=json.dumps(webhook))

        whole = kubectl("get", f"{EVERYTHING},validatingwebhookconfigurations", "-oyaml")
        (directory / "whole.yaml").write_bytes(whole.replace("\n", "\r\n").encode("utf-8-sig"))
        (directory / "some.yaml").write_text(kubectl("get", "nodes,pods", "-oyaml"))
        (directory / "pods.yaml").write_text(kubectl("get", "pods", "-oyaml"))
        return directory, placement(Api(old.kubeconfig))


def placement(api):
    pods = api.get(PODS)["items"]
    return {
        pod["metadata"]["name"]: (pod["spec"].get("nodeName"), pod["status"]["phase"])
        for pod in pods
    }


def wait_for_garbage_collection(dev):
    """Return once the collector has taken an object whose owner does not exist."""
    owner = {"apiVersion": "v1", "kind": "ConfigMap", "name": "none", "uid": "none"}
    bait = {"metadata": {"name": "bait", "ownerReferences": [owner]}}
    api = Api(dev.kubeconfig)
    api.create("/api/v1/namespaces/default/configmaps", bait)
    until(lambda: not api.get("/api/v1/namespaces/default/configmaps/bait"), "the collector", 60)


@pytest.mark.xdist_group("load")
def test_a_whole_dump_comes_back_with_its_owners_and_goes_on_living(dumps, tmp_path, logs):
    directory, before = dumps
    with DevCluster(load=directory / "whole.yaml", cluster_dir=tmp_path) as dev:
        api = Api(dev.kubeconfig)
        wait_for_garbage_collection(dev)
        until(lambda: placement(api) == before, "the same pods on the same nodes")
        assert not logs.named("load.refused") + logs.named("load.no_owner")
        assert api.node("old-0")["status"]["capacity"]["cpu"] == "3"
        assert api.get("/apis/example.com/v1/shapes/round")["status"] == {"sides": 0}
        dev.kubectl("wait", "-nshop", "pvc/data", "--for=jsonpath={.status.phase}=Bound")
        dev.kubectl("wait", "-nshop", "job/once", "--for=condition=Complete")

    with DevCluster(cluster_dir=tmp_path) as dev:  # it still serves the loaded Nodes, and no other
        assert dev.kubectl("get", "nodes", "-oname").split() == ["node/old-0", "node/old-1"]
        dev.kubectl("delete", "-nshop", "deployment/web", "job/once")
        until(lambda: not placement(Api(dev.kubeconfig)), "the pods to go with their owners")

    with DevCluster(cluster_dir=tmp_path, nodes=1) as dev:
        assert dev.kubectl("get", "nodes", "-oname").split() == ["node/vknode-0"]


@pytest.mark.xdist_group("load")
@pytest.mark.parametrize("file", ["some.yaml", "pods.yaml"])
def test_pods_whose_owners_or_nodes_are_not_in_the_dump_stay(dumps, file, logs):
    directory, before = dumps
    if file == "pods.yaml":  # those that have not ended are scheduled again
        before = {
            name: ("vknode" if phase == "Running" else None, phase)
            for name, (_, phase) in before.items()
        }
    with DevCluster(load=directory / file) as dev:
        wait_for_garbage_collection(dev)
        until(lambda: placement(Api(dev.kubeconfig)) == before, "the same pods")
        assert [line["objects"] for line in logs.named("load.no_owner")] == [5]
