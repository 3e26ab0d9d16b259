"""The pods of the agent's nodes: this puts the parts together, and runs their tasks.

    watch, poller, timers ──► queue of UIDs ──► reconciler ──► runner ──► provider

Pods are known by UID. Whatever learns something about one leaves that in its entry, and queues the
UID. A worker then gives the pod a turn in `reconciler.py`, which acts on all that is known.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import anyio
from anyio.abc import TaskGroup

from vknode.backend.hosted import HostedProvider
from vknode.backend.poller import Poller
from vknode.backend.runner import PodRunner, RunnerCallbacks, RunnerFactory
from vknode.concurrency.broadcast import Changes, Notifier
from vknode.concurrency.controller import Controller, Outcome, Result
from vknode.concurrency.inbox import Inbox
from vknode.concurrency.slots import Slots
from vknode.concurrency.supervise import supervise
from vknode.concurrency.tenure import Tenure
from vknode.contract.pod import Pod
from vknode.contract.run import Run, pod_stem
from vknode.contract.state import RetryLater, State
from vknode.kube.cluster import is_kindnet
from vknode.kube.connection import Connection
from vknode.kube.errors import ApiError, NotFound
from vknode.kube.events import Recorder
from vknode.kube.informer import Informer
from vknode.kube.objects import Object, internal_ips_of, uid_of
from vknode.pods import lifecycle, measures
from vknode.pods.checkpoint import read_checkpoint
from vknode.pods.entry import PodEntry
from vknode.pods.gate import Gate
from vknode.pods.index import PodIndex
from vknode.pods.orphans import Orphans
from vknode.pods.outages import EvictionGuard
from vknode.pods.peers import Peers
from vknode.pods.reconciler import Reconciler
from vknode.pods.resize import Allocator
from vknode.pods.resolve.resolver import Resolver
from vknode.pods.resolve.sources import Unresolvable, reason_for
from vknode.pods.roster import Roster
from vknode.pods.state import Removing
from vknode.pods.status.events import PodEvents
from vknode.pods.status.publisher import Publisher
from vknode.pods.table import PodTable
from vknode.pods.taints import TaintRules
from vknode.podspec.names import ClusterDNS
from vknode.telemetry import traces
from vknode.telemetry.metrics import PODS, PODS_WAITING, QUEUE_DEPTH, QUEUE_WAIT

_DRAIN_POLL_INTERVAL = 0.02


@dataclass(frozen=True, kw_only=True)
class PodOptions:
    """These are the settings that concern pods."""

    workers: int
    resync_period: float
    host_addresses: Sequence[str]
    taints: TaintRules = field(default_factory=TaintRules)
    cluster_dns: ClusterDNS = field(default_factory=ClusterDNS)
    api_server: tuple[str, int] | None = None
    roster: str | None = None
    """This names the Lease that lists the agent's nodes, unless the agent only ever has one."""


