"""What the default mock does not let pass, and what people bring along from KWOK."""

import pytest

from tests.support.api import condition
from tests.support.space import container, status_of, waiting
from tests.support.waiting import until
from vknode import ConfigError, MockProvider, Settings
from vknode.backend.loading import provider_config, provider_spec
from vknode.node.devices import devices_by_driver
from vknode.providers.mock.behaviour import behaviour_of


def events_of(space, name):
    path = f"/api/v1/namespaces/{space.name}/events?fieldSelector=involvedObject.name={name}"
    return {event["reason"]: event["message"] for event in space.api.get(path)["items"]}


def test_no_pod_turns_ready_that_a_kubelet_would_not_run(space, start_agent):
    start_agent()
    as_root = {"runAsNonRoot": True, "runAsUser": 0}
    repository = {"name": "v", "gitRepo": {"repository": "https://git.invalid/a.git"}}
    mounting = container(volumeMounts=[{"name": "v", "mountPath": "/v"}])
    space.run("tag", containers=[container(image="nginx:")])
    space.run("root", containers=[container(securityContext=as_root)])
    space.run("port", containers=[container(readinessProbe={"httpGet": {"port": "nope"}})])
    space.run("memory", containers=[container(resources={"limits": {"memory": "128m"}})])
    space.run("git", containers=[mounting], volumes=[repository])
    space.run("sysctl", securityContext={"sysctls": [{"name": "kernel.msgmax", "value": "1"}]})
    newly_safe = [{"name": "net.ipv4.tcp_notsent_lowat", "value": "1"}]
    space.run("good", securityContext={"sysctls": newly_safe})

    space.wait_ready("good")
    assert (
        "not the name of an image"
        in waiting(space.wait_reason("InvalidImageName", "tag"))["message"]
    )
    space.wait_reason("CreateContainerConfigError", "root")
    for name, reason in {
        "port": "Unhealthy",
        "memory": "FailedCreatePodSandBox",
        "git": "FailedMount",
        "sysctl": "SysctlForbidden",
    }.items():
        until(lambda name=name, reason=reason: reason in events_of(space, name), reason)
        assert condition(space.pod(name)).get("status") != "True"


def test_a_strict_pod_is_not_ready_during_its_initial_delay(space, start_agent):
    start_agent(provider_config={"strict": True})
    probe = {"tcpSocket": {"port": 1}, "initialDelaySeconds": 300}
    space.run(containers=[container(readinessProbe=probe)])
    pod = space.wait(lambda pod: status_of(pod).get("started"), "the start")
    assert condition(pod)["status"] == "False"


def test_an_annotation_for_a_stage_of_kwoks_draws_a_warning_that_names_ours(space, start_agent):
    start_agent()
    annotations = {"pod-ready.stage.kwok.x-k8s.io/delay": "5s"}
    space.run(metadata={"annotations": annotations})
    message = until(lambda: events_of(space, "p").get("IgnoredAnnotation"), "the Warning")
    assert "mock.vknode/start-delay" in message


def test_kwoks_annotations_for_usage_are_carried_out_unless_ours_say_otherwise():
    annotations = {
        "kwok.x-k8s.io/usage-cpu": "250m",
        "kwok.x-k8s.io/usage-memory": "1Gi",
        "mock.vknode/memory": "1Ki",
    }
    pod = {"metadata": {"annotations": annotations}, "spec": {"containers": [container()]}}
    behaviour = behaviour_of(pod, (), "main")
    assert (behaviour.cpu, behaviour.memory) == (0.25, 1024)


def test_a_stage_as_the_config_points_to_the_docs(tmp_path):
    stage = "apiVersion: kwok.x-k8s.io/v1alpha1\nkind: Stage\n"
    (tmp_path / "stages.yaml").write_text(f"{stage}---\n{stage}")
    with pytest.raises(ConfigError, match="Coming from KWOK"):
        Settings(config=tmp_path / "stages.yaml")


def test_capacity_is_no_nodes_name_and_an_empty_key_of_a_rule_is_none():
    rule = {"namespace": None, "selector": None, "containers": None, "crashes": 1}
    config = provider_config(MockProvider, {"capacity": {"cpu": 2, "a.io/gpu": 1}, "rules": [rule]})
    capacity = config.description().capacity
    assert (config.nodes, capacity["cpu"], capacity["a.io/gpu"]) == ({}, "2", "1")
    pod = {"metadata": {"namespace": "any"}, "spec": {"containers": [container()]}}
    assert behaviour_of(pod, config.rules, "main").crashes == 1


def test_devices_are_numbered_by_driver_and_their_attributes_typed_by_their_look():
    attributes = {"index": "3", "mig": "True", "model": " A100 ", "v": {"version": "1.2.3"}}
    sets = [{"driver": "GPU.example.com", "attributes": attributes}, {"driver": "gpu.example.com"}]
    (group,) = Settings(node_groups=[{"name": "g", "devices": sets}]).node_groups
    first, second = devices_by_driver(group.devices)["gpu.example.com"]
    assert (first["name"], second["name"]) == ("gpu-0", "gpu-1")
    assert first["attributes"] == {
        "index": {"int": 3},
        "mig": {"bool": True},
        "model": {"string": "A100"},
        "v": {"version": "1.2.3"},
    }


@pytest.mark.parametrize(
    ("provider", "devices", "cause"),
    [
        ("mock", {"driver": "a.io", "count": 129}, "at most 128"),
        ("mock", {"driver": "a.io", "attributes": {"a-b": 1}}, "letters, digits"),
        ("mock", {"driver": "a.io", "capacity": {"memory": "lots"}}, "lots"),
        ("process", {"driver": "a.io"}, "can give its pods no `devices`"),
    ],
)
def test_bad_devices_are_refused(provider, devices, cause):
    groups = [{"name": "g", "devices": [devices]}]
    with pytest.raises(ConfigError, match=cause):
        provider_spec(None, Settings(provider=provider, node_groups=groups))
