"""The actions of probes and hooks: a command, a request, a connection or a pause.

A handler is the part of a container's spec that describes one probe or hook, and its action is what
it has under `exec`, `httpGet`, `tcpSocket`, `grpc` or `sleep`. `completed` fills in what a handler
leaves to the kubelet. `perform` then carries it out, unless the runtime has a way of its own.
`http_get.py` and `grpc_health.py` have the details of a request.
"""

import math
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Protocol, runtime_checkable

import anyio
from anyio.abc import ByteSendStream

from vknode.backend.answers import require
from vknode.containers.probes.own_network import OwnNetwork, WayIntoPod
from vknode.containers.probes.verdicts import CheckFailed
from vknode.contract.access import Streams
from vknode.contract.provider import BaseProvider
from vknode.contract.run import Run
from vknode.podspec.containers import all_containers_of, handlers_of
from vknode.podspec.expansion import expand

_CONNECTING_ACTIONS = {"httpGet", "tcpSocket", "grpc"}
_OUTPUT_LIMIT = 1000
_MAJOR_AND_MINOR = re.compile(r"\d+\.\d+")
_ASSUMED_VERSION = "1.34"
"""The User-Agent has this version where the Node is not at hand, as in a Slurm job."""


@runtime_checkable
class SharedNetwork(Protocol):
    """A runtime whose pods have no ports of their own implements this."""

    async def _why_unreachable(self, run: Run, host: str, port: int) -> str | None:
        """Say why a connection that is meant for the pod would not reach it, if it would not."""


def completed(
    handler: Mapping[str, Any], container: Mapping[str, Any], addresses: Sequence[str]
) -> Mapping[str, Any]:
    """Return a handler with its host, its port as a number, and a probe's `$(VAR)` expanded.

    The host is the pod's first address unless the handler names one, and empty if there is neither.
    Raises ValueError if the handler cannot be carried out, which is no verdict on the container.
    """
    if "exec" in handler and _is_probe(handler):
        command = _expanded_command(handler["exec"]["command"], container)
        return {**handler, "exec": {"command": command}}

    pod_address = addresses[0] if addresses else ""
    for kind in handler.keys() & _CONNECTING_ACTIONS:
        action = handler[kind]
        host = action.get("host") or pod_address
        port = _port_number(action["port"], container)
        handler = {**handler, kind: {**action, "host": host, "port": port}}
    return handler


def _is_probe(handler: Mapping[str, Any]) -> bool:
    """Tell a probe from a hook, by a field that the API server gives to every probe."""
    return "periodSeconds" in handler


def _expanded_command(command: Sequence[str], container: Mapping[str, Any]) -> list[str]:
    """Expand `$(VAR)` as a kubelet does in a probe: with only the literal values in the spec."""
    literals = {entry["name"]: entry.get("value", "") for entry in container.get("env", ())}
    return [expand(word, literals) for word in command]


def _port_number(port: int | str, container: Mapping[str, Any]) -> int:
    if isinstance(port, int):
        return port
    declared = container.get("ports", ())
    numbers: dict[str, int] = {entry.get("name"): entry["containerPort"] for entry in declared}
    if port not in numbers:
        raise ValueError(f"the container has no port named {port!r}")
    return numbers[port]


async def perform(runtime: BaseProvider, run: Run, handler: Mapping[str, Any]) -> None:
    """Carry out a handler that is `completed`. Raises CheckFailed if the container is at fault."""
    match handler:
        case {"exec": action}:
            await _run_command(runtime, run, action["command"])
        case {"sleep": action}:
            await anyio.sleep(action["seconds"])
        case {"httpGet": {"host": ""}} | {"tcpSocket": {"host": ""}} | {"grpc": {"host": ""}}:
            raise CheckFailed("the pod has no address")
        case {"httpGet": action}:
            await _send_request(runtime, run, action, handler)
        case {"grpc": action}:
            await _check_listener(runtime, run, action, action["port"])
            await _check_grpc_health(action, _way_into_pod(runtime, run, action))
        case {"tcpSocket": action}:
            await _check_listener(runtime, run, action, action["port"])
            await _open_connection(action, _way_into_pod(runtime, run, action))
        case _:
            raise CheckFailed("it has no action that vknode knows")


