"""The paths of the kubelet API, and a handler for each.

Every handler begins by authorizing its caller for the node that the request is about, through
`_authorized_node` or `_authorized_run`. A request about a pod is about the node that the pod is on.
Any other is about the agent's first node, unless its path begins with `/nodes/NAME`. A caller who
is not authorized does not learn whether the pod or the node exists.

A handler then finds what the provider needs, and leaves the protocol to `logs.py`, `commands.py`
or `forwarding.py`, and the format to `usage.py` or `scrapes.py`.
"""

from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Protocol

import anyio
from aiohttp import web
from anyio.abc import ByteStream
from prometheus_client import CollectorRegistry

from vknode.backend.client import Unsupported
from vknode.backend.hosted import HostedProvider, measured
from vknode.backend.runner import PodRunner
from vknode.contract.run import Run
from vknode.kube.objects import Object, container_statuses_of
from vknode.kubelet_api.auth import Authorizer
from vknode.kubelet_api.commands import serve_command
from vknode.kubelet_api.forwarding import serve_forwarding
from vknode.kubelet_api.logs import LogQuery, send_log, shaped
from vknode.kubelet_api.scrapes import Cadvisor, HealthChecks, Probes
from vknode.kubelet_api.usage import Report, pod_reference, running_containers
from vknode.podspec.containers import all_containers_of
from vknode.system import clock
from vknode.system.connections import Connections
from vknode.telemetry.health import metrics_response


class Directory(Protocol):
    """A directory is what the routes need to know of the agent's pods."""

    runner: PodRunner

    def find(self, namespace: str, name: str) -> tuple[Run, Run | None] | None:
        """Return a pod's current run and the one before it, or None if there is no such pod.

        The earlier run is None unless the provider still has it.
        """

    def runs_on(self, node: str) -> list[Run]:
        """Return the current run of each pod on a node."""


