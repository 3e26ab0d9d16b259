"""A pod with every reference resolved. What may be secret is left out of each `repr`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vknode.contract.images import matches


@dataclass(frozen=True, kw_only=True, slots=True)
class File:
    data: bytes = field(repr=False)
    mode: int = 0o644


@dataclass(frozen=True, kw_only=True, slots=True)
class Volume:
    kind: str
    """As the pod spec spells it: `configMap`, `emptyDir`, `hostPath` and so on.

    For a runtime with `local_volumes`, a claim is the volume that it is bound to.
    """
    source: Mapping[str, Any]
    """What the pod spec has under that key, such as the ConfigMap's name."""
    files: Mapping[str, File]
    """By relative path, for the kinds configMap, secret, downwardAPI and projected."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Mount:
    volume: str
    """Its name; empty for a file of vknode's own, such as `/etc/hosts` or the termination log."""
    path: str
    sub_path: str = ""
    read_only: bool = False
    local_path: Path | None = None
    """For a runtime with `local_volumes`: what to bind at `path`, with `sub_path` applied."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Container:
    name: str
    image: str
    command: Sequence[str] = field(repr=False)
    """Replaces the image's entry point, unless it is empty."""
    args: Sequence[str] = field(repr=False)
    env: Mapping[str, str] = field(repr=False)
    mounts: Sequence[Mount]
    requests: Mapping[str, float]
    """In cores, bytes or units, by resource."""
    limits: Mapping[str, float]
    manifest: Mapping[str, Any] = field(repr=False)
    """The container as the pod spec has it."""


@dataclass(frozen=True, kw_only=True, slots=True)
class PullCredential:
    registry: str
    """A host, perhaps with wildcards, a port or a path, as the pull secret has it."""
    username: str
    password: str = field(repr=False)


@dataclass(frozen=True, slots=True)
class ClusterDNS:
    servers: tuple[str, ...] = ()
    domain: str = "cluster.local"


@dataclass(frozen=True, kw_only=True, slots=True)
class Pod:
    """What to run. vknode makes it; providers only read it."""

    namespace: str
    name: str
    uid: str
    init_containers: Sequence[Container]
    containers: Sequence[Container]
    volumes: Mapping[str, Volume]
    pull_credentials: Sequence[PullCredential]
    config_maps: Mapping[str, Mapping[str, bytes]] = field(repr=False)
    """The contents of those that it names and that exist, for a back end that has its own."""
    secrets: Mapping[str, Mapping[str, bytes]] = field(repr=False)
    manifest: Mapping[str, Any] = field(repr=False, compare=False)
    limits: Mapping[str, float] = field(default_factory=dict)
    """Those of the pod as a whole, from `spec.resources`."""
    hostname: str = ""
    """Fully qualified with `setHostnameAsFQDN`. Empty with `hostNetwork`: it has the host's."""
    _place: Callable[[Sequence[str]], "Pod"] = field(repr=False, compare=False)
    _addresses: Sequence[str] = field(default=(), repr=False, compare=False)
    _cluster_dns: ClusterDNS = field(default=ClusterDNS(), repr=False, compare=False)

    def container(self, name: str) -> Container:
        """The container or init container of this name."""
        return {c.name: c for c in (*self.init_containers, *self.containers)}[name]

    def credentials_for(self, image: str) -> list[PullCredential]:
        """Those to try, in a kubelet's order. Raises ValueError for a bad name of an image."""
        found = (login for login in self.pull_credentials if matches(login.registry, image))
        return sorted(found, key=lambda login: -len(login.registry))

    def with_addresses(self, addresses: Sequence[str]) -> "Pod":
        """The pod with `status.podIP` resolved too, for when you know it. It is empty before."""
        return self._place(addresses)


def containers_of(manifest: Mapping[str, Any] | None) -> list[dict[str, Any]]:
    """The specs of a pod's containers, init containers first. An orphan has none."""
    spec = (manifest or {}).get("spec", {})
    return [*spec.get("initContainers", ()), *spec.get("containers", ())]
