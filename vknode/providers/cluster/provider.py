"""The cluster provider, which runs each pod as a pod of the remote cluster.

A remote pod is named by its run's key. It keeps its restart policy, so the remote's kubelet does
the restarts and the probes, and this side only reports them. A finalizer keeps a deleted remote pod
until its end has been published here, so that no exit code is lost while the agent is away.

Writes go straight to the remote's API server. Reads come from the watches of `remote.py`. Here,
`current` is the manifest of a remote pod as it is now, and `desired` what `outbound.py` wants.
"""

import math
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress

import anyio
from anyio.abc import ByteStream

from vknode import (
    Context,
    Ended,
    Gone,
    LogChunk,
    LogOptions,
    NodeDescription,
    PermanentError,
    Pod,
    Provider,
    RetryLater,
    Run,
    State,
    Stats,
    Streams,
)
from vknode.kube.connection import connect
from vknode.kube.errors import ApiError, Conflict, Invalid, NotFound
from vknode.kube.objects import Object, full_name_of, is_terminal, path_of, uid_of
from vknode.providers.cluster import relay
from vknode.providers.cluster.config import ClusterConfig
from vknode.providers.cluster.forwarding import forward
from vknode.providers.cluster.inbound import DeletedBy, state_of
from vknode.providers.cluster.losses import losses
from vknode.providers.cluster.mirror import Copy, Need
from vknode.providers.cluster.namespaces import NAMESPACES
from vknode.providers.cluster.outbound import patch_for, remote_pod
from vknode.providers.cluster.platforms import platform_of, platform_to_show
from vknode.providers.cluster.records import FINALIZER, has_label
from vknode.providers.cluster.remote import Remote
from vknode.providers.cluster.usage import UsageTotals, read_metrics
from vknode.system import clock

_PING_DEADLINE = 4
"""This is below the ping's own deadline, so that dead connections are noticed and replaced."""
_LEAST_GRACE = 1
"""With a grace period of 0, the remote would drop a pod without waiting for it to end."""


