"""An aggregated API with no resources, in place of one that only simulated pods stand behind.

An APIService that does not answer breaks discovery, and so no namespace can be deleted. Such an
APIService is pointed at the server here, and keeps what it had in an annotation:

    vknode/passed-over: {"version": 1, "service": {"namespace": …, "name": …}, "caBundle": …}

An upgrade of its chart may write some of those fields again. So a field that does not have our
value is always the user's, and only the others are taken from the annotation.
"""

import base64
import json
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path

from aiohttp import web

from vknode.dev.aggregated import API_SERVICES, failure, serving
from vknode.dev.control_plane.certificates import STAND_IN_SERVICE
from vknode.dev.objects import apply
from vknode.kube.client import Client
from vknode.kube.objects import Object, annotations_of, name_of, with_annotations

HOST = "stand-in.vknode.invalid"
"""The API server dials this name, at any port, and `router.py` leads that to the server."""

_ORIGINAL = "vknode/passed-over"


@asynccontextmanager
async def listening(tls: ssl.SSLContext) -> AsyncIterator[int]:
    """Serve during the block, and give the port."""
    app = web.Application()
    app.router.add_get("/apis/{group}/{version}", _no_resources)
    app.router.add_route("*", "/{path:.*}", _not_found)
    async with serving(app, tls) as port:
        yield port


async def _no_resources(request: web.Request) -> web.Response:
    group_version = "{group}/{version}".format_map(request.match_info)
    return web.json_response(
        {
            "apiVersion": "v1",
            "kind": "APIResourceList",
            "groupVersion": group_version,
            "resources": [],
        }
    )


async def _not_found(_: web.Request) -> web.Response:
    return failure(404, "NotFound", "the pods of this API are only simulated by vknode dev")


class Diversions:
    """Points APIServices at the stand-in, and back. `directory` is the control plane's."""

    def __init__(self, client: Client, directory: Path) -> None:
        self._client = client
        self._ca_bundle = base64.b64encode((directory / "ca.crt").read_bytes()).decode()

    def service_of(self, api_service: Object) -> str | None:
        """Return `NAMESPACE/NAME` of the Service that the user has given, if there is one."""
        service = self._restored(api_service)["spec"].get("service")
        return f"{service['namespace']}/{service['name']}" if service else None

    async def correct(self, api_service: Object, is_simulated: Callable[[str], bool]) -> bool:
        """Divert an APIService or put it back, and say whether that took a write."""
        if self._wanted(api_service, is_simulated) == api_service:
            return False
        spec = {"type": "ExternalName", "externalName": HOST}
        services = f"/api/v1/namespaces/{STAND_IN_SERVICE['namespace']}/services"
        await apply(self._client, services, {"metadata": STAND_IN_SERVICE, "spec": spec})

        path = f"{API_SERVICES}/{name_of(api_service)}"
        current = await self._client.get(path)  # unlike a watched copy, this has its managedFields
        await self._client.replace(path, self._wanted(current, is_simulated))
        # If the fields became ours, the chart's next server-side apply would conflict with us.
        managers = current["metadata"].get("managedFields")
        if managers:
            await self._client.patch(path, {"metadata": {"managedFields": managers}})
        return True

    def _wanted(self, api_service: Object, is_simulated: Callable[[str], bool]) -> Object:
        original = self._restored(api_service)
        service = self.service_of(api_service)
        return self._diverted(original) if service and is_simulated(service) else original

    def _diverted(self, original: Object) -> Object:
        spec = dict(original["spec"])
        record = {
            "version": 1,
            "service": {key: spec["service"][key] for key in STAND_IN_SERVICE},
            "caBundle": spec.get("caBundle"),
        }
        spec["service"] = spec["service"] | STAND_IN_SERVICE
        if not spec.get("insecureSkipTLSVerify"):  # the API refuses the two together
            spec["caBundle"] = self._ca_bundle
        annotations = annotations_of(original) | {_ORIGINAL: json.dumps(record)}
        return with_annotations(original, annotations) | {"spec": spec}

    def _restored(self, api_service: Object) -> Object:
        annotations = dict(annotations_of(api_service))
        if _ORIGINAL not in annotations:
            return api_service
        record = json.loads(annotations.pop(_ORIGINAL))
        spec = dict(api_service["spec"])
        if STAND_IN_SERVICE.items() <= spec.get("service", {}).items():
            spec["service"] = spec["service"] | record["service"]
        if spec.get("caBundle") == self._ca_bundle:
            spec["caBundle"] = record["caBundle"]
        return with_annotations(api_service, annotations) | {"spec": spec}
