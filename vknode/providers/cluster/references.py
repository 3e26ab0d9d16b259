"""Where a pod's spec names ConfigMaps and Secrets, and which keys it reads of them. No I/O.

`outbound.py` turns these references into the copies that a pod needs.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from vknode.kube.objects import Object
from vknode.podspec.containers import containers_of
from vknode.providers.cluster.kinds import CONFIG_MAP, PULL_SECRET_TYPES, SECRET, Kind

_KIND_BY_FIELD = {
    "configMap": CONFIG_MAP,
    "configMapRef": CONFIG_MAP,
    "configMapKeyRef": CONFIG_MAP,
    "secret": SECRET,
    "secretRef": SECRET,
    "secretKeyRef": SECRET,
}


class DataReference(NamedTuple):
    """This is one place where a spec names a ConfigMap or a Secret."""

    kind: Kind
    holder: Object
    """This is the part of the spec that has the object's name. `rename` edits it in place."""
    keys: Collection[str] | None
    """These are the keys that are read. None means that all are."""

    @property
    def name(self) -> str:
        return str(self.holder.get(self._name_field, ""))

    def rename(self, name: str) -> None:
        self.holder[self._name_field] = name

    @property
    def _name_field(self) -> str:
        return "secretName" if "secretName" in self.holder else "name"


def mounted_volumes(spec: Object) -> set[str]:
    """Return the names of the volumes that a container mounts. A kubelet sets up no other."""
    names = set()
    for container in containers_of({"spec": spec}):
        for mount in container.get("volumeMounts", ()):
            names.add(mount["name"])
    return names


def references(spec: Object, mounted: Collection[str]) -> list[DataReference]:
    """Return the references in a spec's pull secrets, its variables and the `mounted` volumes."""
    found = []
    for holder in spec.get("imagePullSecrets", ()):
        found.append(DataReference(SECRET, holder, PULL_SECRET_TYPES.keys()))
    for place in _places(spec, mounted):
        for field in place.keys() & _KIND_BY_FIELD.keys():
            holder = place[field]
            found.append(DataReference(_KIND_BY_FIELD[field], holder, _keys_of(holder)))
    return [reference for reference in found if reference.name]


def _places(spec: Object, mounted: Collection[str]) -> Iterator[Object]:
    """Yield each part of a spec that may have one of the fields in `_KIND_BY_FIELD`."""
    for volume in spec.get("volumes", ()):
        if volume["name"] in mounted:
            yield volume
            yield from volume.get("projected", {}).get("sources") or ()
    for container in containers_of({"spec": spec}):
        yield from container.get("envFrom", ())
        for variable in container.get("env", ()):
            yield variable.get("valueFrom", {})


def _keys_of(holder: Object) -> list[str] | None:
    """Return the keys that a variable or a volume picks, or None if it takes all of them."""
    if "key" in holder:
        return [holder["key"]]
    if holder.get("items"):
        return [item["key"] for item in holder["items"]]
    return None
