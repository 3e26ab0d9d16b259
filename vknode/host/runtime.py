"""The runtime for containers that each run under a shim, in `processes/KEY` of the state directory.

The directories and their shims are the only truth, so an agent that starts finds all that an
earlier one began. `container.py` reads one directory and talks to its shim. To hear of an end at
once, the runtime keeps an idle connection to each running shim, which closes when the shim exits.

A pod shares the host's network unless `_has_own_network` says otherwise. So before a probe, a hook
or a port-forward connects to a port, `listeners.py` is asked whether the pod is the one that
listens there. A pod with its own network has a gateway, from `network/`, as its sandbox.

The subclasses are the `process` provider and the runtimes of a Slurm job.
"""

import signal
from abc import abstractmethod
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial
from ipaddress import ip_address
from pathlib import Path
from typing import Any

import anyio
from anyio.abc import ByteStream
from anyio.to_thread import run_sync

from vknode.containers.line_ends import without_carriage_returns
from vknode.containers.probes.own_network import WayIntoPod
from vknode.contract.access import LogChunk, LogOptions, Streams
from vknode.contract.context import Context
from vknode.contract.pod import Pod
from vknode.contract.run import Run
from vknode.contract.runtime import ContainerRuntime
from vknode.contract.state import Ended, Gone, PermanentError, RetryLater, Running, Sandbox, State
from vknode.errors import explain
from vknode.host.container import HostContainer, ShimAnswer
from vknode.host.listeners import Listener, listeners_on, reached_at
from vknode.host.logs import follow_log, read_log
from vknode.host.marks import kill_marked
from vknode.host.network.addresses import NAME_SERVER_ADDRESS, POD_ADDRESS
from vknode.host.network.client import RelayedStream, ask_gateway
from vknode.host.network.handle import GatewayHandle
from vknode.host.network.launch import why_no_pod_network
from vknode.host.shim.main import START_ERROR_CODE
from vknode.host.shim.memory import remove_cgroup
from vknode.host.shim_config import names_of, network_config

_KILLED_CODE = 137
_STDOUT = 1
_LOOPBACK = ("127.0.0.1", "::1")


