"""What is stored on a remote pod, so that the next agent can carry on. No I/O."""

import json
from collections.abc import Mapping
from typing import Any

from vknode.contract.pod import containers_of
from vknode.kube.objects import Object, annotations_of, full_name_of

FINALIZER = "vknode/unpublished-end"
"""Keeps a remote pod that is deleted until its end has been published here."""
COPIED_FIELDS = ("labels", "annotations")

_SOURCE, _IMAGES, _COPIED = "vknode/source", "vknode/images", "vknode/copied"


def records_for(manifest: Mapping[str, Any]) -> dict[str, str]:
    """The annotations that the copy of this pod gets, besides the pod's own."""
    images = {container["name"]: container["image"] for container in containers_of(manifest)}
    keys = {field: sorted(manifest["metadata"].get(field, ())) for field in COPIED_FIELDS}
    return {
        _SOURCE: full_name_of(dict(manifest)),
        _IMAGES: json.dumps(images),
        _COPIED: json.dumps({"version": 1, **keys}),
    }


def sent_images(remote: Object) -> Object:
    """By container. The remote's admission may have rewritten them, and added containers."""
    return _read(remote, _IMAGES)


def copied_keys(remote: Object, field: str) -> set[str]:
    """Those of its labels or annotations that came from here."""
    record = _read(remote, _COPIED)
    keys = record.get(field) if record.get("version") == 1 else None
    return set(map(str, keys)) if isinstance(keys, list) else set()


def _read(remote: Object, annotation: str) -> Object:
    """A record that is missing or unreadable is empty. The next update writes it again."""
    try:
        record = json.loads(annotations_of(remote).get(annotation, "{}"))
    except ValueError:
        return {}
    return record if isinstance(record, dict) else {}
