"""Which pods are bound to which node."""


class PodIndex:
    def __init__(self) -> None:
        self._nodes: dict[str, str] = {}  # by UID
        self._uids: dict[str, set[str]] = {}  # by node

    def add(self, uid: str, node: str) -> None:
        self._nodes[uid] = node
        self._uids.setdefault(node, set()).add(uid)

    def discard(self, uid: str) -> None:
        if node := self._nodes.pop(uid, None):
            self._uids[node].remove(uid)
            if not self._uids[node]:
                del self._uids[node]

    def pop_node(self, node: str) -> set[str]:
        uids = self._uids.pop(node, set())
        for uid in uids:
            del self._nodes[uid]
        return uids
