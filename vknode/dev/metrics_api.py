"""`metrics.k8s.io`, for `kubectl top` and autoscalers, as an aggregated API on loopback.

It stands in for metrics-server. An APIService tells the API server to pass requests for that group
on to our port. The API server authorizes each request before it does so, and is the only caller
let in. The figures come from the agent in this process, by way of `usage.py`.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import anyio
from aiohttp import web
from anyio.abc import TaskStatus

from vknode.agent import Agent, Work
from vknode.dev.aggregated import API_SERVICES, failure, serving, tls_for_api_server_only
from vknode.dev.control_plane.ports import LOOPBACK
from vknode.dev.objects import apply, remove
from vknode.dev.usage import measure
from vknode.errors import explain
from vknode.kube.client import Client
from vknode.kube.objects import Object, conditions_of
from vknode.podspec.label_selector import LabelSelector

_GROUP = "metrics.k8s.io"
_VERSIONS = ("v1", "v1beta1")
_KINDS = {"nodes": "NodeMetrics", "pods": "PodMetrics"}

_SERVICE = {"namespace": "kube-system", "name": "vknode-metrics"}

_AVAILABLE_WAIT = 10
_AVAILABLE_POLL_INTERVAL = 0.02


async def serve(
    client: Client, agent: Agent, directory: Path, *, task_status: TaskStatus[None]
) -> None:
    """Serve the API until cancelled, with the keys in the control plane's `directory`.

    The task counts as started once the API server passes requests on.
    """
    async with serving(_application(agent), tls_for_api_server_only(directory)) as port:
        await _register(client, port)
        for version in _VERSIONS:
            await _wait_until_available(client, version)
        task_status.started()
        await anyio.sleep_forever()


async def withdraw(client: Client) -> None:
    """Delete the APIService, if an earlier run has left it.

    An aggregated API that does not answer would hold up discovery and the deletion of namespaces.
    """
    for version in _VERSIONS:
        await remove(client, _api_service(version), _is_ours)


def _api_service(version: str) -> str:
    return f"{API_SERVICES}/{version}.{_GROUP}"


def _is_ours(api_service: Object) -> bool:
    service = api_service["spec"].get("service") or {}
    return bool(_SERVICE.items() <= service.items())


def _application(agent: Agent) -> web.Application:
    root = f"/apis/{_GROUP}/{{version:{'|'.join(_VERSIONS)}}}"
    answer = partial(_answer, agent)
    app = web.Application()
    app.router.add_get(root, _discovery)
    for collection in ("{resource:nodes|pods}", "namespaces/{namespace}/{resource:pods}"):
        app.router.add_get(f"{root}/{collection}", answer)
        app.router.add_get(f"{root}/{collection}/{{name}}", answer)
    return app


async def _register(client: Client, port: int) -> None:
    """Tell the API server to pass requests on to our port."""
    # An APIService must name a Service, and only one of this type can lead to loopback.
    service = {"metadata": _SERVICE, "spec": {"type": "ExternalName", "externalName": LOOPBACK}}
    await apply(client, f"/api/v1/namespaces/{_SERVICE['namespace']}/services", service)
    spec = {
        "group": _GROUP,
        "service": _SERVICE | {"port": port},
        "insecureSkipTLSVerify": True,
        # These two are required, and have the values that metrics-server gives them.
        "groupPriorityMinimum": 100,
        "versionPriority": 100,
    }
    for version in _VERSIONS:
        metadata = {"name": f"{version}.{_GROUP}"}
        await apply(
            client, API_SERVICES, {"metadata": metadata, "spec": spec | {"version": version}}
        )


async def _wait_until_available(client: Client, version: str) -> None:
    """Wait for the API server to have reached us. If that takes long, the session goes on."""
    with anyio.move_on_after(_AVAILABLE_WAIT):
        while not await _is_available(client, version):  # noqa: ASYNC110
            await anyio.sleep(_AVAILABLE_POLL_INTERVAL)


async def _is_available(client: Client, version: str) -> bool:
    conditions = conditions_of(await client.get(_api_service(version)))
    available = conditions.get("Available", {})
    return bool(available.get("status") == "True")


async def _discovery(request: web.Request) -> web.Response:
    """Answer with the resources that this API has."""
    resources = [
        {
            "name": name,
            "singularName": "",
            "kind": kind,
            "namespaced": name == "pods",
            "verbs": ["get", "list"],
        }
        for name, kind in _KINDS.items()
    ]
    return web.json_response(
        {
            "apiVersion": "v1",
            "kind": "APIResourceList",
            "groupVersion": _api_version(request),
            "resources": resources,
        }
    )


async def _answer(agent: Agent, request: web.Request) -> web.Response:
    """Answer a get or a list of the metrics of nodes or pods."""
    resource = request.match_info["resource"]
    name = request.match_info.get("name")
    kind = _KINDS[resource]
    if "watch" in request.query:
        return failure(405, "MethodNotAllowed", "metrics cannot be watched")
    try:
        wanted = _filter_of(request)
    except ValueError as error:
        return failure(400, "BadRequest", str(error))
    try:
        found = await _metrics(agent, resource, wanted)
    except Exception as error:
        return failure(503, "ServiceUnavailable", f"the provider's stats: {explain(error)}")

    items = [{"apiVersion": _api_version(request)} | item for item in found]
    if not name:
        return web.json_response(
            {
                "apiVersion": _api_version(request),
                "kind": f"{kind}List",
                "metadata": {},
                "items": items,
            }
        )
    if not items:
        return failure(404, "NotFound", f'{kind.lower()}.{_GROUP} "{name}" not found')
    return web.json_response(items[0])


def _api_version(request: web.Request) -> str:
    return f"{_GROUP}/{request.match_info['version']}"


def _filter_of(request: web.Request) -> Callable[[Object], bool]:
    """Return a test of whether a request asks for an object. Raises ValueError."""
    label_selector = LabelSelector(request.query.get("labelSelector", ""))
    # A field selector has the syntax of a label selector, with fields for keys.
    field_selector = LabelSelector(request.query.get("fieldSelector", ""))
    # The path may give a name and a namespace, under the keys that they have in metadata.
    from_path = {
        key: text for key, text in request.match_info.items() if key in ("namespace", "name")
    }

    def wanted(obj: Object) -> bool:
        metadata = obj["metadata"]
        fields = {f"metadata.{key}": metadata.get(key, "") for key in ("name", "namespace")}
        return (
            from_path.items() <= metadata.items()
            and label_selector.matches(metadata.get("labels", {}))
            and field_selector.matches(fields)
        )

    return wanted


async def _metrics(agent: Agent, resource: str, wanted: Callable[[Object], bool]) -> list[Object]:
    if not agent.work:
        return []
    if resource == "nodes":
        return await _node_metrics(agent.work, wanted)
    return await _pod_metrics(agent.work, wanted)


async def _node_metrics(work: Work, wanted: Callable[[Object], bool]) -> list[Object]:
    nodes = {name: node for name, node in work.provider.nodes.items() if node and wanted(node)}
    measurements = await measure(work, nodes)
    return [measurement.of_node(nodes[measurement.last.node]) for measurement in measurements]


async def _pod_metrics(work: Work, wanted: Callable[[Object], bool]) -> list[Object]:
    """Return the metrics of the wanted pods. Only the nodes that have such a pod are measured."""
    runs = (run for node in work.pods.nodes for run in work.pods.runs_on(node))
    nodes = {run.node for run in runs if wanted(dict(run.manifest or {}))}
    found: list[Object] = []
    for measurement in await measure(work, nodes):
        found += filter(wanted, measurement.of_pods())
    return found
