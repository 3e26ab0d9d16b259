"""These put other things into the cluster around a node: real Nodes, DaemonSets and add-ons."""

from tests.support.space import container
from tests.support.waiting import until

NODES = "/api/v1/nodes"
REAL = {
    "nodeInfo": {"bootID": "b00t", "machineID": "1d", "containerRuntimeVersion": "containerd://2"},
    "daemonEndpoints": {"kubeletEndpoint": {"Port": 10250}},
    "conditions": [{"type": "Ready", "status": "Unknown", "reason": "NodeStatusUnknown"}],
}


EVERYTHING = [{"operator": "Exists"}]


def only_pod(space, check, what):
    return until(lambda: next(filter(check, space.pods()), None), what)


SYSTEM_PODS = "/api/v1/namespaces/kube-system/pods"


def add_kindnet(api, node):
    until(lambda: api.get("/api/v1/namespaces/kube-system/serviceaccounts/default"), "its account")
    if not api.node(node):  # or Kubernetes would delete the pod within a minute
        api.create("/api/v1/nodes", {"metadata": {"name": node}})
    metadata = {"name": "kindnet", "labels": {"app": "kindnet"}}
    spec = {"nodeName": node, "containers": [container()]}
    api.create(SYSTEM_PODS, {"metadata": metadata, "spec": spec})


def wait_for_addresses(api, name, expected):
    def addresses():
        found = (api.node(name) or {}).get("status", {}).get("addresses", [])
        return [(address["type"], address["address"]) for address in found]

    until(lambda: addresses() == expected, f"the addresses {expected}", timeout=15)


POLICIES = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolic"


def become_openshift(api):
    """Add its API group, and its rule that a pod may not choose a group outside its namespace's."""
    version = {"name": "v1", "served": True, "storage": True}
    version["schema"] = {"openAPIV3Schema": {"type": "object"}}
    names = {"plural": "securitycontextconstraints", "kind": "SecurityContextConstraints"}
    group = "security.openshift.io"
    definition = {
        "metadata": {"name": f"{names['plural']}.{group}"},
        "spec": {"group": group, "names": names, "scope": "Cluster", "versions": [version]},
    }
    api.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"]}
    policy = {
        "matchConstraints": {"resourceRules": [rule | {"resources": ["pods"]}]},
        "validations": [
            {"expression": "object.spec.securityContext.?fsGroup.orValue(1000680000) == 1000680000"}
        ],
    }
    metadata = {"name": "restricted-v2"}
    api.create(f"{POLICIES}ies", {"metadata": metadata, "spec": policy})
    binding = {"policyName": "restricted-v2", "validationActions": ["Deny"]}
    api.create(f"{POLICIES}ybindings", {"metadata": metadata, "spec": binding})
    until(lambda: api.get(f"/apis/{group}/v1"), "the API group")
