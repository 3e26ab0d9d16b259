"""The cluster provider between two real control planes: pods, their objects, and outages."""

import base64
from types import SimpleNamespace

import pytest

from tests.support.api import condition
from tests.support.remote import IDLE, sh
from tests.support.space import container, status_of, waiting
from tests.support.waiting import until
from vknode.pods.resolve.inputs import plain_pod
from vknode.providers.cluster import ClusterProvider
from vknode.providers.cluster.outbound import remote_pod
from vknode.providers.cluster.remote import Remote

pytestmark = pytest.mark.xdist_group("remote")


def test_a_job_reads_its_objects_sees_an_edit_and_leaves_nothing(
    space, burst, remote, control_plane, api, name
):
    def kubectl(*arguments, **options):
        return control_plane.kubectl("--namespace", name, *arguments, **options)

    space.create("configmaps", "c", data={"word": "one"})
    space.create("secrets", "s", stringData={"KEY": "secret"})
    script = "echo $KEY $NAME `cat /c/*`; until grep -q two /c/*; do sleep 0.1; done; cat /c/*"
    field = {"name": "NAME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.namespace"}}}
    mounts, env = [{"name": "c", "mountPath": "/c"}], [{"secretRef": {"name": "s"}}]
    pod = {
        "containers": sh(script, env=[field], envFrom=env, volumeMounts=mounts),
        "volumes": [{"name": "c", "configMap": {"name": "c"}}],
        "restartPolicy": "Never",
    }
    space.workload("jobs", "job", pod)
    until(lambda: space.get("jobs", "job")["status"].get("ready"), "the Job to run")

    token = kubectl(
        "exec", "job/job", "--", "cat", "/var/run/secrets/kubernetes.io/serviceaccount/token"
    )
    review = api.create("/apis/authentication.k8s.io/v1/tokenreviews", {"spec": {"token": token}})
    assert review["status"]["user"]["username"] == f"system:serviceaccount:{name}:default"
    assert kubectl("exec", "-i", "job/job", "--", "cat", stdin="through") == "through"
    with pytest.raises(RuntimeError, match="exit code 7"):
        kubectl("exec", "job/job", "--", "sh", "-c", "exit 7")

    remote.api.patch(f"{burst.namespace}/configmaps/c", {"data": {"word": "drift"}})
    remote.api.delete(f"{burst.namespace}/secrets/s")
    until(
        lambda: (
            burst.objects("configmaps")["c"]["data"] == {"word": "one"}
            and "s" in burst.objects("secrets")
        ),
        "repairs",
    )
    api.patch(space.path("configmaps", "c"), {"data": {"word": "two"}})
    until(lambda: space.get("jobs", "job")["status"].get("succeeded"), "the Job to complete")
    assert kubectl("logs", "job/job").split() == ["secret", name, "one", "two"]
    kubectl("delete", "job/job")
    until(
        lambda: not any(map(burst.objects, ("pods", "configmaps", "secrets"))), "everything to go"
    )


def test_a_new_image_and_label_arrive_and_the_previous_log_comes_back(space, burst, control_plane):
    space.run(containers=sh(f"date +%N; {IDLE}"))
    space.wait_ready()
    logs = ("--namespace", space.name, "logs", "p")
    first = until(lambda: control_plane.kubectl(*logs), "a line")
    change = {"metadata": {"labels": {"a": "b"}}, "spec": {"containers": [container(image="new")]}}
    space.api.patch(space.path("pods", "p"), change)
    space.wait(lambda pod: status_of(pod)["restartCount"] == 1, "a restart there")
    assert [pod["metadata"]["labels"]["a"] for pod in burst.objects("pods").values()] == ["b"]
    assert control_plane.kubectl(*logs, "--previous") == first


