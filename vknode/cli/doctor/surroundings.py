"""The checks of the cluster around the node: what will not work there, or would come to harm.

The agent needs none of the permissions that these checks use. What we may not read is passed over.
"""

from collections.abc import AsyncIterator, Iterator, Sequence
from http import HTTPStatus

from vknode.cli.doctor.finding import Finding
from vknode.kube.client import Client
from vknode.kube.cluster import Cluster
from vknode.kube.errors import ApiError
from vknode.kube.objects import Object, full_name_of, name_of, path_of
from vknode.kubelet_api.csr import may_approve
from vknode.kubelet_api.distrust import SIGNED_CERTIFICATE
from vknode.node.ownership import reason_not_to_manage
from vknode.node.registrations import NODES
from vknode.plan import Plan

_VERIFYING_VENDORS = {"eks": "EKS", "k3s": "k3s", "rke": "RKE2"}
_CLOUD_SCHEMES = ("aws://", "azure://", "gce://")
_SYSTEM_PODS = "/api/v1/namespaces/kube-system/pods"
# metrics-server has the first label if it comes from its manifests, and the second from its chart.
_METRICS_SERVER_LABELS = ("k8s-app=metrics-server", "app.kubernetes.io/name=metrics-server")
_TOLERATES_EVERYTHING = {"operator": "Exists"}
_NAMES_SHOWN = 5


class Surroundings:
    """This looks at the cluster's other parts, as they will bear on an agent with this plan."""

    def __init__(self, plan: Plan, client: Client, cluster: Cluster) -> None:
        self._plan = plan
        self._client = client
        self._cluster = cluster
        self._options = plan.node_options(cluster, plan.settings.kubelet_port)

    async def findings(self) -> AsyncIterator[Finding]:
        """Yield what the checks find. A check that does not apply yields nothing."""
        async for finding in self._check_certificate():
            yield finding
        nodes = await self._list(NODES)
        daemon_sets = await self._list("/apis/apps/v1/daemonsets")
        for finding in (
            *self._check_kindnet(),
            *self._check_simulation_is_tainted(nodes),
            *self._check_managed_nodes(nodes),
            *self._check_daemon_sets(daemon_sets),
        ):
            yield finding

    # The serving certificate

    async def _check_certificate(self) -> AsyncIterator[Finding]:
        """Check that those who call the kubelet port will accept its certificate."""
        if self._plan.tls.cert_file:
            return
        if self._plan.tls.rotate:
            yield await self._check_approval()
            return
        evidence = await self._why_certificates_are_verified()
        if evidence:
            text = f"kubectl logs and exec will fail on a self-signed certificate: {evidence}"
            yield Finding("FAIL", "certificate", text, SIGNED_CERTIFICATE)
        if await self._metrics_server_verifies():
            text = "kubectl top will not show this node: metrics-server verifies certificates"
            yield Finding("warn", "certificate", text, SIGNED_CERTIFICATE)

    async def _check_approval(self) -> Finding:
        """Check that the agent may approve its own requests for a certificate."""
        signer = self._plan.server_options(self._cluster).signer
        if await may_approve(self._client, signer):
            return Finding("ok", "certificate", f"the agent approves its requests to {signer}")
        text = "each start and each failover needs `kubectl certificate approve`"
        fix = "the chart's signedCertificate=true, or deploy/components/signed-certificate"
        return Finding("warn", "certificate", text, fix)

    async def _why_certificates_are_verified(self) -> str | None:
        """Return the evidence that the API server verifies kubelets, if any can be found."""
        vendor = _VERIFYING_VENDORS.get(self._cluster.vendor)
        if vendor:
            return f"{vendor} verifies kubelets' certificates"
        discovery = await self._client.get("/apis")
        if any(group["name"] == "security.openshift.io" for group in discovery["groups"]):
            return "OpenShift verifies kubelets' certificates"
        for manifest in await self._list(_SYSTEM_PODS, "component=kube-apiserver"):
            if _has_flag(manifest, "--kubelet-certificate-authority"):
                return f"{name_of(manifest)} has --kubelet-certificate-authority"
        return await self._refusal_of_running_agent()

    async def _refusal_of_running_agent(self) -> str | None:
        """Return how the API server refuses the certificate of an agent that is already running.

        If the node has a pod, a request for its log shows what will happen.
        """
        on_node = {"fieldSelector": f"spec.nodeName={self._plan.provider.first_node}", "limit": 1}
        try:
            listed = await self._client.get("/api/v1/pods", on_node)
            for manifest in listed["items"] or ():
                container = manifest["spec"]["containers"][0]
                one_byte = {"container": container["name"], "limitBytes": 1}
                async with self._client.stream(f"{path_of(manifest)}/log", one_byte):
                    pass
        except ApiError as error:
            if "x509:" in str(error):  # as each of Go's errors about a certificate has
                return f"the API server refuses that of the running agent ({error})"
        return None

    async def _metrics_server_verifies(self) -> bool:
        for label in _METRICS_SERVER_LABELS:
            manifests = await self._list(_SYSTEM_PODS, label)
            if manifests:
                return not _has_flag(manifests[0], "--kubelet-insecure-tls")
        return False

    # The other nodes, and what runs on every node

    def _check_kindnet(self) -> Iterator[Finding]:
        if not self._cluster.has_kindnet:
            return
        if self._options.address_type(has_kindnet=True) == "ExternalIP":
            yield Finding("ok", "network", "kindnet runs here, so the address is an ExternalIP")
        else:
            text = "kindnet crashes on the real nodes if an InternalIP is not on their link"
            yield Finding("warn", "network", text, "leave out --node-address-type")

    def _check_simulation_is_tainted(self, nodes: Sequence[Object]) -> Iterator[Finding]:
        """Check that no real work can be scheduled to a node that only simulates."""
        if not self._plan.provider.cls.simulates:
            return
        if not any(map(_is_real, nodes)):
            return  # the cluster has no real node, and so no real work
        if self._plan.node_selector:
            managed = self._nodes_to_manage(nodes)
            untainted = [name_of(node) for node in managed if not _is_tainted(node)]
        else:
            names = self._plan.provider.node_names
            untainted = [name for name in names if not self._options.for_node(name).taints]
        if untainted:
            text = f"real pods can land on {_listed(untainted)}, and would only seem to run"
            yield Finding("warn", "taints", text, "give simulated nodes a taint")

    def _check_managed_nodes(self, nodes: Sequence[Object]) -> Iterator[Finding]:
        """Check the Nodes that `--manage-nodes` selects."""
        if not self._plan.node_selector:
            return
        matching = self._matching_nodes(nodes)
        yield Finding("ok", "nodes", f"{len(matching)} of {len(nodes)} match the selector")

        foreign = [name_of(node) for node in matching if self._is_foreign(node)]
        if foreign:
            text = f"others have served {_listed(foreign)}, which the agent will leave alone"
            yield Finding("warn", "nodes", text, "narrow the selector, or add --adopt-node")

        in_cloud = any(_provider_id(node).startswith(_CLOUD_SCHEMES) for node in nodes)
        managed = self._nodes_to_manage(nodes)
        without_id = [name_of(node) for node in managed if not _provider_id(node)]
        if in_cloud and without_id:
            text = f"a cloud controller may delete {_listed(without_id)} whenever not Ready"
            yield Finding("warn", "nodes", text, "create Nodes with a spec.providerID")

    def _check_daemon_sets(self, daemon_sets: Sequence[Object]) -> Iterator[Finding]:
        """Name the DaemonSets whose pods the node's taint will not keep away."""
        everywhere = [full_name_of(found) for found in daemon_sets if _tolerates_everything(found)]
        if everywhere and self._options.taints and not self._options.as_written:
            text = f"pods of {_listed(everywhere)} may land here, and wait as NotTolerated"
            yield Finding("ok", "daemonsets", text)

    def _matching_nodes(self, nodes: Sequence[Object]) -> list[Object]:
        selector = self._plan.node_selector
        if not selector:
            return []
        return [node for node in nodes if selector.matches(node)]

    def _nodes_to_manage(self, nodes: Sequence[Object]) -> list[Object]:
        return [node for node in self._matching_nodes(nodes) if not self._is_foreign(node)]

    def _is_foreign(self, node: Object) -> bool:
        return bool(reason_not_to_manage(node, self._options))

    async def _list(self, path: str, labels: str = "") -> list[Object]:
        """Return the objects of a collection, or none if we may not list it."""
        try:
            listed = await self._client.get(path, {"labelSelector": labels})
        except ApiError as error:
            if error.code == HTTPStatus.FORBIDDEN:
                return []
            raise
        return list(listed["items"] or ())


