"""The EndpointSlices that lead from a Service to the agent's ports for one pod. No I/O.

Every pod has ports of its own at the agent, so it has a slice of its own for each Service. The pod
owns the slice, so Kubernetes deletes it with the pod even while no agent runs.
"""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from ipaddress import ip_address

from vknode.kube.objects import Object, name_of, uid_of
from vknode.podspec.services import is_headless, is_ready, takes_traffic, target_port

SERVICE_LABEL = "kubernetes.io/service-name"
_MANAGER_LABEL = "endpointslice.kubernetes.io/managed-by"
_MANAGER = "vknode"
_VERSION_LABEL = "vknode/version"


def ports_to_relay(service: Object, manifest: Object) -> list[tuple[Object, int]]:
    """Return each port of a Service that can be relayed, with the pod's port behind it."""
    if is_headless(service):
        return []
    found = []
    for port in service["spec"].get("ports", ()):
        target = target_port(port, manifest)
        if target and port["protocol"] == "TCP":
            found.append((port, target))
    return found


def shortfalls(service: Object, addresses: Sequence[str]) -> Iterator[str]:
    """Yield what a Service that selects a pod cannot do, given the agent's addresses."""
    if is_headless(service):
        yield "it is headless, and the pod has no address. Give it a cluster IP"
        return
    if not _address_for(service, addresses):
        yield "the agent has no address of its family, other than loopback. Set --node-ip"
    for port in service["spec"].get("ports", ()):
        if port["protocol"] != "TCP":
            yield f"its port {port['port']} is {port['protocol']}, and only TCP is relayed"


def slice_for(
    service: Object,
    manifest: Object,
    addresses: Sequence[str],
    agent_ports: Mapping[int, int],
    *,
    is_reachable: bool,
) -> Object | None:
    """Return the slice of a pod in a Service that selects it, or None if there can be none.

    `agent_ports` has the agent's port for each of the pod's, and `is_reachable` says whether the
    agent can reach the pod just now.
    """
    address = _address_for(service, addresses)
    ports = []
    for port, target in ports_to_relay(service, manifest):
        if target in agent_ports:
            entry = {"name": port.get("name", ""), "port": agent_ports[target], "protocol": "TCP"}
            if "appProtocol" in port:
                entry["appProtocol"] = port["appProtocol"]
            ports.append(entry)
    if not (address and ports):
        return None

    metadata = manifest["metadata"]
    pod = {"kind": "Pod", "name": metadata["name"], "uid": metadata["uid"]}
    endpoint = {
        "addresses": [address],
        "conditions": {
            "ready": is_reachable and takes_traffic(service, manifest),
            "serving": is_reachable and is_ready(manifest),
            "terminating": "deletionTimestamp" in metadata,
        },
        "nodeName": manifest["spec"]["nodeName"],
        "targetRef": pod | {"namespace": metadata["namespace"]},
    }
    our_labels = {SERVICE_LABEL: name_of(service), _MANAGER_LABEL: _MANAGER, _VERSION_LABEL: "1"}
    digest = hashlib.sha256(uid_of(manifest).encode()).hexdigest()
    return {
        "metadata": {
            "name": f"{name_of(service)}-vk{digest[:16]}",
            "namespace": metadata["namespace"],
            "labels": service["metadata"].get("labels", {}) | our_labels,
            "ownerReferences": [pod | {"apiVersion": "v1"}],
        },
        "addressType": _family_of(address),
        "ports": ports,
        "endpoints": [endpoint],
    }


def pod_of(endpoint_slice: Object) -> str | None:
    """Return the UID of the pod that one of our slices is for, or None for any other slice."""
    metadata = endpoint_slice["metadata"]
    if metadata.get("labels", {}).get(_MANAGER_LABEL) != _MANAGER:
        return None
    for owner in metadata.get("ownerReferences", ()):
        if owner["kind"] == "Pod":
            return str(owner["uid"])
    return None


def is_up_to_date(actual: Object, wanted: Object) -> bool:
    """Say whether a slice has all that is wanted of it. Others may have added labels."""
    has_labels = wanted["metadata"]["labels"].items() <= actual["metadata"]["labels"].items()
    return bool(has_labels) and all(
        actual.get(key) == wanted[key] for key in ("ports", "endpoints")
    )


def _address_for(service: Object, addresses: Sequence[str]) -> str | None:
    """Return the first address that can be an endpoint of the Service. The API refuses loopback."""
    for address in addresses:
        parsed = ip_address(address)
        is_usable = not (parsed.is_loopback or parsed.is_link_local)
        if is_usable and _family_of(address) in service["spec"].get("ipFamilies", ()):
            return address
    return None


def _family_of(address: str) -> str:
    return f"IPv{ip_address(address).version}"
