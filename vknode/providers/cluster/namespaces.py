"""The node's namespaces in the remote cluster: one for each namespace here."""

import hashlib
from contextlib import suppress

from vknode.kube.client import Client
from vknode.kube.errors import ApiError, Conflict
from vknode.kube.objects import Object

NAMESPACES = "/api/v1/namespaces"
_LONGEST = 63
_KEPT = 54  # of a name that is too long. A hash follows


class Namespaces:
    def __init__(self, client: Client, prefix: str, label: tuple[str, str]) -> None:
        self._client = client
        self._prefix = prefix
        self.label = label

    def name_for(self, source: str) -> str:
        if len(name := self._prefix + source) <= _LONGEST:
            return name
        return f"{name[:_KEPT]}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"

    def could_be_ours(self, name: str) -> bool:
        return name.startswith(self._prefix[:_KEPT])

    def owns(self, namespace: Object) -> bool:
        return self.label in namespace["metadata"].get("labels", {}).items()

    async def ensure(self, name: str) -> None:
        """Raises ApiError, also if the name is taken by a namespace that is not ours."""
        if not (current := await self._client.find(f"{NAMESPACES}/{name}")):
            metadata = {"name": name, "labels": dict([self.label])}
            with suppress(Conflict):  # by another of our pods
                await self._client.create(NAMESPACES, {"metadata": metadata})
            current = await self._client.get(f"{NAMESPACES}/{name}")
        if not self.owns(current):
            hint = f"change namespacePrefix, or label it {'='.join(self.label)}"
            raise ApiError(409, f"its namespace {name} is not ours: {hint}")
