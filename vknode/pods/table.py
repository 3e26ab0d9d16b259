"""The table of the pods that the agent works on, and of the nodes that it has taken for that.

A node is *taken* once no other agent works on its pods. Only then do they enter the table.
`controller.py` keeps the table up to date from the watch, and the other parts read it.
"""

from collections.abc import Collection

from vknode.concurrency.tenure import Tenure
from vknode.contract.run import KeyParts, parse_key
from vknode.kube.objects import Object, full_name_of
from vknode.pods.entry import PodEntry


class PodTable:
    """Finds a pod's entry by its UID, its name, its node or the key of one of its runs."""

    def __init__(self) -> None:
        self.entries: dict[str, PodEntry] = {}
        """This has every entry by UID. One stays until its pod's runs are removed."""
        self._by_stem: dict[str, PodEntry] = {}
        self._by_name: dict[str, PodEntry] = {}  # only pods that are in the API
        self._by_node: dict[str, set[PodEntry]] = {}  # only pods that are in the API
        self._tenures: dict[str, Tenure] = {}
        self.nodes = self._by_node.keys()
        """These are the nodes that are taken."""
        self.draining = False
        """This turns True when the agent is about to stop, and so begins no start."""

    def take_node(self, node: str, tenure: Tenure) -> None:
        self._by_node[node] = set()
        self._tenures[node] = tenure

    def end_tenure(self, node: str) -> None:
        """Take note that a node has no lease any more, so that its renewal is never overdue."""
        tenure = self._tenures.pop(node, None)
        if tenure:
            tenure.set_suspended(False)  # or its pods would rest for ever

    def release_node(self, node: str) -> Collection[PodEntry]:
        """Take a node and its pods out of the table, and return those."""
        self.end_tenure(node)
        entries = self._by_node.pop(node, set())
        for entry in entries:
            self._forget_name(entry)
            self.remove(entry)
        return entries

    def add(self, entry: PodEntry) -> None:
        self.entries[entry.uid] = entry
        self._by_stem[entry.stem] = entry

    def update(self, entry: PodEntry, manifest: Object | None) -> None:
        """Take in a pod as the watch has it. None says that it is no longer in the API."""
        entry.in_api = manifest is not None
        if manifest:
            entry.manifest = manifest
            self._by_name[full_name_of(manifest)] = entry
            self._by_node[entry.node].add(entry)
        else:
            self._by_node[entry.node].discard(entry)
            self._forget_name(entry)

    def remove(self, entry: PodEntry) -> None:
        del self.entries[entry.uid]
        del self._by_stem[entry.stem]

    def named(self, namespace: str, name: str) -> PodEntry | None:
        return self._by_name.get(f"{namespace}/{name}")

    def on_node(self, node: str) -> Collection[PodEntry]:
        return self._by_node.get(node, ())

    def owner_of(self, key: str) -> PodEntry | None:
        """Return the pod of the run with this key, which may be a container's."""
        parts = parse_key(key)
        return self._by_stem.get(parts.stem) if parts else None

    def is_claimed(self, run: KeyParts) -> bool:
        """Say whether a run that the provider has found belongs to a pod, and so is no orphan."""
        entry = self._by_stem.get(run.stem)
        return entry is not None and entry.claims(run.attempt)

    def tenure_of(self, node: str) -> Tenure | None:
        return self._tenures.get(node)

    def is_overdue(self, node: str) -> bool:
        """Say whether the renewal of a node's lease is overdue, so another agent may have it."""
        tenure = self._tenures.get(node)
        return tenure is not None and tenure.is_overdue

    def is_suspended(self, node: str) -> bool:
        """Say whether a node is a simulated machine that is lost."""
        tenure = self._tenures.get(node)
        return tenure is not None and tenure.is_suspended

    def _forget_name(self, entry: PodEntry) -> None:
        name = full_name_of(entry.manifest)
        if self._by_name.get(name) is entry:  # or else a new pod has taken the name
            del self._by_name[name]
