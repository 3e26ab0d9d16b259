"""This module keeps the variables that tell a pod where Services are, as a kubelet sets them.

One watch follows all Services, and each one's variables are worked out when it changes. `env.py`
lays a container's own variables over them.
"""

from collections import defaultdict

from vknode.kube.client import Client
from vknode.kube.objects import Object
from vknode.kube.services import ServiceIndex
from vknode.system.addresses import is_loopback

_NO_CLUSTER_IP = "None"  # the `clusterIP` of a headless Service


class ServiceLinks:
    """This knows the variables of each Service with a cluster IP. Run its index's informer."""

    def __init__(self, client: Client, api_server: tuple[str, int] | None) -> None:
        """`api_server` is a host and port that pods get in place of the `kubernetes` Service's."""
        self._api_server: dict[str, str] = {}
        if api_server:
            self._api_server = _api_server_variables(*api_server)
        self._is_on_loopback = bool(api_server and is_loopback(api_server[0]))
        self.index = ServiceIndex(client, self._changed)
        # Each Service's variables are kept under its namespace, and then under its name.
        self._links: defaultdict[str, dict[str, dict[str, str]]] = defaultdict(dict)
        self.version = 0
        """This grows with each change of any Service."""

    def of(self, manifest: Object, *, has_own_network: bool = False) -> dict[str, str]:
        """Return a pod's variables. It gets those of the API server even with links turned off."""
        variables = dict(self._links["default"].get("kubernetes", {}))
        if manifest["spec"].get("enableServiceLinks", True):
            in_namespace = self._links.get(manifest["metadata"]["namespace"], {})
            for links in in_namespace.values():
                variables |= links
        if has_own_network and self._is_on_loopback:
            return variables  # the pod has a loopback of its own, but reaches the Service
        return variables | self._api_server

    def _changed(self, namespace: str, name: str, service: Object | None) -> None:
        self.version += 1
        if service and _has_cluster_ip(service):
            self._links[namespace][name] = service_variables(service)
        elif name in self._links.get(namespace, {}):
            del self._links[namespace][name]
            if not self._links[namespace]:
                del self._links[namespace]


def service_variables(service: Object) -> dict[str, str]:
    """Return the variables of one Service: Kubernetes' own, and those of Docker's links."""
    name = _variable_name(service["metadata"]["name"])
    address = service["spec"]["clusterIP"]
    host = f"[{address}]" if ":" in address else address
    variables = {f"{name}_SERVICE_HOST": address}
    for port in service["spec"].get("ports", ()):
        number = str(port["port"])
        protocol = port["protocol"]
        url = f"{protocol.lower()}://{host}:{number}"
        # These two stand for the Service as a whole, and are those of its first port.
        variables.setdefault(f"{name}_SERVICE_PORT", number)
        variables.setdefault(f"{name}_PORT", url)
        if "name" in port:
            variables[f"{name}_SERVICE_PORT_{_variable_name(port['name'])}"] = number
        prefix = f"{name}_PORT_{number}_{protocol}"
        variables |= {
            prefix: url,
            f"{prefix}_PROTO": protocol.lower(),
            f"{prefix}_PORT": number,
            f"{prefix}_ADDR": address,
        }
    return variables


def _api_server_variables(host: str, port: int) -> dict[str, str]:
    """Return the variables that the Service `kubernetes` would have at this host and port."""
    ports = [{"name": "https", "port": port, "protocol": "TCP"}]
    spec = {"clusterIP": host, "ports": ports}
    return service_variables({"metadata": {"name": "kubernetes"}, "spec": spec})


def _has_cluster_ip(service: Object) -> bool:
    return bool(service["spec"].get("clusterIP", _NO_CLUSTER_IP) != _NO_CLUSTER_IP)


def _variable_name(name: str) -> str:
    return name.upper().replace("-", "_")
