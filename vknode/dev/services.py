"""What becomes of Services in a cluster that has no network."""

from ipaddress import IPv4Address, ip_address

import structlog

from vknode.kube.client import Client
from vknode.kube.objects import Object, full_name_of, uid_of

log = structlog.get_logger()

SERVICES = "/api/v1/services"
_RESERVED = IPv4Address("240.0.0.0")  # where nothing real answers


async def give_address(client: Client, service: Object) -> None:
    """A LoadBalancer gets the address that it asks for, or one as unique as its cluster IP."""
    spec, metadata = service["spec"], service["metadata"]
    if spec["type"] != "LoadBalancer" or "loadBalancerClass" in spec:
        return
    if not service["status"].get("loadBalancer", {}).get("ingress"):
        address = _RESERVED + int(ip_address(spec["clusterIP"])) % 2**24
        status = {"loadBalancer": {"ingress": [{"ip": spec.get("loadBalancerIP", str(address))}]}}
        path = f"/api/v1/namespaces/{metadata['namespace']}/services/{metadata['name']}/status"
        await client.patch(path, {"metadata": {"uid": uid_of(service)}, "status": status})


async def explain_missing_endpoints(_: Client, service: Object) -> None:
    if service["spec"].get("selector"):
        log.warning(
            "service.no_endpoints",
            service=full_name_of(service),
            cause="pods have the node's address, and Kubernetes takes no loopback endpoint",
            hint="set --node-ip to another address of this machine, or use kubectl port-forward",
        )
