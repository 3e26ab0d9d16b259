"""The ConfigMaps and Secrets that pods name. Each is read by name, and shared between pods."""

import base64
from dataclasses import dataclass, field
from typing import Literal, NamedTuple
from urllib.parse import quote

import anyio

from vknode.kube.client import Client
from vknode.kube.errors import ApiError
from vknode.kube.objects import Object


class Unresolvable(Exception):
    """A pod needs something that does not exist, for now. The message holds no secret."""

    reason = "CreateContainerConfigError"


class VolumeNotReady(Unresolvable):
    reason = "FailedMount"


class VolumeRefused(Unresolvable):
    reason = "Refused"


def reason_for(error: Exception) -> str:
    return error.reason if isinstance(error, Unresolvable) else Unresolvable.reason


class Reference(NamedTuple):
    kind: Literal["configMap", "secret"]
    name: str

    def __str__(self) -> str:
        return f'{self.kind} "{self.name}"'


Data = dict[str, bytes]


class _Binary(bytes):
    """A value of a ConfigMap's `binaryData`."""


@dataclass(frozen=True, slots=True)
class Contents:
    """What one pod's references stand for. None means that there is no such object."""

    objects: dict[Reference, Data | None]
    last_seen: dict[Reference, Data]
    """Stands in for a required object or key that has been deleted since the pod got it."""

    def for_variables(self) -> "Contents":
        """Without any `binaryData`, which only volumes get."""

        def text(data: Data) -> Data:
            return {key: value for key, value in data.items() if not isinstance(value, _Binary)}

        return Contents(
            {reference: data and text(data) for reference, data in self.objects.items()},
            {reference: text(data) for reference, data in self.last_seen.items()},
        )

    def of_kind(self, kind: str) -> dict[str, Data]:
        found = ((ref, data) for ref, data in self.objects.items() if ref.kind == kind)
        return {ref.name: data for ref, data in found if data is not None}

    def whole(self, reference: Reference, *, optional: bool) -> Data:
        if reference not in self.objects:
            raise Unresolvable(f"{reference} could not be read")
        data = self.objects[reference]
        if data is None and not optional and (data := self.last_seen.get(reference)) is None:
            raise Unresolvable(f"{reference} not found")
        return data or {}

    def key(self, reference: Reference, key: str, *, optional: bool) -> bytes | None:
        value = self.whole(reference, optional=optional).get(key)
        if value is None and not optional:
            value = self.last_seen.get(reference, {}).get(key)
        if value is None and not optional:
            raise Unresolvable(f"{reference} has no key {key!r}")
        return value


@dataclass
class _Entry:
    lock: anyio.Lock = field(default_factory=lambda: anyio.Lock(fast_acquire=True))
    data: Data | None = None
    asked_at: float = float("-inf")
    used: bool = True


class Sources:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._entries: dict[tuple[str, Reference], _Entry] = {}

    async def read(self, namespace: str, reference: Reference, not_before: float) -> Data | None:
        """The object as it was at `not_before` or later. Raises ApiError.

        While the API server is down the last copy is used, so that containers can still restart.
        """
        entry = self._entries.setdefault((namespace, reference), _Entry())
        entry.used = True
        async with entry.lock:
            if entry.asked_at < not_before:
                asked_at, name = anyio.current_time(), quote(reference.name, safe="")
                path = f"/api/v1/namespaces/{namespace}/{reference.kind.lower()}s/{name}"
                try:
                    found = await self._client.find(path) if name.strip(".") else None
                except ApiError as error:
                    if entry.data is None or 400 <= error.code < 500:
                        raise
                    entry.asked_at = anyio.current_time()  # those who wait need not try too
                    return entry.data
                data = _data(reference, found) if found else None
                entry.data, entry.asked_at = entry.data if data == entry.data else data, asked_at
            return entry.data

    def forget_unused(self) -> None:
        """Drop what no pod has asked for since the last call."""
        self._entries = {key: entry for key, entry in self._entries.items() if entry.used}
        for entry in self._entries.values():
            entry.used = False


def _data(reference: Reference, obj: Object) -> Data:
    if reference.kind == "secret":
        return {key: base64.b64decode(text or "") for key, text in obj.get("data", {}).items()}
    binary = obj.get("binaryData", {})
    return {
        **{key: text.encode() for key, text in obj.get("data", {}).items()},
        **{key: _Binary(base64.b64decode(text or "")) for key, text in binary.items()},
    }
