"""The annotations and labels that people bring along from KWOK.

Those for usage mean what two of ours do. Those of KWOK's stages depend on which stages a cluster
has, so they are not carried out, and a Warning names ours.
"""

from collections.abc import Mapping
from typing import Any

OURS_BY_KWOKS = {"kwok.x-k8s.io/usage-cpu": "cpu", "kwok.x-k8s.io/usage-memory": "memory"}
"""These annotations are carried out as the mock's own of these names."""

_STAGE_DOMAIN = ".stage.kwok.x-k8s.io"
_OURS_BY_STAGE = {
    "pod-create": "start-delay",
    "pod-ready": "start-delay",
    "pod-init-container-running": "start-delay",
    "pod-init-container-completed": "run-for",
    "pod-complete": "run-for",
    "pod-delete": "stop-delay",
    "pod-container-running-failed": "exit-code",
    "pod-init-container-running-failed": "exit-code",
    "node-not-ready": "not-ready",
}


def stage_warning(obj: Mapping[str, Any]) -> str | None:
    """Return what to tell the user if a pod or a Node is meant for a stage of KWOK's."""
    metadata = obj["metadata"]
    for field in ("annotations", "labels"):
        for key in metadata.get(field) or ():
            if _STAGE_DOMAIN in key:
                stage, _, _ = key.partition(_STAGE_DOMAIN)
                ours = _OURS_BY_STAGE.get(stage, "KEY")
                return (
                    f"KWOK's {key} has no effect here: use the annotation mock.vknode/{ours}."
                    ' See "Coming from KWOK" in docs/simulating.md'
                )
    return None
