"""What a pod may ask for that this host cannot give.

The provider refuses such a pod, with these messages. What the operator forbids is another matter,
for the guards in `contract/guards.py`.
"""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from vknode.host.security_context import Identity, security_context
from vknode.podspec.containers import containers_of, ephemeral_containers_of

_INSTALL = "install bubblewrap 0.5 or later on the node's host, and let the agent's user run it"
_POD_FIELDS_THAT_NEED_BUBBLEWRAP = ("dnsConfig", "hostAliases", "setHostnameAsFQDN")
# The API server adds such a volume to nearly every pod, so it is no reason to refuse one.
_TOKEN_VOLUME_PREFIX = "kube-api-access-"


def unsupported_features(manifest: Mapping[str, Any], bubblewrap: str | None) -> Iterator[str]:
    """Yield a message for each thing that a pod cannot have here, with or without bubblewrap."""
    if not bubblewrap:
        for field in _POD_FIELDS_THAT_NEED_BUBBLEWRAP:
            if manifest["spec"].get(field):
                yield f"the pod has {field}: {_INSTALL}"
    for spec in containers_of(manifest):
        yield from _unsupported_in_container(manifest, spec)
        if not bubblewrap:
            yield from _needing_bubblewrap(manifest, spec)


def _unsupported_in_container(
    manifest: Mapping[str, Any], spec: Mapping[str, Any]
) -> Iterator[str]:
    name = spec["name"]
    # An ephemeral container that has no command gets a shell.
    if not spec.get("command") and not _is_ephemeral(manifest, name):
        yield f"container {name} has no command, and images are ignored here"
    if Identity.of(manifest, spec) and os.geteuid() != 0:
        yield f"the user and groups of container {name} need a root agent"
    if spec.get("volumeDevices"):
        yield "volumeDevices are not supported"


def _needing_bubblewrap(manifest: Mapping[str, Any], spec: Mapping[str, Any]) -> Iterator[str]:
    name = spec["name"]
    volumes = [mount["name"] for mount in spec.get("volumeMounts", ())]
    if not all(volume.startswith(_TOKEN_VOLUME_PREFIX) for volume in volumes):
        yield f"container {name} mounts volumes: {_INSTALL}"
    if security_context(manifest, spec).get("readOnlyRootFilesystem"):
        yield f"container {name} has readOnlyRootFilesystem: {_INSTALL}"


def _is_ephemeral(manifest: Mapping[str, Any], name: str) -> bool:
    return any(spec["name"] == name for spec in ephemeral_containers_of(manifest))
