"""The files of configMap, secret, downwardAPI and projected volumes."""

from collections.abc import Collection, Iterator, Mapping

from vknode.contract.pod import File, Volume, containers_of
from vknode.kube.objects import Object
from vknode.pods.resolve.downward import Downward
from vknode.pods.resolve.sources import Contents, Reference, Unresolvable, VolumeNotReady
from vknode.pods.resolve.tokens import TokenSpec


def kind_of(volume: Object) -> str:
    return next((key for key in volume if key != "name"), "emptyDir")


def mountable(volume: Object, kinds: Collection[str]) -> bool:
    return kind_of(volume) in kinds or "*" in kinds


def is_default_token(volume: Object) -> bool:
    """The volume that admission adds to nearly every pod, whether it is used or not."""
    return "projected" in volume and volume["name"].startswith("kube-api-access-")


def in_use(pod: Object) -> set[str]:
    """The names of the volumes that some container mounts."""
    containers = [*containers_of(pod), *pod["spec"].get("ephemeralContainers", ())]
    return {mount["name"] for entry in containers for mount in entry.get("volumeMounts", ())}


def references(volume: Object) -> Iterator[Reference]:
    for kind, source in _projections(volume):
        if kind in ("configMap", "secret"):
            yield _reference(kind, source)


def token_specs(volume: Object) -> Iterator[TokenSpec]:
    for kind, source in _projections(volume):
        if kind == "serviceAccountToken":
            yield TokenSpec.of(source)


def without_files(volume: Object) -> Volume:
    return Volume(kind=kind_of(volume), source=volume.get(kind_of(volume), {}), files={})


def with_files(
    volume: Object, contents: Contents, tokens: Mapping[TokenSpec, str], downward: Downward
) -> Volume:
    whole = volume.get(kind_of(volume), {})
    default_mode, files = whole.get("defaultMode", 0o644), {}
    try:
        for kind, source in _projections(volume):
            for item, data in _items(kind, source, contents, tokens, downward):
                files[item["path"]] = File(data=data, mode=item.get("mode", default_mode))
    except Unresolvable as error:
        raise VolumeNotReady(f'volume "{volume["name"]}": {error}') from error
    return Volume(kind=kind_of(volume), source=whole, files=files)


def _projections(volume: Object) -> list[tuple[str, Object]]:
    """Any volume with files, as the list of sources that a projected one would have."""
    kind = kind_of(volume)
    if kind == "projected":
        return [pair for source in volume[kind].get("sources") or () for pair in source.items()]
    return [(kind, volume[kind])] if kind in ("configMap", "secret", "downwardAPI") else []


def _reference(kind: str, source: Object) -> Reference:
    name = source.get("secretName") or source.get("name", "")
    return Reference("secret" if kind == "secret" else "configMap", name)


def _items(
    kind: str,
    source: Object,
    contents: Contents,
    tokens: Mapping[TokenSpec, str],
    downward: Downward,
) -> Iterator[tuple[Object, bytes]]:
    optional = source.get("optional", False)
    if kind == "serviceAccountToken":
        yield source, tokens[TokenSpec.of(source)].encode()
    elif kind == "downwardAPI":
        yield from ((item, downward.value(item).encode()) for item in source.get("items", ()))
    elif kind in ("configMap", "secret"):
        reference = _reference(kind, source)
        everything = [{"key": k, "path": k} for k in contents.whole(reference, optional=optional)]
        for item in source.get("items") or everything:
            if (data := contents.key(reference, item["key"], optional=optional)) is not None:
                yield item, data
    elif not optional:
        raise Unresolvable(f"vknode does not support {kind} projections")
