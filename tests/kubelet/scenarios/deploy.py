"""deploy/base, run by the real kubelet. There is nothing to compare it with."""

import os

import psutil

from tests.kubelet.lab import agent_image, layout
from tests.kubelet.lab.cluster import write
from tests.kubelet.manifests import idle
from tests.kubelet.points import ready
from tests.kubelet.scenario import KUBELET_ONLY, scenario
from tests.support.agents import ROOT
from tests.support.api import condition

AGENTS = "/api/v1/namespaces/vknode/pods"
ELECTION = "/apis/coordination.k8s.io/v1/namespaces/vknode/leases/vknode-vknode"


def apply_overlay(trial):
    trial.cluster.extra_images["vknode"] = agent_image.current_image(layout.ROOT / "code.tar")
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

    trial.run(idle(), nodeName="vknode", restartPolicy="Always")
    trial.observe(ready, label="before")
    before = trial.wait(ready).container("main")

    kill_agent(first)
    trial.until(lambda: leader(trial) == standby, "the standby to lead")
    trial.until(lambda: virtual_node_is_ready_at(trial, agents[standby]), "the standby's address")
    trial.run(idle(), name="later", nodeName="vknode")
    trial.observe(ready, "later")
    trial.observe(ready, label="after")
    trial.note("unchanged", trial.wait(ready).container("main") == before)

    trial.close()
    trial.api.delete("/apis/apps/v1/namespaces/vknode/deployments/vknode")
    trial.until(lambda: not trial.api.get(AGENTS)["items"], "the agents to be gone")