class PodController:
    """Watches the pods of the agent's nodes, and works on those of the nodes that are taken."""

    def __init__(
        self,
        connection: Connection,
        recorder: Recorder,
        provider: HostedProvider,
        make_runner: RunnerFactory,
        options: PodOptions,
    ) -> None:
        client = connection.requests
        capabilities = provider.capabilities
        self._provider = provider
        self._connection = connection
        self._resync_period = options.resync_period
        self._host_addresses = options.host_addresses
        self._table = PodTable()
        self._on_other_nodes = PodIndex()
        self._node_taken = Notifier()
        self._deleted_nodes: set[str] = set()
        self._resting: dict[Tenure, set[str]] = {}  # the UIDs that wait for each lost machine
        self._workers = Controller[str](options.workers, QUEUE_WAIT.observe)
        self._wake = self._workers.queue.add
        self.nodes = self._table.nodes
        """These are the nodes whose pods are worked on."""
        self.saw_kindnet = anyio.Event()
        """This is set once kindnet has put a pod on one of our nodes."""
        self.changed_pods = Inbox[str]()
        """If pods may have a network of their own, this gets the UID of each that changes."""

        self._informer = _pod_informer(connection, provider.spec.node_names, self._pod_changed)
        self._events = PodEvents(recorder)
        self._peers = Peers(client, self._table, self._events, options.cluster_dns.domain)
        self._resolver = Resolver(
            connection,
            provider.client,
            options.host_addresses,
            options.cluster_dns,
            options.api_server,
            self._peers.in_namespace,
        )
        self.service_index = self._resolver.services
        gate = Gate(
            client=client,
            provider=provider.client,
            table=self._table,
            events=self._events,
            taints=options.taints,
            find_node=self._node,
        )
        callbacks = RunnerCallbacks(
            admit=gate.admit_container,
            resolve=self._resolve_for_container,
            wait_to_start=self._wait_to_start_container,
            report=self._report,
        )
        self.runner: PodRunner = make_runner(provider.client, callbacks)
        self._poller = Poller(provider, self.runner)
        self._reconciler = Reconciler(
            provider=provider,
            runner=self.runner,
            poller=self._poller,
            table=self._table,
            gate=gate,
            allocator=Allocator(self._table, self.runner, self._node),
            resolver=self._resolver,
            publisher=Publisher(
                client,
                self._informer,
                self._events,
                provider.spec.name,
                self._host_addresses_of,
                provider.client,
            ),
            events=self._events,
            slots=Slots(capabilities.max_concurrent_starts),
            find_node=self._node,
            guard=EvictionGuard(client, self._informer) if capabilities.survives_outage else None,
        )
        self._roster = None
        if options.roster and capabilities.discovers and not capabilities.simulates:
            self._roster = Roster(client, options.roster, provider.owner, self.nodes)

    # What the agent runs.

    @property
    def informers(self) -> tuple[Informer, ...]:
        """Return the informers that must have listed before any pod is worked on."""
        return self._informer, self.service_index.informer

    async def watch(self) -> None:
        """Follow pods and Services. This changes no pod and calls no provider."""
        async with anyio.create_task_group() as tasks:
            for informer in self.informers:
                tasks.start_soon(supervise, "watch", informer.run)

    async def run(self) -> None:
        """Work on the pods, once `watch` has listed them."""
        entries = self._table.entries.values()
        QUEUE_DEPTH.set_function(partial(len, self._workers.queue))
        try:
            with (
                PODS.counted_by(partial(measures.by_phase, entries)),
                PODS_WAITING.counted_by(partial(measures.by_waiting_reason, entries)),
            ):
                await self._work()
        finally:
            QUEUE_DEPTH.set_function(lambda: 0)

    async def drain(self) -> None:
        """Begin no more starts, and return once those under way are finished or taken back."""
        self._table.draining = True
        for uid, entry in self._table.entries.items():
            if not self._reconciler.is_at_rest(entry):
                self._wake(uid)
        await self._wait_for_all(self._reconciler.is_at_rest)
        if self._roster:
            await self._roster.flush()

    async def finish_starts(self) -> None:
        """Begin no more starts, and wait only for the provider, since nothing may be written."""
        self._table.draining = True
        await self._wait_for_all(lambda entry: not self._reconciler.is_starting(entry))

    # What `node/` asks for.

    def take(self, node: str, tenure: Tenure) -> None:
        """Begin to work on the pods of one more node, as a new agent would."""
        self._table.take_node(node, tenure)
        if self._roster:
            self._roster.enrol(node)
        self._node_taken.notify()
        for uid in self._on_other_nodes.pop_node(node):
            self._pod_changed(uid, self._informer.objects[uid])

    def release(self, node: str) -> None:
        """Do nothing more about the pods of a node. Their runs stay as they are."""
        self._deleted_nodes.discard(node)
        for entry in self._table.release_node(node):
            measures.changed(entry, None)
            self._reconciler.release(entry)
            self._events.forget(entry)
            self._on_other_nodes.add(entry.uid, node)
            self._announce_change(entry.uid)

    def release_when_empty(self, node: str) -> None:
        """Release a deleted Node once its pods are deleted too, since their runs must then end."""
        if node in self.nodes:
            self._deleted_nodes.add(node)
            self._table.end_tenure(node)  # it has no lease now, and nobody else can take it

    # What `kubelet_api/` asks for.

    def find(self, namespace: str, name: str) -> tuple[Run, Run | None] | None:
        """Return the current run of a pod and its previous one, if the pod is ours."""
        entry = self._table.named(namespace, name)
        if not entry or self._table.is_suspended(entry.node):
            return None
        return entry.run, entry.previous_run

    def runs_on(self, node: str) -> list[Run]:
        return [entry.run for entry in self._table.on_node(node)]

    # What `services/` asks for.

    def run_of(self, uid: str) -> Run | None:
        """Return the current run of a pod, if the pod is ours and still in the API."""
        entry = self._table.entries.get(uid)
        return entry.run if entry and entry.in_api else None

    def is_released(self, uid: str) -> bool:
        """Say whether a pod still exists, but on a node that this agent no longer serves."""
        return uid in self._informer.objects and uid not in self._table.entries

    def is_overdue(self, node: str) -> bool:
        return self._table.is_overdue(node)

    def warn_once(self, uid: str, reason: str, message: str) -> None:
        entry = self._table.entries.get(uid)
        if entry:
            self._events.warn_once(entry, reason, message)

    # What the runner asks for. `RunnerCallbacks` describes these.

    async def _resolve_for_container(self, run: Run, addresses: Sequence[str]) -> Pod:
        entry = self._table.owner_of(run.key)
        assert entry and run.manifest  # noqa: PT018
        manifest = entry.manifest | {"spec": run.manifest["spec"]}
        try:
            node = self._node(entry.node)
            return await self._resolver.for_container(
                manifest, node, entry.needs, run.container, addresses
            )
        except (Unresolvable, ApiError) as error:
            raise RetryLater(str(error), reason=reason_for(error)) from error

    async def _wait_to_start_container(self, run: Run) -> None:
        tenure = self._table.tenure_of(run.node)
        if tenure:
            await tenure.wait_until_tried()
        if self._table.draining:
            await anyio.sleep_forever()

    def _report(self, key: str, state: State) -> None:
        self._poller.report(key, state)

    # The watch, and the tasks.

    def _pod_changed(self, uid: str, manifest: Object | None) -> None:
        """Take in a change from the watch. A manifest of None says that the pod is gone."""
        entry = self._table.entries.get(uid)
        if entry:
            measures.changed(entry, manifest)
        elif not manifest:
            self._on_other_nodes.discard(uid)
            return
        elif manifest["spec"]["nodeName"] not in self.nodes:
            self._on_other_nodes.add(uid, manifest["spec"]["nodeName"])
            return
        else:
            entry = self._add(uid, manifest)
        self._table.update(entry, manifest)
        self._wake(uid)
        self._announce_change(uid)

    def _announce_change(self, uid: str) -> None:
        if self._provider.capabilities.has_pod_network:
            self.changed_pods.put(uid)
        if self._provider.capabilities.names_peers:
            self._peers.pod_changes.notify()

    def _add(self, uid: str, manifest: Object) -> PodEntry:
        stem = pod_stem(self._provider.owner, manifest["spec"]["nodeName"], uid)
        problems: list[str] = []
        state = lifecycle.adopt(read_checkpoint(manifest, problems.append))
        entry = PodEntry(uid, stem, manifest, state, self._wake)
        self._table.add(entry)
        measures.first_seen(entry)
        if is_kindnet(manifest):
            self.saw_kindnet.set()
        self._reconciler.enter(entry, state)  # so that the first poll includes it
        for problem in problems:
            self._events.warn_once(entry, "InvalidCheckpoint", problem)
        return entry

    async def _work(self) -> None:
        orphans = Orphans(self._provider, self.runner, self._poller, self._table.is_claimed)
        sweep = partial(
            orphans.sweep_forever, self._resync_period, self._node_taken, self._sweepable_nodes
        )
        for informer in self.informers:
            await informer.wait_synced()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(supervise, "poller", self._poller.run)
            tasks.start_soon(supervise, "notices", self._show_notices)
            tasks.start_soon(supervise, "resync", self._resync_forever)
            tasks.start_soon(supervise, "sweep", sweep)
            if self._provider.capabilities.names_peers:
                tasks.start_soon(supervise, "peers", partial(self._peers.run, self.service_index))
            if self._roster:
                enrol = partial(self._roster.enrol_forever, self._node_taken)
                tasks.start_soon(supervise, "roster", enrol)
            tasks.start_soon(self._workers.run, partial(self._take_turn, tasks))

    async def _take_turn(self, calls: TaskGroup, uid: str) -> Outcome:
        await self._connection.give_way_to_heartbeats()
        entry = self._table.entries.get(uid)
        if not entry:
            return Result.DONE
        tenure = self._table.tenure_of(entry.node)
        if tenure and tenure.is_suspended:
            if tenure not in self._resting:
                calls.start_soon(self._wake_pods_when_back, tenure)
            self._resting.setdefault(tenure, set()).add(uid)
            return Result.DONE
        with traces.within(uid):
            outcome = await self._reconciler.reconcile(entry, calls)
        if isinstance(entry.state, Removing) and not entry.state.todo and not entry.in_api:
            self._table.remove(entry)
            self._events.forget(entry)
        return outcome

    async def _wake_pods_when_back(self, tenure: Tenure) -> None:
        """Let the pods of a simulated machine that is lost rest, for however long that lasts."""
        await tenure.wait_until_resumed()
        for uid in self._resting.pop(tenure):
            self._wake(uid)

    async def _show_notices(self) -> None:
        async for key, notice in self._provider.notices:
            self._events.show_notice(self._table.owner_of(key), key, notice)

    async def _resync_forever(self) -> None:
        """Look at every pod again, now and then and whenever the provider's health changes."""
        changes = Changes(self._provider.health, self._poller.has_polled)
        while True:
            for uid in self._table.entries:
                self._wake(uid)
            await changes.wait(self._resync_period)
            self._resolver.expire(entry.needs for entry in self._table.entries.values())
            for node in list(self._deleted_nodes):
                if not self._table.on_node(node):
                    self.release(node)

    async def _sweepable_nodes(self, found: Sequence[Run]) -> list[str]:
        """Return the nodes whose runs are orphans, unless a pod in the table claims them."""
        departed = []
        if self._roster:
            with suppress(ApiError):  # the roster's own task reports a lasting failure
                departed = await self._roster.departed(found)
        return [node for node in (*self.nodes, *departed) if not self._table.is_overdue(node)]

    async def _wait_for_all(self, check: Callable[[PodEntry], bool]) -> None:
        entries = self._table.entries.values()
        while not all(map(check, entries)):  # noqa: ASYNC110 (many parts decide it)
            await anyio.sleep(_DRAIN_POLL_INTERVAL)

    def _host_addresses_of(self, name: str) -> Sequence[str]:
        """Return a node's addresses as its pods show them. A simulated Node may have its own."""
        node = self._provider.nodes.get(name)
        if node and not self._provider.spec.node_names and self._provider.spec.cls.simulates:
            given = [ip for ip in internal_ips_of(node) if ip not in self._host_addresses]
            return given[:1] or self._host_addresses
        return self._host_addresses

    def _node(self, name: str) -> Object:
        node = self._provider.nodes.get(name)
        if not node:
            raise NotFound(404, f'node "{name}" not found')
        return node


def _pod_informer(
    connection: Connection, nodes: Sequence[str], on_change: Callable[[str, Object | None], None]
) -> Informer:
    """Return a watch of the pods on these nodes, or on any node if none is named."""
    names = frozenset(nodes)
    # A field selector can name only one node, so a fleet watches all bound pods and keeps its own.
    selector = f"spec.nodeName={nodes[0]}" if len(nodes) == 1 else "spec.nodeName!="
    return Informer(
        connection.watches,
        "/api/v1/pods",
        {"fieldSelector": selector},
        on_change,
        key=uid_of,
        keep=lambda manifest: not names or manifest["spec"]["nodeName"] in names,
    )
