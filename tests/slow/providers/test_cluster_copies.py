"""What the cluster provider lets through to the remote, and what it brings back."""

import base64
from datetime import timedelta

import pytest

from tests.support.remote import IDLE, rule, sh
from tests.support.space import waiting
from tests.support.waiting import until

pytestmark = pytest.mark.xdist_group("remote")

ARCH = "kubernetes.io/arch"
MOUNTS = [{"name": "v", "mountPath": "/v"}]


def encoded(data):
    return base64.b64encode(data).decode()


def from_secret(key, name="KEY"):
    return {"name": name, "valueFrom": {"secretKeyRef": {"name": "s", "key": key}}}


def remote_pod(burst, name):
    def find():
        for pod in burst.objects("pods").values():
            if pod["metadata"]["annotations"]["vknode/source"].endswith(f"/{name}"):
                return pod

    return until(find, f"the remote copy of {name}")


def test_a_pod_that_could_take_over_a_remote_machine_is_refused_unless_allowed(space, burst):
    space.run(
        containers=sh(IDLE, securityContext={"privileged": True}, volumeMounts=MOUNTS),
        hostPID=True,
        volumes=[{"name": "v", "hostPath": {"path": "/nonexistent"}}],
    )
    space.wait(lambda pod: waiting(pod).get("message"), "a reason")
    assert not burst.objects("pods")
    guards = ("allowHostPath", "allowPrivileged", "allowHostNamespaces")
    assert all(guard in waiting(space.pod())["message"] for guard in guards)

    burst.agent.stop()
    burst.start(**dict.fromkeys(guards, True))
    assert remote_pod(burst, "p")["spec"]["hostPID"]


def test_a_copy_has_only_the_keys_that_pods_read(space, burst):
    def keys():
        return set(burst.objects("secrets")["s"]["data"])

    space.create("secrets", "s", stringData={"a": "1", "b": "2", "private": "3"})
    space.create("secrets", "unmounted", stringData={"a": "1"})
    unmounted = {"name": "u", "secret": {"secretName": "unmounted"}}
    space.run("first", containers=sh(IDLE, env=[from_secret("a")]), volumes=[unmounted])
    space.wait_ready("first")
    assert keys() == {"a"}
    assert "unmounted" not in burst.objects("secrets")

    items = {"secretName": "s", "items": [{"key": "b", "path": "b"}]}
    volumes = [{"name": "v", "secret": items}]
    space.run("second", containers=sh(IDLE, volumeMounts=MOUNTS), volumes=volumes)
    space.wait_ready("second")
    before = burst.objects("secrets")["s"]
    assert keys() == {"a", "b"}

    burst.agent.stop()
    burst.start()
    space.run("third", containers=sh(IDLE, env=[from_secret("a")]))
    space.wait_ready("third")
    assert burst.objects("secrets")["s"] == before
    space.delete("second")
    until(lambda: keys() == {"a"}, "the key that no pod reads to go")


def test_valid_objects_and_specs_arrive_as_they_are(space, burst):
    config = {"data": {"text": "a", "empty": ""}, "binaryData": {"blob": encoded(b"text")}}
    secret = {".dockerconfigjson": encoded(b"no JSON"), "empty": "", "word": encoded(b"hidden")}
    space.create("configmaps", "c", **config)
    space.create("secrets", "s", data=secret)
    sources = [{"configMap": {"name": "c"}}, {}, {"secret": {"name": "s"}}]
    own_name = {"name": "KEY", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}
    space.run(
        containers=sh(IDLE, env=[own_name, from_secret("word")], volumeMounts=MOUNTS),
        volumes=[
            {"name": "v", "projected": {"sources": sources}},
            {"name": "unused", "configMap": {"name": "absent"}},
        ],
    )
    space.wait_ready()
    assert config.items() <= burst.objects("configmaps")["c"].items()
    assert burst.objects("secrets")["s"]["data"] == secret
    assert burst.pod()["spec"]["containers"][0]["env"][0] == {"name": "KEY", "value": "p"}


