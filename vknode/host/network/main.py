"""The gateway: the program that holds one pod's network. It needs only Python itself.

Its arguments are the number of a listening socket, that socket's path, and the paths of pasta and
`ip`. It closes its standard error once the network works, and otherwise writes the cause there and
exits. From then on it serves the requests of `protocol.py`, until it is asked to stop or its socket
is removed. Read `main` at the bottom first, and then `Gateway.run`.
"""

import asyncio
import errno
import os
import resource
import signal
import socket
import struct
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

if __name__ == "__main__":
    # The package's own `__init__` imports libraries, which a gateway does not have.
    sys.modules["vknode"] = ModuleType("vknode")
    sys.modules["vknode"].__path__ = [str(Path(__file__).parents[2])]

from vknode.host.network.addresses import NAME_SERVER_ADDRESS, POD_ADDRESS
from vknode.host.network.links import PodLinks
from vknode.host.network.name_server import DNS_PORT, ClusterZone, PodNameServer
from vknode.host.network.outbound import OutboundConnections
from vknode.host.network.protocol import MOST_CONNECTIONS, VERSION, Catalogue, encode_line
from vknode.host.network.streams import Acceptor, GatewayCaller, in_background, relay

_CREDENTIALS = struct.Struct("iII")
"""This is the process, the user and the group at the other end of a Unix socket."""
_OPEN_FILES = 8192
"""This is enough for every limit of the protocol at once."""
_BAD_REQUEST = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)
# These are in seconds.
_REQUEST_TIMEOUT = 30
_CONNECT_TIMEOUT = 10
_WATCH_INTERVAL = 1
_DRAIN_TIMEOUT = 5  # `launch.py` waits for longer
_DRAIN_INTERVAL = 0.02