class ShimRuntime(ContainerRuntime):
    """This runs each container under a shim. A subclass says in `shim_config` what a shim runs."""

    local_volumes = True
    settling_time = 0
    poll_interval = 30  # every end comes with a hint
    _catalogue_wait: float = 60
    """With no catalogue, containers start once their gateway is so many seconds old."""
    _tools: Sequence[Path] = ()
    """These directories are searched before the PATH for the programs of a pod's network."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        # These hold the keys of the containers whose end is awaited, and whose status is damaged.
        self._watched: set[str] = set()
        self._warned: set[str] = set()
        # By a pod's key, these are the inodes of the sockets that it was seen to have.
        self._known_sockets: dict[str, set[int]] = {}

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        self._root = await run_sync(self._make_root)
        async with anyio.create_task_group() as self._tasks:
            yield
            self._tasks.cancel_scope.cancel()

    @abstractmethod
    def shim_config(self, pod: Pod, name: str, work: Path) -> dict[str, Any]:
        """Return the config for the shim of the container with this name. This may block.

        `work` is the path for a directory of the container's own, beside its log.
        """

    def _make_root(self) -> Path:
        """Return the directory that holds the containers' directories. This blocks.

        It is made again if it is gone, as it is after someone has wiped the state directory.
        """
        root = self.context.state_dir / "processes"
        root.mkdir(mode=0o700, exist_ok=True)
        return root

    def _container(self, run: Run) -> HostContainer:
        on_invalid_status = partial(self._warn_once, run.key)
        return HostContainer(Path(self._root, run.key), on_invalid_status)

    def _warn_once(self, key: str, problem: str) -> None:
        if key not in self._warned:
            self._warned.add(key)
            self.context.event(key, "InvalidProcessStatus", problem, warning=True)

    # The pod's network

    async def open_sandbox(self, run: Run) -> Sandbox:
        """Start the pod's gateway, if it is to have one and none runs."""
        if not self._is_on_own_network(run):
            return Sandbox(addresses=self.context.node_addresses)
        try:
            started_at = await self._gateway(run).open(self._tools)
        except OSError as error:
            raise _no_network(error) from error
        return Sandbox(
            addresses=(POD_ADDRESS,), started_at=started_at, _name_server=NAME_SERVER_ADDRESS
        )

    async def close_sandbox(self, run: Run) -> None:
        await self._gateway(run).close()

    async def remove_sandbox(self, run: Run) -> None:
        gateway = self._gateway(run)
        await gateway.close()
        await anyio.Path(gateway.path).unlink(missing_ok=True)

    async def _wait_for_network(self, run: Run) -> None:
        """Wait for the gateway's first catalogue, so that a first request to a Service works."""
        try:
            await self._gateway(run).wait_for_catalogue(self._catalogue_wait)
        except OSError as error:
            raise _no_network(error) from error

    async def _why_no_pod_network(self) -> str | None:
        return await run_sync(why_no_pod_network, self._tools)

    async def _open_gateway(self, run: Run) -> ByteStream:
        return await self._gateway(run).connect()

    def _gateway_socket(self, pod_key: str) -> Path:
        """Return the path of the socket of a pod's gateway. It may have any length."""
        return self._gateways / pod_key

    @property
    def _gateways(self) -> Path:
        return self._root.with_name("gateways")

    def _gateway(self, run: Run) -> GatewayHandle:
        return GatewayHandle(self._gateway_socket(run.pod_key))

    def _is_on_own_network(self, run: Run) -> bool:
        return bool(run.manifest and self._has_own_network(run.manifest))

    # The life of a container

    async def start(self, run: Run, pod: Pod) -> State:
        container = self._container(run)
        await run_sync(self._make_root)
        state = await run_sync(container.state)
        if isinstance(state, Gone):  # otherwise an earlier call has started it
            try:
                await self._launch(container, pod, run)
            except PermanentError as error:
                return Ended(
                    exit_code=START_ERROR_CODE,
                    reason="StartError",
                    message=str(error),
                    handle=run.key,
                )
        states = await self.observe([run])
        return states.get(run.key) or Running(handle=run.key)

    async def _launch(self, container: HostContainer, pod: Pod, run: Run) -> None:
        work = container.directory / "work"
        config = await run_sync(self.shim_config, pod, run.container, work)
        if config["tty"]:
            config["env"].setdefault("TERM", "xterm")
        if self._is_on_own_network(run):
            has_bubblewrap = config["namespaces"]
            names = None if has_bubblewrap else names_of(pod, pod.container(run.container))
            config["network"] = network_config(self._gateway(run).path, names)
        await container.launch(config)

    async def observe(self, runs: Sequence[Run]) -> Mapping[str, State]:
        states = await run_sync(self._states, runs)
        for run in runs:
            is_running = isinstance(states.get(run.key), Running)
            if is_running and run.key not in self._watched:
                self._watched.add(run.key)
                self._tasks.start_soon(self._watch_exit, run)
        return states

    def _states(self, runs: Sequence[Run]) -> dict[str, State]:
        """Read the containers' states, by key. This blocks.

        The processes of a container that has lost its shim are killed. It is left out of the
        answer until they are gone, so that no new attempt runs beside them.
        """
        states = {run.key: self._container(run).state() for run in runs}
        lost = [key for key, state in states.items() if _has_no_known_end(state)]
        if not kill_marked(lost):
            for key in lost:
                if not kill_marked([key]):
                    del states[key]
        return states

    async def _watch_exit(self, run: Run) -> None:
        """Give a hint when a container's shim exits. A shim sends nothing unless it is asked."""
        try:
            with suppress(OSError), self._container(run).connect() as peer:
                await anyio.wait_readable(peer)
            self.context.changed(run.key)
        finally:
            self._watched.discard(run.key)

    async def stop(self, run: Run, grace: float) -> State | None:
        number = signal.SIGTERM if grace else signal.SIGKILL
        with suppress(ProcessLookupError):
            async with self._container(run).request(signal=number):
                pass
        states = await self.observe([run])
        return states.get(run.key)

    async def remove(self, run: Run) -> None:
        directory = self._container(run).directory
        await run_sync(remove_cgroup, directory)
        await self.context.remove_tree(directory)
        self._warned.discard(run.key)
        self._known_sockets.pop(run.pod_key, None)

    async def discover(self) -> Iterable[Run]:
        of_containers, of_gateways = await run_sync(self._stored_keys)
        return [Run(key=key, handle=key) for key in sorted(of_containers | of_gateways)]

    def _stored_keys(self) -> tuple[set[str], set[str]]:
        """Return the keys of the containers, and of the pods that have a gateway. This blocks."""
        of_containers = {path.name for path in self._make_root().iterdir()}
        of_gateways = {path.name for path in self._gateways.glob("*")}
        return of_containers, of_gateways

    # Logs, exec and attach

    async def logs(self, run: Run, options: LogOptions) -> AsyncIterator[LogChunk]:
        async with aclosing(read_log(self._container(run), options)) as pieces:
            chunks = (chunk async for _, chunk in pieces)
            async for chunk in without_carriage_returns(chunks):
                yield chunk

    async def exec(self, run: Run, command: Sequence[str], streams: Streams) -> int:
        async with self._container(run).request(exec=list(command), tty=streams.tty) as answer:
            error = answer.fields.get("error")
            if error:
                raise OSError(f"cannot start the command: {error}")  # which fails no probe
            stdin = answer.ends[0]
            async with anyio.create_task_group() as inputs:
                inputs.start_soon(stdin.feed_from, streams)
                inputs.start_soon(stdin.follow_size, streams)
                code = await _copy_output_until_exit(answer, streams)
                inputs.cancel_scope.cancel()
        return code

    async def attach(self, run: Run, streams: Streams) -> None:
        container = self._container(run)
        has_input = streams.stdin is not None
        async with (
            container.request(attach=has_input) as answer,
            anyio.create_task_group() as inputs,
        ):
            if answer.ends:  # the container's input is open
                inputs.start_soon(_feed_attached_input, answer, streams)
                inputs.start_soon(answer.ends[0].follow_size, streams)
            number, offset = answer.fields["log"]
            async with aclosing(follow_log(container, number, offset)) as pieces:
                async for stream, chunk in pieces:
                    sink = streams.stdout if stream == _STDOUT else streams.stderr
                    await sink.send(chunk.data)
            inputs.cancel_scope.cancel()

    # The pod's ports

    async def port_forward(self, run: Run, port: int) -> ByteStream:
        if self._is_on_own_network(run):
            gateway = await self._open_gateway(run)
            return RelayedStream(await ask_gateway(gateway, connect=port, loopback=True))
        listeners = await run_sync(self._listeners, run, port, abandon_on_cancel=True)
        for address in _LOOPBACK:
            if not _obstacle([address], port, listeners):
                with suppress(OSError):  # a listener on `::` may take no IPv4
                    return await anyio.connect_tcp(address, port)
        obstacle = _obstacle(_LOOPBACK, port, listeners)
        raise ConnectionRefusedError(obstacle or "connection refused")

    def _way_into_pod(self, run: Run, host: str) -> WayIntoPod | None:
        """Return the way to a probe's host if that is the pod's own address or its loopback."""
        addresses = _addresses_in_pod(host)
        if not addresses or not self._is_on_own_network(run):
            return None
        return WayIntoPod(addresses, self._gateway(run).new_sockets)

    async def _why_unreachable(self, run: Run, host: str, port: int) -> str | None:
        """Say why a probe or a hook may not connect. Only this host's ports are checked."""
        if self._is_on_own_network(run):
            return None
        if host not in ("localhost", *_LOOPBACK, *self.context.node_addresses):
            return None
        listeners = await run_sync(self._listeners, run, port, abandon_on_cancel=True)
        addresses = _LOOPBACK if host == "localhost" else [host]
        return _obstacle(addresses, port, listeners)

    def _listeners(self, run: Run, port: int) -> list[Listener]:
        """Return a port's listeners, and say of each whether the run's pod has it. This blocks."""
        known = self._known_sockets.setdefault(run.pod_key, set())
        return listeners_on(port, self._containers_of_pod(run), known)

    def _containers_of_pod(self, run: Run) -> Iterator[HostContainer]:
        yield HostContainer(self._root / run.pod_key)  # a pause container adopts the pod's orphans
        for directory in self._root.glob(f"{run.pod_key}-*"):
            yield HostContainer(directory)