class Routes:
    """These are the handlers of the kubelet API. They refuse a request by raising an HTTP error."""

    def __init__(
        self,
        authorizer: Authorizer,
        provider: HostedProvider,
        pods: Directory,
        connections: Connections,
        idle_timeout: float,
    ) -> None:
        self._authorizer = authorizer
        self._provider = provider
        self._pods = pods
        self._connections = connections
        self._idle_timeout = idle_timeout
        self._first = provider.spec.first_node
        self._healthz_answers = 0

    def table(self) -> list[web.RouteDef]:
        """Return every route, for an aiohttp application."""
        container = "{namespace}/{pod}/{container}"
        streams = {
            f"/exec/{container}": self._exec,
            f"/attach/{container}": self._attach,
            "/portForward/{namespace}/{pod}": self._port_forward,
        }
        about_a_node = {
            "/healthz": self._healthz,
            "/pods": self._all_pods,
            "/runningpods": self._running_pods,
            "/stats/summary": self._summary,
            "/metrics": self._own_metrics,
            "/metrics/cadvisor": self._cadvisor_metrics,
            "/metrics/probes": self._probe_metrics,
            "/metrics/resource": self._resource_metrics,
            "/metrics/slis": self._health_check_metrics,
        }
        routes = [web.get(f"/containerLogs/{container}", self._logs, allow_head=False)]
        for path, stream_handler in streams.items():
            routes.append(web.route("GET", path, stream_handler))  # as a WebSocket comes
            routes.append(web.route("POST", path, stream_handler))
        for path, node_handler in about_a_node.items():
            for prefix in ("", "/nodes/{node}"):
                routes.append(web.get(f"{prefix}{path}", node_handler))
                routes.append(web.get(f"{prefix}{path}/", node_handler))
        return routes

    async def _healthz(self, request: web.Request) -> web.Response:
        await self._authorized_node(request, "healthz", "proxy")
        self._healthz_answers += 1
        return web.Response(text="ok")

    async def _all_pods(self, request: web.Request) -> web.Response:
        node = await self._authorized_node(request, "pods", "proxy")
        return _pod_list(self._pods.runs_on(node))

    async def _running_pods(self, request: web.Request) -> web.Response:
        node = await self._authorized_node(request, "pods", "proxy")
        running = [run for run in self._pods.runs_on(node) if running_containers([run])]
        return _pod_list(running)

    async def _summary(self, request: web.Request) -> web.Response:
        report = await self._report(request, "stats")
        return web.json_response(report.summary())

    async def _own_metrics(self, request: web.Request) -> web.Response:
        await self._authorized_node(request, "metrics")
        return metrics_response()

    async def _cadvisor_metrics(self, request: web.Request) -> web.Response:
        try:
            report = await self._report(request, "metrics")
        except Unsupported:  # an empty answer, so that Prometheus sees the target as up
            return metrics_response(CollectorRegistry())
        return metrics_response(Cadvisor(report))

    async def _probe_metrics(self, request: web.Request) -> web.Response:
        node = await self._authorized_node(request, "metrics")
        runs = self._pods.runs_on(node)
        counts = [(run, self._pods.runner.probe_counts(run.key)) for run in runs]
        return metrics_response(Probes(counts))

    async def _resource_metrics(self, request: web.Request) -> web.Response:
        report = await self._report(request, "metrics")
        return metrics_response(report)

    async def _health_check_metrics(self, request: web.Request) -> web.Response:
        await self._authorized_node(request, "metrics")
        provider_is_healthy = bool(self._provider.health.value.healthy)
        return metrics_response(HealthChecks(self._healthz_answers, provider_is_healthy))

    async def _logs(self, request: web.Request) -> web.StreamResponse:
        run, earlier = await self._authorized_run(request, "get")
        query = LogQuery.of(request.query)
        _check_has_log(run, previous=query.options.previous)
        # A container that waits to restart shows the log of its last instance, as with a kubelet.
        wants_last_instance = query.options.previous or _is_waiting(run)
        if earlier and wants_last_instance and not _last_instance_was_in(run):
            # The last instance is the newest one of the earlier run, and not `previous` there.
            run = replace(earlier, container=run.container)
            options = replace(query.options, previous=False)
            query = replace(query, options=options)
        async with aclosing(shaped(partial(self._pods.runner.logs, run), query)) as pieces:
            return await send_log(request, pieces)

    async def _exec(self, request: web.Request) -> web.Response:
        run = await self._running_container(request)
        command = request.query.getall("command", [])
        if not command:
            raise web.HTTPBadRequest(text="there is no command")
        await serve_command(
            request, partial(self._pods.runner.exec, run, command), self._idle_timeout
        )
        return web.Response()

    async def _attach(self, request: web.Request) -> web.Response:
        run = await self._running_container(request)
        await serve_command(request, partial(self._pods.runner.attach, run), self._idle_timeout)
        return web.Response()

    async def _port_forward(self, request: web.Request) -> web.Response:
        run, _ = await self._authorized_run(request, "create")
        if not running_containers([run]):  # or a pod that was refused would be a way in
            raise web.HTTPBadRequest(text="the pod has no running container")
        await serve_forwarding(request, partial(self._connect, run), self._idle_timeout)
        return web.Response()

    @asynccontextmanager
    async def _connect(self, run: Run, port: int) -> AsyncIterator[ByteStream]:
        """Connect to a port of a pod for the length of the block, within the connection budget."""
        with self._connections.outgoing():
            target = await self._pods.runner.port_forward(run, port)
            try:
                yield target
            finally:
                await anyio.aclose_forcefully(target)

    async def _report(self, request: web.Request, subresource: str) -> Report:
        """Authorize a request about a node, and ask the provider for that node's usage."""
        node = await self._authorized_node(request, subresource)
        containers = running_containers(self._pods.runs_on(node))
        with measured("stats"):
            stats = await self._pods.runner.stats(node, containers)
        return Report(node, containers, stats, clock.now())

    async def _authorized_node(self, request: web.Request, *subresources: str) -> str:
        """Return the node that a request is about, if its caller may get one of `subresources`."""
        node = request.match_info.get("node", self._first)
        caller = await self._authorizer.authenticate(request)
        await self._authorizer.authorize(caller, "get", node, subresources)
        if node not in self._provider.nodes:
            raise web.HTTPNotFound(text="this agent has no such node")
        return node

    async def _authorized_run(self, request: web.Request, verb: str) -> tuple[Run, Run | None]:
        """Return the current and the earlier run of the pod that a request is about.

        The caller must be allowed `verb` on the `proxy` of the pod's node. If the path names a
        container, then so does the current run.
        """
        caller = await self._authorizer.authenticate(request)
        path = request.match_info
        found = self._pods.find(path["namespace"], path["pod"])
        if not found:
            await self._authorizer.authorize(caller, verb, self._first, ["proxy"])
            raise web.HTTPNotFound(text=f"pod {path['pod']!r} is not on this node")
        current, earlier = found
        await self._authorizer.authorize(caller, verb, current.node, ["proxy"])
        run = replace(current, container=path.get("container", ""))
        if run.container and _container_spec(run) is None:
            raise web.HTTPBadRequest(text=f"there is no {_named(run)}")
        return run, earlier

    async def _running_container(self, request: web.Request) -> Run:
        """Return the run for an exec or an attach, if the container that it names is running."""
        run, _ = await self._authorized_run(
            request, "create"
        )  # even over GET, as a WebSocket comes
        if "running" not in _container_state(run) and not _may_be_in_post_start(run):
            raise web.HTTPBadRequest(text=f"{_named(run)} is not running")
        return run


