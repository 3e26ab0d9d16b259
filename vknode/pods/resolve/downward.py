"""The downward API: a pod's own fields and resources, as text."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from vknode.contract.pod import containers_of
from vknode.kube.objects import Object
from vknode.pods.resolve.sources import Unresolvable
from vknode.values import parse_quantity

_SUBSCRIPT = re.compile(r"metadata\.(labels|annotations)\['(.*)'\]")


@dataclass(frozen=True, slots=True)
class Downward:
    pod: Object
    allocatable: Mapping[str, str]
    host_addresses: Sequence[str]
    pod_addresses: Sequence[str] = ()

    def value(self, source: Object, container: str = "") -> str:
        """Of a `fieldRef` or a `resourceFieldRef`."""
        if "fieldRef" in source:
            return self._field(source["fieldRef"]["fieldPath"])
        if "resourceFieldRef" in source:
            return self._resource(source["resourceFieldRef"], container)
        raise Unresolvable(f"vknode does not support values from {', '.join(source)}")

    def _field(self, path: str) -> str:
        metadata = self.pod["metadata"]
        if match := _SUBSCRIPT.fullmatch(path):
            return str(metadata.get(match[1], {}).get(match[2], ""))
        part, _, name = path.partition(".")
        if name in ("labels", "annotations"):
            pairs = sorted(metadata.get(name, {}).items())
            return "\n".join(f"{key}={json.dumps(text, ensure_ascii=False)}" for key, text in pairs)
        if part != "status":
            return str(self.pod[part].get("nodeName" if name == "host" else name, ""))
        on_host = name.startswith("host") or self.pod["spec"].get("hostNetwork")
        addresses = self.host_addresses if on_host else self.pod_addresses
        return ",".join(addresses if name.endswith("IPs") else addresses[:1])

    def _resource(self, selector: Object, container: str) -> str:
        spec, name = self.pod["spec"], selector.get("containerName") or container
        containers = {entry["name"]: entry for entry in containers_of(self.pod)}
        if name not in containers:
            raise Unresolvable(f"a resourceFieldRef names the unknown container {name!r}")
        bound, _, resource = selector["resource"].partition(".")
        amount = parse_quantity(
            containers[name].get("resources", {}).get(bound, {}).get(resource, "0")
        )
        if bound == "limits" and not amount and not resource.startswith("hugepages-"):
            limits = {**self.allocatable, **spec.get("resources", {}).get("limits", {})}
            amount = parse_quantity(limits.get(resource, "0"))
        return str(math.ceil(amount / (parse_quantity(selector.get("divisor", "0")) or 1)))
