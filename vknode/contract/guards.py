"""Which pods may run on a real host. Whoever can create a pod can name any node in it."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict
from pydantic.alias_generators import to_camel

from vknode.contract.pod import containers_of


def _words(value: object) -> object:
    return value.replace(",", " ").split() if isinstance(value, str) else value


class Guards(BaseModel):
    """A base for a provider's `Config`, with camelCase keys. Call its `refusal` in yours."""

    model_config = ConfigDict(
        extra="forbid", alias_generator=to_camel, validate_by_name=True, str_strip_whitespace=True
    )

    namespaces: Annotated[list[str], BeforeValidator(_words)] = ["default"]
    """`*` stands for all."""
    allow_host_path: bool = False
    allow_privileged: bool = False
    allow_host_namespaces: bool = False
    """The host's network, processes, IPC or ports."""
    allowed_capabilities: Annotated[list[str], BeforeValidator(_words)] = []
    """Those that a container may add. `ALL` stands for any."""

    def refusal(self, manifest: Mapping[str, Any]) -> str | None:
        return "; ".join(dict.fromkeys(self._violations(manifest))) or None

    def _violations(self, manifest: Mapping[str, Any]) -> Iterator[str]:
        spec, namespace = manifest["spec"], manifest["metadata"]["namespace"]
        if not {namespace, "*"} & {name.lower() for name in self.namespaces}:
            yield f"namespace {namespace} is not in the provider's `namespaces`"
            return
        if not self.allow_host_path and any("hostPath" in v for v in spec.get("volumes", ())):
            yield "hostPath volumes need `allowHostPath`"
        shared = [name for name in ("hostNetwork", "hostPID", "hostIPC") if spec.get(name)]
        allowed = set(map(_capability, self.allowed_capabilities))
        for container in containers_of(manifest):
            security = container.get("securityContext", {})
            shared += ["hostPort" for port in container.get("ports", ()) if port.get("hostPort")]
            if security.get("privileged") and not self.allow_privileged:
                yield "privileged containers need `allowPrivileged`"
            for name in map(_capability, security.get("capabilities", {}).get("add", ())):
                if not {name, "ALL"} & allowed:
                    yield f"the capability {name} is not in `allowedCapabilities`"
        if shared and not self.allow_host_namespaces:
            yield f"{shared[0]} needs `allowHostNamespaces`"
        yield from (f"{feature} is not supported" for feature in _unsupported(manifest))


def _capability(name: str) -> str:
    return name.upper().removeprefix("CAP_")


def _unsupported(manifest: Mapping[str, Any]) -> Iterator[str]:
    """Security and device features that a pod relies on, and that only a full kubelet provides."""
    spec = manifest["spec"]
    yield from (name for name in ("runtimeClassName", "resourceClaims") if spec.get(name))
    if spec.get("hostUsers") is False:
        yield "hostUsers: false"
    for part in (spec, *containers_of(manifest)):
        security = part.get("securityContext", {})
        yield from (name for name in ("sysctls", "seLinuxOptions") if security.get(name))
        for name in ("seccompProfile", "appArmorProfile"):
            if security.get(name, {}).get("type") == "Localhost":
                yield f"a Localhost {name}"
        if any(m.get("mountPropagation") == "Bidirectional" for m in part.get("volumeMounts", ())):
            yield "Bidirectional mountPropagation"