def test_removed_labels_and_annotations_go_and_those_of_the_remote_stay(space, burst, remote):
    def keys():
        metadata = burst.pod()["metadata"]
        return [{k for k in metadata[f] if not k.startswith("vknode/")} for f in fields]

    def metadata(**entries):
        return dict.fromkeys(fields, entries)

    fields = ("labels", "annotations")
    space.run(metadata=metadata(first="1", second="2", kept="3"), containers=sh(IDLE))
    space.wait_ready()
    remote.api.patch(burst.pod_path(), {"metadata": metadata(theirs="4")})
    space.api.patch(space.path("pods", "p"), {"metadata": metadata(first=None)})
    until(lambda: keys() == [{"second", "kept", "theirs"}] * 2, "the first to go")
    burst.agent.stop()
    space.api.patch(space.path("pods", "p"), {"metadata": metadata(second=None)})
    burst.start()
    until(lambda: keys() == [{"kept", "theirs"}] * 2, "the second to go")


def test_a_variable_from_an_annotation_holds_a_sub_path_and_follows_edits(
    space, burst, control_plane
):
    def annotate(team):
        space.api.patch(space.path("pods", "p"), {"metadata": {"annotations": {"team": team}}})

    def log():
        return control_plane.kubectl("--namespace", space.name, "logs", "p")

    team = {"fieldRef": {"fieldPath": "metadata.annotations['team']"}}
    mounts = [{"name": "v", "mountPath": "/v", "subPathExpr": "$(TEAM)"}]
    env = [{"name": "TEAM", "valueFrom": team}]
    space.run(
        containers=sh(f"echo $TEAM; {IDLE}", env=env, volumeMounts=mounts),
        volumes=[{"name": "v", "emptyDir": {}}],
    )
    assert "TEAM" in waiting(space.wait_reason("CreateContainerConfigError"))["message"]
    assert not burst.objects("pods")
    annotate("red")
    space.wait_ready()
    assert until(log, "a line") == "red\n"

    annotate("blue")
    space.api.patch(space.path("pods", "p"), {"spec": {"containers": [container(image="new")]}})
    space.wait(lambda pod: status_of(pod)["restartCount"] and status_of(pod)["ready"], "a restart")
    assert until(log, "a line") == "blue\n"


