"""This module reads the ConfigMaps and Secrets that pods name, and has the errors of resolving.

Each object is read by name and never watched, so the agent needs no right to list Secrets.
`Sources` keeps one copy of each for all pods, and a caller says how old that copy may be.
`Contents` is what was read for one pod, from which `env.py` and `volumes.py` take their values.
"""

import base64
import math
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, TypeAlias

import anyio

from vknode.kube.client import Client
from vknode.kube.errors import ApiError
from vknode.kube.objects import BinaryData, Object


class Unresolvable(Exception):
    """A pod needs something that does not exist, for now. The message holds no secret."""

    reason = "CreateContainerConfigError"


class VolumeNotReady(Unresolvable):
    """A volume of the pod cannot be mounted, for now."""

    reason = "FailedMount"


class VolumeRefused(Unresolvable):
    """A claim of the pod is bound to a path that the provider does not allow."""

    reason = "Refused"


def reason_for(error: Exception) -> str:
    """Return the reason that a pod shows while this error keeps it from being resolved."""
    return error.reason if isinstance(error, Unresolvable) else Unresolvable.reason


class Reference(NamedTuple):
    """This names a ConfigMap or a Secret in the namespace of the pod that refers to it."""

    kind: Literal["configMap", "secret"]
    name: str

    def __str__(self) -> str:
        return f'{self.kind} "{self.name}"'


Data: TypeAlias = dict[str, bytes]
"""These are the decoded values of a ConfigMap or a Secret, by key."""


@dataclass(frozen=True, slots=True)
class Contents:
    """This is what one pod's references stand for."""

    objects: dict[Reference, Data | None]
    """None means that there is no such object. One that could not be read is left out."""
    last_seen: dict[Reference, Data]
    """This stands in for a required object or key that has been deleted since the pod got it."""
    all_optional: bool = False
    """If True, what is missing counts as optional, whatever the pod says."""
    hint: str = ""
    """This is added to the message about something that is missing."""

    def for_variables(self) -> "Contents":
        """Return these contents without any `binaryData`, which only volumes get."""
        objects: dict[Reference, Data | None] = {}
        for reference, data in self.objects.items():
            objects[reference] = _without_binary(data) if data else data
        last_seen = {reference: _without_binary(data) for reference, data in self.last_seen.items()}
        return replace(self, objects=objects, last_seen=last_seen)

    def of_kind(self, kind: str) -> dict[str, Data]:
        """Return the ConfigMaps or the Secrets that exist, by name."""
        return {
            reference.name: data
            for reference, data in self.objects.items()
            if reference.kind == kind and data is not None
        }

    def whole(self, reference: Reference, *, optional: bool) -> Data:
        """Return all the values of an object. Raises Unresolvable if it is required and missing.

        An object that could not be read raises it even if it is optional, since it may exist.
        """
        if reference not in self.objects:
            raise Unresolvable(f"{reference} could not be read")
        data = self.objects[reference]
        if data is None and not optional:
            data = self.last_seen.get(reference)
            if data is None and not self.all_optional:
                raise Unresolvable(f"{reference} not found{self.hint}")
        return data or {}

    def key(self, reference: Reference, key: str, *, optional: bool) -> bytes | None:
        """Return one value, or None if it is optional and missing. Raises Unresolvable."""
        value = self.whole(reference, optional=optional).get(key)
        if value is None and not optional:
            value = self.last_seen.get(reference, {}).get(key)
            if value is None and not self.all_optional:
                raise Unresolvable(f"{reference} has no key {key!r}{self.hint}")
        return value


@dataclass
class _CachedSource:
    """This is the latest copy of one object."""

    lock: anyio.Lock = field(default_factory=lambda: anyio.Lock(fast_acquire=True))
    """Pods that want the object at the same time queue here, and so share one request."""
    data: Data | None = None
    asked_at: float = -math.inf
    used: bool = True
    """This says whether any pod has wanted the object since the last `forget_unused`."""


class Sources:
    """This reads ConfigMaps and Secrets for all the pods of an agent."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._cache: dict[tuple[str, Reference], _CachedSource] = {}

    async def read(self, namespace: str, reference: Reference, not_before: float) -> Data | None:
        """Return an object as it was at `not_before` or later, or None if there is none.

        While the API server is down the last copy is used, so that containers can still restart.
        Raises ApiError if there is no such copy, or if the server refuses the request.
        """
        cached = self._cache.setdefault((namespace, reference), _CachedSource())
        cached.used = True
        async with cached.lock:
            if cached.asked_at < not_before:
                await self._refresh(cached, namespace, reference)
            return cached.data

    def forget_unused(self) -> None:
        """Drop what no pod has asked for since the last call."""
        self._cache = {key: cached for key, cached in self._cache.items() if cached.used}
        for cached in self._cache.values():
            cached.used = False

    async def _refresh(self, cached: _CachedSource, namespace: str, reference: Reference) -> None:
        asked_at = anyio.current_time()
        collection = f"/api/v1/namespaces/{namespace}/{reference.kind.lower()}s"
        try:
            found = await self._client.find_by_name(collection, reference.name)
        except ApiError as error:
            is_refusal = 400 <= error.code < 500
            if cached.data is None or is_refusal:
                raise
            cached.asked_at = anyio.current_time()  # those who wait need not try too
            return
        data = _decoded(reference, found) if found else None
        if data != cached.data:  # otherwise old and new pods go on sharing one copy
            cached.data = data
        cached.asked_at = asked_at


def _decoded(reference: Reference, found: Object) -> Data:
    values = found.get("data", {})
    if reference.kind == "secret":
        return {key: base64.b64decode(text or "") for key, text in values.items()}
    data = {key: text.encode() for key, text in values.items()}
    for key, text in found.get("binaryData", {}).items():
        data[key] = BinaryData(base64.b64decode(text or ""))
    return data


def _without_binary(data: Data) -> Data:
    return {key: value for key, value in data.items() if not isinstance(value, BinaryData)}
