"""`metrics.k8s.io`, for `kubectl top` and autoscalers, as an aggregated API on loopback.

The API server authorizes each request before it passes it on, and is the only caller let in.
"""

import ssl
from collections.abc import Callable
from functools import partial
from pathlib import Path

import anyio
from aiohttp import web
from anyio.abc import TaskStatus

from vknode.agent import Agent, Work
from vknode.dev.objects import apply, remove
from vknode.dev.usage import measure
from vknode.errors import explain
from vknode.kube.client import Client
from vknode.kube.objects import Object, conditions_of
from vknode.label_selector import LabelSelector

_GROUP, _VERSION = "metrics.k8s.io", "v1beta1"
_API = f"{_GROUP}/{_VERSION}"
_API_SERVICES, _API_SERVICE = "/apis/apiregistration.k8s.io/v1/apiservices", f"{_VERSION}.{_GROUP}"
_SERVICE = {"namespace": "kube-system", "name": "vknode-metrics"}
_KINDS = {"nodes": "NodeMetrics", "pods": "PodMetrics"}
_AVAILABLE_WAIT = 10


async def serve(
    client: Client, agent: Agent, directory: Path, *, task_status: TaskStatus[None]
) -> None:
    """Reports started once the API server passes requests on. `directory` has the keys."""
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(directory / "server.crt", directory / "server.key")
    tls.load_verify_locations(directory / "front-proxy.crt")
    tls.verify_mode = ssl.CERT_REQUIRED
    app = web.Application()
    app.router.add_get(f"/apis/{_API}", _discovery)
    for path in ("{resource:nodes|pods}", "namespaces/{namespace}/{resource:pods}"):
        for name in ("", "/{name}"):
            app.router.add_get(f"/apis/{_API}/{path}{name}", partial(_answer, agent))
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.05)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
        await _register(client, runner.addresses[0][1])
        task_status.started()
        await anyio.sleep_forever()
    finally:
        with anyio.move_on_after(0.3, shield=True):
            await runner.cleanup()


async def withdraw(client: Client) -> None:
    """An aggregated API that does not answer would hold up discovery and namespaces' deletion."""
    await remove(client, f"{_API_SERVICES}/{_API_SERVICE}", _is_ours)


def _is_ours(api_service: Object) -> bool:
    return bool(_SERVICE.items() <= (api_service["spec"].get("service") or {}).items())


async def _register(client: Client, port: int) -> None:
    service = {"metadata": _SERVICE, "spec": {"type": "ExternalName", "externalName": "127.0.0.1"}}
    await apply(client, f"/api/v1/namespaces/{_SERVICE['namespace']}/services", service)
    spec = {
        "group": _GROUP,
        "version": _VERSION,
        "service": _SERVICE | {"port": port},
        "insecureSkipTLSVerify": True,
        "groupPriorityMinimum": 100,
        "versionPriority": 100,
    }
    await apply(client, _API_SERVICES, {"metadata": {"name": _API_SERVICE}, "spec": spec})
    with anyio.move_on_after(_AVAILABLE_WAIT):
        while not await _is_available(client):  # noqa: ASYNC110
            await anyio.sleep(0.02)


async def _is_available(client: Client) -> bool:
    conditions = conditions_of(await client.get(f"{_API_SERVICES}/{_API_SERVICE}"))
    return bool(conditions.get("Available", {}).get("status") == "True")


async def _discovery(_: web.Request) -> web.Response:
    resources = [
        {"name": name, "singularName": "", "kind": kind, "namespaced": name == "pods"}
        | {"verbs": ["get", "list"]}
        for name, kind in _KINDS.items()
    ]
    return web.json_response(
        {
            "apiVersion": "v1",
            "kind": "APIResourceList",
            "groupVersion": _API,
            "resources": resources,
        }
    )


async def _answer(agent: Agent, request: web.Request) -> web.Response:
    resource, name = request.match_info["resource"], request.match_info.get("name")
    if "watch" in request.query:
        return _failure(405, "MethodNotAllowed", "metrics cannot be watched")
    try:
        wanted = _filter(request)
    except ValueError as error:
        return _failure(400, "BadRequest", str(error))
    try:
        select = _nodes if resource == "nodes" else _pods
        items = await select(agent.work, wanted) if agent.work else []
    except Exception as error:
        return _failure(503, "ServiceUnavailable", f"the provider's stats: {explain(error)}")
    if name and not items:
        return _failure(404, "NotFound", f'{_KINDS[resource].lower()}.{_GROUP} "{name}" not found')
    items = [{"apiVersion": _API} | item for item in items]
    whole = {"apiVersion": _API, "kind": f"{_KINDS[resource]}List", "metadata": {}, "items": items}
    return web.json_response(items[0] if name else whole)


def _filter(request: web.Request) -> Callable[[Object], bool]:
    labels, fields = (
        LabelSelector(request.query.get(key, "")) for key in ("labelSelector", "fieldSelector")
    )
    place = {key: text for key, text in request.match_info.items() if key != "resource"}

    def wanted(obj: Object) -> bool:
        metadata = obj["metadata"]
        values = {f"metadata.{key}": metadata.get(key, "") for key in ("name", "namespace")}
        return (
            place.items() <= metadata.items()
            and labels.matches(metadata.get("labels", {}))
            and fields.matches(values)
        )

    return wanted


async def _nodes(work: Work, wanted: Callable[[Object], bool]) -> list[Object]:
    nodes = {name: node for name, node in work.provider.nodes.items() if node and wanted(node)}
    return [found.of_node(nodes[found.last.node]) for found in await measure(work, nodes)]


async def _pods(work: Work, wanted: Callable[[Object], bool]) -> list[Object]:
    runs = (run for node in work.pods.nodes for run in work.pods.runs_on(node))
    nodes = {run.node for run in runs if wanted(dict(run.manifest or {}))}
    return [pod for found in await measure(work, nodes) for pod in found.of_pods() if wanted(pod)]


def _failure(code: int, reason: str, message: str) -> web.Response:
    status = {"apiVersion": "v1", "kind": "Status", "status": "Failure", "code": code}
    return web.json_response(status | {"reason": reason, "message": message}, status=code)
