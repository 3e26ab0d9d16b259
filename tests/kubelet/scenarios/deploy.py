"""deploy/base and the chart, run by the real kubelet. There is nothing to compare them with."""

import os
import threading

import psutil

from tests.kubelet.lab import agent_image, layout
from tests.kubelet.lab.cluster import write
from tests.kubelet.manifests import idle
from tests.kubelet.points import ready
from tests.kubelet.scenario import KUBELET_ONLY, scenario
from tests.support.agents import ROOT
from tests.support.api import condition
from tests.support.deploy.chart import CHART, helm, helm_program
from tests.support.space import TOLERATION, container

AGENTS = "/api/v1/namespaces/vknode/pods"
ELECTION = "/apis/coordination.k8s.io/v1/namespaces/vknode/leases/vknode-vknode"
_publishing = threading.Lock()


def publish_image(trial):
    with _publishing:
        if "vknode" not in (images := trial.cluster.extra_images):
            images["vknode"] = agent_image.current_image(layout.ROOT / "code.tar")


def apply_overlay(trial):
    publish_image(trial)
    overlay = layout.ROOT / "overlay"
    kustomization = {
        "resources": [os.path.relpath(ROOT / "deploy/base", overlay)],
        "images": [{"name": "vknode", "newName": f"{layout.REGISTRY}/vknode", "newTag": "1"}],
    }
    write(overlay / "kustomization.yaml", kustomization)
    trial.cluster.control_plane.kubectl("apply", "--warnings-as-errors", f"--kustomize={overlay}")


def ready_agents(trial):
    """The address of each, by name."""
    return {
        pod["metadata"]["name"]: pod["status"]["podIP"]
        for pod in trial.api.get(AGENTS)["items"]
        if condition(pod).get("status") == "True"
    }


def leader(trial):
    """The name of its pod."""
    return trial.api.get(ELECTION)["spec"]["holderIdentity"].partition("_")[0]


def kill_agent(name):
    """With SIGKILL, so that it cannot hand over. Only the lab's processes are in sight."""
    for process in psutil.process_iter(["environ"]):
        if (process.info["environ"] or {}).get("HOSTNAME") == name:
            process.kill()


def virtual_node_is_ready_at(trial, address):
    node = trial.api.node("vknode")
    return condition(node).get("status") == "True" and address in (
        entry["address"] for entry in node["status"]["addresses"]
    )


@scenario(
    "before/condition.Ready: True",
    "after/condition.Ready: True",
    "after/main.restartCount: 0",
    "note/unchanged: True",
    "later/condition.Ready: True",
    on=KUBELET_ONLY,
    slow=True,
    prepare=agent_image.built,
)
def the_standby_takes_over_without_restarting_a_pod(trial):
    apply_overlay(trial)
    trial.until(lambda: len(ready_agents(trial)) == 2, "both replicas to be Ready", timeout=300)
    agents = ready_agents(trial)
    trial.api.wait_ready("vknode", timeout=90)
    first = leader(trial)
    (standby,) = agents.keys() - {first}

    trial.run(idle(), nodeName="vknode", tolerations=[TOLERATION], restartPolicy="Always")
    trial.observe(ready, label="before")
    before = trial.wait(ready).container("main")

    kill_agent(first)
    trial.until(lambda: leader(trial) == standby, "the standby to lead")
    trial.until(lambda: virtual_node_is_ready_at(trial, agents[standby]), "the standby's address")
    trial.run(idle(), name="later", nodeName="vknode", tolerations=[TOLERATION])
    trial.observe(ready, "later")
    trial.observe(ready, label="after")
    trial.note("unchanged", trial.wait(ready).container("main") == before)

    trial.close()
    trial.api.delete("/apis/apps/v1/namespaces/vknode/deployments/vknode")
    trial.until(lambda: not trial.api.get(AGENTS)["items"], "the agents to be gone")


@scenario(
    "note/simulated: Running",
    "note/output: 42",
    "note/replaced: True",
    "note/unchanged: True",
    "note/left: []",
    on=KUBELET_ONLY,
    slow=True,
    prepare=lambda: (agent_image.built(), helm_program()),
)
def two_helm_releases_are_installed_upgraded_and_uninstalled(trial):
    publish_image(trial)
    space, kubeconfig = trial.space, trial.cluster.control_plane.kubeconfig
    where = f"--kubeconfig={kubeconfig}", f"--namespace={space.name}", "--wait"

    def install(release, **values):
        values |= {"image": {"repository": f"{layout.REGISTRY}/vknode", "tag": "1"}}
        values |= {"nodeName": release, "mode": "single", "resources": {"requests": {"cpu": "1m"}}}
        helm("upgrade", "--install", release, CHART, *where, values=values)

    def run(name, node, *command):
        spec = {"restartPolicy": "Never", "automountServiceAccountToken": False}
        space.run(name, nodeName=node, containers=[container(command=command)], **spec)

    def agents():
        names = (pod["metadata"]["name"] for pod in space.pods())
        return {name for name in names if name.startswith("sim-")}

    config = f"{{namespaces: [{space.name}], isolation: none}}"  # a restricted pod can make none
    space.create("secrets", "host", stringData={"config.yaml": config})
    install("sim")
    install("host", provider="process", providerConfigSecret={"name": "host"})
    run("simulated", "sim", "true")
    run("real", "host", "expr", "6", "*", "7")
    before = space.wait_ready("simulated", timeout=90)["status"]
    space.wait_phase("Succeeded", "real", timeout=90)
    trial.note("simulated", before["phase"])
    trial.note("output", trial.kubectl("logs", "real").split()[0])

    first = agents()
    install("sim", providerConfig={"cpu": 7})
    trial.until(lambda: trial.api.node("sim")["status"]["capacity"]["cpu"] == "7", "the new config")
    trial.note("replaced", bool(agents() - first))
    after = space.pod("simulated")["status"]
    trial.note("unchanged", after["containerStatuses"] == before["containerStatuses"])

    for release in ("sim", "host"):
        drained = trial.kubectl("drain", release, "--force", "--timeout=100s")
        assert drained.endswith("exit 0"), drained
        helm("uninstall", release, *where)
        trial.api.delete(f"/api/v1/nodes/{release}")
    trial.until(lambda: not space.pods(), "the agents to be gone")
    kinds = "clusterroles,clusterrolebindings,roles,rolebindings,flowschemas,serviceaccounts"
    ours = "--selector=app.kubernetes.io/instance in (sim, host)"
    trial.note("left", trial.kubectl("get", kinds, "-A", ours, "--output=name").split()[:-2])
