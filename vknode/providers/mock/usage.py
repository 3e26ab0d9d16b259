"""A simulated node's usage: that of its containers, and a little of its own."""

from collections.abc import Collection
from datetime import datetime

from vknode.contract.access import Usage

_OWN_CORES, _OWN_BYTES = 0.05, 256 * 2**20


class Meter:
    def __init__(self) -> None:
        self._readings: dict[str, tuple[datetime, float]] = {}

    def read(self, node: str, containers: Collection[Usage], now: datetime) -> Usage:
        """The node's CPU time only grows, however its containers come and go."""
        cores = _OWN_CORES + sum(usage.cpu_cores or 0 for usage in containers)
        then, seconds = self._readings.get(node, (now, 1))
        seconds += (now - then).total_seconds() * cores
        self._readings[node] = now, seconds
        memory = _OWN_BYTES + sum(usage.memory_bytes for usage in containers)
        return Usage(cpu_seconds=seconds, cpu_cores=cores, memory_bytes=memory)
