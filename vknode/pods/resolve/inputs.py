"""This module builds a `Pod` from its manifest and from what was gathered for it. It does no I/O.

`resolver.py` gathers the `Inputs`. A pod's addresses are often known only once it has been started,
and its variables may contain them. Such a `Pod` keeps the means to be built again from the same
inputs, with other addresses.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import PurePosixPath

from vknode.contract.pod import Container, Mount, Pod, PullCredential, Volume
from vknode.kube.objects import Object
from vknode.pods.resolve import env, pull, volumes
from vknode.pods.resolve.downward import Downward, reads_pod_address
from vknode.pods.resolve.sources import Contents, Data, Reference, Unresolvable
from vknode.pods.resolve.tokens import TokenSpec
from vknode.podspec.containers import containers_of
from vknode.podspec.names import ClusterDNS, HostsEntry, hostname
from vknode.podspec.values import parse_quantity


@dataclass(frozen=True, kw_only=True, slots=True)
class Inputs:
    """This is all that is needed to build one `Pod`. The manifest is that of `downward`."""

    contents: Contents
    """These are the ConfigMaps and Secrets as volumes and image pulls see them."""
    env_contents: Contents
    """These are the ConfigMaps and Secrets as variables see them."""
    tokens: Mapping[TokenSpec, str]
    services: Mapping[str, str]
    """These variables tell the pod where Services are."""
    downward: Downward
    volumes: list[Object]
    """The provider gets these volumes. A mount of any other is dropped."""
    with_files: bool
    """This says whether the provider wants the files of volumes, and credentials for images."""
    required: Collection[str]
    """The variables of these containers must resolve. Any other has none if its own do not."""
    starting: bool
    """This says whether containers are about to be started."""
    cluster_dns: ClusterDNS
    trust_bundles: Mapping[str, bytes] = field(default_factory=dict)
    """These are the files of `clusterTrustBundle` projections, by the key of each."""
    reads_env_files: bool = False
    peers: Sequence[HostsEntry] = ()
    read_at: float = -math.inf
    """This is when all this was gathered, by the event loop's clock."""

    def build(self, addresses: Sequence[str] = ()) -> Pod:
        """Return the `Pod` as it is with these addresses. Raises Unresolvable."""
        downward = replace(self.downward, pod_addresses=addresses)
        manifest = downward.manifest
        metadata = manifest["metadata"]
        spec = manifest["spec"]
        specs = containers_of(manifest)
        containers = []
        without_variables = []
        for container_spec in specs:
            try:
                containers.append(self._container(container_spec, downward, len(specs)))
            except Unresolvable:
                if container_spec["name"] in self.required:
                    raise
                containers.append(self._container_with(container_spec, {}, None))
                without_variables.append(container_spec["name"])
        init_count = len(spec.get("initContainers", ()))
        return Pod(
            namespace=metadata["namespace"],
            name=metadata["name"],
            uid=metadata["uid"],
            init_containers=tuple(containers[:init_count]),
            containers=tuple(containers[init_count:]),
            volumes=self._volumes(downward),
            pull_credentials=self._pull_credentials(manifest),
            config_maps=self.contents.of_kind("configMap"),
            secrets=self.contents.of_kind("secret"),
            manifest=manifest,
            limits=_amounts(spec, "limits"),
            hostname=hostname(manifest, self.cluster_dns.domain),
            _place=self.build if any(map(reads_pod_address, specs)) else None,
            _addresses=addresses,
            _cluster_dns=self.cluster_dns,
            _peers=self.peers,
            _without_variables=without_variables,
            _resolved_at=self.read_at,
        )

    def _volumes(self, downward: Downward) -> dict[str, Volume]:
        """Return the volumes by name. As on a kubelet, one that nobody mounts holds nothing up."""
        if not self.with_files:
            return {spec["name"]: volumes.without_files(spec) for spec in self.volumes}
        resolved = {}
        for spec in self.volumes:
            name = spec["name"]
            try:
                resolved[name] = volumes.with_files(
                    spec, self.contents, self.tokens, self.trust_bundles, downward
                )
            except Unresolvable:
                if name in volumes.in_use(downward.manifest):
                    raise
        return resolved

    def _pull_credentials(self, manifest: Object) -> tuple[PullCredential, ...]:
        if not self.with_files:
            return ()
        return tuple(pull.pull_credentials(manifest, self.contents))

    def _container(self, spec: Object, downward: Downward, container_count: int) -> Container:
        """Resolve one container with its variables, or raise Unresolvable."""
        budget = env.Budget(env.POD_LIMIT // container_count)
        variables = env.environment(
            spec,
            self.services,
            self.env_contents,
            downward,
            budget,
            reads_files=self.reads_env_files,
        )
        if self.starting:
            _check_sub_paths(spec, variables)
        return self._container_with(spec, variables, budget)

    def _container_with(
        self, spec: Object, variables: dict[str, str], budget: env.Budget | None
    ) -> Container:
        expand = partial(env.expand, variables=variables, budget=budget)
        return Container(
            name=spec["name"],
            image=spec["image"],
            command=tuple(map(expand, spec.get("command", ()))),
            args=tuple(map(expand, spec.get("args", ()))),
            env=variables,
            mounts=self._mounts(spec, variables, budget),
            requests=_amounts(spec, "requests"),
            limits=_amounts(spec, "limits"),
            manifest=spec,
        )

    def _mounts(
        self, spec: Object, variables: dict[str, str], budget: env.Budget | None
    ) -> tuple[Mount, ...]:
        volume_names = {volume["name"] for volume in self.volumes}
        mounts = []
        for entry in _last_at_each_path(spec.get("volumeMounts", ())):
            if entry["name"] not in volume_names:
                continue
            sub_path = entry.get("subPath")
            if not sub_path:
                sub_path = env.expand(entry.get("subPathExpr", ""), variables, budget)
            mount = Mount(
                volume=entry["name"],
                path=entry["mountPath"],
                sub_path=sub_path,
                read_only=entry.get("readOnly", False),
            )
            mounts.append(mount)
        return tuple(mounts)


def plain_pod(manifest: Object, config_maps: Mapping[str, Data] | None = None) -> Pod:
    """Build a `Pod` with no cluster, for tests. Only the volumes of `config_maps` are mounted."""
    given = config_maps or {}
    contents = Contents(
        objects={Reference("configMap", name): data for name, data in given.items()},
        last_seen={},
    )
    mounted = [
        volume
        for volume in manifest["spec"].get("volumes", ())
        if volume.get("configMap", {}).get("name") in given
    ]
    inputs = Inputs(
        contents=contents,
        env_contents=contents,
        tokens={},
        services={},
        downward=Downward(manifest, allocatable={}, host_addresses=()),
        volumes=mounted,
        with_files=bool(given),
        required=(),
        starting=False,
        cluster_dns=ClusterDNS(),
    )
    return inputs.build()


def _last_at_each_path(mounts: Sequence[Object]) -> list[Object]:
    """Drop each mount that a later one covers. The API allows both `/a` and `/a/` in one list."""
    by_path = {}
    for mount in mounts:
        path = PurePosixPath("/", mount["mountPath"].lstrip("/"))
        by_path[path] = mount
    return list(by_path.values())


def _check_sub_paths(container: Object, variables: Mapping[str, str]) -> None:
    """Raise Unresolvable if a `subPathExpr` uses a variable that has no value.

    With that variable left out, the container would get more of the volume than was meant.
    """
    for mount in container.get("volumeMounts", ()):
        unset = env.unset_variables(mount.get("subPathExpr", ""), variables)
        if unset:
            raise Unresolvable(
                f"the subPathExpr of volume {mount['name']} has no value for {', '.join(unset)}"
            )


def _amounts(spec: Object, bound: str) -> dict[str, float]:
    """Return the `requests` or the `limits` in the spec of a pod or a container, as numbers."""
    quantities = spec.get("resources", {}).get(bound, {})
    return {name: float(parse_quantity(text)) for name, text in quantities.items()}
