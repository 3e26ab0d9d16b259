"""Simulated usage: a little for each running container, and a little for the node itself."""

from collections.abc import Sequence
from datetime import datetime

from vknode.contract.access import Stats, Usage
from vknode.contract.run import Run

_CONTAINER_CORES, _CONTAINER_BYTES = 0.01, 16 * 2**20
_NODE_CORES, _NODE_BYTES = 0.05, 256 * 2**20


class Meter:
    def __init__(self) -> None:
        self._readings: dict[str, tuple[datetime, float]] = {}

    def read(self, node: str, running: Sequence[tuple[Run, datetime]], now: datetime) -> Stats:
        """The node's CPU time only grows, however its containers come and go."""
        then, seconds = self._readings.get(node, (now, 1))
        seconds += (now - then).total_seconds() * (_NODE_CORES + _CONTAINER_CORES * len(running))
        self._readings[node] = now, seconds
        memory = _NODE_BYTES + _CONTAINER_BYTES * len(running)
        return Stats(
            node=Usage(cpu_seconds=seconds, memory_bytes=memory),
            containers={
                (run.key, run.container): Usage(
                    cpu_seconds=(now - began).total_seconds() * _CONTAINER_CORES,
                    memory_bytes=_CONTAINER_BYTES,
                )
                for run, began in running
            },
        )
