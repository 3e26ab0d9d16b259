"""The pods of the agent's nodes: the watch, the table, the queue and its workers.

Pods are known by UID. Whatever learns something about one (the watch, the poller, a timer) only
queues its UID; the reconciler then acts on all that is known.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import anyio
import structlog
from anyio.abc import TaskGroup

from vknode.concurrency.broadcast import Changes
from vknode.concurrency.controller import Controller, Outcome, Result
from vknode.concurrency.slots import Slots
from vknode.concurrency.supervise import supervise
from vknode.contract.edits import all_containers_of, ephemeral_containers_of
from vknode.contract.pod import ClusterDNS, Pod
from vknode.contract.run import KeyParts, Run, parse_key, pod_stem
from vknode.contract.state import RetryLater
from vknode.kube.client import Client
from vknode.kube.connection import Connection
from vknode.kube.errors import ApiError, NotFound
from vknode.kube.events import Recorder
from vknode.kube.informer import Informer
from vknode.kube.objects import Object, full_name_of, uid_of
from vknode.pods import admission, lifecycle, measures
from vknode.pods.checkpoint import read_checkpoint
from vknode.pods.entry import PodEntry
from vknode.pods.index import PodIndex
from vknode.pods.orphans import Orphans
from vknode.pods.poller import Poller
from vknode.pods.reconciler import Reconciler
from vknode.pods.resolve.resolver import Resolver
from vknode.pods.resolve.sources import Unresolvable, reason_for
from vknode.pods.state import Removing, Starting
from vknode.pods.status.publisher import Publisher
from vknode.provider_client import ProviderClient
from vknode.telemetry import traces
from vknode.telemetry.metrics import PODS, PODS_WAITING, QUEUE_DEPTH, QUEUE_WAIT

log = structlog.get_logger()


@dataclass(frozen=True, kw_only=True)
class PodOptions:
    workers: int
    resync_period: float
    host_addresses: Sequence[str]
    taint_keys: frozenset[str]
    cluster_dns: ClusterDNS = field(default_factory=ClusterDNS)
    api_server: tuple[str, int] | None = None


class PodController:
    def __init__(
        self,
        connection: Connection,
        recorder: Recorder,
        provider: ProviderClient,
        find_node: Callable[[str], Object | None],
        options: PodOptions,
    ) -> None:
        names, hosts = provider.spec.node_names, options.host_addresses
        self._provider = provider
        self._find_node = find_node
        self._period = options.resync_period
        self._pods: dict[str, PodEntry] = {}
        self._by_stem: dict[str, PodEntry] = {}
        self._by_name: dict[str, PodEntry] = {}
        self._by_node: dict[str, set[PodEntry]] = {name: set() for name in names}
        self.nodes = self._by_node.keys()
        """Those whose pods are worked on."""
        self._leaving: set[str] = set()
        self._elsewhere = PodIndex()
        selector = f"spec.nodeName={names[0]}" if len(names) == 1 else "spec.nodeName!="
        self._informer = Informer(
            connection.watches,
            "/api/v1/pods",
            {"fieldSelector": selector},
            self._pod_changed,
            key=uid_of,
            keep=lambda pod: not names or pod["spec"]["nodeName"] in self._by_node,
        )
        self._workers = Controller[str](options.workers, QUEUE_WAIT.observe)
        self._wake = self._workers.queue.add
        self._poller = Poller(provider)
        self._resolver = Resolver(
            connection, provider, hosts, options.cluster_dns, options.api_server
        )
        self._publisher = Publisher(
            connection.requests,
            self._informer,
            recorder,
            provider.spec.name,
            hosts,
            provider.runtime,
        )
        self._reconciler = Reconciler(
            provider=provider,
            poller=self._poller,
            publisher=self._publisher,
            resolver=self._resolver,
            slots=Slots(provider.declared.max_concurrent_starts, self._wake),
            find_node=self._node,
            read_node=partial(_read_node, connection.requests),
            pods_on=lambda node: self._by_node.get(node, ()),
            taint_keys=options.taint_keys,
        )
        provider.on_changed, provider.on_event = self._poller.hint, self._record_event
        host = provider.host
        host.admit, host.resolve = self._admit_container, self._resolve_container
        host.worker_changed, host.bad_answer = self._worker_changed, self._bad_answer

    @property
    def informers(self) -> tuple[Informer, ...]:
        """Those that must have listed before any pod is worked on."""
        return self._informer, self._resolver.services

    async def watch(self) -> None:
        """Follow pods and Services. This changes no pod and calls no provider."""
        async with anyio.create_task_group() as tasks:
            for informer in self.informers:
                tasks.start_soon(supervise, "watch", informer.run)

    async def run(self) -> None:
        """Work on the pods, once `watch` has listed them."""
        QUEUE_DEPTH.set_function(partial(len, self._workers.queue))
        try:
            with (
                PODS.counted_by(partial(measures.by_phase, self._pods.values())),
                PODS_WAITING.counted_by(partial(measures.by_waiting_reason, self._pods.values())),
            ):
                await self._work()
        finally:
            QUEUE_DEPTH.set_function(lambda: 0)

    def find(self, namespace: str, name: str) -> tuple[Run, Run | None] | None:
        pod = self._by_name.get(f"{namespace}/{name}")
        return (pod.run, pod.previous_run) if pod else None

    def runs_on(self, node: str) -> list[Run]:
        return [pod.run for pod in self._by_node.get(node, ())]

    def take(self, node: str) -> None:
        """Begin to work on the pods of one more node, as a new agent would."""
        self._by_node[node] = set()
        for uid in self._elsewhere.pop_node(node):
            self._pod_changed(uid, self._informer.objects[uid])

    def release(self, node: str) -> None:
        """Do nothing more about the pods of a node. Their runs stay as they are."""
        self._leaving.discard(node)
        for pod in self._by_node.pop(node, ()):
            measures.changed(pod, None)
            self._reconciler.release(pod)
            self._forget_name(pod)
            del self._pods[pod.uid], self._by_stem[pod.stem]
            self._elsewhere.add(pod.uid, node)

    def release_when_empty(self, node: str) -> None:
        """For a Node that is deleted. Its pods soon are too, and their runs must then end."""
        if node in self._by_node:
            self._leaving.add(node)

    async def _work(self) -> None:
        orphans = Orphans(self._provider, self._poller, self.nodes, self._is_claimed)
        for informer in self.informers:
            await informer.wait_synced()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(supervise, "poller", self._poller.run)
            tasks.start_soon(supervise, "resync", self._resync_forever)
            tasks.start_soon(supervise, "sweep", partial(orphans.sweep_forever, self._period))
            tasks.start_soon(self._workers.run, partial(self._reconcile, tasks))

    def _admit_container(self, run: Run) -> None:
        if why := admission.provider_refusal(dict(run.manifest or {}), self._provider):
            raise RetryLater(why.message, reason=why.reason)
        if ephemeral_containers_of(run.manifest) and (pod := self._owner_of(run.key)):
            for warning in admission.ignored(pod.manifest, self._provider):
                self._publisher.record_warning(pod, *warning)

    async def _resolve_container(self, run: Run, addresses: Sequence[str]) -> Pod:
        pod = self._owner_of(run.key)
        assert pod and run.manifest  # noqa: PT018
        manifest = pod.manifest | {"spec": run.manifest["spec"]}
        try:
            with traces.span("resolve"):
                return await self._resolver.for_container(
                    manifest, self._node(pod.node), pod.needs, run.container, addresses
                )
        except (Unresolvable, ApiError) as error:
            raise RetryLater(str(error), reason=reason_for(error)) from error

    def _worker_changed(self, key: str) -> None:
        if (pod := self._owner_of(key)) and not isinstance(pod.state, Starting):
            self._wake(pod.uid)

    def _bad_answer(self, key: str, problem: str) -> None:
        if pod := self._owner_of(key):
            self._publisher.record_warning(pod, "StatusRefused", problem)
        else:
            log.warning("provider.bad_answer", key=key, error=problem)

    def _pod_changed(self, uid: str, manifest: Object | None) -> None:
        if pod := self._pods.get(uid):
            measures.changed(pod, manifest)
            pod.manifest, pod.in_api = manifest or pod.manifest, manifest is not None
        elif not manifest:
            return self._elsewhere.discard(uid)
        elif (node := manifest["spec"]["nodeName"]) not in self._by_node:
            return self._elsewhere.add(uid, node)
        else:
            pod = self._add(uid, manifest)
        if manifest:
            self._by_name[full_name_of(manifest)] = pod
            self._by_node[pod.node].add(pod)
        else:
            self._by_node[pod.node].discard(pod)
            self._forget_name(pod)
        self._wake(uid)

    def _forget_name(self, pod: PodEntry) -> None:
        if self._by_name.get(name := full_name_of(pod.manifest)) is pod:
            del self._by_name[name]

    def _add(self, uid: str, manifest: Object) -> PodEntry:
        stem = pod_stem(self._provider.owner, manifest["spec"]["nodeName"], uid)
        problems: list[str] = []
        state = lifecycle.adopt(read_checkpoint(manifest, problems.append))
        pod = self._pods[uid] = self._by_stem[stem] = PodEntry(
            uid, stem, manifest, state, self._wake
        )
        measures.first_seen(pod)
        self._reconciler.enter(pod, state)  # so that the first poll includes it
        for problem in problems:
            self._publisher.record_warning(pod, "InvalidCheckpoint", problem)
        return pod

    async def _reconcile(self, calls: TaskGroup, uid: str) -> Outcome:
        if not (pod := self._pods.get(uid)):
            return Result.DONE
        with traces.within(uid):
            outcome = await self._reconciler.reconcile(pod, calls)
        if isinstance(pod.state, Removing) and not (pod.state.todo or pod.in_api):
            del self._pods[uid], self._by_stem[pod.stem]
        return outcome

    async def _resync_forever(self) -> None:
        """Look at every pod again, now and then and whenever the provider's health changes."""
        changes = Changes(self._provider.health, self._poller.has_polled)
        while True:
            for uid in self._pods:
                self._wake(uid)
            await changes.wait(self._period)
            self._resolver.expire(pod.needs for pod in self._pods.values())
            for node in [node for node in self._leaving if not self._by_node[node]]:
                self.release(node)

    def _node(self, name: str) -> Object:
        if not (node := self._find_node(name)):
            raise NotFound(404, f'node "{name}" not found')
        return node

    def _owner_of(self, key: str) -> PodEntry | None:
        return self._by_stem.get(parts.stem) if (parts := parse_key(key)) else None

    def _is_claimed(self, run: KeyParts) -> bool:
        return bool((pod := self._by_stem.get(run.stem)) and pod.claims(run.attempt))

    def _record_event(self, key: str, reason: str, message: str, warning: bool) -> None:
        if (parts := parse_key(key)) and (pod := self._by_stem.get(parts.stem)):
            names = dict(enumerate(spec["name"] for spec in all_containers_of(pod.manifest)))
            container = names.get(parts.container[0], "") if parts.container else ""
            self._publisher.event(pod, reason, message, warning=warning, container=container)


async def _read_node(client: Client, name: str) -> Object:
    """With a list, because the agent's role has no `get` on Nodes."""
    nodes = await client.get("/api/v1/nodes", {"fieldSelector": f"metadata.name={name}"})
    if not nodes["items"]:
        raise NotFound(404, f'node "{name}" not found')
    return dict(nodes["items"][0])
