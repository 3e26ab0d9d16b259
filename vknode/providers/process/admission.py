"""What a pod may ask for that this host cannot give."""

import os
import shutil
from collections.abc import Iterator, Mapping
from typing import Any

from vknode.providers.process.identity import Identity, security_context

_INSTALL = "install bubblewrap 0.5 or later on the node's host, and let the agent's user run it"


def unsupported_features(pod: Mapping[str, Any], bubblewrap: str | None) -> Iterator[str]:
    spec = pod["spec"]
    ephemeral = [container["name"] for container in spec.get("ephemeralContainers", ())]
    for field in () if bubblewrap else ("dnsConfig", "hostAliases", "setHostnameAsFQDN"):
        if spec.get(field):
            yield f"the pod has {field}: {_INSTALL}"
    for container in (*spec.get("initContainers", ()), *spec["containers"]):
        name, security = container["name"], security_context(pod, container)
        identity = Identity.of(pod, container)
        if not container.get("command") and name not in ephemeral:
            yield f"container {name} has no command, and images are ignored here"
        if identity and (os.geteuid() or not shutil.which("setpriv")):
            yield f"the user and groups of container {name} need a root agent and setpriv"
        if container.get("volumeDevices"):
            yield "volumeDevices are not supported"
        mounted = (mount["name"] for mount in container.get("volumeMounts", ()))
        if not bubblewrap and not all(volume.startswith("kube-api-access-") for volume in mounted):
            yield f"container {name} mounts volumes: {_INSTALL}"
        if not bubblewrap and security.get("readOnlyRootFilesystem"):
            yield f"container {name} has readOnlyRootFilesystem: {_INSTALL}"
