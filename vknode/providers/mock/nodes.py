"""What a Node is told to simulate, by its annotations."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from vknode.contract.node import NodeCondition, NodeDescription
from vknode.providers.mock.behaviour import (
    PREFIX,
    Keys,
    Switch,
    annotations_for_mock,
    explained,
)


class _Trouble(Keys):
    not_ready: Switch = False
    memory_pressure: Switch = False
    disk_pressure: Switch = False
    pid_pressure: Switch = False


_CONDITIONS = {
    "memory_pressure": "MemoryPressure",
    "disk_pressure": "DiskPressure",
    "pid_pressure": "PIDPressure",
}


def with_trouble(description: NodeDescription, node: Mapping[str, Any] | None) -> NodeDescription:
    """A bad annotation shows as a condition of its own, and none of the others has any effect."""
    if not (node and (annotations := annotations_for_mock(node))):
        return description
    try:
        trouble = _Trouble.model_validate(dict(annotations))
    except ValidationError as error:
        return replace(description, conditions=[_true("InvalidAnnotation", explained(error))])
    conditions = [
        _true(kind, _cause(name)) for name, kind in _CONDITIONS.items() if getattr(trouble, name)
    ]
    problem = _cause("not_ready") if trouble.not_ready else ""
    return replace(description, conditions=conditions, problem=problem)


def _true(kind: str, message: str) -> NodeCondition:
    return NodeCondition(type=kind, status=True, reason="Simulated", message=message)


def _cause(name: str) -> str:
    return f"the Node has the annotation {PREFIX}{name.replace('_', '-')}"