def test_refusals_show_here_and_what_is_not_ours_is_untouched(space, burst, remote):
    space.run("large", containers=sh(IDLE, resources={"requests": {"cpu": "99"}}))
    assert "Insufficient cpu" in waiting(space.wait_reason("Unschedulable", "large"))["message"]
    theirs = remote.api.create(f"{burst.namespace}/configmaps", {"metadata": {"name": "c"}})
    space.create("configmaps", "c", data={"a": "b"})
    space.run("clash", containers=sh(IDLE, envFrom=[{"configMapRef": {"name": "c"}}]))
    assert "not ours" in waiting(space.wait_reason("MirrorFailed", "clash"))["message"]
    remote.api.create(f"{burst.namespace}/secrets", {"metadata": {"name": "s"}})
    space.run("peek", containers=sh(IDLE, envFrom=[{"secretRef": {"name": "s", "optional": True}}]))
    assert "not ours" in waiting(space.wait_reason("RemoteRefused", "peek"))["message"]
    space.delete("clash")
    space.wait_gone("clash")
    remote.api.patch(
        burst.namespace,
        {"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "baseline"}}},
    )
    burst.agent.stop()
    burst.start(allowHostNamespaces=True)
    space.run("host", containers=sh(IDLE), hostPID=True)
    assert "PodSecurity" in waiting(space.wait_reason("RemoteRefused", "host"))["message"]
    assert burst.objects("configmaps")["c"] == {"metadata": theirs["metadata"]}


def test_the_way_home_and_the_remote_address_are_passed_on_if_asked_for(
    space, burst, remote, control_plane
):
    space.run("plain", containers=sh(IDLE))
    assert "podIP" not in space.wait_ready("plain")["status"]
    burst.agent.stop()
    burst.start(apiServer="https://home.invalid:6443", reportPodIPs=True)
    space.run(containers=sh(f"echo $KUBERNETES_SERVICE_HOST $KUBERNETES_SERVICE_PORT; {IDLE}"))
    assert space.wait_ready()["status"]["podIP"] == "127.0.0.1"
    logs = until(lambda: control_plane.kubectl("--namespace", space.name, "logs", "p"), "a line")
    assert logs == "home.invalid 6443\n"


def test_a_remote_namespace_of_others_is_not_used(space, burst, remote):
    remote.api.create("/api/v1/namespaces", {"metadata": {"name": burst.namespace.split("/")[-1]}})
    space.run(containers=sh(IDLE))
    assert "namespacePrefix" in waiting(space.wait_reason("RemoteRefused"))["message"]
    assert not burst.objects("pods")


def outage(api, name):
    return condition(api.node(name), "NetworkUnavailable")


def test_a_cluster_cannot_burst_to_itself(start_agent, control_plane, api, name):
    config = {"kubeconfig": control_plane.kubeconfig}
    start_agent(ClusterProvider, provider_config=config, ping_failure_threshold=1)
    until(lambda: "this very cluster" in outage(api, name).get("message", ""), "the cause")
    assert outage(api, name)["status"] == "True"


def test_an_outage_there_and_a_restart_here_lose_nothing(space, burst, remote, api, name):
    space.create("secrets", "s", stringData={"KEY": "old"})
    space.run(containers=sh(IDLE, envFrom=[{"secretRef": {"name": "s"}}]), restartPolicy="Never")
    before, copy = space.wait_ready(), burst.objects("secrets")["s"]
    remote.stop_api_server()
    try:
        until(lambda: outage(api, name)["status"] == "True", "the outage to show")
        assert condition(api.node(name))["status"] == "True"  # or its pods would be evicted
        burst.agent.stop()
        renewed = api.lease(name)["spec"]["renewTime"]
        burst.start()
        api.patch(space.path("secrets", "s"), {"stringData": {"KEY": "new"}})
        space.run("later", containers=sh(IDLE))
        until(lambda: api.lease(name)["spec"]["renewTime"] != renewed, "the lease to go on")
    finally:
        remote.start_api_server()
    api.wait_ready(name)
    space.wait_ready("later", timeout=90)
    until(
        lambda: base64.b64decode(burst.objects("secrets")["s"]["data"]["KEY"]) == b"new", "the edit"
    )
    assert burst.objects("secrets")["s"]["metadata"]["uid"] == copy["metadata"]["uid"]
    assert status_of(space.wait_ready()) == status_of(before)


def test_placement_stays_here_and_pull_secrets_go_along():
    placement = {"nodeName": "n", "nodeSelector": {"a": "b"}, "affinity": {"nodeAffinity": {}}}
    placement |= {"priority": 9, "priorityClassName": "high"}
    spec = {"containers": [container()], "imagePullSecrets": [{"name": "pull"}], **placement}
    pod = plain_pod({"metadata": {"namespace": "ns", "name": "p", "uid": "u"}, "spec": spec})
    sent, copies = remote_pod(pod, "key", "there", ("owner", "us"), {})
    assert spec.keys() - sent["spec"].keys() == placement.keys()
    assert [(copy.namespace, copy.name) for copy in copies] == [("there", "pull")]


def test_fields_that_differ_on_the_remote_pod_are_written_out():
    paths = [
        "metadata.name",
        "metadata.labels['vknode/owner']",
        "metadata.labels['a']",
        "status.podIP",
    ]
    env = [{"name": path, "valueFrom": {"fieldRef": {"fieldPath": path}}} for path in paths]
    metadata = {"namespace": "ns", "name": "p", "uid": "u"}
    pod = plain_pod({"metadata": metadata, "spec": {"containers": [container(env=env)]}})
    sent, _ = remote_pod(pod, "key", "there", ("vknode/owner", "us"), {})
    values = [variable.get("value") for variable in sent["spec"]["containers"][0]["env"]]
    assert values == ["p", "", None, None]


async def test_a_late_watch_event_does_not_bring_back_a_removed_pod():
    hints = dict.fromkeys(("changed", "node_changed"), lambda _: None)
    context = SimpleNamespace(owner="o", node_names=["n"], log=None, **hints)
    remote = Remote(SimpleNamespace(requests=None, watches=None), context, "")
    metadata = {"namespace": "ns", "name": "key", "labels": dict([remote.label])}
    ended = {"metadata": metadata, "status": {"phase": "Failed"}}
    remote._pod_changed("ns/key", ended)
    remote.forget("key")
    for event in (ended, None):
        remote._pod_changed("ns/key", event)
    assert remote.pods == {}
