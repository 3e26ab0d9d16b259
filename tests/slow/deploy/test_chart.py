"""What the chart renders. tests/kubelet/scenarios/deploy.py runs it."""

import json
import re
import subprocess
import tomllib

import pytest
import yaml

from tests.support.agents import ROOT, run_vknode
from tests.support.deploy.chart import (
    CHART,
    HelmFailed,
    helm,
    only,
    permissions,
    pod_template,
    rendered,
)
from tests.support.deploy.cluster import DEPLOY
from tests.support.waiting import until
from vknode import Settings

SET_BY_OTHER_VALUES = {
    *("config", "node-name", "provider", "provider-config"),
    *("leader-elect", "leader-elect-namespace", "metrics-addr", "fleet-replica"),
}


def shared_parts(objects):
    """All but names, labels and the way in which the settings reach the agent."""
    pod = pod_template(objects)["spec"]
    (container,) = pod["containers"]
    ignored = {"args", "env", "volumeMounts", "imagePullPolicy", "image"}
    return {
        "permissions": permissions(objects),
        "flow": only("FlowSchema", objects)["spec"],
        "budget": only("PodDisruptionBudget", objects)["spec"] | {"selector": None},
        "container": {key: container[key] for key in container.keys() - ignored},
        "security": pod["securityContext"] | {"fsGroup": None},
        "nodes": pod["affinity"]["nodeAffinity"],
        "tmp": pod["volumes"][0],
        "links": pod["enableServiceLinks"],
    }


@pytest.mark.parametrize(
    ("overlay", "values"),
    [("base", {}), ("kind", {"rbac": {"secrets": True}}), ("fleet", {"mode": "fleet"})],
)
def test_it_matches_the_kustomize_manifests(control_plane, overlay, values):
    command = [control_plane.bin_dir / "kubectl", "kustomize", DEPLOY / overlay]
    theirs = shared_parts(list(yaml.safe_load_all(subprocess.check_output(command))))
    if overlay == "fleet":  # which keeps the base's role for an election
        theirs["permissions"] = {rule for rule in theirs["permissions"] if rule[0] != "vknode"}
    assert shared_parts(rendered(**values)) == theirs


def test_it_has_the_packages_version_and_every_setting():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version
    schema = json.loads((CHART / "values.schema.json").read_text())["properties"]
    names = {name.replace("_", "-") for name in Settings.model_fields}
    assert set(schema["settings"]["propertyNames"]["enum"]) == names - SET_BY_OTHER_VALUES
    assert schema.keys() - {"global"} == yaml.safe_load((CHART / "values.yaml").read_text()).keys()


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"replica": 3}, "replica"),
        ({"image": {"tags": "1"}}, "tags"),
        ({"settings": {"log-levle": "debug"}}, "log-levle"),
        ({"mode": "Fleet"}, "mode"),
        ({"rbac": {"secrets": "no"}}, "secrets"),
        ({"providerConfig": {"cpu": 1}, "providerConfigSecret": {"name": "s"}}, "cannot go with"),
        ({"mode": "fleet", "settings": {"manage-nodes": "a=b"}}, "creates its own Nodes"),
        ({"settings": {"delete-node-on-exit": True}}, "a standby needs the Node"),
    ],
)
def test_a_typo_or_a_contradiction_is_refused_by_name(values, named):
    with pytest.raises(HelmFailed, match=named):
        rendered(**values)


def test_a_change_of_config_changes_the_pods_and_nothing_else_does():
    changes = {}, {"settings": {"log-level": "debug"}}, {"providerConfig": {"cpu": 2}}
    assert len({json.dumps(pod_template(rendered(**values))) for values in changes}) == 3
    assert pod_template(rendered(podMonitor={"enabled": True})) == pod_template(rendered())


def test_the_agent_accepts_the_settings_as_rendered(control_plane, tmp_path):
    settings = {"capacity": {"pods": 2_000_000}, "node-labels": {"rack": "007", "gpu": "no"}}
    objects = rendered(settings=settings | {"kubelet-port": 0}, providerConfig={"seed": 10**7})
    (config := tmp_path / "settings.yaml").write_text(
        only("ConfigMap", objects)["data"]["settings.yaml"]
    )
    flags = f"--config={config}", f"--kubeconfig={control_plane.kubeconfig}", "--metrics-addr=off"
    done = run_vknode("doctor", "--provider=mock", *flags)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "2000000" in config.read_text()


def test_the_documented_values_render():
    page = (ROOT / "docs/deploying.md").read_text()
    assert page.startswith("# Deploying\n\n```console\n$ helm install vknode deploy/chart")
    objects = rendered(**yaml.safe_load(re.search(r"```yaml\n(.*?)```", page, re.S)[1]))
    assert "--provider=slurm" in pod_template(objects)["spec"]["containers"][0]["args"]
    assert "login.example" in only("ConfigMap", objects)["data"]["settings.yaml"]


def test_releases_stand_side_by_side_in_restricted_namespaces(cluster):
    def install(release, namespace, **values):
        where = f"--kubeconfig={cluster.kubeconfig}", f"--namespace={namespace}"
        return helm("upgrade", "--install", release, CHART, *where, values=values)

    def pods():
        return cluster.api.get("/api/v1/pods")["items"]

    for name in ("a", "b"):
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        cluster.api.create("/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})
    first = (ROOT / "docs/deploying.md").read_text().partition("$ helm ")[2].partition("\n")[0]
    documented = first.replace("deploy/chart", str(CHART)).split()
    assert "get node vknode\n" in helm(*documented, f"--kubeconfig={cluster.kubeconfig}")
    notes = install("x", "a")
    assert re.search(r"kubectl drain x-a .*\n *helm uninstall x --namespace=a", notes)
    (choice,) = re.findall(r"virtual-kubelet .* \| (grep .*)\)", install("x", "b", mode="fleet"))
    names = "x-b-0-7\nx-b-worker\nx-b-control-plane\n"
    assert subprocess.check_output(choice, shell=True, input=names, text=True) == "x-b-0-7\n"
    key = {"name": "ssh", "secret": {"secretName": "ssh"}}
    values = {
        "mode": "single",
        "providerConfigSecret": {"name": "config"},
        "extraVolumes": [key],
        "extraVolumeMounts": [{"name": "ssh", "mountPath": "/etc/vknode/ssh"}],
    }
    cluster.kubectl("-n", "b", "create", "secret", "generic", "config")
    install("y", "b", **values)
    until(lambda: len(pods()) == 7, "every release's pods to be admitted")

    def template():
        return cluster.api.get("/apis/apps/v1/namespaces/b/deployments/y")["spec"]["template"]

    before = template()
    assert "ssh" in [volume["name"] for volume in before["spec"]["volumes"]]
    cluster.api.patch("/api/v1/namespaces/b/secrets/config", {"stringData": {"config.yaml": "{}"}})
    install("y", "b", **values)
    assert template() != before


@pytest.mark.parametrize(
    ("values", "granted"),
    [
        ({"provider": "slurm"}, False),
        ({"provider": "slurm", "providerConfig": {"network": " Pod"}}, True),
        ({"provider": "slurm", "rbac": {"podNetwork": True}}, True),
        ({"provider": "process", "providerConfig": {"network": "pod"}}, True),
        ({"provider": "docker", "providerConfig": {"network": "pod"}}, False),
    ],
)
def test_only_a_pod_network_lets_the_agent_write_endpoint_slices(values, granted):
    writing = (None, "discovery.k8s.io", "endpointslices", "create")
    assert (writing in permissions(rendered(**values))) == granted