class ClusterProvider(Provider):
    """This provider runs the pods of one node in another Kubernetes cluster."""

    Config = ClusterConfig
    volume_kinds = (
        "configMap",
        "downwardAPI",
        "emptyDir",
        "hostPath",
        "image",
        "nfs",
        "projected",
        "secret",
    )
    runs_init_containers = True
    runs_probes = True
    _runs_as_kubelet = True
    single_node = True
    survives_outage = True
    poll_interval = 60  # every change comes with a hint

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._config: ClusterConfig = context.config
        self._usage = UsageTotals()

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        prefix = self._config.namespace_prefix
        if prefix is None:
            prefix = self.context.node_names[0].replace(".", "-") + "-"
        async with (
            connect(self._config.target, _PING_DEADLINE) as connection,
            anyio.create_task_group() as tasks,
        ):
            self._connection = connection
            self._client = connection.requests
            self._remote = Remote(connection, self.context, prefix)
            tasks.start_soon(self._remote.run)
            yield
            tasks.cancel_scope.cancel()

    # The node

    async def ping(self) -> None:
        client = self._connection.heartbeats
        async with client.stream("/readyz", {}) as answer:
            await answer.read()
        # The UID of this Service is what identifies a cluster.
        service = await client.get(f"{NAMESPACES}/default/services/kubernetes")
        if uid_of(service) == self.context.owner:
            raise RuntimeError("the provider's kubeconfig names this very cluster")
        failure = self._remote.watch_failure()
        if failure:
            raise RuntimeError(failure)
        await self._remote.wait_synced()

    async def describe_node(self, name: str) -> NodeDescription:
        capacity = await self._remote.capacity()
        shown = platform_of(self._local_node())
        platform = platform_to_show(self._remote.platforms(), shown)
        return NodeDescription(
            capacity=capacity, os=platform.os, architecture=platform.architecture
        )

    # Starting and updating pods

    async def start(self, run: Run, pod: Pod) -> State:
        desired, _ = self._desired(run, pod)
        await self._prepare(run, pod, desired)
        created = await self._create(run, desired)
        lost = [loss.path for loss in losses(desired, created)]
        if lost:
            message = f"the remote cluster does not keep {', '.join(lost)}"
            self.context.event(run.key, "FieldsIgnored", message, warning=True)
        self._remote.wrote(created)
        return await self._state(run)

    async def update(self, run: Run, pod: Pod) -> None:
        current = await self._find(run)
        if not current or is_terminal(current):
            return
        desired, needs = self._desired(run, pod, current)
        self._remote.mirror.set_desired(run.key, needs)
        patch = patch_for(current, desired)
        if patch:
            patched = await self._client.patch(path_of(current), patch)
            self._remote.wrote(patched)

    async def _prepare(self, run: Run, pod: Pod, desired: Object) -> None:
        """Make the pod's namespace, check that the pod would be admitted, and copy what it reads.

        No ConfigMap or Secret is sent for a pod that the remote would refuse.
        """
        try:
            await self._remote.namespaces.ensure(desired["metadata"]["namespace"])
            admitted = await self._try_out(desired)
            _, needs = self._desired(run, pod, admitted)
            self._remote.mirror.set_desired(run.key, needs)
            await self._remote.mirror.wait_mirrored(run.key)
        except Conflict:
            raise  # the pod exists
        except RetryLater:
            self._remote.forget(run.key)
            raise
        except ApiError as error:
            self._remote.forget(run.key)
            raise _refused(error) from None

    async def _try_out(self, desired: Object) -> Object:
        """Return the pod as the remote would store it, or raise RetryLater if it is less secure."""
        admitted = await self._client.create(f"{_collection_of(desired)}?dryRun=All", desired)
        lost = [loss.path for loss in losses(desired, admitted) if loss.of_security]
        if lost:
            message = f"the remote cluster would drop or change {', '.join(lost)}"
            raise RetryLater(message, reason="RemoteRefused")
        return admitted

    async def _create(self, run: Run, desired: Object) -> Object:
        """Create the remote pod. An ApiError from this means that it may exist all the same."""
        try:
            return await self._client.create(_collection_of(desired), desired)
        except ApiError as error:
            is_refusal = 400 <= error.code < 500 and not isinstance(error, Conflict)
            if not is_refusal:
                raise
            self._remote.forget(run.key)
            raise _refused(error) from None

    def _desired(
        self, run: Run, pod: Pod, stored: Object | None = None
    ) -> tuple[Object, dict[Copy, Need]]:
        """Return the manifest that the remote pod should have, and the copies that it needs."""
        variables = {}
        api_server = self._config.api_server
        if api_server:
            variables["KUBERNETES_SERVICE_HOST"] = str(api_server.host).strip("[]")
            variables["KUBERNETES_SERVICE_PORT"] = str(api_server.port)
        namespace = self._namespace(run)
        node = self._local_node()
        return remote_pod(
            pod, run.key, namespace, self._remote.label, variables, node=node, stored=stored
        )

    # Observing pods

    async def observe(self, runs: Sequence[Run]) -> Mapping[str, State]:
        states = {}
        for run in runs:
            with suppress(ApiError):  # a run that is left out is unknown, which is not gone
                states[run.key] = await self._state(run)
        return states

    async def discover(self) -> Iterable[Run]:
        await self._remote.wait_synced()
        return [
            Run(key=key, handle=full_name_of(current)) for key, current in self._remote.pods.items()
        ]

    async def _state(self, run: Run) -> State:
        current = await self._find(run)
        if not current:
            self._remote.forget(run.key)
            return Gone(message="it is gone from the remote cluster")
        self._remote.events.follow(current, clock.now())
        return state_of(
            current,
            clock.now(),
            deleted_by=self._remote.deleted_by.get(run.key),
            with_addresses=self._config.report_pod_ips,
        )

    async def _find(self, run: Run) -> Object | None:
        """Return the manifest of a run's remote pod, or None if it has none.

        A watch may lag behind, so a pod counts as gone only when a GET confirms it.
        """
        watched = self._remote.pods.get(run.key)
        if watched:
            return watched
        if not run.handle and not run.manifest:  # nothing says in which namespace to look
            return None
        found = await self._client.find(self._path(run))
        if found and has_label(found, self._remote.label):
            return found
        return None

    # Stopping pods

    async def stop(self, run: Run, grace: float) -> State:
        current = await self._find(run)
        if current and not is_terminal(current):  # an ended pod is kept for its log
            self._remote.deleted_by.setdefault(run.key, DeletedBy.US)
            seconds = max(_LEAST_GRACE, math.ceil(grace))
            with suppress(NotFound):
                await self._client.delete(path_of(current), uid_of(current), seconds)
        state = await self._state(run)
        # A run that ends by itself is stopped after its end is published. A deleted pod's run is
        # stopped before that, so it keeps the finalizer until `remove`.
        if current and isinstance(state, Ended) and not _is_deleted_here(run):
            await self._remove_finalizer(current)
        return state

    async def remove(self, run: Run) -> None:
        current = await self._find(run)
        if current:
            await self._remove_finalizer(current)
            with suppress(NotFound, Conflict):  # an ended pod is removed at once despite the grace
                await self._client.delete(path_of(current), uid_of(current), _LEAST_GRACE)
        self._remote.forget(run.key)

    async def _remove_finalizer(self, current: Object) -> None:
        if FINALIZER in current["metadata"].get("finalizers", ()):
            metadata = {"uid": uid_of(current), "$deleteFromPrimitiveList/finalizers": [FINALIZER]}
            with suppress(NotFound):
                await self._client.patch(path_of(current), {"metadata": metadata})

    # Serving users

    def logs(self, run: Run, options: LogOptions) -> AsyncIterator[LogChunk]:
        return relay.logs(self._connection.sessions, self._path(run), run.container, options)

    async def exec(self, run: Run, command: Sequence[str], streams: Streams) -> int:
        path = f"{self._path(run)}/exec"
        return await relay.session(self._connection.sessions, path, run.container, command, streams)

    async def attach(self, run: Run, streams: Streams) -> None:
        path = f"{self._path(run)}/attach"
        await relay.session(self._connection.sessions, path, run.container, (), streams)

    async def port_forward(self, run: Run, port: int) -> ByteStream:
        return await forward(self._connection.sessions, self._path(run), port)

    async def stats(self, node: str, runs: Sequence[Run]) -> Stats:
        metrics = await read_metrics(self._connection.sessions, self._remote.label)
        return self._usage.stats(runs, metrics, clock.now())

    # Where things are

    def _path(self, run: Run) -> str:
        """Return the path of a run's pod in the remote's API."""
        return f"{NAMESPACES}/{self._namespace(run)}/pods/{run.key}"

    def _namespace(self, run: Run) -> str:
        """Return a run's remote namespace. Its handle comes first, as the prefix may be new."""
        if run.handle:
            return run.handle.partition("/")[0]
        manifest = run.manifest or {}
        return self._remote.namespaces.name_for(manifest["metadata"]["namespace"])

    def _local_node(self) -> Object | None:
        node = self.context.node(self.context.node_names[0])
        return dict(node) if node else None


def _collection_of(desired: Object) -> str:
    """Return the path to which a remote pod is posted."""
    return f"{NAMESPACES}/{desired['metadata']['namespace']}/pods"


def _is_deleted_here(run: Run) -> bool:
    """Say whether a run's local pod is being deleted."""
    return run.manifest is not None and "deletionTimestamp" in run.manifest["metadata"]


def _refused(error: ApiError) -> PermanentError | RetryLater:
    """Return what `start` raises for the remote's refusal. Only an invalid pod is hopeless."""
    if isinstance(error, Invalid):
        return PermanentError(f"the remote cluster refuses the pod: {error}")
    return RetryLater(f"the remote cluster: {error}", reason="RemoteRefused")