def test_binary_data_that_is_valid_text_stays_binary(space, burst):
    space.create("configmaps", "c", binaryData={"blob": encoded(b"text")})
    space.run(containers=sh(IDLE, envFrom=[{"configMapRef": {"name": "c"}}]))
    space.wait_ready()
    assert "data" not in burst.objects("configmaps")["c"]


def test_warnings_of_the_remote_pod_show_here_even_from_while_the_agent_was_away(
    space, burst, remote
):
    burst.grant(rule("list watch", "events"))
    failing = {"exec": {"command": ["false"]}, "periodSeconds": 1}
    space.run(containers=sh(IDLE, readinessProbe=failing))
    event = until(lambda: space.events("Unhealthy"), "the remote's Warning")[0]
    assert event["type"] == "Warning"
    assert event["message"].startswith("in the remote cluster, container main: ")

    burst.agent.stop()
    there = burst.pod()["metadata"]
    subject = {"kind": "Pod"} | {key: there[key] for key in ("namespace", "name", "uid")}
    warning = {"type": "Warning", "reason": "FailedMount", "message": "no route to the filer"}
    body = {"metadata": {"name": "e"}, "involvedObject": subject, **warning}
    remote.api.create(f"{burst.namespace}/events", body)
    burst.start()
    event = until(lambda: space.events("FailedMount"), "the Warning that the agent missed")[0]
    assert event["message"] == "in the remote cluster: no route to the filer"


def test_a_pod_that_waits_says_which_permission_would_show_why(space, burst, monkeypatch):
    monkeypatch.setattr("vknode.providers.cluster.events._LONG_WAIT", timedelta(0))
    space.run(containers=sh(IDLE, resources={"requests": {"cpu": "99"}}))
    event = until(lambda: space.events("RemoteEventsHidden"), "the Warning")[0]
    assert "grant list and watch on events" in event["message"]


@pytest.fixture
def arm_machine(remote, name):
    """A remote Node that counts as Ready, though nothing runs its pods."""
    status = {
        "allocatable": {"cpu": "8", "memory": "8Gi", "pods": "10"},
        "conditions": [{"type": "Ready", "status": "True"}],
    }
    labels = {ARCH: "arm64", "kubernetes.io/os": "linux"}
    body = {"metadata": {"name": name, "labels": labels}, "status": status}
    remote.api.create("/api/v1/nodes", body)
    yield name
    remote.api.delete(f"/api/v1/nodes/{name}")


def test_the_node_has_the_remotes_architecture_and_pods_land_on_the_one_they_ask_for(
    space, burst, remote, api, name, arm_machine
):
    def cordon(value):
        remote.api.patch("/api/v1/nodes/vknode", {"spec": {"unschedulable": value}})

    cordon(True)
    try:
        until(lambda: api.node(name)["metadata"]["labels"][ARCH] == "arm64", "the Node's label")
    finally:
        cordon(False)
    until(lambda: api.node(name)["status"]["nodeInfo"]["architecture"] == "arm64", "its status")

    here = {"key": "type", "operator": "In", "values": ["virtual-kubelet"]}
    terms = [
        {"matchExpressions": [here | {"operator": "NotIn"}]},
        {"matchExpressions": [here, {"key": ARCH, "operator": "NotIn", "values": ["arm64"]}]},
    ]
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    space.run("arm", containers=sh(IDLE), nodeSelector={ARCH: "arm64", "type": "virtual-kubelet"})
    space.run("other", containers=sh(IDLE), affinity={"nodeAffinity": required})
    for pod, machine in {"arm": arm_machine, "other": "vknode"}.items():
        placed = until(lambda pod=pod: remote_pod(burst, pod)["spec"].get("nodeName"), "a machine")
        assert placed == machine
    assert "affinity" in remote_pod(burst, "other")["spec"]
    there = remote_pod(burst, "arm")["metadata"]["name"]
    remote.api.patch(f"{burst.namespace}/pods/{there}/status", {"status": {"phase": "Failed"}})
