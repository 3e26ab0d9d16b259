"""Building a `Pod` from its manifest and from what has been gathered for it. No I/O."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from vknode.contract.pod import Container, Mount, Pod
from vknode.kube.objects import Object
from vknode.pods.resolve import env, pull, volumes
from vknode.pods.resolve.downward import Downward
from vknode.pods.resolve.sources import Contents
from vknode.pods.resolve.tokens import TokenSpec
from vknode.values import parse_quantity


@dataclass(frozen=True, kw_only=True, slots=True)
class Inputs:
    contents: Contents
    tokens: Mapping[TokenSpec, str]
    services: Mapping[str, str]
    downward: Downward
    volumes: list[Object]
    with_files: bool

    def build(self, addresses: Sequence[str] = ()) -> Pod:
        downward = replace(self.downward, pod_addresses=addresses)
        manifest = downward.pod
        metadata, spec = manifest["metadata"], manifest["spec"]
        return Pod(
            namespace=metadata["namespace"],
            name=metadata["name"],
            uid=metadata["uid"],
            init_containers=tuple(
                self._container(each, downward) for each in spec.get("initContainers", ())
            ),
            containers=tuple(self._container(each, downward) for each in spec["containers"]),
            volumes={
                each["name"]: volumes.with_files(each, self.contents, self.tokens, downward)
                if self.with_files
                else volumes.without_files(each)
                for each in self.volumes
            },
            pull_credentials=tuple(
                pull.pull_credentials(manifest, self.contents) if self.with_files else ()
            ),
            config_maps=self.contents.of_kind("configMap"),
            secrets=self.contents.of_kind("secret"),
            manifest=manifest,
            _place=self.build,
        )

    def _container(self, spec: Object, downward: Downward) -> Container:
        variables = env.environment(spec, self.services, self.contents, downward)
        names, resources = {each["name"] for each in self.volumes}, spec.get("resources", {})
        return Container(
            name=spec["name"],
            image=spec["image"],
            command=tuple(env.expand(word, variables) for word in spec.get("command", ())),
            args=tuple(env.expand(word, variables) for word in spec.get("args", ())),
            env=variables,
            mounts=tuple(
                Mount(
                    volume=each["name"],
                    path=each["mountPath"],
                    sub_path=each.get("subPath")
                    or env.expand(each.get("subPathExpr", ""), variables),
                    read_only=each.get("readOnly", False),
                )
                for each in spec.get("volumeMounts", ())
                if each["name"] in names
            ),
            requests=_amounts(resources.get("requests", {})),
            limits=_amounts(resources.get("limits", {})),
            manifest=spec,
        )


def plain_pod(manifest: Object) -> Pod:
    """For a manifest that refers to no other object and mounts nothing."""
    downward, nothing = Downward(manifest, {}, ()), Contents({}, {})
    return Inputs(
        contents=nothing, tokens={}, services={}, downward=downward, volumes=[], with_files=False
    ).build()


def _amounts(quantities: Mapping[str, str]) -> dict[str, float]:
    return {name: float(parse_quantity(text)) for name, text in quantities.items()}
