"""Which pods may run on a real host.

Whoever can create a pod can name any node in it, so a provider must not rely on taints for that.
"""

import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict
from pydantic.alias_generators import to_camel

from vknode.podspec.containers import containers_of
from vknode.podspec.sysctls import forbidden_sysctl

_PROFILES = ("seccompProfile", "appArmorProfile")
# The baseline Pod Security Standard allows these SELinux types.
_CONFINED_TYPES = ("container_t", "container_init_t", "container_kvm_t", "container_engine_t")


def words(value: object) -> object:
    """Accept one string too, whose words are divided by commas or spaces."""
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _paths(value: object) -> object:
    """Accept one string too. Only commas divide it, since a path may have spaces."""
    entries = value.split(",") if isinstance(value, str) else value or []
    if not isinstance(entries, list | tuple):
        return value
    texts = [str(entry).strip() for entry in entries]
    paths = [_normal(os.path.expanduser(text)) for text in texts if text]  # noqa: PTH111
    for path in paths:
        if not path.is_absolute():
            raise ValueError(f"{path} must be an absolute path")
    return paths


def _normal(text: str) -> Path:
    """Return a path without `.` and `..`, and without the two leading slashes that POSIX keeps."""
    return Path(os.path.normpath(text).replace("//", "/"))


HostPaths = Annotated[list[Path], BeforeValidator(_paths)]


class Guards(BaseModel):
    """Base your `Config` on this, and vknode enforces its keys, which are in camelCase."""

    model_config = ConfigDict(
        extra="forbid", alias_generator=to_camel, validate_by_name=True, str_strip_whitespace=True
    )

    _has_guards: ClassVar[bool] = True
    """`BaseProvider` looks for this marker. It cannot import this class for `isinstance`, because
    it also runs in Slurm jobs, which have no pydantic."""
    supported_features: ClassVar[Collection[str]] = ()
    """Name those of `sysctls`, `seLinuxOptions`, `seccompProfile`, `appArmorProfile` and
    `mountPropagation` that the provider carries out. Then only their unsafe uses are refused."""

    namespaces: Annotated[list[str], BeforeValidator(words)] = ["default"]
    """Only pods of these namespaces may run. `*` stands for all."""
    allow_host_path: bool = False
    allowed_host_paths: HostPaths = []
    """Under these directories, hostPath volumes and claims need no `allow_host_path`.
    `refusal` compares names. With `local_volumes`, vknode also lets no link lead out of them."""
    allow_privileged: bool = False
    allow_host_namespaces: bool = False
    """If True, a pod may use the host's network, processes, IPC or ports."""
    allowed_capabilities: Annotated[list[str], BeforeValidator(words)] = []
    """A container may add these capabilities. `ALL` stands for any."""

    def refusal(self, manifest: Mapping[str, Any]) -> str | None:
        """Say why a pod may not run here, with every reason once, or return None."""
        reasons = dict.fromkeys(self._violations(manifest))
        return "; ".join(reasons) or None

    def _host_roots(self) -> list[Path] | None:
        """Return the directories that no link may lead out of, or None if any path is allowed."""
        is_limited = self.allowed_host_paths and not self.allow_host_path
        return self.allowed_host_paths if is_limited else None

    def _violations(self, manifest: Mapping[str, Any]) -> Iterator[str]:
        namespace = manifest["metadata"]["namespace"]
        allowed = {name.lower() for name in self.namespaces}
        if namespace not in allowed and "*" not in allowed:
            yield f"namespace {namespace} is not in the provider's `namespaces`"
            return
        for volume in manifest["spec"].get("volumes", ()):
            if "hostPath" in volume and not self.allow_host_path:
                yield from self._path_violations(volume["hostPath"]["path"])
        for container in containers_of(manifest):
            yield from self._privilege_violations(container.get("securityContext", {}))
        shared = _shared_with_host(manifest)
        if shared and not self.allow_host_namespaces:
            yield f"{shared} needs `allowHostNamespaces`"
        yield from self._feature_violations(manifest)

    def _path_violations(self, path: str) -> Iterator[str]:
        is_inside = any(_normal(path).is_relative_to(root) for root in self.allowed_host_paths)
        if not is_inside or ".." in Path(path).parts:
            yield f"the hostPath {path} needs `allowHostPath`, or to be in `allowedHostPaths`"

    def _privilege_violations(self, security: Mapping[str, Any]) -> Iterator[str]:
        if security.get("privileged") and not self.allow_privileged:
            yield "privileged containers need `allowPrivileged`"
        allowed = set(map(_capability, self.allowed_capabilities))
        added = security.get("capabilities", {}).get("add", ())
        for name in map(_capability, added):
            if name not in allowed and "ALL" not in allowed:
                yield f"the capability {name} is not in `allowedCapabilities`"

    def _feature_violations(self, manifest: Mapping[str, Any]) -> Iterator[str]:
        """Refuse the unsafe uses of the features that are supported, and any use of the others."""
        supported = self.supported_features
        problem = forbidden_sysctl(manifest) if "sysctls" in supported else None
        if problem:
            yield problem
        if not self.allow_privileged:
            for field, what in _unconfined(manifest):
                if field in supported:
                    yield f"{what} needs `allowPrivileged`"
        for field, what in _special_features(manifest):
            if field not in supported:
                yield f"{what} is not supported"


def _capability(name: str) -> str:
    return name.upper().removeprefix("CAP_")


def _shared_with_host(manifest: Mapping[str, Any]) -> str | None:
    """Return the first field by which a pod shares the host's namespaces or ports."""
    for field in ("hostNetwork", "hostPID", "hostIPC"):
        if manifest["spec"].get(field):
            return field
    for container in containers_of(manifest):
        if any(port.get("hostPort") for port in container.get("ports", ())):
            return "hostPort"
    return None


def _special_features(manifest: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield each security or device feature that a pod relies on: its field, and what is asked."""
    spec = manifest["spec"]
    for field in ("runtimeClassName", "resourceClaims"):
        if spec.get(field):
            yield field, field
    if spec.get("hostUsers") is False:
        yield "hostUsers", "hostUsers: false"
    for part in (spec, *containers_of(manifest)):
        security = part.get("securityContext", {})
        if security.get("sysctls"):
            yield "sysctls", "sysctls"
        if _selinux_options(security):
            yield "seLinuxOptions", "seLinuxOptions"
        for field in _PROFILES:
            if security.get(field, {}).get("type") == "Localhost":
                yield field, f"a Localhost {field}"
        mounts = part.get("volumeMounts", ())
        if any(mount.get("mountPropagation") == "Bidirectional" for mount in mounts):
            yield "mountPropagation", "Bidirectional mountPropagation"


def _unconfined(manifest: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield each way in which a pod asks to be confined less than by default."""
    for part in (manifest["spec"], *containers_of(manifest)):
        security = part.get("securityContext", {})
        for field in _PROFILES:
            if security.get(field, {}).get("type") == "Unconfined":
                yield field, f"an Unconfined {field}"
        for key, value in _selinux_options(security).items():
            if not (key == "type" and value in _CONFINED_TYPES):
                yield "seLinuxOptions", f"the SELinux {key} {value}"


def _selinux_options(security: Mapping[str, Any]) -> dict[str, str]:
    """Return the options that a pod's author has set. OpenShift gives every pod a level."""
    options = security.get("seLinuxOptions", {})
    return {key: value for key, value in options.items() if value and key != "level"}
