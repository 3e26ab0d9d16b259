"""Telling whether a user has edited a pod. A change of its status is no edit."""

from collections.abc import Mapping
from typing import Any


def is_edited(before: Mapping[str, Any] | None, after: Mapping[str, Any] | None) -> bool:
    """Say whether two manifests of one pod differ in their spec, labels or annotations."""
    if not (before and after):
        return True
    return before["spec"] != after["spec"] or labels_or_annotations_differ(before, after)


def labels_or_annotations_differ(
    before: Mapping[str, Any] | None, after: Mapping[str, Any] | None
) -> bool:
    """Say whether two manifests differ in their labels or annotations. None has neither."""
    old = before["metadata"] if before else {}
    new = after["metadata"] if after else {}
    return old.get("labels") != new.get("labels") or old.get("annotations") != new.get(
        "annotations"
    )
