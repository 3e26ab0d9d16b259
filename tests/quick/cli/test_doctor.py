import re
import shutil
import socket

import pytest

from tests.support.agents import flags, run_vknode
from tests.support.api import audit, edited


@pytest.fixture
def doctor(agent_settings):
    """Gives the exit code, and each failure's text with its fix."""

    def doctor(**settings):
        done = run_vknode("doctor", *flags(agent_settings | settings))
        assert "Traceback" not in done.stderr
        failures = re.findall(r"^FAIL +(.*\n +fix: .+)", done.stdout, re.M)
        assert len(failures) == done.stdout.count("FAIL")
        return done.returncode, "\n".join(failures)

    return doctor


def test_a_sound_set_up_passes_and_nothing_is_changed(control_plane, api, name, doctor):
    assert doctor() == (0, "")
    assert (api.node(name), api.lease(name)) == (None, None)
    uris = [
        e["requestURI"]
        for e in audit(control_plane, f"system:node:{name}")
        if e["verb"] not in ("get", "list")
    ]
    assert [uri for uri in uris if not re.search(r"reviews$|dryRun=All$", uri)] == []


def test_each_missing_permission_is_named(control_plane, api, name, doctor):
    api.grant(
        name, [{"apiGroups": [""], "resources": ["services", "pods"], "verbs": ["get", "list"]}]
    )
    code, failures = doctor(
        kubeconfig=control_plane.kubeconfig_for(name), rotate_server_certificates=True
    )
    assert code == 1
    assert "cannot create, get certificatesigningrequests" in failures
    assert f"{name} cannot watch pods" in failures
    assert "cannot get, create, update leases.coordination.k8s.io in kube-node-lease" in failures
    assert "deploy/base/rbac.yaml" in failures


def test_a_label_a_port_and_a_ping_that_would_fail_are_all_found(doctor):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        code, failures = doctor(
            node_labels="node-role.kubernetes.io/agent=",
            metrics_addr=f"127.0.0.1:{taken.getsockname()[1]}",
            provider="tests.support.stuck:InAnyioThread",
            ping_timeout="100ms",
        )
    assert code == 1
    for cause in ("node-role.kubernetes.io/agent", "kubectl label", "--metrics-addr", "no answer"):
        assert cause in failures


def test_a_missing_namespace_and_a_foreign_node_are_found(control_plane, api, name, doctor):
    api.create("/api/v1/nodes", {"metadata": {"name": name}})
    _, failures = doctor(
        kubeconfig=control_plane.kubeconfig, leader_elect=True, leader_elect_namespace="absent"
    )
    assert "fix: kubectl create namespace absent" in failures
    assert "--adopt-node" in failures


def test_no_server_and_a_bad_provider_config_are_failures(doctor, node_kubeconfig, tmp_path):
    closed = edited(node_kubeconfig, tmp_path / "closed", server="https://127.0.0.1:1")
    code, failures = doctor(kubeconfig=closed)
    assert (code, "cannot reach" in failures) == (1, True)
    (tmp_path / "mock.yaml").write_text("cpus: 2")
    code, failures = doctor(provider_config=tmp_path / "mock.yaml")
    assert (code, "cpus: there is no such setting" in failures) == (1, True)


def test_a_fleet_needs_permissions_beyond_one_node(control_plane, doctor):
    assert doctor(nodes=3, kubeconfig=control_plane.kubeconfig) == (0, "")
    code, failures = doctor(nodes=3)
    assert code == 1
    assert "update leases.coordination.k8s.io in kube-node-lease" in failures
    assert "--nodes needs a ServiceAccount" in failures


def test_a_sandbox_that_cannot_be_made_is_a_failure_with_its_way_out(doctor, tmp_path):
    config = tmp_path / "process.yaml"
    config.write_text(f"bubblewrap: {shutil.which('false')}")
    code, failures = doctor(provider="process", provider_config=config)
    assert code == 1
    assert "cannot make its sandbox" in failures
    assert "`isolation: none`" in failures
