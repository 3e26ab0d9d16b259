"""Deciding whether a pod's new requests fit on its node, as a kubelet does.

A resize that fits is granted, and the runner then carries it out. One that would fit on the empty
node is `Deferred`, and is looked at again when room is freed. Any other is `Infeasible`.
`status/resize.py` shows the outcome.
"""

from collections.abc import Callable
from dataclasses import replace

from vknode.backend.runner import PodRunner
from vknode.kube.objects import Object, is_terminal
from vknode.pods.entry import PodEntry
from vknode.pods.fit import Footprint, shortfall
from vknode.pods.state import Active, Finished, Removing, Starting
from vknode.pods.status.resize import ResizeDecision, ResizeRefusal
from vknode.pods.table import PodTable
from vknode.podspec.resources import (
    ResourcesByName,
    resources_in_spec,
    resources_in_status,
    without_resize,
)

_RESIZABLE = ("cpu", "memory")


class Allocator:
    """Grants the resizes of pods whose provider can carry them out."""

    def __init__(
        self, table: PodTable, runner: PodRunner, find_node: Callable[[str], Object]
    ) -> None:
        self._table = table
        self._runner = runner
        self._find_node = find_node
        self._deferred: set[PodEntry] = set()

    def consider(self, entry: PodEntry) -> None:
        """Look at a pod whose state has been set. Unless its spec has changed, that is cheap."""
        if isinstance(entry.state, Finished | Removing):
            self.forget(entry)
            self._wake_deferred(entry.node)
        elif isinstance(entry.state, Starting):
            entry.first_spec = entry.first_spec or entry.manifest["spec"]
        # A new agent has its first reports only once it knows all the pods of the node.
        elif isinstance(entry.state, Active) and entry.state.report:
            spec = entry.manifest["spec"]
            if spec is not entry.considered_spec or entry in self._deferred:
                self._decide(entry)
                entry.considered_spec = spec
            if entry.allocation and entry.allocation.granted:
                self._runner.resize(entry.run, entry.allocation.granted)

    def forget(self, entry: PodEntry) -> None:
        self._deferred.discard(entry)

    def _decide(self, entry: PodEntry) -> None:
        self._deferred.discard(entry)
        wanted = resources_in_spec(entry.manifest)
        allocated = _allocated_to(entry)
        if wanted == allocated:
            if entry.allocation:  # a change that was not granted has been undone
                entry.allocation = replace(entry.allocation, refusal=None)
            return

        footprint = Footprint.of(entry.manifest)
        refusal = self._refusal(entry, footprint)
        if refusal:
            # A container that has yet to start must not get what has been refused either.
            entry.allocation = ResizeDecision(granted=allocated, refusal=refusal)
            if refusal.reason == "Deferred":
                self._deferred.add(entry)
            return
        entry.allocation = ResizeDecision(granted=wanted)
        if entry.footprint:
            entry.footprint = footprint
        self._wake_deferred(entry.node)

    def _refusal(self, entry: PodEntry, footprint: Footprint) -> ResizeRefusal | None:
        node = self._find_node(entry.node)
        others = [
            other.footprint or Footprint.of(without_resize(other.manifest, _allocated_to(other)))
            for other in self._table.on_node(entry.node)
            if other is not entry and _takes_room(other)
        ]
        for reason, neighbours, cause in (
            ("Infeasible", [], "has less {} than the pod would request"),
            ("Deferred", others, "has too little {} left"),
        ):
            lacking = shortfall(footprint.requests, node, neighbours)
            names = [name for name in _RESIZABLE if name in lacking]
            if names:
                return ResizeRefusal(reason, f"the node {cause.format(' and '.join(names))}")
        return None

    def _wake_deferred(self, node: str) -> None:
        for other in self._deferred:
            if other.node == node:
                other.wake(other.uid)


def _allocated_to(entry: PodEntry) -> ResourcesByName:
    """Return what was last granted. The status shows that only for containers which have run."""
    if entry.allocation and entry.allocation.granted:
        return entry.allocation.granted
    at_first = resources_in_spec({"spec": entry.first_spec or entry.manifest["spec"]})
    return {**at_first, **resources_in_status(entry.manifest)}


def _takes_room(entry: PodEntry) -> bool:
    has_ended = isinstance(entry.state, Finished | Removing) or is_terminal(entry.manifest)
    return entry.is_admitted and not has_ended
