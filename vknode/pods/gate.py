"""Letting pods onto a node, and keeping account of the room that they take there.

`admission.py` has the reasons to refuse a pod, and `preemption.py` chooses who makes room for a
critical one. This applies both to the pods in the table.
"""

from collections.abc import Callable

from vknode.backend.client import ProviderClient
from vknode.contract.run import Run
from vknode.contract.state import Held, RetryLater, Waiting
from vknode.kube.client import Client
from vknode.kube.errors import NotFound
from vknode.kube.objects import Object, is_terminal
from vknode.pods import admission, preemption
from vknode.pods.entry import PodEntry
from vknode.pods.fit import Footprint
from vknode.pods.state import Finished, Removing
from vknode.pods.status.events import PodEvents
from vknode.pods.status.pod import Rejection
from vknode.pods.table import PodTable
from vknode.pods.taints import TaintRules, is_daemon
from vknode.podspec.containers import ephemeral_containers_of
from vknode.podspec.resources import without_resize


class Gate:
    """Decides whether a pod, or one more container of it, may start."""

    def __init__(
        self,
        *,
        client: Client,
        provider: ProviderClient,
        table: PodTable,
        events: PodEvents,
        taints: TaintRules,
        find_node: Callable[[str], Object],
    ) -> None:
        self._client = client
        self._provider = provider
        self._table = table
        self._events = events
        self._taints = taints
        self._find_node = find_node

    async def admit(self, entry: PodEntry) -> Waiting | Rejection | None:
        """Return why the pod may not start now, or None.

        After None, the caller must await nothing before `account_for`, or two pods could be
        admitted to the same room.
        """
        refusal = self._refusal(entry, self._find_node(entry.node))
        if isinstance(refusal, Rejection):
            # This is final, and the scheduler may have seen a later Node than our watch has.
            node = await self._read_node(entry.node)
            refusal = self._refusal(entry, node)
            if isinstance(refusal, Rejection) and self._make_room(entry, node):
                refusal = None
        if isinstance(refusal, Rejection) and self.is_stray_daemon(entry):
            # Its DaemonSet would replace a failed pod without end, and never finish a rollout.
            refusal = Held(reason=refusal.reason, message=refusal.message)
        entry.victims = [victim for victim in entry.victims if victim.footprint]
        if refusal:
            return refusal
        self._warn_of_what_is_ignored(entry)
        return Waiting() if entry.victims else None

    def admit_container(self, run: Run) -> None:
        """Raise RetryLater if the provider would not admit the pod of this container now."""
        refusal = admission.provider_refusal(dict(run.manifest or {}), self._provider)
        if refusal:
            raise RetryLater(refusal.message, reason=refusal.reason)
        if ephemeral_containers_of(run.manifest):  # these were added after the pod's admission
            entry = self._table.owner_of(run.key)
            if entry:
                self._warn_of_what_is_ignored(entry)

    def account_for(self, entry: PodEntry) -> None:
        """Give a pod its room once it is admitted, and free that room when it has ended."""
        if isinstance(entry.state, Finished | Removing) or is_terminal(entry.manifest):
            self._free_room(entry)
        elif self._provider.capabilities.enforces_capacity and entry.is_admitted:
            entry.footprint = entry.footprint or Footprint.of(without_resize(entry.manifest))

    def is_stray_daemon(self, entry: PodEntry) -> bool:
        """Say whether the pod has never run, and belongs to a DaemonSet that did not ask for us."""
        if not is_daemon(entry.manifest) or entry.is_admitted:
            return False
        return self._taints.is_stray_daemon(entry.manifest, self._find_node(entry.node))

    def _refusal(self, entry: PodEntry, node: Object) -> Held | Rejection | None:
        capabilities = self._provider.capabilities_for(entry.manifest)
        if not entry.is_admitted:
            held = admission.not_tolerated(entry.manifest, node, self._taints, capabilities)
            if held:
                return held
        others = None
        if capabilities.enforces_capacity and not entry.footprint:
            neighbours = self._table.on_node(entry.node)
            others = [other.footprint for other in neighbours if other.footprint]
        manifest = entry.manifest if others is None else without_resize(entry.manifest)
        return admission.refusal(manifest, node, self._provider, others)

    def _make_room(self, entry: PodEntry, node: Object) -> bool:
        """Pre-empt others for a critical pod, if only their requests keep it from running."""
        if not preemption.is_critical(entry.manifest):
            return False
        others = [other for other in self._table.on_node(entry.node) if other.footprint]
        victims = preemption.victims(entry.manifest, node, others)
        staying = [other.footprint for other in others if other.footprint and other not in victims]
        if not victims or admission.refusal(entry.manifest, node, self._provider, staying):
            return False
        entry.footprint = Footprint.of(entry.manifest)  # so that no other pod takes the room
        entry.victims = victims
        for victim in victims:
            if not preemption.is_leaving(victim):
                victim.preempted = True
                victim.wake(victim.uid)
        return True

    def _free_room(self, entry: PodEntry) -> None:
        if not entry.footprint:
            return
        entry.footprint = None
        entry.victims = []
        may_be_awaited = preemption.is_leaving(entry) or not entry.in_api
        if may_be_awaited:
            for other in self._table.on_node(entry.node):
                if other.victims:
                    other.wake(other.uid)

    def _warn_of_what_is_ignored(self, entry: PodEntry) -> None:
        for reason, message in admission.ignored(entry.manifest, self._provider):
            self._events.warn_once(entry, reason, message)

    async def _read_node(self, name: str) -> Object:
        """Read a Node with a list, because the agent's role has no `get` on Nodes."""
        nodes = await self._client.get("/api/v1/nodes", {"fieldSelector": f"metadata.name={name}"})
        if not nodes["items"]:
            raise NotFound(404, f'node "{name}" not found')
        return dict(nodes["items"][0])
