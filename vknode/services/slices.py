"""Reading and writing the EndpointSlices of one namespace, or of all.

A namespace is watched only once a pod needs it, so an agent with no such pod needs no permission.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import anyio

from vknode.kube.connection import Connection
from vknode.kube.errors import NotFound
from vknode.kube.informer import Informer
from vknode.kube.objects import Object, full_name_of, name_of, uid_of
from vknode.services.endpoints import SERVICE_LABEL, is_up_to_date, pod_of

ALL_NAMESPACES = "*"
_API = "/apis/discovery.k8s.io/v1"


class SliceWatch:
    """Knows the slices of a namespace while its `informer` runs."""

    def __init__(
        self, connection: Connection, namespace: str, on_change: Callable[[Object], None]
    ) -> None:
        """`on_change` gets each slice that has changed, or that is gone as it last was."""
        self._client = connection.requests
        self._on_change = on_change
        self._known: dict[str, Object] = {}
        self._by_service: defaultdict[str, dict[str, Object]] = defaultdict(dict)
        self._by_pod: defaultdict[str, dict[str, Object]] = defaultdict(dict)
        path = _collection(namespace)
        self.informer = Informer(connection.watches, path, {}, self._changed, full_name_of)
        self.scope = anyio.CancelScope()
        """The informer is run in this scope, so that it can be ended."""

    @property
    def is_decided(self) -> bool:
        """Say whether the slices have been listed, or the agent has been told that it may not."""
        return self.informer.synced.value or bool(self.informer.denial.value)

    def of_service(self, service: Object) -> Sequence[Object] | None:
        """Return a Service's slices in a steady order, or None if they have not been listed."""
        if not self.informer.synced.value:
            return None
        slices = self._by_service.get(full_name_of(service), {})
        return [slices[name] for name in sorted(slices)]

    def of_pod(self, uid: str) -> Mapping[str, Object]:
        """Return the slices that an agent has written for a pod, by name."""
        return self._by_pod.get(uid, {})

    async def write(self, uid: str, wanted: Sequence[Object]) -> None:
        """Make a pod's slices the wanted ones, or raise ApiError."""
        actual = dict(self.of_pod(uid))
        for endpoint_slice in wanted:
            await self._write_one(endpoint_slice, actual.pop(name_of(endpoint_slice), None))
        for unwanted in actual.values():
            await self._delete(unwanted)

    async def _write_one(self, wanted: Object, actual: Object | None) -> None:
        if actual and actual["addressType"] != wanted["addressType"]:  # which cannot be changed
            await self._delete(actual)
            actual = None
        if not actual:
            written = await self._client.create(
                _collection(wanted["metadata"]["namespace"]), wanted
            )
        elif is_up_to_date(actual, wanted):
            return
        else:
            # The resource version keeps us from undoing what a later agent has written.
            metadata = actual["metadata"] | {"labels": wanted["metadata"]["labels"]}
            written = await self._client.replace(_path_of(actual), wanted | {"metadata": metadata})
        self.informer.wrote(written)

    async def _delete(self, endpoint_slice: Object) -> None:
        with suppress(NotFound):
            await self._client.delete(_path_of(endpoint_slice), uid_of(endpoint_slice))

    def _changed(self, key: str, new: Object | None) -> None:
        old = self._known.pop(key, None)
        if old:
            _remove(self._by_service, _service_of(old), old)
            _remove(self._by_pod, pod_of(old), old)
            self._on_change(old)
        if new:
            self._known[key] = new
            _add(self._by_service, _service_of(new), new)
            _add(self._by_pod, pod_of(new), new)
            self._on_change(new)


def _add(index: defaultdict[str, dict[str, Object]], key: str | None, member: Object) -> None:
    if key:
        index[key][name_of(member)] = member


def _remove(index: defaultdict[str, dict[str, Object]], key: str | None, member: Object) -> None:
    if key:
        del index[key][name_of(member)]
        if not index[key]:
            del index[key]


def _service_of(endpoint_slice: Object) -> str | None:
    metadata = endpoint_slice["metadata"]
    name = metadata.get("labels", {}).get(SERVICE_LABEL)
    return f"{metadata['namespace']}/{name}" if name else None


def _collection(namespace: str) -> str:
    if namespace == ALL_NAMESPACES:
        return f"{_API}/endpointslices"
    return f"{_API}/namespaces/{namespace}/endpointslices"


def _path_of(endpoint_slice: Object) -> str:
    return f"{_collection(endpoint_slice['metadata']['namespace'])}/{name_of(endpoint_slice)}"
