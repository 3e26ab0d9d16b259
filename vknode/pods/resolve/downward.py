"""This module is the downward API, which gives a pod its own fields and resources as text.

`env.py` puts the values into variables, and `volumes.py` into files. The API server has already
checked each field path, so only those that Kubernetes allows arrive here.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from vknode.kube.objects import Object
from vknode.pods.resolve.sources import Unresolvable
from vknode.podspec.containers import containers_of
from vknode.podspec.values import parse_quantity

_SUBSCRIPT = re.compile(r"metadata\.(labels|annotations)\['(.*)'\]")
_ESCAPES = {
    "\a": r"\a",
    "\b": r"\b",
    "\f": r"\f",
    "\n": r"\n",
    "\r": r"\r",
    "\t": r"\t",
    "\v": r"\v",
    '"': r"\"",
    "\\": r"\\",
}
_LAST_OF_FOUR_DIGITS = 0xFFFF


def reads_pod_address(container: Object) -> bool:
    """Say whether a variable of a container is the pod's address. The API lets no file be that."""
    for variable in container.get("env", ()):
        reference = variable.get("valueFrom", {}).get("fieldRef", {})
        if reference.get("fieldPath") in ("status.podIP", "status.podIPs"):
            return True
    return False


@dataclass(frozen=True, slots=True)
class Downward:
    """This holds all that one pod can ask about itself."""

    manifest: Object
    allocatable: Mapping[str, str]
    """These resources of the node stand in for a limit that the pod does not set."""
    host_addresses: Sequence[str]
    pod_addresses: Sequence[str] = ()

    def value(self, source: Object, container: str = "") -> str:
        """Return the value of a `fieldRef` or a `resourceFieldRef`. Raises Unresolvable.

        `container` is the one that asks. It is meant unless the reference names another.
        """
        if "fieldRef" in source:
            return self._field(source["fieldRef"]["fieldPath"])
        if "resourceFieldRef" in source:
            return self._resource(source["resourceFieldRef"], container)
        raise Unresolvable(f"vknode does not support values from {', '.join(source)}")

    def _field(self, path: str) -> str:
        metadata = self.manifest["metadata"]
        subscript = _SUBSCRIPT.fullmatch(path)
        if subscript:
            name, key = subscript.groups()
            return str(metadata.get(name, {}).get(key, ""))
        part, _, name = path.partition(".")
        if name in ("labels", "annotations"):
            pairs = sorted(metadata.get(name, {}).items())
            return "\n".join(f"{key}={_quoted(text)}" for key, text in pairs)
        if part == "status":
            return self._address(name)
        if name == "host":  # Kubernetes still accepts this old name
            name = "nodeName"
        return str(self.manifest[part].get(name, ""))

    def _address(self, name: str) -> str:
        """Return the status field `hostIP`, `hostIPs`, `podIP` or `podIPs`."""
        on_host = name.startswith("host") or self.manifest["spec"].get("hostNetwork")
        addresses = self.host_addresses if on_host else self.pod_addresses
        if not name.endswith("IPs"):
            addresses = addresses[:1]
        return ",".join(addresses)

    def _resource(self, selector: Object, asking_container: str) -> str:
        """Return a request or a limit in units of the selector's divisor, rounded up."""
        container = self._container(selector.get("containerName") or asking_container)
        bound, _, resource = selector["resource"].partition(".")  # such as `limits.cpu`
        quantities = container.get("resources", {}).get(bound, {})
        amount = parse_quantity(quantities.get(resource, "0"))
        if bound == "limits" and not amount and not resource.startswith("hugepages-"):
            amount = parse_quantity(self._outer_limit(resource))
        divisor = parse_quantity(selector.get("divisor", "0")) or 1  # 0 means that none was given
        return str(math.ceil(amount / divisor))

    def _outer_limit(self, resource: str) -> str:
        """Return what bounds a container with no limit: the pod's limit, or else the node."""
        pod_limits = self.manifest["spec"].get("resources", {}).get("limits", {})
        if resource in pod_limits:
            return str(pod_limits[resource])
        return self.allocatable.get(resource, "0")

    def _container(self, name: str) -> Object:
        for spec in containers_of(self.manifest):
            if spec["name"] == name:
                return spec
        raise Unresolvable(f"a resourceFieldRef names the unknown container {name!r}")


def _quoted(text: str) -> str:
    """Quote text as Go's `%q` does, since workloads read these files with Go's `Unquote`."""
    return '"' + "".join(map(_escaped, text)) + '"'


def _escaped(character: str) -> str:
    if character in _ESCAPES:
        return _ESCAPES[character]
    if character.isprintable():
        return character
    code = ord(character)
    if character.isascii():
        return rf"\x{code:02x}"
    if code <= _LAST_OF_FOUR_DIGITS:
        return rf"\u{code:04x}"
    return rf"\U{code:08x}"
