"""The node's namespaces in the remote cluster: one for each namespace here.

Each is made when its first pod starts, and has the owner label of `records.py`.
"""

import hashlib
from contextlib import suppress
from http import HTTPStatus

from vknode.kube.client import Client
from vknode.kube.errors import ApiError, Conflict
from vknode.kube.objects import Object
from vknode.providers.cluster.records import OwnerLabel, has_label, labels_with, selector_of

NAMESPACES = "/api/v1/namespaces"
_LONGEST = 63
_HASH_LENGTH = 8
_KEPT = _LONGEST - 1 - _HASH_LENGTH
"""So many characters are kept of a name that is too long. A dash and a hash follow them."""


class RemoteNamespaces:
    """This names and creates the remote namespaces of one node."""

    def __init__(self, client: Client, prefix: str, label: OwnerLabel) -> None:
        self._client = client
        self._prefix = prefix
        self.label = label

    def name_for(self, local: str) -> str:
        """Return the name of the remote namespace that stands for a local one."""
        name = self._prefix + local
        if len(name) <= _LONGEST:
            return name
        digest = hashlib.sha256(name.encode()).hexdigest()
        return f"{name[:_KEPT]}-{digest[:_HASH_LENGTH]}"

    def could_be_ours(self, name: str) -> bool:
        """Say whether a name is like those of our namespaces. Only its label tells for sure."""
        return name.startswith(self._prefix[:_KEPT])

    def owns(self, namespace: Object) -> bool:
        return has_label(namespace, self.label)

    async def ensure(self, name: str) -> None:
        """Create a namespace unless it exists. Raises ApiError, also if it is not ours."""
        path = f"{NAMESPACES}/{name}"
        current = await self._client.find(path)
        if not current:
            metadata = {"name": name, "labels": labels_with(self.label)}
            with suppress(Conflict):  # the start of another of our pods was quicker
                await self._client.create(NAMESPACES, {"metadata": metadata})
            current = await self._client.get(path)
        if not self.owns(current):
            hint = f"change namespacePrefix, or label it {selector_of(self.label)}"
            raise ApiError(HTTPStatus.CONFLICT.value, f"its namespace {name} is not ours: {hint}")
