"""The agent as the Deployment starts it, with the ServiceAccount's token."""

import json
import os
import socket
import subprocess

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.agents import AgentProcess, http_get, run_vknode
from tests.support.api import audit, edited
from tests.support.deploy.cluster import ACCOUNT, DEPLOY, arguments_of, variables_of
from tests.support.space import Space, container
from tests.support.waiting import until
from vknode.dev.control_plane.ports import reserve_port


@pytest.fixture
def environment(cluster, tmp_path):
    """Applies deploy/base. The kubeconfig stands for what is mounted in a pod."""
    cluster.apply(DEPLOY / "base")
    kubeconfig = edited(cluster.kubeconfig, tmp_path / "config", user={"token": cluster.token()})
    config = json.loads(kubeconfig.read_text())
    config["contexts"][0]["context"]["namespace"] = "vknode"
    kubeconfig.write_text(json.dumps(config))
    return os.environ | variables_of(cluster.container()) | {"KUBECONFIG": str(kubeconfig)}


@pytest.fixture
def start_replica(cluster, environment, tmp_path):
    command, *arguments = arguments_of(cluster.container())
    pairs = (argument.removeprefix("--").partition("=") for argument in arguments)
    settings = {name: value or "true" for name, _, value in pairs}
    replicas = []

    def start(**changes):
        log = tmp_path / f"log-{len(replicas)}"
        replicas.append(AgentProcess(settings | changes, log, command, env=environment))
        return replicas[-1]

    yield start
    for replica in replicas:
        replica.kill()
        print(replica.output)


def wait_for_probes(replica, spec):
    port = replica.wait_logged("health.listening")["port"]
    probes = [spec[f"{kind}Probe"]["httpGet"] for kind in ("startup", "liveness", "readiness")]
    ports = {declared["name"]: declared["containerPort"] for declared in spec["ports"]}
    assert all(f"--metrics-addr=:{ports[probe['port']]}" in spec["args"] for probe in probes)
    paths = [probe["path"] for probe in probes]
    until(lambda: all(http_get(port, path)[0] == 200 for path in paths), "the probes to pass")


def stop(replica):
    replica.terminate()
    assert replica.wait(timeout=10) == 0


def test_two_replicas_run_a_deployment_and_hand_over_with_no_403(cluster, start_replica):
    leader = start_replica()
    cluster.api.wait_ready("vknode")
    standby = start_replica()
    for replica in (leader, standby):
        wait_for_probes(replica, cluster.container())

    space = Space(cluster.api, "vknode-work")
    space.create("configmaps", "settings", data={"COLOUR": "red"})
    pod = {
        "nodeSelector": {"kubernetes.io/hostname": "vknode"},
        "containers": [container(envFrom=[{"configMapRef": {"name": "settings"}}])],
    }
    space.workload("deployments", "web", pod, replicas=2)
    until(lambda: space.get("deployments", "web")["status"].get("readyReplicas") == 2, "2 pods")
    pod_name = space.pods()[0]["metadata"]["name"]
    assert "has started" in cluster.kubectl("--namespace=vknode-work", "logs", pod_name)
    stop(leader)
    space.api.delete(space.path("deployments", "web"))
    until(lambda: not space.pods(), "the new leader to finish the pods")
    stop(standby)

    refused = [
        request for request in audit(cluster, ACCOUNT) if request["responseStatus"]["code"] == 403
    ]
    assert [(request["verb"], request["requestURI"]) for request in refused] == []


def test_its_permissions_are_enough_for_exec_attach_and_port_forward(cluster, start_replica):
    start_replica(provider="tests.support.echo:Echo")
    space = Space(cluster.api, "work")
    space.run(nodeName="vknode", containers=[container(stdin=True)])
    space.wait_ready()
    for command in (["exec", "-i", "p", "--", "echo"], ["attach", "-i", "p"]):
        assert cluster.kubectl("--namespace=work", *command, stdin="hello") == "hello"

    port, cache = reserve_port(), cluster.kubeconfig.with_name("kubectl")
    kubectl = [cluster.bin_dir / "kubectl", f"--kubeconfig={cluster.kubeconfig}"]
    arguments = [
        f"--cache-dir={cache}",
        "--namespace=work",
        "--address=127.0.0.1",
        "p",
        f"{port}:7",
    ]
    with subprocess.Popen(
        [*kubectl, "port-forward", *arguments], stdout=subprocess.PIPE
    ) as forward:
        try:
            assert b"Forwarding" in forward.stdout.readline()
            with socket.create_connection(("127.0.0.1", port), timeout=30) as connection:
                connection.sendall(b"hello")
                assert connection.recv(5) == b"hello"
        finally:
            forward.kill()
    assert all(request["responseStatus"]["code"] != 403 for request in audit(cluster, ACCOUNT))


def test_its_permissions_are_enough_to_reject_a_pod(cluster, start_replica, tmp_path):
    (config := tmp_path / "mock.yaml").write_text("strict: true")
    start_replica(provider_config=config)
    space = Space(cluster.api, "work")
    space.run(nodeName="vknode", containers=[container(resources={"requests": {"cpu": "999"}})])
    assert space.wait_phase("Failed")["status"]["reason"] == "OutOfcpu"


def test_heartbeats_and_nothing_else_get_a_nodes_priority(cluster, start_replica):
    replica = start_replica()
    cluster.api.wait_ready("vknode")
    until(lambda: cluster.api.lease("vknode"), "the node's lease")
    stop(replica)

    def dispatched():
        families = text_string_to_metric_families(cluster.kubectl("get", "--raw=/metrics"))
        labels = {"flow_schema": "vknode", "priority_level": "node-high"}
        name = "apiserver_flowcontrol_dispatched_requests_total"
        samples = (sample for family in families for sample in family.samples)
        return sum(
            sample.value for sample in samples if (sample.name, sample.labels) == (name, labels)
        )

    def heartbeats():
        return {
            request["auditID"]
            for request in audit(cluster, ACCOUNT)
            if request.get("objectRef", {}).get("resource") in ("leases", "nodes")
        }

    until(lambda: dispatched() == len(heartbeats()) > 0, "the FlowSchema to count them all", 10)


def test_doctor_finds_nothing_missing(cluster, environment):
    done = run_vknode("doctor", *arguments_of(cluster.container())[1:], env=environment)
    assert done.returncode == 0, done.stdout + done.stderr
