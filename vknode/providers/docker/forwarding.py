"""Port-forward, which as on a kubelet reaches servers on the pod's own loopback.

An agent that may enter the pod's network namespace makes its socket there. Any other agent dials
the pod's address, and if nothing answers there, has the engine run `nc` beside the pod. Such a
container is called a relay.
"""

import ctypes
import json
import os
import socket
import sys
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any

import anyio
from anyio.abc import ByteStream, SocketStream
from anyio.streams.buffered import BufferedByteStream
from anyio.to_thread import run_sync

from vknode.providers.docker.containers import addresses_of
from vknode.providers.docker.engine import STDOUT, Engine, EngineError, frames

RELAY_LABEL = "vknode/relay-of"
"""A relay has this label, with the name of the sandbox with which it must be removed."""

_CLONE_NEWNET = 0x40000000
_CONNECT_DEADLINE = 10
_ADDRESS_DEADLINE = 1
"""The pod is on this host, so an address that takes longer cannot be reached from here."""
_CLEAN_UP_DEADLINE = 5
_UNPRIVILEGED_USER = "65535:65535"


class _CannotEnter(Exception):
    """The agent has no access to the pod's network namespace."""


async def connect(
    engine: Engine, sandbox: Any, port: int, relay_image: Callable[[], Awaitable[str]]
) -> ByteStream:
    """Connect to a port of a pod that has a network of its own, given its inspected sandbox."""
    addresses = addresses_of(sandbox)
    with suppress(_CannotEnter):
        hosts = ["127.0.0.1", "::1", *addresses]
        connected = await run_sync(_dial_inside, sandbox, hosts, port)
        return await SocketStream.from_socket(connected)
    if addresses:
        with suppress(OSError), anyio.move_on_after(_ADDRESS_DEADLINE):
            return await anyio.connect_tcp(addresses[0], port)
    image = await relay_image()
    return await _start_relay(engine, sandbox, image, port)


async def remove_relays(engine: Engine, sandbox_name: str) -> None:
    """Remove the relays that an agent's death has left beside this sandbox."""
    filters = json.dumps({"label": [f"{RELAY_LABEL}={sandbox_name}"]})
    relays = await engine.call("GET", "/containers/json", all="1", filters=filters)
    for relay in relays:
        await remove_relay(engine, relay["Id"])


def _dial_inside(sandbox: Any, hosts: Sequence[str], port: int) -> socket.socket:
    """Connect to the first host that answers, in a thread that ends with its new namespace."""

    def dial() -> socket.socket:
        _enter_network(sandbox)
        errors = []
        for host in hosts:
            try:
                return socket.create_connection((host, port), _CONNECT_DEADLINE)
            except OSError as error:
                errors.append(error)
        raise errors[0]

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(dial).result()


def _enter_network(sandbox: Any) -> None:
    """Move this thread to the sandbox's network, or raise _CannotEnter."""
    if sys.platform != "linux":
        raise _CannotEnter
    process = Path("/proc", str(sandbox["State"]["Pid"]))
    try:
        with (process / "ns/net").open("rb") as namespace:
            # If the engine is in a virtual machine, its PID is that of some other process here.
            if sandbox["Id"] not in (process / "cgroup").read_text():
                raise _CannotEnter
            libc = ctypes.CDLL(None, use_errno=True)
            if libc.setns(namespace.fileno(), _CLONE_NEWNET) != 0:
                raise _CannotEnter(os.strerror(ctypes.get_errno()))
    except OSError as error:
        raise _CannotEnter from error


async def _start_relay(engine: Engine, sandbox: Any, image: str, port: int) -> ByteStream:
    """Run `nc` in the sandbox's network, and return its input and output as one stream."""
    spec = {
        "Image": image,
        "Entrypoint": ["nc", "127.0.0.1", str(port)],
        "User": _UNPRIVILEGED_USER,
        "Labels": {RELAY_LABEL: sandbox["Name"].lstrip("/")},
        "OpenStdin": True,
        "StdinOnce": True,
        "AttachStdin": True,
        "AttachStdout": True,
        "HostConfig": {
            "NetworkMode": f"container:{sandbox['Id']}",
            "CapDrop": ["ALL"],
            "ReadonlyRootfs": True,
            "LogConfig": {"Type": "none"},  # or the engine would store the user's traffic
        },
    }
    created = await engine.call("POST", "/containers/create", spec)
    relay = created["Id"]
    async with AsyncExitStack() as stack:
        stack.push_async_callback(remove_relay, engine, relay)
        attached = engine.hijack(f"/containers/{relay}/attach", stream="1", stdin="1", stdout="1")
        connection = await stack.enter_async_context(attached)
        await engine.call("POST", f"/containers/{relay}/start")
        return _NetcatStream(connection, stack.pop_all())


async def remove_relay(engine: Engine, relay: str) -> None:
    """Remove a relay, even during a cancellation. If this fails, `remove_relays` does it later."""
    with anyio.move_on_after(_CLEAN_UP_DEADLINE, shield=True), suppress(EngineError, OSError):
        # podman would otherwise wait for `nc` to obey a SIGTERM.
        with suppress(EngineError):
            await engine.call("POST", f"/containers/{relay}/kill")
        await engine.call("DELETE", f"/containers/{relay}", force="1", v="1")


class _NetcatStream(ByteStream):
    """This is the input and output of a relay's `nc`. Closing it removes the relay."""

    def __init__(self, connection: BufferedByteStream, clean_up: AsyncExitStack) -> None:
        self._connection = connection
        self._frames = frames(connection.receive_exactly)
        self._clean_up = clean_up
        self._unread = b""

    async def receive(self, max_bytes: int = 65536) -> bytes:
        while not self._unread:
            frame = await anext(self._frames, None)
            if frame is None:
                raise anyio.EndOfStream
            stream, data = frame
            if stream == STDOUT:
                self._unread = data
        data = self._unread[:max_bytes]
        self._unread = self._unread[max_bytes:]
        return data

    async def send(self, item: bytes) -> None:
        await self._connection.send(item)

    async def send_eof(self) -> None:
        await self._connection.send_eof()

    async def aclose(self) -> None:
        await self._clean_up.aclose()