async def _run_command(runtime: BaseProvider, run: Run, command: Sequence[str]) -> None:
    output = _FirstBytes()
    streams = Streams(stdin=None, stdout=output, stderr=output)
    code = await runtime.exec(run, command, streams)
    require(code, int, "exit code")
    if code:
        text = output.data.decode(errors="replace").strip()
        detail = f": {text}" if text else ""
        raise CheckFailed(f"exit code {code}{detail}")


class _FirstBytes(ByteSendStream):
    """This stream keeps the start of a command's output, and drops the rest."""

    data = b""

    async def send(self, item: bytes) -> None:
        room = _OUTPUT_LIMIT - len(self.data)
        self.data += item[:room]

    async def aclose(self) -> None:
        pass


async def _send_request(
    runtime: BaseProvider, run: Run, action: Mapping[str, Any], handler: Mapping[str, Any]
) -> None:
    from vknode.containers.probes.http_get import HttpGet  # only here, since it needs aiohttp

    request = HttpGet(
        action,
        version=_kubelet_version(runtime.context.node(run.node) or {}),
        warn=partial(runtime.context.event, run.key, warning=True),
        check_port=partial(_check_listener, runtime, run, action),
        way=_way_into_pod(runtime, run, action),
    )
    if _is_probe(handler):
        await request.probe(handler.get("timeoutSeconds", math.inf))
    else:
        await request.hook()


def _kubelet_version(node: Mapping[str, Any]) -> str:
    """Return the major and minor version that a Node reports, such as `1.34`."""
    node_info = node.get("status", {}).get("nodeInfo", {})
    found = _MAJOR_AND_MINOR.search(node_info.get("kubeletVersion", ""))
    return found[0] if found else _ASSUMED_VERSION


async def _check_grpc_health(action: Mapping[str, Any], way: WayIntoPod | None) -> None:
    from vknode.containers.probes.grpc_health import check_grpc_health  # it loads grpclib

    await check_grpc_health(action, way)


async def _open_connection(action: Mapping[str, Any], way: WayIntoPod | None) -> None:
    if way:
        from_inside = await way.connect(action["port"])
        from_inside.close()
        return
    try:
        connection = await anyio.connect_tcp(action["host"], action["port"])
        await connection.aclose()
    except OSError as error:
        cause = error.__cause__ or error  # anyio's own error only says that all attempts failed
        raise CheckFailed(str(cause)) from error


def _way_into_pod(runtime: BaseProvider, run: Run, action: Mapping[str, Any]) -> WayIntoPod | None:
    if not isinstance(runtime, OwnNetwork):
        return None
    return runtime._way_into_pod(run, action["host"])


async def _check_listener(
    runtime: BaseProvider, run: Run, action: Mapping[str, Any], port: int
) -> None:
    """Raise CheckFailed if the pod shares a network, and another process has this port."""
    if not isinstance(runtime, SharedNetwork) or _is_for_another_server(run, action):
        return
    obstacle = await runtime._why_unreachable(run, action["host"], port)
    if obstacle:
        raise CheckFailed(obstacle)


def _is_for_another_server(run: Run, action: Mapping[str, Any]) -> bool:
    """Say whether the pod itself names the action's host, with a port that it does not declare."""
    declared_ports = []
    named_targets = []
    for spec in all_containers_of(run.manifest):
        declared_ports += [port["containerPort"] for port in spec.get("ports", ())]
        for handler in handlers_of(spec):
            for kind in handler.keys() & _CONNECTING_ACTIONS:
                named_targets.append((handler[kind].get("host"), handler[kind]["port"]))
    target = (action["host"], action["port"])
    return target in named_targets and action["port"] not in declared_ports
