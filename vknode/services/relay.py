"""The agent's side of one pod's network: its ports for the pod, and its session with the gateway.

Inbound, the agent listens on a port of its own for each of the pod's ports that a Service needs.
Outbound, it keeps a `serve` session open, over which it sends the catalogue and is offered the
pod's connections. Each connection, in either direction, then has a stream of its own to the
gateway. A stream that breaks drops its connection, and nothing else.
"""

import random
import socket
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import anyio
from anyio.abc import ByteStream, SocketStream, TaskGroup, TaskStatus
from anyio.streams.buffered import BufferedByteStream

from vknode.concurrency.backoff import Backoff
from vknode.concurrency.broadcast import Broadcast, Changes, Notifier
from vknode.errors import explain
from vknode.host.network.client import RelayedStream, ask_gateway, receive_line
from vknode.host.network.protocol import MOST_CONNECTIONS, encode_line
from vknode.services.catalogue import Address, Reach
from vknode.services.splice import BROKEN, relayed, splice
from vknode.telemetry.failures import FailureLog

Listen: TypeAlias = Callable[[], AbstractContextManager[tuple[list[socket.socket], int]]]
"""This listens on a free port of the agent's addresses, and gives the sockets and the port."""
Dial: TypeAlias = Callable[[str, int], Awaitable[ByteStream]]
"""This connects to a host and a port, or raises OSError."""

_ANSWER_TIMEOUT = 120  # the first stream to a Slurm job has to start `srun`
_DIAL_TIMEOUT = 5
_MOST_DIALS = 3
_ATTACH_DELAYS = (0.02, 10)
_PAUSE_AFTER_FAILED_ACCEPT = 0.1


class Allowance:
    """Counts connections against a limit."""

    def __init__(self, limit: int) -> None:
        self._free = limit

    @contextmanager
    def one(self) -> Iterator[None]:
        """Count a connection during the block, or raise ConnectionError if there is no room."""
        if self._free <= 0:
            raise ConnectionRefusedError("too many connections")
        self._free -= 1
        try:
            yield
        finally:
            self._free += 1


@dataclass(frozen=True)
class _AgentPort:
    number: int
    scope: anyio.CancelScope