async def _copy_output_until_exit(answer: ShimAnswer, streams: Streams) -> int:
    """Copy all the output of an exec to the user, and return its exit code."""
    outputs = answer.ends[1:]
    sinks = (streams.stdout, streams.stderr)
    ended = anyio.Event()
    async with anyio.create_task_group() as copies:
        for output, sink in zip(outputs, sinks, strict=False):  # a terminal has only one output
            copies.start_soon(output.copy_to, sink, ended)
        code = await answer.connection.receive(1)
        ended.set()
    if not code:  # the shim itself is gone
        return _KILLED_CODE
    return code[0]


async def _feed_attached_input(answer: ShimAnswer, streams: Streams) -> None:
    """Copy the user's input to the main command, and tell the shim when it ends."""
    await answer.ends[0].feed_from(streams)
    with suppress(OSError):
        await answer.connection.send(b"\n")  # at which the shim honours stdinOnce


def _addresses_in_pod(host: str) -> Sequence[str]:
    """Return the addresses for which a host stands inside a pod's own network, if it is there."""
    if host.lower().removesuffix(".") == "localhost":
        return _LOOPBACK
    with suppress(ValueError):
        address = ip_address(host)
        if host == POD_ADDRESS or address.is_loopback or address.is_unspecified:
            return [host]
    return []


def _no_network(error: OSError) -> RetryLater:
    message = f"the pod cannot have a network of its own: {explain(error)}"
    return RetryLater(message, reason="FailedCreatePodSandBox")


def _obstacle(addresses: Sequence[str], port: int, listeners: Sequence[Listener]) -> str | None:
    """Say why a connection to one of these addresses would not be sure to reach the pod."""
    reached: list[Listener] = []
    for address in addresses:
        reached += reached_at(address, listeners)
    if not reached:
        return f"connection refused: the pod does not listen on port {port} of {addresses[0]}"
    if not all(listener.is_own for listener in reached):
        return f"port {port} belongs to another process on the host, whose network the pod shares"
    return None


def _has_no_known_end(state: State) -> bool:
    """Say whether a container has no shim, although no shim has recorded its end."""
    if isinstance(state, Ended):
        return state.exit_code is None
    return isinstance(state, Gone)
