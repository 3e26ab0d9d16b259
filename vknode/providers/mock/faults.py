"""The mistakes in a pod that keep a kubelet from running it, whatever its programs do. No I/O.

A simulator's worst fault is a false pass, so these hold with or without `strict`. The checks
themselves are those of the real providers, from `containers/`.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from vknode.containers import checks
from vknode.containers.probes.handlers import completed
from vknode.contract.pod import Pod
from vknode.contract.state import FAILED_MOUNT, RetryLater
from vknode.podspec.containers import containers_of, handlers_of
from vknode.podspec.names import hostname

check_image = lru_cache(maxsize=1024)(checks.check_image)
"""This raises RetryLater for a bad name. It remembers the good ones, which pods share."""


def check_sandbox(manifest: Mapping[str, Any], cluster_domain: str) -> None:
    """Raise RetryLater if a kubelet would get no further with a pod than its sandbox."""
    spec = manifest["spec"]
    for volume in spec.get("volumes", ()):
        if "gitRepo" in volume and _is_mounted(manifest, volume["name"]):
            message = f'volume "{volume["name"]}": kubelets no longer mount gitRepo volumes'
            raise RetryLater(message, reason=FAILED_MOUNT)
    if spec.get("setHostnameAsFQDN"):
        checks.check_hostname(hostname(manifest, cluster_domain))


def check_user(pod: Pod, name: str) -> None:
    """Raise RetryLater if a container must not be root and is. An image's own user is unknown."""
    of_pod = pod.manifest["spec"].get("securityContext")
    of_container = pod.container(name).manifest.get("securityContext")
    if of_pod or of_container:
        security = {**(of_pod or {}), **(of_container or {})}
        if "runAsUser" in security:
            checks.check_non_root(security, str(security["runAsUser"]))


def has_broken_handler(manifest: Mapping[str, Any]) -> bool:
    """Say whether a probe or a hook names a port that its container does not have."""
    for container in containers_of(manifest):
        for handler in handlers_of(container):
            try:
                completed(handler, container, ())
            except ValueError:
                return True
    return False


def _is_mounted(manifest: Mapping[str, Any], volume: str) -> bool:
    for container in containers_of(manifest):
        if any(mount["name"] == volume for mount in container.get("volumeMounts", ())):
            return True
    return False
