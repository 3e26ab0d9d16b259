"""Pods that run in another cluster. There they keep their restart policy, and are named by key."""

import hashlib
import math
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

import anyio

from vknode import clock
from vknode.contract.access import LogChunk, LogOptions, Streams
from vknode.contract.context import Context
from vknode.contract.node import NodeDescription
from vknode.contract.pod import Pod
from vknode.contract.provider import Provider
from vknode.contract.run import Run
from vknode.contract.state import Gone, PermanentError, RetryLater, State
from vknode.kube.connection import connect
from vknode.kube.errors import ApiError, Conflict, Invalid, NotFound
from vknode.kube.objects import Object, full_name_of, is_terminal, path_of, uid_of
from vknode.providers.cluster import relay
from vknode.providers.cluster.config import ClusterConfig
from vknode.providers.cluster.inbound import DeletedBy, state_of
from vknode.providers.cluster.outbound import patch_for, remote_pod
from vknode.providers.cluster.remote import Remote

_PING_DEADLINE = 4  # below the ping's own, so that dead connections are noticed and replaced
_NAMESPACES = "/api/v1/namespaces"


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

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        async with (
            connect(self._config.target, _PING_DEADLINE) as self._connection,
            anyio.create_task_group() as tasks,
        ):
            self._client = self._connection.requests
            self._remote = Remote(self._connection, self.context)
            tasks.start_soon(self._remote.run)
            yield
            tasks.cancel_scope.cancel()

    async def ping(self) -> None:
        client = self._connection.heartbeats
        async with client.stream("/readyz", {}) as answer:
            await answer.read()
        service = await client.get(f"{_NAMESPACES}/default/services/kubernetes")
        if uid_of(service) == self.context.owner:
            raise RuntimeError("the provider's kubeconfig names this very cluster")
        if cause := self._remote.failures():
            raise RuntimeError(cause)
        await self._remote.wait_synced()

    async def describe_node(self, name: str) -> NodeDescription:
        await self._remote.wait_synced()
        return NodeDescription(capacity=self._remote.capacity.free())

    def refusal(self, manifest: Mapping[str, Any]) -> str | None:
        claims = manifest["spec"].get("resourceClaims")
        return "resourceClaims are not supported" if claims else None

    async def start(self, run: Run, pod: Pod) -> State:
        namespace = self._namespace(pod.namespace)
        try:
            await self._make_namespace(namespace)
            body = self._mirror(run, pod)
            await self._remote.mirror.wait_mirrored(run.key)
        except (ApiError, RetryLater) as error:
            self._remote.forget(run.key)
            raise error if isinstance(error, RetryLater) else _refused(error) from None
        try:
            self._remote.wrote(await self._client.create(f"{_NAMESPACES}/{namespace}/pods", body))
        except ApiError as error:
            if isinstance(error, Conflict) or not 400 <= error.code < 500:
                raise  # it may exist
            self._remote.forget(run.key)
            if isinstance(error, Invalid):
                raise PermanentError(f"the remote cluster refuses the pod: {error}") from None
            raise _refused(error) from None
        return await self._state(run)

    async def update(self, run: Run, pod: Pod) -> None:
        if not (current := await self._find(run)) or is_terminal(current):
            return
        if patch := patch_for(current, self._mirror(run, pod)):
            self._remote.wrote(await self._client.patch(path_of(current), patch))

    async def observe(self, runs: Sequence[Run]) -> Mapping[str, State]:
        states = {}
        for run in runs:
            with suppress(ApiError):  # unknown, which is not gone
                states[run.key] = await self._state(run)
        return states

    async def stop(self, run: Run, grace: float) -> State:
        if (current := await self._find(run)) and not is_terminal(
            current
        ):  # an ended pod is kept for its log
            self._remote.deleted_by.setdefault(run.key, DeletedBy.US)
            with suppress(NotFound):  # a grace of 0 would remove it before it has ended
                await self._client.delete(
                    path_of(current), uid_of(current), max(1, math.ceil(grace))
                )
        return await self._state(run)

    async def remove(self, run: Run) -> None:
        if current := await self._find(run):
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
        namespace = run.handle.partition("/")[0]
        namespace = namespace or self._namespace((run.manifest or {})["metadata"]["namespace"])
        return f"{_NAMESPACES}/{namespace}/pods/{run.key}"

    def _namespace(self, source: str) -> str:
        prefix = self._config.namespace_prefix
        if prefix is None:
            prefix = self.context.node_names[0].replace(".", "-") + "-"
        if len(name := prefix + source) <= 63:
            return name
        return f"{name[:54]}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"

    async def _make_namespace(self, name: str) -> None:
        if not (current := await self._client.find(f"{_NAMESPACES}/{name}")):
            metadata = {"name": name, "labels": dict([self._remote.label])}
            with suppress(Conflict):  # by another of our pods
                await self._client.create(_NAMESPACES, {"metadata": metadata})
            current = await self._client.get(f"{_NAMESPACES}/{name}")
        if not self._remote.owns(current):
            hint = f"change namespacePrefix, or label it {'='.join(self._remote.label)}"
            raise ApiError(409, f"its namespace {name} is not ours: {hint}")

    def _mirror(self, run: Run, pod: Pod) -> Object:
        """Start mirroring the pod's ConfigMaps and Secrets, and return the desired remote pod."""
        variables = {}
        if api_server := self._config.api_server:
            variables["KUBERNETES_SERVICE_HOST"] = str(api_server.host).strip("[]")
            variables["KUBERNETES_SERVICE_PORT"] = str(api_server.port)
        namespace = run.handle.partition("/")[0] or self._namespace(pod.namespace)
        body, copies = remote_pod(pod, run.key, namespace, self._remote.label, variables)
        self._remote.mirror.set_desired(run.key, copies)
        return body


def _refused(error: ApiError) -> RetryLater:
    return RetryLater(f"the remote cluster: {error}", reason="RemoteRefused")
