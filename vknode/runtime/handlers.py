"""The actions of probes and hooks: a command, a request, a connection or a pause."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

import anyio
from anyio.abc import ByteSendStream

from vknode.contract.access import Streams
from vknode.contract.answers import require
from vknode.contract.expansion import expand
from vknode.contract.provider import BaseProvider
from vknode.contract.run import Run
from vknode.errors import explain

PROBES = ("startupProbe", "livenessProbe", "readinessProbe")
_OUTPUT_LIMIT = 1000
_REDIRECTS = 10


class Failed(Exception):
    """The container gave the wrong answer, or none."""


def handlers_of(container: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    lifecycle = container.get("lifecycle", {})
    yield from (container[kind] for kind in PROBES if kind in container)
    yield from (lifecycle[kind] for kind in ("postStart", "preStop") if kind in lifecycle)


def completed(
    handler: Mapping[str, Any], container: Mapping[str, Any], addresses: Sequence[str]
) -> Mapping[str, Any]:
    """The handler with its host, its port as a number, and a probe's `$(VAR)` expanded.

    Raises ValueError if it cannot be carried out, which is no verdict on the container.
    """
    if "exec" in handler and _is_probe(handler):
        literals = {entry["name"]: entry.get("value", "") for entry in container.get("env", ())}
        command = [expand(word, literals) for word in handler["exec"]["command"]]
        return {**handler, "exec": {"command": command}}
    for kind in handler.keys() & {"httpGet", "tcpSocket", "grpc"}:
        named = {port.get("name"): port["containerPort"] for port in container.get("ports", ())}
        port = named.get(handler[kind]["port"], handler[kind]["port"])
        if not isinstance(port, int):
            raise ValueError(f"the container has no port named {port!r}")
        host = handler[kind].get("host") or next(iter(addresses), "")
        handler = {**handler, kind: {**handler[kind], "host": host, "port": port}}
    return handler


async def perform(runtime: BaseProvider, run: Run, handler: Mapping[str, Any]) -> None:
    match handler:
        case {"exec": action}:
            output = _FirstBytes()
            streams = Streams(stdin=None, stdout=output, stderr=output)
            require(code := await runtime.exec(run, action["command"], streams), int, "exit code")
            if code:
                text = output.data.decode(errors="replace").strip()
                raise Failed(f"exit code {code}: {text}".removesuffix(": "))
        case {"sleep": action}:
            await anyio.sleep(action["seconds"])
        case {"httpGet": {"host": ""}} | {"tcpSocket": {"host": ""}} | {"grpc": {"host": ""}}:
            raise Failed("the pod has no address")
        case {"httpGet": action}:
            await _get(action, is_probe=_is_probe(handler))
        case {"grpc": action}:
            await _check_health(action)
        case {"tcpSocket": action}:
            try:
                await (await anyio.connect_tcp(action["host"], action["port"])).aclose()
            except OSError as error:
                raise Failed(str(error.__cause__ or error)) from error
        case _:
            raise Failed("it has no action that vknode knows")


def _is_probe(handler: Mapping[str, Any]) -> bool:
    return "periodSeconds" in handler


async def _check_health(action: Mapping[str, Any]) -> None:
    from grpclib.client import Channel  # only here, since few pods need it
    from grpclib.exceptions import GRPCError, ProtocolError, StreamTerminatedError
    from grpclib.health.v1 import health_grpc, health_pb2

    request = health_pb2.HealthCheckRequest(service=action.get("service") or "")
    try:
        with closing(Channel(action["host"], action["port"])) as channel:
            response = await health_grpc.HealthStub(channel).Check(request)
    except (OSError, GRPCError, ProtocolError, StreamTerminatedError) as error:
        raise Failed(explain(error)) from error
    if response.status != response.SERVING:
        raise Failed(f"the service is {response.ServingStatus.Name(response.status)}")


async def _get(action: Mapping[str, Any], *, is_probe: bool) -> None:
    """For a hook any answer will do, as on a kubelet."""
    import aiohttp  # only here, so that the pod worker can be imported without it
    from yarl import URL

    origin = URL.build(scheme=action["scheme"].lower(), host=action["host"], port=action["port"])
    url = URL(f"{origin}/{action.get('path', '').removeprefix('/')}")
    headers = [(header["name"], header["value"]) for header in action.get("httpHeaders", ())]
    if all(name.lower() != "user-agent" for name, _ in headers):
        headers.append(("User-Agent", "kube-probe/vknode"))
    try:
        async with aiohttp.ClientSession(
            headers=headers, timeout=aiohttp.ClientTimeout()
        ) as session:
            for _ in range(_REDIRECTS):
                async with session.get(url, ssl=False, allow_redirects=False) as response:
                    status, location = response.status, response.headers.get("Location")
                if is_probe and not 200 <= status < 400:
                    raise Failed(f"HTTP status {status}")
                if not (300 <= status < 400 and location):
                    return
                if (url := url.join(URL(location))).host != origin.host:
                    return  # a pass, as on a kubelet, but nothing to follow
    except aiohttp.ClientError as error:
        raise Failed(str(error)) from error
    raise Failed(f"more than {_REDIRECTS} redirects")


class _FirstBytes(ByteSendStream):
    """Keeps the start of a command's output."""

    data = b""

    async def send(self, item: bytes) -> None:
        self.data += item[: _OUTPUT_LIMIT - len(self.data)]

    async def aclose(self) -> None:
        pass
