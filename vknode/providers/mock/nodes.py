"""What the mock simulates of a node itself: its troubles, its usage and its pods' addresses.

`config.py` has the size of a node.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from datetime import datetime
from functools import lru_cache
from ipaddress import IPv4Network, IPv6Network, ip_network
from typing import Any

from pydantic import ValidationError

from vknode.contract.access import Usage
from vknode.contract.node import NodeCondition, NodeDescription
from vknode.contract.state import RetryLater
from vknode.providers.mock.behaviour import (
    PREFIX,
    AnnotationModel,
    Names,
    Switch,
    annotations_for_mock,
    explained,
)
from vknode.providers.mock.kwok import stage_warning

# What a node uses with no pod on it.
_OWN_CORES = 0.05
_OWN_BYTES = 256 * 2**20
_CPU_SECONDS_AT_FIRST = 1.0


class _Trouble(AnnotationModel):
    """These are the annotations by which a Node is told to be in trouble."""

    not_ready: Switch = False
    memory_pressure: Switch = False
    disk_pressure: Switch = False
    pid_pressure: Switch = False
    unreachable: Switch = False
    lost_devices: Names = frozenset()


_CONDITIONS = {
    "memory_pressure": "MemoryPressure",
    "disk_pressure": "DiskPressure",
    "pid_pressure": "PIDPressure",
}


def with_trouble(description: NodeDescription, node: Mapping[str, Any] | None) -> NodeDescription:
    """Add to a node's description the troubles that the Node's annotations ask for.

    A bad annotation shows as a condition of its own, and none of the others then has any effect.
    """
    warning = stage_warning(node) if node else None
    if warning:
        description = replace(
            description, conditions=[_true_condition("IgnoredAnnotation", warning)]
        )
    annotations = annotations_for_mock(node) if node else ()
    if not annotations:
        return description
    try:
        trouble = _Trouble.model_validate(dict(annotations))
    except ValidationError as error:
        invalid = _true_condition("InvalidAnnotation", explained(error))
        return replace(description, conditions=[invalid])
    conditions = [
        _true_condition(kind, _cause(field))
        for field, kind in _CONDITIONS.items()
        if getattr(trouble, field)
    ]
    problem = _cause("not_ready") if trouble.not_ready else ""
    return replace(
        description,
        conditions=[*description.conditions, *conditions],
        problem=problem,
        _is_unreachable=trouble.unreachable,
        _lost_devices=trouble.lost_devices,
    )


def _true_condition(kind: str, message: str) -> NodeCondition:
    return NodeCondition(type=kind, status=True, reason="Simulated", message=message)


def _cause(field: str) -> str:
    return f"the Node has the annotation {PREFIX}{field.replace('_', '-')}"


class Meter:
    """A meter gives each node's usage, which is that of its containers and a little of its own."""

    def __init__(self) -> None:
        self._readings: dict[str, tuple[datetime, float]] = {}  # the time and CPU seconds, by node

    def read(self, node: str, containers: Collection[Usage], now: datetime) -> Usage:
        """Return a node's usage. Its CPU time only grows, however its containers come and go."""
        cores = _OWN_CORES + sum(usage.cpu_cores or 0 for usage in containers)
        then, cpu_seconds = self._readings.get(node, (now, _CPU_SECONDS_AT_FIRST))
        cpu_seconds += (now - then).total_seconds() * cores
        self._readings[node] = (now, cpu_seconds)
        memory = _OWN_BYTES + sum(usage.memory_bytes for usage in containers)
        return Usage(cpu_seconds=cpu_seconds, cpu_cores=cores, memory_bytes=memory)


class AddressPool:
    """The pool gives each pod an address that no other pod of this agent has."""

    def __init__(self, network: IPv4Network | IPv6Network) -> None:
        self._network = network
        self._holders: dict[str, str] = {}  # by address
        self._addresses: dict[str, str] = {}  # by holder

    def take(self, holder: str, published: str | None, of_node: str | None = None) -> str:
        """Return the holder's address: the one that an earlier agent published, or a free one.

        That is in the pool's own network, unless the pod's node has a `podCIDR`.
        """
        if holder not in self._addresses:
            address = published or self._free_address(
                holder, _network(of_node) if of_node else self._network
            )
            self._addresses[holder] = address
            self._holders[address] = holder
        return self._addresses[holder]

    def release(self, holder: str) -> None:
        address = self._addresses.pop(holder, "")
        self._holders.pop(address, None)

    def _free_address(self, holder: str, network: IPv4Network | IPv6Network) -> str:
        usable = network.num_addresses - 2  # the first and the last are for no host
        # Starting anywhere makes the search short, and a clash with another agent unlikely.
        start = hash(holder)
        for step in range(min(usable, len(self._holders) + 1)):
            address = str(network[1 + (start + step) % usable])
            if address not in self._holders:
                return address
        raise RetryLater(f"every address in podCIDR {network} is in use", reason="NoAddress")


@lru_cache(maxsize=1024)
def _network(text: str) -> IPv4Network | IPv6Network:
    return ip_network(text, strict=False)
