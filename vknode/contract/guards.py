"""Which pods may run on a real host. Whoever can create a pod can name any node in it."""

from collections.abc import Collection, Iterator, Mapping
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict
from pydantic.alias_generators import to_camel

from vknode.contract.pod import containers_of
from vknode.contract.sysctls import forbidden_sysctl

# Those that the baseline Pod Security Standard allows.
_CONFINED_TYPES = ("container_t", "container_init_t", "container_kvm_t", "container_engine_t")


def _words(value: object) -> object:
    return value.replace(",", " ").split() if isinstance(value, str) else value


class Guards(BaseModel):
    """A base for a provider's `Config`, with camelCase keys. Call its `refusal` in yours."""

    model_config = ConfigDict(
        extra="forbid", alias_generator=to_camel, validate_by_name=True, str_strip_whitespace=True
    )

    supported_features: ClassVar[Collection[str]] = ()
    """Which of `sysctls`, `seLinuxOptions`, `seccompProfile`, `appArmorProfile` and
    `mountPropagation` the provider carries out. Then only their unsafe uses are refused."""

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
        supported = self.supported_features
        if "sysctls" in supported and (problem := forbidden_sysctl(manifest)):
            yield problem
        for field, what in () if self.allow_privileged else _unconfined(manifest):
            if field in supported:
                yield f"{what} needs `allowPrivileged`"
        for field, what in _special(manifest):
            if field not in supported:
                yield f"{what} is not supported"


def _capability(name: str) -> str:
    return name.upper().removeprefix("CAP_")


def _special(manifest: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Security and device features that a pod relies on: each field, and what is asked of it."""
    spec = manifest["spec"]
    yield from ((name, name) for name in ("runtimeClassName", "resourceClaims") if spec.get(name))
    if spec.get("hostUsers") is False:
        yield "hostUsers", "hostUsers: false"
    for part in (spec, *containers_of(manifest)):
        security = part.get("securityContext", {})
        yield from ((name, name) for name in ("sysctls", "seLinuxOptions") if security.get(name))
        for name in ("seccompProfile", "appArmorProfile"):
            if security.get(name, {}).get("type") == "Localhost":
                yield name, f"a Localhost {name}"
        if any(m.get("mountPropagation") == "Bidirectional" for m in part.get("volumeMounts", ())):
            yield "mountPropagation", "Bidirectional mountPropagation"


def _unconfined(manifest: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Where a pod asks to be confined less than by default."""
    for part in (manifest["spec"], *containers_of(manifest)):
        security = part.get("securityContext", {})
        for name in ("seccompProfile", "appArmorProfile"):
            if security.get(name, {}).get("type") == "Unconfined":
                yield name, f"an Unconfined {name}"
        for key, value in security.get("seLinuxOptions", {}).items():
            if value and key != "level" and not (key == "type" and value in _CONFINED_TYPES):
                yield "seLinuxOptions", f"the SELinux {key} {value}"
