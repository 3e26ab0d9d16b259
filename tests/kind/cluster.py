"""What the tests do to the kind cluster, and ask of it."""

import time

from tests.kind.lab.node.kindnet import route_commands
from tests.support.api import condition, seconds
from tests.support.docs import script
from tests.support.waiting import until

REAL_NODES = ("vknode-control-plane", "vknode-worker")


def documented(containing, heading="kind"):
    """Returns the commands of the example in docs/deploying.md that has the text `containing`."""
    return script("docs/deploying.md", heading, containing)


def is_ready(manifest):
    return condition(manifest).get("status") == "True"


def wait_for_node(machine, name):
    until(lambda: is_ready(machine.get("node", name)), f"the node {name} to be Ready", timeout=90)


def addresses(node):
    """Returns a Node's IP addresses, by their type."""
    entries = node["status"]["addresses"]
    return {entry["type"]: entry["address"] for entry in entries if entry["type"].endswith("IP")}


def leader(machine):
    """Returns the pod of the agent that leads, or None if it is gone or nobody leads."""
    lease = machine.get("--namespace=vknode", "lease/vknode-vknode")
    holder = lease["spec"].get("holderIdentity")
    if not holder:
        return None
    return machine.get("--namespace=vknode", "pod", holder.partition("_")[0])


def wait_for_successor(machine, old_leader):
    """Waits until the node `vknode` is Ready at the address of another agent, and returns it."""

    def taken_over():
        pod = leader(machine)
        if not pod or pod["metadata"]["uid"] == old_leader["metadata"]["uid"]:
            return None
        node = machine.get("node/vknode")
        if is_ready(node) and pod["status"].get("podIP") in addresses(node).values():
            return node
        return None

    return until(taken_over, "the Node to have the address of a new leader", timeout=90)


def run_of(machine, name):
    """Returns the facts about a running pod of one container that a restart would change."""
    pod = machine.get("pod", name)
    (status,) = pod["status"]["containerStatuses"]
    started_at = seconds(status["state"]["running"]["startedAt"])
    until(lambda: time.time() > started_at + 1, "a time that a new start could be told by")
    return {
        "uid": pod["metadata"]["uid"],
        "ready": status["ready"],
        "restarts": status["restartCount"],
        "started_at": started_at,
    }


def refused_routes(machine):
    """Asks each real node's kernel for the routes that kindnet adds, and returns its refusals."""

    def nodes_with_pod_cidrs():
        nodes = machine.items("nodes")
        return all("podCIDR" in node["spec"] for node in nodes) and nodes

    nodes = until(nodes_with_pod_cidrs, "every Node to have the podCIDR that kindnet routes")
    refusals = []
    for real_node in REAL_NODES:
        for command in route_commands(nodes, real_node):
            attempt = f"docker exec {real_node} {' '.join(command)}"
            if error := machine.sh(f"{attempt} 2>&1 || echo failed"):
                refusals.append(f"{attempt}: {error}")
    return refusals


def remove_node(machine, name):
    """Deletes a Node that no agent runs, and its pods, which would otherwise stay for a minute."""
    machine.kubectl("delete", "node", name, "--ignore-not-found")
    on_the_node = f"--field-selector=spec.nodeName={name}"
    machine.kubectl("delete", "pods", "--all-namespaces", on_the_node, "--force")


def uninstall_chart(machine):
    machine.sh_on_kind(documented("helm uninstall", heading="Uninstall"))
    remove_node(machine, "vknode")
    machine.kubectl("delete", "namespace/vknode")
