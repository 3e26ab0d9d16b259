"""The cluster provider's `--provider-config`.

The settings that say which pods may run are those of `contract/guards.py`. Their rules are adjusted
here, since a real kubelet runs the pods.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import Field, HttpUrl, model_validator

from vknode import ConfigError, Guards
from vknode.kube.kubeconfig import Target, find_target
from vknode.podspec.containers import containers_of

_APP_ARMOR_ANNOTATION = "container.apparmor.security.beta.kubernetes.io/"


class ClusterConfig(Guards):
    """These settings say which cluster is the remote, and how pods are to appear in it."""

    supported_features = (
        "appArmorProfile",
        "hostUsers",
        "mountPropagation",
        "runtimeClassName",
        "seLinuxOptions",
        "seccompProfile",
    )

    kubeconfig: Path
    context: str | None = None
    namespace_prefix: str | None = Field(default=None, pattern=r"^([a-z0-9][-a-z0-9]{0,39})?$")
    """Each remote namespace begins with this. By default it is the node's name and a dash."""
    api_server: HttpUrl | None = None
    """If this is set, remote pods are told to reach the local API server at this address."""
    report_pod_ips: bool = Field(default=False, alias="reportPodIPs")

    @model_validator(mode="after")
    def _admits_all_namespaces_by_default(self) -> Self:
        """Admit all namespaces by default, since each gets one of its own in the remote."""
        if "namespaces" not in self.model_fields_set:
            self.namespaces = ["*"]
        return self

    @model_validator(mode="after")
    def _names_a_cluster(self) -> Self:
        try:
            self.context = self.target().context  # pinned, in case current-context changes
        except ConfigError as error:
            # The message begins with the name of a flag, which here is a key of the config.
            raise ValueError(str(error).removeprefix("--")) from None
        return self

    def target(self) -> Target:
        """Read the remote's address and credentials from the kubeconfig. This blocks."""
        return find_target(self.kubeconfig.expanduser(), self.context)

    def refusal(self, manifest: Mapping[str, Any]) -> str | None:
        reason = super().refusal(_without_sysctls(manifest))
        if reason or self.allow_privileged:
            return reason
        privilege = next(_privileges(manifest), None)
        return f"{privilege} needs `allowPrivileged`" if privilege else None

    def _path_violations(self, path: str) -> Iterator[str]:
        """Refuse a host path unless it is itself one of those that are allowed.

        The remote's links cannot be seen from here, but its kubelet confines a subPath.
        """
        if Path(path) not in self.allowed_host_paths:
            yield (
                f"the hostPath {path} needs `allowHostPath`, or to be one of `allowedHostPaths`:"
                " use a subPath for what is below one"
            )


def _without_sysctls(manifest: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return a copy of a manifest that has no sysctls for the guards to object to.

    A remote kubelet refuses each unsafe sysctl that its own administrator has not allowed.
    """
    spec = manifest["spec"]
    security = {**spec.get("securityContext", {}), "sysctls": []}
    return {**manifest, "spec": {**spec, "securityContext": security}}


def _privileges(manifest: Mapping[str, Any]) -> Iterator[str]:
    """Yield the ways out of confinement that only a real kubelet honours."""
    for key, value in manifest["metadata"].get("annotations", {}).items():
        if key.startswith(_APP_ARMOR_ANNOTATION) and value == "unconfined":
            yield "an unconfined AppArmor annotation"
    for part in (manifest["spec"], *containers_of(manifest)):
        windows_options = part.get("securityContext", {}).get("windowsOptions", {})
        if windows_options.get("hostProcess"):
            yield "a Windows hostProcess"