def _container_spec(run: Run) -> Object | None:
    for spec in all_containers_of(run.manifest):
        if spec["name"] == run.container:
            return spec
    return None


def _container_status(run: Run) -> Object:
    """Return the status of the container that a run names, which is empty if it has none."""
    return container_statuses_of(run.manifest).get(run.container, {})


def _container_state(run: Run) -> Object:
    state: Object = _container_status(run).get("state", {})
    return state


def _is_waiting(run: Run) -> bool:
    """Say whether the container that a run names has yet to start, or to start again."""
    if not _container_status(run):
        # A pod that has statuses, but none for this init container, is past it.
        return not container_statuses_of(run.manifest)
    state = _container_state(run)
    return "running" not in state and "terminated" not in state


def _check_has_log(run: Run, *, previous: bool) -> None:
    """Raise HTTPBadRequest if the instance of a container whose log is wanted has never run."""
    if _container_status(run).get("lastState"):
        return
    if previous:
        raise web.HTTPBadRequest(text=f"{_named(run)} has no previous instance")
    if _is_waiting(run):
        waiting = _container_state(run).get("waiting", {})
        reason = waiting.get("reason", "ContainerCreating")
        raise web.HTTPBadRequest(text=f"{_named(run)} is waiting to start: {reason}")


def _last_instance_was_in(run: Run) -> bool:
    """Say whether a container last ended within this run, as when the back end restarts it."""
    if not run.handle:
        return False
    last_state = _container_status(run).get("lastState") or {}
    container_id: str = last_state.get("terminated", {}).get("containerID", "")
    return container_id.endswith(f"://{run.handle}")


def _may_be_in_post_start(run: Run) -> bool:
    """Say whether a container may be running, although it shows as waiting until its hook ends."""
    waiting = _container_state(run).get("waiting", {})
    if waiting.get("reason") not in ("ContainerCreating", "PodInitializing"):
        return False
    spec = _container_spec(run) or {}
    return "postStart" in spec.get("lifecycle", {})


def _named(run: Run) -> str:
    """Name a run's container for an error message, in a kubelet's words."""
    pod_name = pod_reference(run)["name"]
    return f'container "{run.container}" in pod "{pod_name}"'


def _pod_list(runs: Sequence[Run]) -> web.Response:
    """Answer with a list of pods as the API server has them, with nothing resolved."""
    manifests = [run.manifest for run in runs]
    pod_list = {"kind": "PodList", "apiVersion": "v1", "metadata": {}, "items": manifests}
    return web.json_response(pod_list)
