"""What a pod may ask for that an engine cannot give, or not safely. No I/O.

What an engine could give, but the node's owner has not allowed, is refused by `contract/guards.py`.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from vknode.podspec.containers import containers_of
from vknode.providers.docker.config import DockerConfig
from vknode.providers.docker.security import profile_type, security_context

_DEVICES = re.compile("^hugepages-|gpu")
"""These resources are refused. Any other is only counted, as on a kubelet with no plugin for it."""


def unsupported_features(
    manifest: Mapping[str, Any], config: DockerConfig, *, has_apparmor: bool = False
) -> Iterator[str]:
    """Yield each reason why the engine cannot run a pod. A reason may come more than once."""
    of_pod = manifest["spec"].get("securityContext", {})
    for sysctl in of_pod.get("sysctls", ()):
        if config.network == "host" and sysctl["name"].startswith("net"):
            yield f"the sysctl {sysctl['name']} would be the host's, since `network` is host"
    for container in containers_of(manifest):
        security = security_context(manifest, container)
        yield from _unsupported_security(security, config, has_apparmor=has_apparmor)
        if container.get("volumeDevices"):
            yield "volumeDevices are not supported"
        limits = container.get("resources", {}).get("limits", ())
        for resource in limits:
            if _DEVICES.search(resource):
                yield f"the resource {resource} is not supported"


def _unsupported_security(
    security: Mapping[str, Any], config: DockerConfig, *, has_apparmor: bool
) -> Iterator[str]:
    seccomp = profile_type(security, "seccompProfile")
    apparmor = profile_type(security, "appArmorProfile")
    if seccomp == "Localhost" and not config.seccomp_profile_root:
        yield "a Localhost seccompProfile needs `seccompProfileRoot`"
    if apparmor == "Localhost":
        yield "a Localhost appArmorProfile is not supported"
    if apparmor == "RuntimeDefault" and not has_apparmor:
        yield "an appArmorProfile needs an engine with AppArmor"
    if security.get("procMount") == "Unmasked":
        yield "an Unmasked procMount is not supported"
