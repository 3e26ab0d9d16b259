"""What the remote cluster adds to a pod, and what it leaves out."""

from datetime import UTC, datetime

import pytest

from tests.support.api import condition
from tests.support.remote import IDLE, sh
from tests.support.space import container, status_of, waiting
from tests.support.waiting import until
from vknode.providers.cluster.inbound import state_of
from vknode.providers.cluster.losses import losses

pytestmark = pytest.mark.xdist_group("remote")


def messages(space, reason):
    return until(lambda: [event["message"] for event in space.events(reason)], f"a {reason} Event")


def test_an_added_container_that_crashes_makes_the_pod_unready(space, burst, remote):
    script = "test ! -e /v/crash && until test -e /v/crash; do sleep 0.1; done; exit 1"
    mounts = [{"name": "v", "mountPath": "/v"}]
    (mesh,) = sh(script, name="mesh", volumeMounts=mounts)
    with burst.admission({"op": "add", "path": "/spec/containers/-", "value": mesh}):
        volumes = [{"name": "v", "emptyDir": {}}]
        space.run(containers=sh(IDLE, volumeMounts=mounts), volumes=volumes)
        space.wait_ready()
    metadata = burst.pod()["metadata"]
    where = ("--namespace", metadata["namespace"], metadata["name"], "--container", "main")
    remote.kubectl("exec", *where, "--", "touch", "/v/crash")
    until(lambda: waiting(burst.pod(), "mesh").get("reason") == "CrashLoopBackOff", "a back-off")
    pod = space.wait(lambda pod: condition(pod)["status"] == "False", "it to be unready")
    (status,) = pod["status"]["containerStatuses"]
    assert (status["name"], list(status["state"])) == ("main", ["running"])
    assert "container mesh" in messages(space, "RemoteContainerFailed")[0]


def test_an_added_init_container_that_cannot_start_is_named(space, burst):
    mesh = sh("true", name="mesh", envFrom=[{"configMapRef": {"name": "missing"}}])
    with burst.admission({"op": "add", "path": "/spec/initContainers", "value": mesh}):
        space.run(containers=sh(IDLE))
        cause = "container mesh, which the remote cluster added, is in CreateContainerConfigError"
        pod = space.wait(lambda pod: cause in waiting(pod).get("message", ""), "the cause")
    assert not status_of(pod, "mesh")
    assert cause in messages(space, "RemoteContainerFailed")[0]


def test_fields_behind_a_closed_feature_gate_refuse_the_pod(space, burst, remote):
    if not remote.closed_gates:
        pytest.skip("before Kubernetes 1.33, the local API server drops these fields too")
    security = {"supplementalGroupsPolicy": "Strict", "runAsUser": 1000}
    space.run(containers=sh(IDLE), hostUsers=False, securityContext=security)
    message = waiting(space.wait_reason("RemoteRefused"))["message"]
    assert message.endswith(" spec.hostUsers, spec.securityContext.supplementalGroupsPolicy")
    assert not any(map(burst.objects, ("pods", "secrets")))

    security = {"supplementalGroupsPolicy": "Merge"}
    space.run("defaults", containers=sh(IDLE), hostUsers=True, securityContext=security)
    space.wait_ready("defaults")
    assert not space.events("FieldsIgnored")


def test_admission_may_drop_a_field_with_a_warning_but_not_change_security(space, burst):
    main = "/spec/containers/0"
    with burst.admission(
        {"op": "remove", "path": f"{main}/workingDir"},
        {"op": "add", "path": f"{main}/securityContext", "value": {"runAsNonRoot": False}},
        {"op": "replace", "path": f"{main}/image", "value": "mirror.invalid/app:1"},
    ):
        space.run(containers=sh(IDLE, workingDir="/"))
        space.run(
            "strict", containers=sh(IDLE, workingDir="/", securityContext={"runAsNonRoot": True})
        )
        space.wait_ready()
        message = waiting(space.wait_reason("RemoteRefused", "strict"))["message"]
        assert message.endswith("change spec.containers[main].securityContext.runAsNonRoot")
        assert messages(space, "FieldsIgnored") == [
            "the remote cluster does not keep spec.containers[main].workingDir"
        ]


def mounts(*read_only):
    entries = (
        {"name": "v", "mountPath": f"/{n}", "readOnly": on} for n, on in enumerate(read_only)
    )
    return {"volumeMounts": [{k: v for k, v in entry.items() if v} for entry in entries]}


def dropping(*names):
    return {"securityContext": {"capabilities": {"drop": list(names)}}}


@pytest.mark.parametrize(
    ("sent", "stored", "lost"),
    [
        (dropping("A", "B"), dropping("C", "B", "A"), []),
        (dropping("A", "B"), dropping("B"), ["securityContext.capabilities.drop"]),
        (dropping("A"), {}, ["securityContext.capabilities.drop"]),
        (mounts(True, True), mounts(True, False), ["volumeMounts[/1].readOnly"]),
        ({"env": [{"name": "A", "value": ""}], "args": []}, {"env": [{"name": "A"}]}, []),
    ],
)
def test_a_loss_is_found_wherever_admission_has_put_other_items(sent, stored, lost):
    before = {"spec": {"containers": [container(**sent)]}}
    after = {"spec": {"containers": [container("mesh", **sent), container(**stored)]}}
    assert losses(before, after) == [(f"spec.containers[main].{path}", True) for path in lost]


def test_only_the_pods_own_containers_are_reported_with_their_image_ids():
    def status(name, **state):
        return {
            "name": name,
            "imageID": f"{name}@sha256:0",
            "restartCount": 0,
            "ready": False,
            "state": state,
        }

    pod = {
        "metadata": {"namespace": "n", "name": "p", "annotations": {"vknode/images": '{"c": ""}'}},
        "status": {
            "initContainerStatuses": [status("mesh", waiting={"reason": "ImagePullBackOff"})],
            "containerStatuses": [status("c", waiting={"reason": "PodInitializing"})],
            "ephemeralContainerStatuses": [status("debugger", running={})],
        },
    }
    state = state_of(pod, datetime.now(UTC), deleted_by=None, with_addresses=False)
    ((name, own),) = state.containers.items()
    assert (name, own.image_id) == ("c", "c@sha256:0")
    assert own.message == "container mesh, which the remote cluster added, is in ImagePullBackOff"
