"""The names by which pods on their host's network find each other, where there is no cluster DNS.

These are the names that the cluster's DNS would give to pods of this agent: those of a headless
Service, and the name of an ordinary Service that has one such pod behind it and nothing else. They
become lines of each pod's `/etc/hosts`, which an update keeps current. A pod gets those of its own
namespace.
"""

from collections.abc import Iterator, Sequence
from urllib.parse import quote

import anyio

from vknode.concurrency.broadcast import Changes, Notifier
from vknode.kube.client import Client
from vknode.kube.errors import ApiError
from vknode.kube.objects import Object, is_terminal, name_of
from vknode.kube.services import ServiceIndex
from vknode.pods.entry import PodEntry
from vknode.pods.status.events import PodEvents
from vknode.pods.table import PodTable
from vknode.podspec.names import HostsEntry
from vknode.podspec.services import is_headless, selects, takes_traffic, target_port

MOST_ENTRIES = 4096
"""A pod gets at most so many lines."""

_LEAST_INTERVAL = 0.5  # between two rounds, each of which may update every pod of a namespace
_FIRST_ROUND_WAIT = 10
_RECHECK_INTERVAL = 10  # no watch tells of the pods of other nodes that join a Service


class Peers:
    """Works out the names of each namespace, and has its pods updated when they change."""

    def __init__(
        self, client: Client, table: PodTable, events: PodEvents, cluster_domain: str
    ) -> None:
        self._client = client
        self._table = table
        self._events = events
        self._domain = cluster_domain
        self._entries: dict[str, tuple[HostsEntry, ...]] = {}  # by namespace
        self._stands_alone: dict[tuple[str, str], tuple[bool, float]] = {}
        """By the UIDs of a Service and a pod, this has the last answer and the time of it."""
        self._rounds = Notifier()
        self.pod_changes = Notifier()

    async def in_namespace(self, namespace: str) -> tuple[HostsEntry, ...]:
        """Return the names once they are known, so that a new agent takes none from a pod."""
        rounds = Changes(self._rounds)
        with anyio.move_on_after(_FIRST_ROUND_WAIT):
            while namespace not in self._entries:
                await rounds.wait()
        return self._entries.get(namespace, ())

    async def run(self, services: ServiceIndex) -> None:
        changes = Changes(self.pod_changes, services.changes)
        while True:
            await self._refresh(services)
            self._rounds.notify()
            await anyio.sleep(_LEAST_INTERVAL)
            await changes.wait(_RECHECK_INTERVAL if self._stands_alone else None)

    async def _refresh(self, services: ServiceIndex) -> None:
        live: dict[str, list[PodEntry]] = {}
        for entry in self._table.entries.values():
            if entry.in_api and not is_terminal(entry.manifest):
                live.setdefault(entry.manifest["metadata"]["namespace"], []).append(entry)
        earlier_answers = self._stands_alone
        self._stands_alone = {}
        self._entries = {name: self._entries[name] for name in self._entries.keys() & live.keys()}

        for namespace, entries in live.items():
            entries.sort(key=lambda entry: name_of(entry.manifest))
            found: list[HostsEntry] = []
            for _, service in sorted(services.in_namespace(namespace).items()):
                selected = [entry for entry in entries if selects(service, entry.manifest)]
                placed = [entry for entry in selected if entry.manifest["status"].get("podIP")]
                if is_headless(service):
                    found += self._headless_entries(service, placed)
                elif placed and len(selected) == 1:
                    found += await self._ordinary_entries(service, selected[0], earlier_answers)
            self._set(namespace, found)

    def _set(self, namespace: str, found: Sequence[HostsEntry]) -> None:
        kept = tuple(found[:MOST_ENTRIES])
        before = self._entries.get(namespace, ())
        self._entries[namespace] = kept
        if kept == before:
            return
        for entry in self._table.entries.values():
            if entry.manifest["metadata"]["namespace"] != namespace:
                continue
            entry.needs.refresh_at = 0
            entry.wake(entry.uid)
            if len(found) > MOST_ENTRIES and not is_terminal(entry.manifest):
                message = f"only the first {MOST_ENTRIES} names of this namespace's pods resolve"
                self._events.warn_once(entry, "NameNotResolved", message)

    def _headless_entries(self, service: Object, pods: Sequence[PodEntry]) -> Iterator[HostsEntry]:
        name = name_of(service)
        for entry in pods:
            manifest = entry.manifest
            if not takes_traffic(service, manifest):
                continue
            names = self._spellings(name, service)
            hostname = manifest["spec"].get("hostname")
            if hostname and manifest["spec"].get("subdomain") == name:
                names = (*self._spellings(f"{hostname}.{name}", service), *names)
            yield HostsEntry(manifest["status"]["podIP"], names)

    async def _ordinary_entries(
        self, service: Object, entry: PodEntry, earlier: dict[tuple[str, str], tuple[bool, float]]
    ) -> list[HostsEntry]:
        name = name_of(service)
        key = (service["metadata"]["uid"], entry.uid)
        stands_alone, asked_at = earlier.get(key, (False, -_RECHECK_INTERVAL))
        if anyio.current_time() >= asked_at + _RECHECK_INTERVAL:
            asked_at = anyio.current_time()
            try:
                stands_alone = await self._has_no_other_endpoint(service, entry.uid)
            except ApiError as error:  # the last answer stands
                message = f"the endpoints of the Service {name} cannot be read: {error}"
                self._events.warn_once(entry, "NameNotResolved", message)
        self._stands_alone[key] = (stands_alone, asked_at)
        if not stands_alone:
            return []
        for port in service["spec"].get("ports", ()):
            if target_port(port, entry.manifest) != port["port"]:
                message = (
                    f"pods of this node reach the Service {name} at this pod's own address, so its"
                    f" port {port['port']} does not lead them to its targetPort"
                )
                self._events.warn_once(entry, "PortNotMapped", message)
        return [HostsEntry(entry.manifest["status"]["podIP"], self._spellings(name, service))]

    async def _has_no_other_endpoint(self, service: Object, uid: str) -> bool:
        """Read Endpoints and not EndpointSlices, which a node's own identity may not read."""
        namespace = service["metadata"]["namespace"]
        path = f"/api/v1/namespaces/{namespace}/endpoints/{quote(name_of(service))}"
        endpoints = await self._client.find(path) or {}
        for subset in endpoints.get("subsets") or ():
            for address in (*subset.get("addresses", ()), *subset.get("notReadyAddresses", ())):
                if address.get("targetRef", {}).get("uid") != uid:
                    return False
        return True

    def _spellings(self, name: str, service: Object) -> tuple[str, ...]:
        """Return a name in each of the forms that a pod's search list would complete."""
        in_namespace = f"{name}.{service['metadata']['namespace']}"
        full = f"{in_namespace}.svc.{self._domain}"
        return full, f"{full}.", f"{in_namespace}.svc", in_namespace, name
