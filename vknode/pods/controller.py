"""The pods of the agent's nodes: the watch, the queue, and the periodic sweep.

Pods are known by UID. Whatever learns something about one (the watch, the observer, a timer) only
queues its UID; one reconcile at a time then acts on all that is known.
"""

from collections.abc import Callable
from functools import partial

import anyio
import structlog

from vknode.concurrency.broadcast import Changes
from vknode.concurrency.controller import Controller, Outcome, Result
from vknode.concurrency.supervise import supervise
from vknode.contract.run import Run, node_prefix, parse_key, pod_stem
from vknode.errors import explain
from vknode.kube.connection import Connection
from vknode.kube.events import Recorder
from vknode.kube.informer import Informer
from vknode.kube.objects import Object, phase_of, uid_of
from vknode.pods.checkpoint import Checkpoint, Stage
from vknode.pods.entry import PodEntry
from vknode.pods.poller import Poller
from vknode.pods.reconciler import reconcile
from vknode.pods.resolve.resolver import Resolver
from vknode.pods.status.publisher import Publisher
from vknode.pods.tools import PodOptions, Tools
from vknode.provider_client import ProviderClient
from vknode.telemetry.failures import FailureLog
from vknode.telemetry.metrics import PODS, QUEUE_DEPTH, QUEUE_WAIT

log = structlog.get_logger()


class PodController:
    def __init__(
        self,
        connection: Connection,
        recorder: Recorder,
        provider: ProviderClient,
        find_node: Callable[[str], Object | None],
        options: PodOptions,
    ) -> None:
        names = provider.spec.node_names
        self._nodes = {node_prefix(provider.owner, name): name for name in names}
        self._tracked: dict[str, PodEntry] = {}  # by UID, or by key for an orphan
        self._by_stem: dict[str, PodEntry] = {}
        self._by_name: dict[tuple[str, str], PodEntry] = {}
        self._by_node: dict[str, set[PodEntry]] = {name: set() for name in names}
        self._informer = Informer(
            connection.watches,
            "/api/v1/pods",
            {"fieldSelector": "spec.nodeName!=" if names[1:] else f"spec.nodeName={names[0]}"},
            self._changed,
            key=uid_of,
            keep=lambda pod: pod["spec"]["nodeName"] in self._by_node,
        )
        controller = Controller[str](options.workers, QUEUE_WAIT.observe)
        self._wake = controller.queue.add
        self._tools = Tools(
            provider=provider,
            controller=controller,
            observer=Poller(provider, self._tracked.values, self._wake),
            publisher=Publisher(
                connection.requests,
                self._informer,
                recorder,
                provider.spec.name,
                options.host_addresses,
            ),
            resolver=Resolver(connection, provider.declared, options.host_addresses),
            find_node=find_node,
            options=options,
        )
        provider.on_changed, provider.on_event = self._hinted, self._record

    @property
    def informers(self) -> tuple[Informer, ...]:
        """Those that must have listed before any pod is worked on."""
        return self._informer, self._tools.resolver.services

    async def watch(self) -> None:
        """Follow pods and Services. This writes nothing and calls no provider."""
        async with anyio.create_task_group() as tasks:
            for informer in self.informers:
                tasks.start_soon(supervise, "watch", informer.run)

    async def run(self) -> None:
        """Work on the pods, once `watch` has listed them."""
        QUEUE_DEPTH.set_function(partial(len, self._tools.controller.queue))
        for phase in ("Pending", "Running", "Succeeded", "Failed"):
            PODS.labels(phase).set_function(partial(self._count, phase))
        try:
            await self._run()
        finally:
            QUEUE_DEPTH.set_function(lambda: 0)
            PODS.clear()

    def find(self, namespace: str, name: str) -> tuple[Run, Run | None] | None:
        pod = self._by_name.get((namespace, name))
        return (pod.run, pod.previous_run) if pod else None

    def runs_on(self, node: str) -> list[Run]:
        return [pod.run for pod in self._by_node[node]]

    async def _run(self) -> None:
        tools = self._tools
        async with anyio.create_task_group() as tasks:
            await self._informer.wait_synced()
            await tools.resolver.services.wait_synced()
            tasks.start_soon(supervise, "observer", tools.observer.run)
            tasks.start_soon(supervise, "resync", self._resync_forever)
            tasks.start_soon(supervise, "sweep", self._sweep_forever)
            tasks.start_soon(tools.controller.run, self._reconcile)

    def _changed(self, uid: str, manifest: Object | None) -> None:
        if pod := self._tracked.get(uid):
            pod.changed(manifest)
            if not manifest:
                self._by_node[pod.node].discard(pod)
                if self._by_name.get(pod.name) is pod:
                    del self._by_name[pod.name]
        elif manifest:
            node = manifest["spec"]["nodeName"]
            stem = pod_stem(self._tools.provider.owner, node, uid)
            pod = PodEntry(uid, stem, node, manifest, Checkpoint.of(manifest))
            self._tracked[uid] = self._by_stem[stem] = self._by_name[pod.name] = pod
            self._by_node[node].add(pod)
        self._wake(uid)

    def _owner_of(self, key: str) -> PodEntry | None:
        if not (parts := parse_key(key)):
            return None
        return self._tracked.get(parts.pod_key) or self._by_stem.get(parts.stem)

    def _hinted(self, key: str) -> None:
        if pod := self._owner_of(key):
            self._tools.observer.hint(pod)

    def _record(self, key: str, reason: str, message: str, warning: bool) -> None:
        if pod := self._owner_of(key):
            self._tools.publisher.event(pod, reason, message, warning=warning)

    async def _reconcile(self, uid: str) -> Outcome:
        if not (pod := self._tracked.get(uid)):
            return Result.DONE
        outcome = await reconcile(self._tools, pod)
        if pod.removed and not pod.in_api:
            del self._tracked[uid]
            if pod.manifest:
                del self._by_stem[pod.stem]
        return outcome

    async def _resync_forever(self) -> None:
        """Look at every pod again, now and then and whenever the provider's health changes."""
        tools = self._tools
        changes = Changes(tools.provider.health, tools.observer.adopted)
        while True:
            for pod in self._tracked.values():
                self._wake(pod.id)
            await changes.wait(tools.options.resync_period)
            tools.resolver.forget_unused()
            for pod in self._tracked.values():
                tools.resolver.expire(pod.needs)

    async def _sweep_forever(self) -> None:
        provider, failures = self._tools.provider, FailureLog("provider.discover")
        health = Changes(provider.health)
        while True:
            if provider.health.value.healthy:
                try:
                    for run in await provider.discover():
                        self._track_if_orphan(run)
                    failures.succeeded()
                except Exception as error:
                    failures.failed(explain(error))
            await health.wait(self._tools.options.resync_period)

    def _track_if_orphan(self, run: Run) -> None:
        parts = parse_key(run.key)
        if not parts or parts.node_prefix not in self._nodes or run.key in self._tracked:
            return
        if (pod := self._by_stem.get(parts.stem)) and pod.claims(parts.attempt):
            return
        log.info("pod.orphan_found", key=run.key)
        record = Checkpoint(Stage.STARTED, parts.attempt, run.handle)
        node = self._nodes[parts.node_prefix]
        self._tracked[run.key] = PodEntry(run.key, parts.stem, node, None, record, in_api=False)
        self._wake(run.key)

    def _count(self, phase: str) -> int:
        return sum(phase_of(pod) == phase for pod in self._informer.objects.values())