def _has_flag(manifest: Object, flag: str) -> bool:
    """Say whether a container of a pod is started with a flag, other than as `FLAG=false`."""
    for container in manifest["spec"]["containers"]:
        words = (*container.get("command", ()), *container.get("args", ()))
        for word in words:
            name, _, _ = word.partition("=")
            if name == flag and not word.endswith("=false"):
                return True
    return False


def _is_real(node: Object) -> bool:
    """Say whether a kubelet serves a Node, going by the boot ID that it reports."""
    node_info = node["status"].get("nodeInfo", {})
    return bool(node_info.get("bootID"))


def _is_tainted(node: Object) -> bool:
    """Say whether a Node has a lasting taint. Kubernetes' own come and go with its conditions."""
    keys = (taint["key"] for taint in node["spec"].get("taints", ()))
    return any(not key.startswith("node.kubernetes.io/") for key in keys)


def _provider_id(node: Object) -> str:
    return str(node["spec"].get("providerID", ""))


def _tolerates_everything(daemon_set: Object) -> bool:
    pod_spec = daemon_set["spec"]["template"]["spec"]
    return _TOLERATES_EVERYTHING in pod_spec.get("tolerations", ())


def _listed(names: Sequence[str]) -> str:
    """Return the first few names for a sentence, and how many more there are."""
    shown = ", ".join(names[:_NAMES_SHOWN])
    if len(names) <= _NAMES_SHOWN:
        return shown
    return f"{shown} and {len(names) - _NAMES_SHOWN} more"
