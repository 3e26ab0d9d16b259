"""The variables that tell a pod where Services are."""

from collections import defaultdict

from vknode.kube.client import Client
from vknode.kube.informer import Informer
from vknode.kube.objects import Object, full_name_of


class ServiceLinks:
    def __init__(self, client: Client, api_server: tuple[str, int] | None) -> None:
        """`api_server` is a host and port that pods get in place of the `kubernetes` Service's."""
        self._api_server: dict[str, str] = {}
        if api_server:
            ports = [{"name": "https", "port": api_server[1], "protocol": "TCP"}]
            spec = {"clusterIP": api_server[0], "ports": ports}
            self._api_server = service_variables({"metadata": {"name": "kubernetes"}, "spec": spec})
        self.informer = Informer(client, "/api/v1/services", {}, self._changed, full_name_of)
        self._links: defaultdict[str, dict[str, dict[str, str]]] = defaultdict(dict)
        self.version = 0

    def of(self, pod: Object) -> dict[str, str]:
        variables = dict(self._links["default"].get("kubernetes", {}))
        if pod["spec"].get("enableServiceLinks", True):
            for links in self._links.get(pod["metadata"]["namespace"], {}).values():
                variables |= links
        return variables | self._api_server

    def _changed(self, key: str, service: Object | None) -> None:
        namespace, name = key.split("/")
        self.version += 1
        if service and service["spec"].get("clusterIP", "None") != "None":
            self._links[namespace][name] = service_variables(service)
        elif self._links.get(namespace, {}).pop(name, None) and not self._links[namespace]:
            del self._links[namespace]


def service_variables(service: Object) -> dict[str, str]:
    name, address = _variable_name(service["metadata"]["name"]), service["spec"]["clusterIP"]
    host = f"[{address}]" if ":" in address else address
    variables = {f"{name}_SERVICE_HOST": address}
    for port in service["spec"].get("ports", ()):
        number, protocol = str(port["port"]), port["protocol"]
        url, prefix = f"{protocol.lower()}://{host}:{number}", f"{name}_PORT_{number}_{protocol}"
        variables.setdefault(f"{name}_SERVICE_PORT", number)
        variables.setdefault(f"{name}_PORT", url)
        if "name" in port:
            variables[f"{name}_SERVICE_PORT_{_variable_name(port['name'])}"] = number
        variables |= {
            prefix: url,
            f"{prefix}_PROTO": protocol.lower(),
            f"{prefix}_PORT": number,
            f"{prefix}_ADDR": address,
        }
    return variables


def _variable_name(name: str) -> str:
    return name.upper().replace("-", "_")
