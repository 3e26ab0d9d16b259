"""The addresses of LoadBalancers in a simulated cluster.

`session.py` has `give_address` called whenever a Service changes. Charts wait for the address
of a LoadBalancer, so a simulated cluster gives it one, although nothing answers there.
"""

from ipaddress import IPv4Address, ip_address

from vknode.kube.client import Client
from vknode.kube.objects import Object, uid_of

SERVICES = "/api/v1/services"

# Addresses are made up in 240.0.0.0/8, which is reserved, so that nothing real answers.
_FIRST_ADDRESS = IPv4Address("240.0.0.0")
_ADDRESS_COUNT = 2**24


async def give_address(client: Client, service: Object) -> None:
    """Give a LoadBalancer the address that it asks for, or one as unique as its cluster IP."""
    spec = service["spec"]
    if spec["type"] != "LoadBalancer":
        return
    if "loadBalancerClass" in spec:
        return  # another controller looks after it
    load_balancer = service["status"].get("loadBalancer", {})
    if load_balancer.get("ingress"):
        return

    offset = int(ip_address(spec["clusterIP"])) % _ADDRESS_COUNT
    address = spec.get("loadBalancerIP", str(_FIRST_ADDRESS + offset))
    status = {"loadBalancer": {"ingress": [{"ip": address}]}}
    metadata = service["metadata"]
    path = f"/api/v1/namespaces/{metadata['namespace']}/services/{metadata['name']}/status"
    await client.patch(path, {"metadata": {"uid": uid_of(service)}, "status": status})
