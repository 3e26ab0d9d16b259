"""Pods that run in another cluster. There they keep their restart policy, and are named by key."""

import math
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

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
    clock,
)
from vknode.kube.connection import connect
from vknode.kube.errors import ApiError, Conflict, Invalid, NotFound
from vknode.kube.objects import Object, full_name_of, is_terminal, path_of, uid_of
from vknode.providers.cluster import relay
from vknode.providers.cluster.config import ClusterConfig
from vknode.providers.cluster.forwarding import forward
from vknode.providers.cluster.inbound import DeletedBy, state_of
from vknode.providers.cluster.kinds import Data
from vknode.providers.cluster.losses import losses
from vknode.providers.cluster.mirror import Copy
from vknode.providers.cluster.namespaces import NAMESPACES
from vknode.providers.cluster.outbound import patch_for, remote_pod
from vknode.providers.cluster.records import FINALIZER
from vknode.providers.cluster.remote import Remote
from vknode.providers.cluster.usage import Meter, read_metrics

_PING_DEADLINE = 4  # below the ping's own, so that dead connections are noticed and replaced


class ClusterProvider(Provider):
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
    repeats_stop = False
    single_node = True
    poll_interval = 60  # every change comes with a hint

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._config: ClusterConfig = context.config
        self._meter = Meter()

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        if (prefix := self._config.namespace_prefix) is None:
            prefix = self.context.node_names[0].replace(".", "-") + "-"
        async with (
            connect(self._config.target, _PING_DEADLINE) as self._connection,
            anyio.create_task_group() as tasks,
        ):
            self._client = self._connection.requests
            self._remote = Remote(self._connection, self.context, prefix)
            tasks.start_soon(self._remote.run)
            yield
            tasks.cancel_scope.cancel()

    async def ping(self) -> None:
        client = self._connection.heartbeats
        async with client.stream("/readyz", {}) as answer:
            await answer.read()
        service = await client.get(f"{NAMESPACES}/default/services/kubernetes")
        if uid_of(service) == self.context.owner:
            raise RuntimeError("the provider's kubeconfig names this very cluster")
        if cause := self._remote.failures():
            raise RuntimeError(cause)
        await self._remote.wait_synced()

    async def describe_node(self, name: str) -> NodeDescription:
        return NodeDescription(capacity=await self._remote.capacity())

    def refusal(self, manifest: Mapping[str, Any]) -> str | None:
        claims = manifest["spec"].get("resourceClaims")
        return "resourceClaims are not supported" if claims else None

    async def start(self, run: Run, pod: Pod) -> State:
        body, copies = self._desired(run, pod)
        pods = f"{NAMESPACES}/{body['metadata']['namespace']}/pods"
        try:
            await self._remote.namespaces.ensure(body["metadata"]["namespace"])
            await self._try_out(pods, body)
            self._remote.mirror.set_desired(run.key, copies)
            await self._remote.mirror.wait_mirrored(run.key)
        except Conflict:
            raise  # it exists
        except (ApiError, RetryLater) as error:
            self._remote.forget(run.key)
            raise error if isinstance(error, RetryLater) else _refused(error) from None
        try:
            created = await self._client.create(pods, body)
        except ApiError as error:
            if isinstance(error, Conflict) or not 400 <= error.code < 500:
                raise  # it may exist
            self._remote.forget(run.key)
            raise _refused(error) from None
        if paths := ", ".join(loss.path for loss in losses(body, created)):
            message = f"the remote cluster does not keep {paths}"
            self.context.event(run.key, "FieldsIgnored", message, warning=True)
        self._remote.wrote(created)
        return await self._state(run)

    async def update(self, run: Run, pod: Pod) -> None:
        if not (current := await self._find(run)) or is_terminal(current):
            return
        body, copies = self._desired(run, pod)
        self._remote.mirror.set_desired(run.key, copies)
        if patch := patch_for(current, body):
            self._remote.wrote(await self._client.patch(path_of(current), patch))

    async def observe(self, runs: Sequence[Run]) -> Mapping[str, State]:
        states = {}
        for run in runs:
            with suppress(ApiError):  # unknown, which is not gone
                states[run.key] = await self._state(run)
        return states

    async def stop(self, run: Run, grace: float) -> State:
        current = await self._find(run)
        if current and not is_terminal(current):  # an ended pod is kept for its log
            self._remote.deleted_by.setdefault(run.key, DeletedBy.US)
            with suppress(NotFound):  # a grace of 0 would not wait for it to end
                await self._client.delete(
                    path_of(current), uid_of(current), max(1, math.ceil(grace))
                )
        state = await self._state(run)
        # A run that ends by itself is stopped after its end is published. A deleted pod's run is
        # stopped before that, so it keeps the finalizer until `remove`.
        if current and isinstance(state, Ended) and not _is_deleted_here(run):
            await self._remove_finalizer(current)
        return state

    async def remove(self, run: Run) -> None:
        if current := await self._find(run):
            await self._remove_finalizer(current)
            with suppress(NotFound, Conflict):  # an ended pod is removed at once despite the grace
                await self._client.delete(path_of(current), uid_of(current), 1)
        self._remote.forget(run.key)

    async def discover(self) -> Iterable[Run]:
        await self._remote.wait_synced()
        return [Run(key=key, handle=full_name_of(pod)) for key, pod in self._remote.pods.items()]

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
        return self._meter.stats(runs, metrics, clock.now())

    async def _try_out(self, pods: str, body: Object) -> None:
        """Raise RetryLater if the remote would run the pod with other security settings."""
        answer = await self._client.create(f"{pods}?dryRun=All", body)
        if paths := ", ".join(loss.path for loss in losses(body, answer) if loss.of_security):
            message = f"the remote cluster would drop or change {paths}"
            raise RetryLater(message, reason="RemoteRefused")

    async def _remove_finalizer(self, current: Object) -> None:
        if FINALIZER in current["metadata"].get("finalizers", ()):
            metadata = {"uid": uid_of(current), "$deleteFromPrimitiveList/finalizers": [FINALIZER]}
            with suppress(NotFound):
                await self._client.patch(path_of(current), {"metadata": metadata})

    async def _state(self, run: Run) -> State:
        if not (current := await self._find(run)):
            self._remote.forget(run.key)
            return Gone(message="it is gone from the remote cluster")
        deleted_by, addresses = self._remote.deleted_by.get(run.key), self._config.report_pod_ips
        return state_of(current, clock.now(), deleted_by=deleted_by, with_addresses=addresses)

    async def _find(self, run: Run) -> Object | None:
        """A watch may lag behind, so a pod counts as gone only when a GET confirms it."""
        if current := self._remote.pods.get(run.key):
            return current
        current = await self._client.find(self._path(run)) if run.handle or run.manifest else None
        return current if current and self._remote.owns(current) else None

    def _path(self, run: Run) -> str:
        return f"{NAMESPACES}/{self._namespace(run)}/pods/{run.key}"

    def _namespace(self, run: Run) -> str:
        if run.handle:
            return run.handle.partition("/")[0]
        return self._remote.namespaces.name_for((run.manifest or {})["metadata"]["namespace"])

    def _desired(self, run: Run, pod: Pod) -> tuple[Object, dict[Copy, Data | None]]:
        variables = {}
        if api_server := self._config.api_server:
            variables["KUBERNETES_SERVICE_HOST"] = str(api_server.host).strip("[]")
            variables["KUBERNETES_SERVICE_PORT"] = str(api_server.port)
        return remote_pod(pod, run.key, self._namespace(run), self._remote.label, variables)


def _is_deleted_here(run: Run) -> bool:
    return run.manifest is not None and "deletionTimestamp" in run.manifest["metadata"]


def _refused(error: ApiError) -> PermanentError | RetryLater:
    if isinstance(error, Invalid):
        return PermanentError(f"the remote cluster refuses the pod: {error}")
    return RetryLater(f"the remote cluster: {error}", reason="RemoteRefused")
