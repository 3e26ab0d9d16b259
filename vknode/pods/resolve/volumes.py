"""This module makes the files of configMap, secret, downwardAPI and projected volumes, with no I/O.

The first three kinds are treated as projected volumes that have a single source. `references` and
`token_specs` tell the resolver what to fetch for a volume, and `with_files` then uses that.
"""

from collections.abc import Collection, Iterator, Mapping

from vknode.contract.pod import File, Volume
from vknode.kube.objects import Object
from vknode.pods.resolve.downward import Downward
from vknode.pods.resolve.sources import Contents, Reference, Unresolvable, VolumeNotReady
from vknode.pods.resolve.tokens import TokenSpec
from vknode.pods.resolve.trust_bundles import key_of
from vknode.podspec.containers import all_containers_of

_DEFAULT_MODE = 0o644


def kind_of(volume: Object) -> str:
    """Return the name of the field that holds a volume's source, such as `hostPath`."""
    for key in volume:
        if key != "name":
            return key
    return "emptyDir"


def mountable(volume: Object, kinds: Collection[str]) -> bool:
    """Say whether a provider that declares these kinds can mount a volume. `*` stands for all."""
    return kind_of(volume) in kinds or "*" in kinds


def is_default_token(volume: Object) -> bool:
    """Say whether this is the volume that admission adds to nearly every pod, used or not."""
    return "projected" in volume and volume["name"].startswith("kube-api-access-")


def in_use(manifest: Object) -> set[str]:
    """Return the names of the volumes that some container mounts."""
    names = set()
    for container in all_containers_of(manifest):
        for mount in container.get("volumeMounts", ()):
            names.add(mount["name"])
    return names


def references(volume: Object) -> Iterator[Reference]:
    """Yield the ConfigMaps and Secrets that a volume's files come from."""
    for kind, source in _projections(volume):
        if kind in ("configMap", "secret"):
            yield _reference(kind, source)


def token_specs(volume: Object) -> Iterator[TokenSpec]:
    """Yield the service-account tokens that a volume asks for."""
    for kind, source in _projections(volume):
        if kind == "serviceAccountToken":
            yield TokenSpec.of(source)


def trust_bundle_projections(volume: Object) -> Iterator[Object]:
    for kind, source in _projections(volume):
        if kind == "clusterTrustBundle":
            yield source


def without_files(volume: Object) -> Volume:
    """Return a volume as it is given to a provider that does not want its files."""
    kind = kind_of(volume)
    return Volume(kind=kind, source=volume.get(kind, {}), files={})


def with_files(
    volume: Object,
    contents: Contents,
    tokens: Mapping[TokenSpec, str],
    trust_bundles: Mapping[str, bytes],
    downward: Downward,
) -> Volume:
    """Return a volume with all the files that it holds. Raises VolumeNotReady."""
    volume_kind = kind_of(volume)
    volume_source = volume.get(volume_kind, {})
    default_mode = volume_source.get("defaultMode", _DEFAULT_MODE)
    files = {}
    try:
        for kind, source in _projections(volume):
            for item, data in _items(kind, source, contents, tokens, trust_bundles, downward):
                files[item["path"]] = File(data=data, mode=item.get("mode", default_mode))
    except Unresolvable as error:
        raise VolumeNotReady(f'volume "{volume["name"]}": {error}') from error
    return Volume(kind=volume_kind, source=volume_source, files=files)


def _projections(volume: Object) -> list[tuple[str, Object]]:
    """Return the kind and the spec of each source of a volume's files."""
    kind = kind_of(volume)
    if kind in ("configMap", "secret", "downwardAPI"):
        return [(kind, volume[kind])]
    projections: list[tuple[str, Object]] = []
    if kind == "projected":
        for source in volume[kind].get("sources") or ():
            projections.extend(source.items())
    return projections


def _reference(kind: str, source: Object) -> Reference:
    # A secret volume says `secretName`, where a projection of a Secret says `name`.
    name = source.get("secretName") or source.get("name", "")
    if kind == "secret":
        return Reference("secret", name)
    return Reference("configMap", name)


def _items(
    kind: str,
    source: Object,
    contents: Contents,
    tokens: Mapping[TokenSpec, str],
    trust_bundles: Mapping[str, bytes],
    downward: Downward,
) -> Iterator[tuple[Object, bytes]]:
    """Yield each file of one source: the item that has its `path` and `mode`, and its data."""
    if kind == "serviceAccountToken":
        yield source, tokens[TokenSpec.of(source)].encode()
    elif kind == "clusterTrustBundle":
        yield source, trust_bundles[key_of(source)]
    elif kind == "downwardAPI":
        for item in source.get("items", ()):
            yield item, downward.value(item).encode()
    elif kind in ("configMap", "secret"):
        yield from _items_of_object(_reference(kind, source), source, contents)
    elif not source.get("optional", False):
        raise Unresolvable(f"vknode does not support {kind} projections")


def _items_of_object(
    reference: Reference, source: Object, contents: Contents
) -> Iterator[tuple[Object, bytes]]:
    """Yield the files from a ConfigMap or a Secret: the listed keys, or else all of them."""
    optional = source.get("optional", False)
    keys = contents.whole(reference, optional=optional).keys()
    items = source.get("items") or [{"key": key, "path": key} for key in keys]
    for item in items:
        data = contents.key(reference, item["key"], optional=optional)
        if data is not None:
            yield item, data
