"""This module remembers which pods are bound to which node.

`controller.py` keeps here the pods of the nodes that it does not work on, so that it can take such
a node without searching through every pod of the cluster.
"""


class PodIndex:
    """This finds the UIDs of pods by the name of their node."""

    def __init__(self) -> None:
        self._node_by_uid: dict[str, str] = {}
        self._uids_by_node: dict[str, set[str]] = {}

    def add(self, uid: str, node: str) -> None:
        self._node_by_uid[uid] = node
        self._uids_by_node.setdefault(node, set()).add(uid)

    def discard(self, uid: str) -> None:
        """Forget a pod, if it is known."""
        node = self._node_by_uid.pop(uid, None)
        if not node:
            return
        uids = self._uids_by_node[node]
        uids.remove(uid)
        if not uids:
            del self._uids_by_node[node]

    def pop_node(self, node: str) -> set[str]:
        """Forget all the pods of a node, and return their UIDs."""
        uids = self._uids_by_node.pop(node, set())
        for uid in uids:
            del self._node_by_uid[uid]
        return uids
