"""Building a `Pod` from its manifest and from what has been gathered for it. No I/O."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from vknode.contract.pod import ClusterDNS, Container, Mount, Pod, containers_of
from vknode.kube.objects import Object
from vknode.pods.resolve import env, pull, volumes
from vknode.pods.resolve.downward import Downward
from vknode.pods.resolve.sources import Contents, Data, Reference, Unresolvable
from vknode.pods.resolve.tokens import TokenSpec
from vknode.runtime.names import hostname
from vknode.values import parse_quantity


@dataclass(frozen=True, kw_only=True, slots=True)
class Inputs:
    contents: Contents
    env_contents: Contents
    tokens: Mapping[TokenSpec, str]
    services: Mapping[str, str]
    downward: Downward
    volumes: list[Object]
    with_files: bool
    required: Collection[str]
    """The containers whose variables must resolve. Any other has none if they do not."""
    starting: bool
    cluster_dns: ClusterDNS

    def build(self, addresses: Sequence[str] = ()) -> Pod:
        downward = replace(self.downward, pod_addresses=addresses)
        manifest = downward.pod
        metadata, spec = manifest["metadata"], manifest["spec"]
        container = partial(self._container, downward, len(containers_of(manifest)))
        return Pod(
            namespace=metadata["namespace"],
            name=metadata["name"],
            uid=metadata["uid"],
            init_containers=tuple(map(container, spec.get("initContainers", ()))),
            containers=tuple(map(container, spec["containers"])),
            volumes={
                volume["name"]: volumes.with_files(volume, self.contents, self.tokens, downward)
                if self.with_files
                else volumes.without_files(volume)
                for volume in self.volumes
            },
            pull_credentials=tuple(
                pull.pull_credentials(manifest, self.contents) if self.with_files else ()
            ),
            config_maps=self.contents.of_kind("configMap"),
            secrets=self.contents.of_kind("secret"),
            manifest=manifest,
            limits=_amounts(spec.get("resources", {}).get("limits", {})),
            hostname=hostname(manifest, self.cluster_dns.domain),
            _place=self.build,
            _addresses=addresses,
            _cluster_dns=self.cluster_dns,
        )

    def _container(self, downward: Downward, count: int, spec: Object) -> Container:
        budget = env.Budget(env.POD_LIMIT // count)
        try:
            variables = env.environment(spec, self.services, self.env_contents, downward, budget)
            if self.starting and spec["name"] in self.required:
                _check_sub_paths(spec, variables)
            return self._with_variables(spec, variables, budget)
        except Unresolvable:
            if spec["name"] in self.required:
                raise
            return self._with_variables(spec, {}, None)

    def _with_variables(
        self, spec: Object, variables: dict[str, str], budget: env.Budget | None
    ) -> Container:
        expand = partial(env.expand, variables=variables, budget=budget)
        names, resources = {volume["name"] for volume in self.volumes}, spec.get("resources", {})
        return Container(
            name=spec["name"],
            image=spec["image"],
            command=tuple(map(expand, spec.get("command", ()))),
            args=tuple(map(expand, spec.get("args", ()))),
            env=variables,
            mounts=tuple(
                Mount(
                    volume=mount["name"],
                    path=mount["mountPath"],
                    sub_path=mount.get("subPath") or expand(mount.get("subPathExpr", "")),
                    read_only=mount.get("readOnly", False),
                )
                for mount in spec.get("volumeMounts", ())
                if mount["name"] in names
            ),
            requests=_amounts(resources.get("requests", {})),
            limits=_amounts(resources.get("limits", {})),
            manifest=spec,
        )


def plain_pod(manifest: Object, config_maps: Mapping[str, Data] | None = None) -> Pod:
    """For a manifest that needs no cluster. Only the volumes of `config_maps` are mounted."""
    given, specs = config_maps or {}, manifest["spec"].get("volumes", ())
    contents = Contents({Reference("configMap", name): data for name, data in given.items()}, {})
    return Inputs(
        contents=contents,
        env_contents=contents,
        tokens={},
        services={},
        downward=Downward(manifest, {}, ()),
        volumes=[spec for spec in specs if spec.get("configMap", {}).get("name") in given],
        with_files=bool(given),
        required=(),
        starting=False,
        cluster_dns=ClusterDNS(),
    ).build()


def _check_sub_paths(container: Object, variables: Mapping[str, str]) -> None:
    """With a variable left out, the container would get more of the volume than was meant."""
    for mount in container.get("volumeMounts", ()):
        if unset := ", ".join(env.unset_variables(mount.get("subPathExpr", ""), variables)):
            raise Unresolvable(
                f"the subPathExpr of volume {mount['name']} has no value for {unset}"
            )


def _amounts(quantities: Mapping[str, str]) -> dict[str, float]:
    return {name: float(parse_quantity(text)) for name, text in quantities.items()}