class PodRelay:
    """Relays the connections of one pod while `run` runs."""

    def __init__(
        self,
        *,
        name: str,
        open_gateway: Callable[[], Awaitable[ByteStream]],
        reach: Broadcast[Reach | None],
        listen: Listen,
        shared: Allowance,
        on_change: Callable[[], None],
        dial: Dial = anyio.connect_tcp,
    ) -> None:
        """`shared` is the agent's limit for all pods. `on_change` tells of a new `is_attached`."""
        self._open_gateway = open_gateway
        self._reach = reach
        self._listen = listen
        self._connect = dial
        self._shared = shared
        self._on_change = on_change
        self._inbound = Allowance(MOST_CONNECTIONS)
        self._outbound = Allowance(MOST_CONNECTIONS)
        self._failures = FailureLog("gateway.attach", pod=name)
        self._nudges = Notifier()
        self._pod_version = ""
        self._scope = anyio.CancelScope()
        self._tasks: TaskGroup | None = None
        self._ports: dict[int, _AgentPort] = {}
        self.expects_gateway = False
        """If True, the pod runs, so a gateway that does not answer is worth a line in the log."""
        self.is_attached = False
        """This is True while the session with the gateway is open."""

    async def run(self, *, task_status: TaskStatus[None]) -> None:
        """Relay until `close` is called."""
        with self._scope:
            async with anyio.create_task_group() as self._tasks:
                task_status.started()
                await self._stay_attached(self._tasks)

    def close(self) -> None:
        """Close the pod's ports, and drop its connections."""
        self._scope.cancel()

    def nudge(self, pod_version: str) -> None:
        """Look for the gateway now if there is no session, and the pod has changed."""
        if pod_version != self._pod_version:
            self._pod_version = pod_version
            self._nudges.notify()

    def listen_for(self, targets: Collection[int]) -> dict[int, int]:
        """Listen for just these ports of the pod, and return the agent's port for each.

        Connections through a port that is no longer needed go on, as they do on any node.
        """
        assert self._tasks
        for target in self._ports.keys() - targets:
            self._ports.pop(target).scope.cancel()
        for target in set(targets) - self._ports.keys():
            closing = ExitStack()
            sockets, number = closing.enter_context(self._listen())
            if not sockets:
                raise OSError(
                    "none of the node's addresses is this machine's: set --kubelet-address"
                )
            port = _AgentPort(number, anyio.CancelScope())
            self._ports[target] = port
            self._tasks.start_soon(self._serve_port, sockets, target, port.scope, closing)
        return {target: port.number for target, port in self._ports.items()}

    # From a Service to the pod.

    async def _serve_port(
        self,
        sockets: Sequence[socket.socket],
        target: int,
        scope: anyio.CancelScope,
        closing: ExitStack,
    ) -> None:
        with closing, scope:
            async with anyio.create_task_group() as accepting:
                for listener in sockets:
                    accepting.start_soon(self._accept_forever, listener, target)

    async def _accept_forever(self, listener: socket.socket, target: int) -> None:
        assert self._tasks
        listener.setblocking(False)
        listener.listen(MOST_CONNECTIONS)
        while True:
            await anyio.wait_readable(listener)
            try:
                peer, _ = listener.accept()
            except OSError:  # the caller has left, or something else has all the descriptors
                await anyio.sleep(_PAUSE_AFTER_FAILED_ACCEPT)
                continue
            self._tasks.start_soon(self._relay_inbound, peer, target)

    async def _relay_inbound(self, raw: socket.socket, target: int) -> None:
        try:
            peer = await SocketStream.from_socket(raw)
        except (OSError, ValueError):  # it has hung up already
            raw.close()
            return
        async with relayed(peer):
            with self._inbound.one(), self._shared.one():
                async with await self._ask(connect=target, loopback=False) as gateway:
                    await splice(peer, RelayedStream(gateway))

    # From the pod to a Service.

    async def _stay_attached(self, connections: TaskGroup) -> None:
        backoff = Backoff(*_ATTACH_DELAYS)
        nudges = Changes(self._nudges)
        while True:
            began = anyio.current_time()
            try:
                await self._attach(connections)
            except* Exception as errors:
                if self.expects_gateway:
                    self._failures.failed(explain(errors))
            if anyio.current_time() > began + _ATTACH_DELAYS[1]:
                backoff.reset()
            await nudges.wait(backoff.delay())

    async def _attach(self, connections: TaskGroup) -> None:
        """Hold one session with the gateway, until it breaks."""
        async with await self._ask(serve=True) as session, anyio.create_task_group() as tasks:
            send = partial(_send_line, session, anyio.Lock())
            tasks.start_soon(self._send_catalogues, send)
            self._failures.succeeded()
            self._set_attached(True)
            try:
                while True:
                    message = await receive_line(session)
                    if "offer" in message:
                        dialled = (message["address"], message["port"])
                        connections.start_soon(
                            self._relay_outbound, message["offer"], dialled, send
                        )
            finally:
                self._set_attached(False)

    async def _send_catalogues(self, send: Callable[..., Awaitable[None]]) -> None:
        sent = None
        async for reach in self._reach:
            if reach and reach.catalogue != sent:
                sent = reach.catalogue
                await send(catalogue=sent.encode())

    async def _relay_outbound(
        self, number: int, dialled: Address, send: Callable[..., Awaitable[None]]
    ) -> None:
        try:
            with self._outbound.one(), self._shared.one():
                peer = await self._dial(dialled)
                async with relayed(peer), await self._ask(accept=number) as gateway:
                    await splice(peer, RelayedStream(gateway))
        except (OSError, TypeError):  # the latter for an offer with no address
            try:
                await send(refuse=number)
            except BROKEN:
                return  # the next session is offered the connection again

    async def _dial(self, dialled: Address) -> ByteStream:
        """Connect to what stands behind an address, if the pod may reach that. Raises OSError."""
        reach = self._reach.value or await self._reach.wait(seen=0)
        assert reach
        candidates = reach.destinations.get(dialled, [])
        error: OSError = ConnectionRefusedError("no endpoint")
        for host, port in random.sample(candidates, min(len(candidates), _MOST_DIALS)):
            try:
                with anyio.fail_after(_DIAL_TIMEOUT):
                    return await self._connect(host, port)
            except OSError as failure:
                error = failure
        raise error

    async def _ask(self, **request: object) -> BufferedByteStream:
        """Ask the gateway. Whatever keeps the provider from reaching it costs one connection."""
        with anyio.fail_after(_ANSWER_TIMEOUT):
            try:
                stream = await self._open_gateway()
            except Exception as error:
                raise ConnectionError(explain(error)) from error
            return await ask_gateway(stream, **request)

    def _set_attached(self, is_attached: bool) -> None:
        self.is_attached = is_attached
        self._on_change()


async def _send_line(session: ByteStream, lock: anyio.Lock, **fields: object) -> None:
    async with lock:
        await session.send(encode_line(**fields))
