"""Keeping a relay and the right EndpointSlices for each pod that has a network of its own.

Like `pods/`, this is level-triggered. A change of a pod, of a Service in its namespace, of one of
its slices or of its relay queues the pod's UID. A turn then compares what the pod should have with
what it has. So a new agent needs no memory: it finds the slices of the last one, and corrects them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

import anyio
from anyio.abc import ByteStream, TaskGroup

from vknode.backend.hosted import HostedProvider
from vknode.concurrency.broadcast import Broadcast, Changes, Notifier
from vknode.concurrency.controller import Controller, Outcome, Result
from vknode.concurrency.inbox import Inbox
from vknode.concurrency.supervise import supervise
from vknode.contract.run import Run
from vknode.errors import FatalError, explain
from vknode.kube.connection import Connection
from vknode.kube.errors import ApiError, Conflict
from vknode.kube.objects import Object, full_name_of, is_terminal, name_of, phase_of
from vknode.kube.services import ServiceIndex
from vknode.podspec.services import selects
from vknode.services import endpoints
from vknode.services.catalogue import API_SERVER, Address, AgentPlace, Reach, reach_of
from vknode.services.relay import Allowance, Dial, Listen, PodRelay
from vknode.services.slices import ALL_NAMESPACES, SliceWatch
from vknode.system.connections import connection_budget

PERMISSION_FIX = "set rbac.podNetwork in the chart, or add deploy/components/pod-network"

_WORKERS = 4
_BATCHING_PAUSE = 0.05
_WITHDRAWAL_TIME = 2
_WITHDRAWAL_POLL_INTERVAL = 0.02


class PodSource(Protocol):
    """This is what is needed of the pod controller."""

    changed_pods: Inbox[str]
    service_index: ServiceIndex

    def run_of(self, uid: str) -> Run | None: ...
    def is_released(self, uid: str) -> bool: ...
    def is_overdue(self, node: str) -> bool: ...
    def warn_once(self, uid: str, reason: str, message: str) -> None: ...


@dataclass(frozen=True, kw_only=True)
class ServiceOptions:
    """These are the settings that concern the relay."""

    addresses: Sequence[str]
    """The cluster reaches the agent at these."""
    listen: Listen
    api_server: Address
    in_cluster: bool
    cluster_domain: str
    router: Dial | None = None
    """Under `dev`, this reaches any Service, and any pod by the address that it has been given."""


@dataclass
class _ServedNamespace:
    """This is a namespace that has pods with a network of their own."""

    uids: set[str] = field(default_factory=set)
    reach: Broadcast[Reach | None] = field(default_factory=lambda: Broadcast(None))
    """It is None until the slices that it depends on have been listed."""
    services_version: int | None = None
    made_from: object = None
    """The reach was made from these versions of Services and slices."""


class PodServices:
    """Serves the pods that have a network of their own, while `run` runs."""

    def __init__(
        self,
        connection: Connection,
        provider: HostedProvider,
        pods: PodSource,
        options: ServiceOptions,
    ) -> None:
        self._connection = connection
        self._provider = provider
        self._pods = pods
        self._services = pods.service_index
        self._options = options
        self._other_namespaces = sorted(provider.capabilities.service_namespaces)
        self._workers = Controller[str](_WORKERS)
        self._wake = self._workers.queue.add
        self._allowance = Allowance(connection_budget())
        self._relays: dict[str, PodRelay] = {}
        self._namespace_of: dict[str, str] = {}  # by UID
        self._namespaces: dict[str, _ServedNamespace] = {}
        self._watches: dict[str, SliceWatch] = {}  # by namespace
        self._slice_changes = Notifier()
        self._is_withdrawing = False

    async def run(self) -> None:
        if not self._provider.capabilities.has_pod_network:
            return
        async with anyio.create_task_group() as self._tasks:
            self._tasks.start_soon(self._workers.run, partial(self._take_turn, self._tasks))
            self._tasks.start_soon(supervise, "catalogues", self._follow_services)
            async for uid in self._pods.changed_pods:
                self._wake(uid)

    async def withdraw(self) -> None:
        """Mark our endpoints as not ready, since the agent is about to stop relaying."""
        self._is_withdrawing = True
        for uid in self._relays:
            self._wake(uid)
        with anyio.move_on_after(_WITHDRAWAL_TIME):
            while any(map(self._is_serving, self._relays)):  # noqa: ASYNC110 (many writes decide it)
                await anyio.sleep(_WITHDRAWAL_POLL_INTERVAL)

    # One pod.

    async def _take_turn(self, tasks: TaskGroup, uid: str) -> Outcome:
        run = self._pods.run_of(uid)
        manifest = dict(run.manifest) if run and run.manifest else None
        if not manifest or not self._has_own_network(manifest):
            return await self._let_go(uid)
        if self._pods.is_overdue(manifest["spec"]["nodeName"]):
            return Result.NOT_SYNCED  # another agent may have the node, and its endpoints
        namespace = self._enrol(uid, manifest["metadata"]["namespace"])
        if is_terminal(manifest):
            return await self._let_go(uid)

        if uid not in self._relays:
            self._relays[uid] = self._new_relay(uid, manifest, namespace)
            await tasks.start(self._relays[uid].run)
        relay = self._relays[uid]
        relay.expects_gateway = phase_of(manifest) == "Running"
        relay.nudge(manifest["metadata"]["resourceVersion"])
        for service in namespace.reach.value.left_out if namespace.reach.value else ():
            message = f"the Service {service} is beyond the limits of what one pod can reach"
            self._pods.warn_once(uid, "ServiceNotReachable", message)
        return await self._publish(uid, manifest, relay)

    def _has_own_network(self, manifest: Object) -> bool:
        """Say whether a pod has its own network. One that runs has kept whichever it began with."""
        if self._options.router:  # its pods have addresses, and end with the agent
            return self._provider.client.has_own_network(manifest)
        if manifest["status"].get("podIP"):
            return False
        statuses = manifest["status"].get("initContainerStatuses", ())
        is_initializing = any("waiting" not in status["state"] for status in statuses)
        if is_initializing or phase_of(manifest) == "Running":
            return True
        return self._provider.client.has_own_network(manifest)

    def _new_relay(self, uid: str, manifest: Object, namespace: _ServedNamespace) -> PodRelay:
        return PodRelay(
            name=full_name_of(manifest),
            open_gateway=partial(self._open_gateway, uid),
            reach=namespace.reach,
            listen=self._options.listen,
            shared=self._allowance,
            on_change=partial(self._wake, uid),
            dial=self._options.router or anyio.connect_tcp,
        )

    async def _open_gateway(self, uid: str) -> ByteStream:
        run = self._pods.run_of(uid)
        if not run:
            raise ConnectionRefusedError("the pod is gone")
        if self._pods.is_overdue(run.node) and not self._relays[uid].is_attached:
            raise ConnectionRefusedError("another agent may have the pod")
        return await self._provider.client.open_gateway(run)

    async def _publish(self, uid: str, manifest: Object, relay: PodRelay) -> Outcome:
        """Listen for the Services that select a pod, and write the slices that lead to it."""
        namespace = manifest["metadata"]["namespace"]
        watch = self._watch_of(namespace)
        services = []
        has_address = manifest["status"].get("podIP")  # of which Kubernetes makes the endpoints
        if phase_of(manifest) == "Running" and not has_address:
            candidates = self._services.in_namespace(namespace).values()
            services = [service for service in candidates if selects(service, manifest)]
        for service in services:
            for problem in endpoints.shortfalls(service, self._options.addresses):
                self._warn(uid, [service], problem)
        if not watch.informer.synced.value:
            if watch.is_decided:
                self._warn(
                    uid, services, f"the agent may not list EndpointSlices: {PERMISSION_FIX}"
                )
            return Result.DONE  # the list queues the pod again

        try:
            await watch.write(uid, self._wanted_slices(manifest, services, relay))
        except Conflict:  # the watch is about to bring what has changed
            return Result.ERROR
        except (ApiError, FatalError, OSError) as error:
            self._warn(uid, services, explain(error))
            return Result.ERROR
        return Result.DONE

    def _wanted_slices(
        self, manifest: Object, services: Sequence[Object], relay: PodRelay
    ) -> list[Object]:
        targets = set()
        for service in services:
            targets |= {target for _, target in endpoints.ports_to_relay(service, manifest)}
        ports = relay.listen_for(targets)
        is_reachable = relay.is_attached and not self._is_withdrawing
        wanted = []
        for service in services:
            endpoint_slice = endpoints.slice_for(
                service, manifest, self._options.addresses, ports, is_reachable=is_reachable
            )
            if endpoint_slice:
                wanted.append(endpoint_slice)
        return wanted

    async def _let_go(self, uid: str) -> Outcome:
        """Close the relay of a pod that has ended or is gone, and delete its slices."""
        if uid not in self._namespace_of:
            return Result.DONE
        if uid in self._relays:
            self._relays.pop(uid).close()
        name = self._namespace_of[uid]
        watch = self._watch_of(name)
        if not watch.is_decided:
            return Result.DONE  # the list queues the pod again
        try:
            if not self._pods.is_released(uid):  # or else its slices are another agent's
                await watch.write(uid, [])
        except ApiError:
            return Result.ERROR
        del self._namespace_of[uid]
        self._namespaces[name].uids.remove(uid)
        if not self._namespaces[name].uids:
            del self._namespaces[name]
            if name in self._watches and name not in self._other_namespaces:
                self._watches.pop(name).scope.cancel()
        return Result.DONE

    def _is_serving(self, uid: str) -> bool:
        for endpoint_slice in self._watch_of(self._namespace_of[uid]).of_pod(uid).values():
            for endpoint in endpoint_slice.get("endpoints") or ():
                conditions = endpoint.get("conditions", {})
                if conditions.get("ready") or conditions.get("serving"):
                    return True
        return False

    def _warn(self, uid: str, services: Sequence[Object], problem: str) -> None:
        for service in services:
            message = f"the Service {name_of(service)} does not reach the pod: {problem}"
            self._pods.warn_once(uid, "ServiceNotServed", message)

    # What the pods of a namespace share.

    def _enrol(self, uid: str, name: str) -> _ServedNamespace:
        if name not in self._namespaces:
            self._namespaces[name] = _ServedNamespace()
            for needed in (name, *self._other_namespaces):
                self._watch_of(needed)
            self._slice_changes.notify()
        self._namespace_of[uid] = name
        self._namespaces[name].uids.add(uid)
        return self._namespaces[name]

    def _watch_of(self, namespace: str) -> SliceWatch:
        """Return the watch that covers a namespace, and start it if there is none yet."""
        if ALL_NAMESPACES in self._other_namespaces:
            namespace = ALL_NAMESPACES
        if namespace not in self._watches:
            watch = SliceWatch(self._connection, namespace, self._slice_changed)
            self._watches[namespace] = watch
            self._tasks.start_soon(self._run_watch, watch)
        return self._watches[namespace]

    async def _run_watch(self, watch: SliceWatch) -> None:
        with watch.scope:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(supervise, "slice watch", watch.informer.run)
                await self._await_list(watch)

    async def _await_list(self, watch: SliceWatch) -> None:
        """Look at every pod again when a watch is denied, and when it has listed at last."""
        outcomes = Changes(watch.informer.synced, watch.informer.denial)
        while True:
            self._slice_changes.notify()
            for uid in self._namespace_of:
                self._wake(uid)
            if watch.informer.synced.value:
                return
            await outcomes.wait()

    def _slice_changed(self, endpoint_slice: Object) -> None:
        uid = endpoints.pod_of(endpoint_slice)
        if uid and uid in self._namespace_of:
            self._wake(uid)
        self._slice_changes.notify()

    async def _follow_services(self) -> None:
        changes = Changes(self._services.changes, self._slice_changes)
        while True:
            for name, namespace in self._namespaces.items():
                self._refresh(name, namespace)
            await changes.wait()
            await anyio.sleep(_BATCHING_PAUSE)

    def _refresh(self, name: str, namespace: _ServedNamespace) -> None:
        """Bring a namespace's reach up to date, and queue its pods if a Service has changed."""
        before = namespace.reach.value
        allowed = self._allowed_namespaces(name)
        watches = [self._watch_of(needed) for needed in (name, *self._other_namespaces)]
        versions = [self._services.versions[needed] for needed in ("default", *allowed)]
        made_from = (versions, self._slice_changes.value)
        if made_from != namespace.made_from and all(watch.is_decided for watch in watches):
            namespace.made_from = made_from
            namespace.reach.set(self._reach_of(allowed))

        after = namespace.reach.value
        has_new_omissions = after and after.left_out != (before.left_out if before else [])
        if has_new_omissions or namespace.services_version != self._services.versions[name]:
            namespace.services_version = self._services.versions[name]
            for uid in namespace.uids:
                self._wake(uid)

    def _allowed_namespaces(self, own: str) -> list[str]:
        others = self._other_namespaces
        if ALL_NAMESPACES in others:
            others = sorted(self._services.namespaces())
        return list(dict.fromkeys([own, *others]))

    def _reach_of(self, namespaces: Sequence[str]) -> Reach:
        services: dict[str, Object] = {}
        api_server = self._services.informer.objects.get(API_SERVER)
        if api_server:
            services[API_SERVER] = api_server
        for namespace in namespaces:
            for service in self._services.in_namespace(namespace).values():
                services[full_name_of(service)] = service

        def slices_of(service: Object) -> Sequence[Object] | None:
            if service is api_server:
                return None
            return self._watch_of(service["metadata"]["namespace"]).of_service(service)

        options = self._options
        if options.router:
            place = AgentPlace(options.api_server, in_cluster=True, nodes=())
        else:
            place = AgentPlace(options.api_server, options.in_cluster, self._provider.nodes)
        return reach_of(services.values(), slices_of, options.cluster_domain, place)
