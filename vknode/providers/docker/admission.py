"""What a pod may ask for that an engine cannot give, or not safely. No I/O."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from vknode.providers.docker.config import DockerConfig
from vknode.providers.docker.security import security_context
from vknode.providers.docker.specs import all_containers

_DEVICES = re.compile("^hugepages-|gpu")
"""Any other extended resource is only counted, as on a kubelet with no plugin for it."""


def unsupported_features(
    pod: Mapping[str, Any], config: DockerConfig, *, has_apparmor: bool = False
) -> Iterator[str]:
    for sysctl in pod["spec"].get("securityContext", {}).get("sysctls", ()):
        if config.network == "host" and sysctl["name"].startswith("net"):
            yield f"the sysctl {sysctl['name']} would be the host's, since `network` is host"
    for container in all_containers(pod):
        yield from _unsupported_security(security_context(pod, container), config, has_apparmor)
        if container.get("volumeDevices"):
            yield "volumeDevices are not supported"
        for resource in container.get("resources", {}).get("limits", ()):
            if _DEVICES.search(resource):
                yield f"the resource {resource} is not supported"
        for mount in container.get("volumeMounts", ()):
            if writer := _concurrent_writer(pod, container, mount):
                yield (
                    f"container {writer} could swap the subPath that {container['name']} has in"
                    f" volume {mount['name']} for a link out of it: make that mount readOnly"
                )


def _unsupported_security(
    security: Mapping[str, Any], config: DockerConfig, has_apparmor: bool
) -> Iterator[str]:
    seccomp, apparmor = (
        security.get(name, {}).get("type") for name in ("seccompProfile", "appArmorProfile")
    )
    if seccomp == "Localhost" and not config.seccomp_profile_root:
        yield "a Localhost seccompProfile needs `seccompProfileRoot`"
    if apparmor == "Localhost":
        yield "a Localhost appArmorProfile is not supported"
    if apparmor == "RuntimeDefault" and not has_apparmor:
        yield "an appArmorProfile needs an engine with AppArmor"
    if security.get("procMount") == "Unmasked":
        yield "an Unmasked procMount is not supported"


def _concurrent_writer(
    pod: Mapping[str, Any], container: Mapping[str, Any], mount: Mapping[str, Any]
) -> str | None:
    """The engine follows a subPath after vknode has checked it, so nothing may write in between."""
    volume, ours = mount["name"], _sub_path(mount)
    scratch = [declared["name"] for declared in pod["spec"]["volumes"] if "emptyDir" in declared]
    if not ours or volume not in scratch:
        return None
    for other in all_containers(pod):
        for theirs in other.get("volumeMounts", ()):
            writes = theirs["name"] == volume and not theirs.get("readOnly")
            if writes and _sub_path(theirs) != ours and _overlap(pod, container, other):
                return str(other["name"])
    return None


def _overlap(pod: Mapping[str, Any], one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """Two containers can run at once, unless the earlier is an init container that must end."""
    earlier = min(one, other, key=all_containers(pod).index)
    is_init = earlier in pod["spec"].get("initContainers", ())
    return one is not other and (not is_init or "restartPolicy" in earlier)


def _sub_path(mount: Mapping[str, Any]) -> object:
    """An expression equals no other, since each container expands it in its own way."""
    return mount.get("subPath") or (mount.get("subPathExpr") and object())
