"""A pod with every reference resolved, as `start` gets it. `pods/resolve/` makes it.

What may be secret is left out of each `repr`.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from vknode.podspec.images import matches
from vknode.podspec.names import ClusterDNS, HostsEntry


@dataclass(frozen=True, kw_only=True, slots=True)
class File:
    """This is one file of a volume."""

    data: bytes = field(repr=False)
    mode: int = 0o644


@dataclass(frozen=True, kw_only=True, slots=True)
class Volume:
    """This is one of a pod's volumes, with its files if Kubernetes provides them."""

    kind: str
    """The kind is spelled as in the pod spec: `configMap`, `emptyDir`, `hostPath` and so on.

    For a runtime with `local_volumes`, a claim is the volume that it is bound to.
    """
    source: Mapping[str, Any]
    """This is what the pod spec has under the kind's key, such as the ConfigMap's name."""
    files: Mapping[str, File]
    """The kinds configMap, secret, downwardAPI and projected have files, by relative path."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Mount:
    """This says where a container sees a volume."""

    volume: str
    """This names the volume. It is empty for a file of vknode's own, such as `/etc/hosts`."""
    path: str
    sub_path: str = ""
    read_only: bool = False
    local_path: Path | None = None
    """A runtime with `local_volumes` binds this at `path`. `sub_path` is applied already."""
    _is_resolved: bool = field(default=False, repr=False, compare=False)
    """If True, `local_path` had no link in it when it was checked, so any link is a pod's."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Container:
    """This is one container of a pod, with its variables and every `$(VAR)` resolved."""

    name: str
    image: str
    command: Sequence[str] = field(repr=False)
    """This replaces the image's entry point, unless it is empty."""
    args: Sequence[str] = field(repr=False)
    env: Mapping[str, str] = field(repr=False)
    mounts: Sequence[Mount]
    requests: Mapping[str, float]
    """Requests and limits are in cores, bytes or units, by resource."""
    limits: Mapping[str, float]
    manifest: Mapping[str, Any] = field(repr=False)
    """This is the container as the pod spec has it."""


@dataclass(frozen=True, kw_only=True, slots=True)
class PullCredential:
    """This is a login to a registry, from one of the pod's pull secrets."""

    registry: str
    """This is a host, perhaps with wildcards, a port or a path, as the pull secret has it."""
    username: str
    password: str = field(repr=False)


@dataclass(frozen=True, kw_only=True, slots=True)
class Pod:
    """This is what to run. vknode makes it; providers only read it."""

    namespace: str
    name: str
    uid: str
    init_containers: Sequence[Container]
    containers: Sequence[Container]
    volumes: Mapping[str, Volume]
    pull_credentials: Sequence[PullCredential]
    config_maps: Mapping[str, Mapping[str, bytes]] = field(repr=False)
    """This and `secrets` hold the objects that the pod names, for a back end that copies them."""
    secrets: Mapping[str, Mapping[str, bytes]] = field(repr=False)
    manifest: Mapping[str, Any] = field(repr=False, compare=False)
    limits: Mapping[str, float] = field(default_factory=dict)
    """These are the limits of the pod as a whole, from `spec.resources`."""
    hostname: str = ""
    """It is fully qualified with `setHostnameAsFQDN`, and empty with `hostNetwork`."""
    _place: Callable[[Sequence[str]], "Pod"] | None = field(repr=False, compare=False)
    """This builds the pod again for other addresses. It is None if no variable depends on them."""
    _addresses: Sequence[str] = field(default=(), repr=False, compare=False)
    _cluster_dns: ClusterDNS = field(default=ClusterDNS(), repr=False, compare=False)
    _peers: Sequence[HostsEntry] = field(default=(), repr=False)
    """These lines belong in the pod's hosts file. See `pods/peers.py`."""
    _name_server: str = field(default="", repr=False, compare=False)
    """This is the `_name_server` of the pod's sandbox."""
    _without_variables: Collection[str] = field(default=(), repr=False, compare=False)
    """These containers must not start with this pod, since their variables did not resolve."""
    _resolved_at: float = field(default=-math.inf, repr=False, compare=False)
    """This is when the pod's references were read, by the event loop's clock."""

    def container(self, name: str) -> Container:
        """Return the container or init container of this name, or raise KeyError."""
        for container in (*self.init_containers, *self.containers):
            if container.name == name:
                return container
        raise KeyError(name)

    def credentials_for(self, image: str) -> list[PullCredential]:
        """Return the logins to try, in a kubelet's order. A bad image name raises ValueError."""
        found = (login for login in self.pull_credentials if matches(login.registry, image))
        return sorted(found, key=lambda login: -len(login.registry))

    def with_addresses(self, addresses: Sequence[str]) -> "Pod":
        """Return the pod with `status.podIP` resolved too. Until then, that field is empty."""
        if self._place is None:
            return replace(self, _addresses=addresses)
        return self._place(addresses)
