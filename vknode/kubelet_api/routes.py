"""The routes. Each authorizes its caller first, for the node that the request is about."""

from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Protocol

import anyio
from aiohttp import web
from anyio.abc import ByteStream
from prometheus_client import CollectorRegistry

from vknode import clock
from vknode.connections import Connections
from vknode.contract.edits import all_containers_of
from vknode.contract.run import Run
from vknode.kube.objects import Object, container_statuses_of
from vknode.kubelet_api.auth import Authorizer
from vknode.kubelet_api.commands import serve_command
from vknode.kubelet_api.forwarding import serve_forwarding
from vknode.kubelet_api.logs import LogQuery, send_log, shaped
from vknode.kubelet_api.scrapes import Cadvisor, Probes
from vknode.kubelet_api.usage import Report, running_containers
from vknode.provider_client import ProviderClient, Unsupported
from vknode.telemetry.health import metrics_response


class Directory(Protocol):
    def find(self, namespace: str, name: str) -> tuple[Run, Run | None] | None:
        """A pod's current run, and the one before it if the provider still has that."""

    def runs_on(self, node: str) -> list[Run]: ...


class Routes:
    def __init__(
        self,
        authorizer: Authorizer,
        provider: ProviderClient,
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

    def table(self) -> list[web.RouteDef]:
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
        }
        return [
            web.get(f"/containerLogs/{container}", self._logs, allow_head=False),
            *(web.route(verb, *route) for route in streams.items() for verb in ("GET", "POST")),
            *(
                web.get(f"{prefix}{path}{slash}", handler)
                for path, handler in about_a_node.items()
                for prefix in ("", "/nodes/{node}")
                for slash in ("", "/")
            ),
        ]

    async def _healthz(self, request: web.Request) -> web.Response:
        await self._node(request, "healthz", "proxy")
        return web.Response(text="ok")

    async def _all_pods(self, request: web.Request) -> web.Response:
        return _pod_list(self._pods.runs_on(await self._node(request, "pods", "proxy")))

    async def _running_pods(self, request: web.Request) -> web.Response:
        runs = self._pods.runs_on(await self._node(request, "pods", "proxy"))
        return _pod_list([run for run in runs if running_containers([run])])

    async def _summary(self, request: web.Request) -> web.Response:
        return web.json_response((await self._report(request, "stats")).summary())

    async def _own_metrics(self, request: web.Request) -> web.Response:
        await self._node(request, "metrics")
        return metrics_response()

    async def _cadvisor_metrics(self, request: web.Request) -> web.Response:
        try:
            return metrics_response(Cadvisor(await self._report(request, "metrics")))
        except Unsupported:  # the target is up all the same
            return metrics_response(CollectorRegistry())

    async def _probe_metrics(self, request: web.Request) -> web.Response:
        runs = self._pods.runs_on(await self._node(request, "metrics"))
        workers = ((run, self._provider.worker(run.key)) for run in runs)
        return metrics_response(
            Probes([(run, worker.probe_counts) for run, worker in workers if worker])
        )

    async def _resource_metrics(self, request: web.Request) -> web.Response:
        return metrics_response(await self._report(request, "metrics"))

    async def _logs(self, request: web.Request) -> web.StreamResponse:
        run, earlier = await self._pod(request, "get")
        query, status = LogQuery.of(request.query), _status(run)
        state, last = status.get("state", {}), status.get("lastState")
        if query.options.previous and not last:
            raise web.HTTPBadRequest(text=f"{_named(run)} has no previous instance")
        # A pod that has a status but none for this init container is past it.
        past_it = not status and container_statuses_of(run.manifest)
        waiting = not ("running" in state or "terminated" in state or past_it)
        if waiting and not last:
            reason = state.get("waiting", {}).get("reason", "ContainerCreating")
            raise web.HTTPBadRequest(text=f"{_named(run)} is waiting to start: {reason}")
        ended_as = (last or {}).get("terminated", {}).get("containerID", "")
        by_back_end = run.handle and ended_as.endswith(f"://{run.handle}")
        if earlier and (query.options.previous or waiting) and not by_back_end:
            run = replace(earlier, container=run.container)
            query = replace(query, options=replace(query.options, previous=False))
        async with aclosing(shaped(partial(self._provider.logs, run), query)) as pieces:
            return await send_log(request, pieces)

    async def _exec(self, request: web.Request) -> web.Response:
        run = await self._running(request)
        if not (command := request.query.getall("command", [])):
            raise web.HTTPBadRequest(text="there is no command")
        await serve_command(request, partial(self._provider.exec, run, command), self._idle_timeout)
        return web.Response()

    async def _attach(self, request: web.Request) -> web.Response:
        run = await self._running(request)
        await serve_command(request, partial(self._provider.attach, run), self._idle_timeout)
        return web.Response()

    async def _port_forward(self, request: web.Request) -> web.Response:
        run, _ = await self._pod(request, "create")
        if not running_containers([run]):  # or a pod that was refused would be a way in
            raise web.HTTPBadRequest(text="the pod has no running container")
        await serve_forwarding(request, partial(self._connect, run), self._idle_timeout)
        return web.Response()

    @asynccontextmanager
    async def _connect(self, run: Run, port: int) -> AsyncIterator[ByteStream]:
        with self._connections.outgoing():
            target = await self._provider.port_forward(run, port)
            try:
                yield target
            finally:
                await anyio.aclose_forcefully(target)

    async def _report(self, request: web.Request, subresource: str) -> Report:
        node = await self._node(request, subresource)
        containers = running_containers(self._pods.runs_on(node))
        return Report(node, containers, await self._provider.stats(node, containers), clock.now())

    async def _node(self, request: web.Request, *subresources: str) -> str:
        node = request.match_info.get("node", self._first)
        caller = await self._authorizer.authenticate(request)
        await self._authorizer.authorize(caller, "get", node, subresources)
        if node not in self._provider.nodes:
            raise web.HTTPNotFound(text="this agent has no such node")
        return node

    async def _pod(self, request: web.Request, verb: str) -> tuple[Run, Run | None]:
        caller, path = await self._authorizer.authenticate(request), request.match_info
        found = self._pods.find(path["namespace"], path["pod"])
        await self._authorizer.authorize(
            caller, verb, found[0].node if found else self._first, ["proxy"]
        )
        if not found:
            raise web.HTTPNotFound(text=f"pod {path['pod']!r} is not on this node")
        run = replace(found[0], container=path.get("container", ""))
        if run.container and all(
            c["name"] != run.container for c in all_containers_of(run.manifest)
        ):
            raise web.HTTPBadRequest(text=f"there is no {_named(run)}")
        return run, found[1]

    async def _running(self, request: web.Request) -> Run:
        run, _ = await self._pod(request, "create")  # even over GET, as a WebSocket comes
        if "running" not in _status(run).get("state", {}):
            raise web.HTTPBadRequest(text=f"{_named(run)} is not running")
        return run


def _status(run: Run) -> Object:
    return container_statuses_of(run.manifest).get(run.container, {})


def _named(run: Run) -> str:
    return f'container "{run.container}" in pod "{(run.manifest or {})["metadata"]["name"]}"'


def _pod_list(runs: Sequence[Run]) -> web.Response:
    """As the API server has them, with nothing resolved."""
    items = [run.manifest for run in runs]
    return web.json_response(
        {"kind": "PodList", "apiVersion": "v1", "metadata": {}, "items": items}
    )
