"""What `vknode doctor` says about the cluster around the node."""

import pytest

from tests.support.agents import flags, run_vknode
from tests.support.neighbours import NODES, REAL, SYSTEM_PODS, add_kindnet, become_openshift
from tests.support.space import Space, container


@pytest.fixture
def doctor(cluster, agent_settings):
    """Gives the exit code and the report, with single spaces."""

    def doctor(**settings):
        given = agent_settings | {"kubeconfig": cluster.kubeconfig} | settings
        done = run_vknode("doctor", *flags(given))
        assert "Traceback" not in done.stderr
        return done.returncode, " ".join(done.stdout.split())

    return doctor


def add_system_pod(api, name, labels, command):
    spec = {"nodeName": "real", "containers": [container(command=command)]}
    api.create(SYSTEM_PODS, {"metadata": {"name": name, "labels": labels}, "spec": spec})


def test_it_names_an_api_server_that_verifies_certificates(cluster, doctor):
    api = cluster.api
    add_kindnet(api, "real")
    add_system_pod(api, "metrics", {"k8s-app": "metrics-server"}, ["metrics-server"])
    code, report = doctor()
    assert code == 0
    assert "warn certificate kubectl top will not show this node" in report
    assert "ok network kindnet runs here" in report

    command = ["kube-apiserver", "--kubelet-certificate-authority=/ca.crt"]
    add_system_pod(api, "apiserver", {"component": "kube-apiserver"}, command)
    code, report = doctor()
    assert code == 1
    assert "apiserver has --kubelet-certificate-authority fix: the chart's signedCert" in report
    become_openshift(api)
    assert "OpenShift verifies" in doctor()[1]

    code, report = doctor(rotate_server_certificates=True, node_address_type="internal")
    assert code == 0
    assert "ok certificate the agent approves its requests" in report
    assert "warn network kindnet crashes" in report


def test_it_names_the_nodes_and_pods_that_would_come_to_harm(cluster, name, doctor):
    api = cluster.api
    real = {"metadata": {"name": "real", "labels": {"a": "b"}}, "status": REAL}
    api.create(NODES, real | {"spec": {"providerID": "gce://project/zone/real"}})
    api.create(NODES, {"metadata": {"name": "fake", "labels": {"a": "b"}}})
    Space(api, name).workload("daemonsets", "proxy", {"tolerations": [{"operator": "Exists"}]})

    report = doctor(manage_nodes="a=b")[1]
    assert "others have served real, which the agent will leave alone" in report
    assert "real pods can land on fake," in report
    assert "a cloud controller may delete fake" in report
    assert f"real pods can land on {name}," in doctor(disable_taint=True)[1]
    report = doctor()[1]
    assert f"pods of {name}/proxy may land here" in report
    assert "real pods" not in report
    code, report = doctor(node_name="real", adopt_node=True, provider_id="x://1")
    assert code == 1
    assert "keeps the providerID 'gce://project/zone/real'" in report
