"""What is stored on remote objects, so that the next agent can carry on. No I/O.

Each object that a node makes in the remote has its owner label. A pod also has a finalizer, and
annotations that say what was sent. The remote's admission may change the pod itself, so only by
these can `outbound.py` tell a local edit, and `added.py` a container that is not the pod's own.
"""

import json
from collections.abc import Mapping
from typing import Any, TypeAlias

from vknode.kube.objects import Object, annotations_of, full_name_of
from vknode.podspec.containers import containers_of

OWNER_LABEL = "vknode/owner"
FINALIZER = "vknode/unpublished-end"
"""This keeps a remote pod that is deleted until its end has been published here."""
COPIED_FIELDS = ("labels", "annotations")

_SOURCE = "vknode/source"
_IMAGES = "vknode/images"
_COPIED = "vknode/copied"
_COPIED_VERSION = 1

OwnerLabel: TypeAlias = tuple[str, str]
"""This is the key and the value of the label that marks a remote object as one node's."""


def has_label(obj: Object, label: OwnerLabel) -> bool:
    return label in obj["metadata"].get("labels", {}).items()


def labels_with(label: OwnerLabel) -> dict[str, str]:
    """Return the `labels` of an object that has only the owner label."""
    key, value = label
    return {key: value}


def selector_of(label: OwnerLabel) -> str:
    """Return the owner label as `KEY=VALUE`, which selects the objects that have it."""
    return "=".join(label)


def records_for(manifest: Mapping[str, Any]) -> dict[str, str]:
    """Return the annotations that a local pod's remote pod gets, besides the pod's own."""
    images = {container["name"]: container["image"] for container in containers_of(manifest)}
    keys = {field: sorted(manifest["metadata"].get(field, ())) for field in COPIED_FIELDS}
    return {
        _SOURCE: full_name_of(dict(manifest)),
        _IMAGES: json.dumps(images),
        _COPIED: json.dumps({"version": _COPIED_VERSION, **keys}),
    }


def sent_images(current: Object) -> Object:
    """Return the image that was last sent for each of a remote pod's own containers, by name."""
    return _read(current, _IMAGES)


def copied_keys(current: Object, field: str) -> set[str]:
    """Return the keys of a remote pod's `labels` or `annotations` that came from the local pod."""
    record = _read(current, _COPIED)
    keys = record.get(field)
    if record.get("version") != _COPIED_VERSION or not isinstance(keys, list):
        return set()
    return set(map(str, keys))


def _read(current: Object, annotation: str) -> Object:
    """Read a record. One that is missing or unreadable is empty until the next update writes it."""
    try:
        record = json.loads(annotations_of(current).get(annotation, "{}"))
    except ValueError:
        return {}
    return record if isinstance(record, dict) else {}