class SocketFile:
    """This is the file of the gateway's socket, as it is when the gateway starts."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._inode = path.stat().st_ino

    def is_removed(self) -> bool:
        """Say whether the file is certainly gone or replaced. This blocks."""
        try:
            return self._path.stat().st_ino != self._inode
        except OSError as error:
            return error.errno == errno.ENOENT


class Gateway:
    """This serves one pod's network. It must be made inside the event loop."""

    def __init__(self, links: PodLinks, listener: socket.socket, file: SocketFile) -> None:
        self._links = links
        self._file = file
        self._started_at = time.time()
        self._began = asyncio.get_running_loop().time()
        self._inbound = 0
        self._agent: asyncio.Task[Any] | None = None  # this task serves the latest `serve`
        self._has_catalogue = asyncio.Event()
        self._must_end = asyncio.Event()

        self._name_server = PodNameServer()
        self._outbound = OutboundConnections(links, self._name_server)
        datagrams = links.cluster_side.new_socket(kind=socket.SOCK_DGRAM)
        datagrams.bind((NAME_SERVER_ADDRESS, DNS_PORT))
        in_background(self._name_server.serve_datagrams(datagrams))
        self._acceptor = Acceptor(listener, self._take)

    async def run(self) -> None:
        """Serve until there is cause to end, and then end the network's processes."""
        watches = [in_background(self._watch_links()), in_background(self._watch_socket())]
        await self._must_end.wait()
        for watch in watches:
            watch.cancel()
        self._acceptor.close()
        self._links.end()

    async def _watch_links(self) -> None:
        while self._links.mend():  # noqa: ASYNC110 (it also paces the restarts of pasta)
            await asyncio.sleep(_WATCH_INTERVAL)
        self._must_end.set()

    async def _watch_socket(self) -> None:
        # A shared file system may hang, and the pod's connections must go on meanwhile.
        while not await asyncio.to_thread(self._file.is_removed):  # noqa: ASYNC110 (it polls)
            await asyncio.sleep(_WATCH_INTERVAL)
        self._must_end.set()

    # Requests

    def _take(self, connection: socket.socket) -> None:
        """Serve a caller if it is our own user or root, whatever the socket's mode has become."""
        packed = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        _, user, _ = _CREDENTIALS.unpack(packed)
        if user in (os.geteuid(), 0):
            in_background(self._serve_caller(GatewayCaller(connection)))
        else:
            connection.close()

    async def _serve_caller(self, caller: GatewayCaller) -> None:
        with caller.connection:
            try:
                async with asyncio.timeout(_REQUEST_TIMEOUT):
                    request = await caller.receive()
                await self._serve(request, caller)
            except (OSError, *_BAD_REQUEST) as error:
                with suppress(OSError):
                    caller.connection.send(encode_line(error=str(error) or type(error).__name__))

    async def _serve(self, request: dict[str, Any], caller: GatewayCaller) -> None:
        if request.get("version") != VERSION:
            raise ValueError(f"this gateway speaks only version {VERSION}")
        match request:
            case {"connect": int(port)}:
                await self._connect(port, caller, loopback=bool(request.get("loopback")))
            case {"accept": int(number)}:
                await self._outbound.accept(number, caller)
            case {"serve": True}:
                await self._serve_agent(caller)
            case {"describe": True}:
                await caller.send(started_at=self._started_at)
            case {"wait": int(seconds) | float(seconds)}:
                await self._wait_for_catalogue(seconds)
                await caller.send()
            case {"join": True}:
                _answer_with(caller, self._links.pod.namespaces)
                await caller.wait_for_hang_up()
            case {"sockets": True}:
                self._send_sockets(caller)
            case {"stop": True}:
                await self._let_connections_finish()
                self._must_end.set()
                await asyncio.Future()  # the end of this connection tells of the gateway's
            case _:
                raise ValueError("this gateway knows no such request")

    async def _let_connections_finish(self) -> None:
        """Wait a while for what the pod has sent before it ended, which is still on its way."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_DRAIN_TIMEOUT):
                while self._inbound or self._outbound.count:  # noqa: ASYNC110 (each one decides it)
                    await asyncio.sleep(_DRAIN_INTERVAL)

    async def _connect(self, port: int, caller: GatewayCaller, *, loopback: bool) -> None:
        if self._inbound >= MOST_CONNECTIONS:
            raise ConnectionRefusedError(f"the pod has {MOST_CONNECTIONS} connections already")
        self._inbound += 1
        try:
            addresses = ("127.0.0.1", "::1") if loopback else (POD_ADDRESS,)
            with await self._connect_to_any(addresses, port) as connection:
                await relay(caller, connection)
        finally:
            self._inbound -= 1

    async def _connect_to_any(self, addresses: Sequence[str], port: int) -> socket.socket:
        causes = []
        for address in addresses:
            try:
                return await self._connect_to(address, port)
            except TimeoutError:
                causes.append(f"no answer within {_CONNECT_TIMEOUT}s")
            except OSError as error:
                causes.append(os.strerror(error.errno).lower() if error.errno else str(error))
        place = "loopback" if len(addresses) > 1 else "address"
        raise ConnectionRefusedError(f"{causes[0]} at port {port} of the pod's {place}")

    async def _connect_to(self, address: str, port: int) -> socket.socket:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        with ExitStack() as on_failure:
            connection = on_failure.enter_context(self._links.pod.new_socket(family))
            async with asyncio.timeout(_CONNECT_TIMEOUT):
                await asyncio.get_running_loop().sock_connect(connection, (address, port))
            if connection.getsockname() == connection.getpeername():
                # With no listener, Linux may pick the same port as the source, and connect the two.
                raise OSError(errno.ECONNREFUSED, "the socket has reached itself")
            on_failure.pop_all()
        return connection

    def _send_sockets(self, caller: GatewayCaller) -> None:
        with ExitStack() as stack:
            made = [stack.enter_context(self._links.pod.new_socket())]
            with suppress(OSError):  # the kernel may lack IPv6
                made.append(stack.enter_context(self._links.pod.new_socket(socket.AF_INET6)))
            _answer_with(caller, [one.fileno() for one in made])

    async def _wait_for_catalogue(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout_at(self._began + seconds):
                await self._has_catalogue.wait()

    async def _serve_agent(self, agent: GatewayCaller) -> None:
        if self._agent:
            self._agent.cancel()
        self._agent = asyncio.current_task()
        await agent.send()
        offers = in_background(self._outbound.offer_forever(agent))
        try:
            while True:
                match await agent.receive():  # a later agent may send more kinds of message
                    case {"catalogue": fields}:
                        self._take_catalogue(Catalogue.decode(fields))
                    case {"refuse": int(number)}:
                        self._outbound.refuse(number)
        finally:
            offers.cancel()
            await asyncio.wait([offers])  # it must let go of the socket before that is closed

    def _take_catalogue(self, catalogue: Catalogue) -> None:
        zone = ClusterZone(catalogue)
        self._outbound.listen_for(catalogue.ports)
        self._name_server.zone = zone
        self._has_catalogue.set()


def _answer_with(caller: GatewayCaller, descriptors: Sequence[int]) -> None:
    socket.send_fds(caller.connection, [encode_line()], descriptors)


def _allow_open_files() -> None:
    """Raise the limit on open files to what the gateway needs, as far as it may."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, _OPEN_FILES), most))


async def _run(links: PodLinks, listener: socket.socket, file: SocketFile) -> None:
    gateway = Gateway(links, listener, file)
    nowhere = os.open(os.devnull, os.O_RDWR)
    for stream in (0, 1, 2):  # their end tells the runtime that the network works
        os.dup2(nowhere, stream)
    await gateway.run()
    os._exit(0)  # this waits for no thread that hangs in a file system


def main() -> None:
    # Slurm may send SIGTERM to every process of a job, and the pod needs its network until it has
    # stopped. pasta would replace a handler, but it keeps the mask that it inherits.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    descriptor, path, pasta, ip = sys.argv[1:]
    listener = socket.socket(fileno=int(descriptor))
    if os.fork():  # the runtime's own child ends here, and the gateway goes on as an orphan
        os._exit(0)
    _allow_open_files()
    try:
        file = SocketFile(Path(path))
        links = PodLinks(pasta, ip)
        asyncio.run(_run(links, listener, file))
    except OSError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
