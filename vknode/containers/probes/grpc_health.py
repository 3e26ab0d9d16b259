"""The `grpc` action of probes. `handlers.py` imports it only when needed, since few pods do."""

import asyncio
import socket
from collections.abc import Mapping
from contextlib import closing
from typing import Any

from grpclib.client import Channel
from grpclib.exceptions import GRPCError, ProtocolError, StreamTerminatedError
from grpclib.health.v1 import health_grpc, health_pb2
from grpclib.protocol import H2Protocol

from vknode.containers.probes.own_network import WayIntoPod
from vknode.containers.probes.verdicts import CheckFailed
from vknode.errors import explain


class _ConnectedChannel(Channel):
    """This channel uses a socket that is connected already, for which grpclib has no argument."""

    def __init__(self, host: str, port: int, connection: socket.socket) -> None:
        super().__init__(host, port)
        self._connection = connection

    async def _create_connection(self) -> H2Protocol:
        loop = asyncio.get_running_loop()
        copy = self._connection.dup()  # the loop closes this later than our caller closes its own
        _, protocol = await loop.create_connection(self._protocol_factory, sock=copy)
        return protocol


async def check_grpc_health(action: Mapping[str, Any], way: WayIntoPod | None) -> None:
    """Ask a server's health service, and raise CheckFailed unless it is serving."""
    if not way:
        await _check(Channel(action["host"], action["port"]), action)
        return
    with await way.connect(action["port"]) as connection:
        await _check(_ConnectedChannel(action["host"], action["port"], connection), action)


async def _check(channel: Channel, action: Mapping[str, Any]) -> None:
    request = health_pb2.HealthCheckRequest(service=action.get("service") or "")
    try:
        with closing(channel):
            response = await health_grpc.HealthStub(channel).Check(request)
    except (OSError, GRPCError, ProtocolError, StreamTerminatedError) as error:
        raise CheckFailed(explain(error)) from error
    if response.status != response.SERVING:
        raise CheckFailed(f"the service is {response.ServingStatus.Name(response.status)}")
