"""Containers as processes of the host. This is no isolation."""

import platform
import shutil
import signal
import subprocess
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import anyio
import psutil
from anyio.abc import ByteStream
from anyio.to_thread import run_sync
from pydantic import ByteSize, Field

from vknode.contract.access import LogChunk, LogOptions, Stats, Streams, Usage
from vknode.contract.context import Context
from vknode.contract.guards import Guards
from vknode.contract.node import NodeDescription
from vknode.contract.pod import Pod
from vknode.contract.run import Run
from vknode.contract.state import Ended, Gone, Running, Sandbox, State
from vknode.providers.process.admission import unsupported_features
from vknode.providers.process.container import Container
from vknode.providers.process.descendants import ProcessTree, kill_marked
from vknode.providers.process.logs import follow_log, read_log
from vknode.providers.process.shim_config import make_shim_config
from vknode.runtime.base import ContainerRuntime

_KILLED = 137
_BUBBLEWRAP_TRIAL = ("--dev-bind", "/", "/", "--perms", "755", "--tmpfs", "/dev", "true")


class ProcessConfig(Guards):
    bubblewrap: str = "bwrap"
    log_size: ByteSize = Field(default=ByteSize(10 * 2**20), gt=0)
    log_files: int = Field(default=5, ge=2)


class ProcessProvider(ContainerRuntime):
    Config = ProcessConfig
    volume_kinds = (
        *("configMap", "downwardAPI", "emptyDir", "ephemeral", "hostPath"),
        *("persistentVolumeClaim", "projected", "secret"),
    )
    enforces_capacity = True
    local_volumes = True
    mounter_pid = 1  # a tmpfs that it sees is also seen by the next agent, which must update it
    single_node = True
    poll_interval = 30  # every end comes with a hint

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._config: ProcessConfig = context.config
        self._bubblewrap: str | None = None
        self._watched: set[str] = set()
        self._warned: set[str] = set()

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        self._root = await run_sync(self._make_root)
        async with anyio.create_task_group() as self._tasks:
            yield
            self._tasks.cancel_scope.cancel()

    async def ping(self) -> None:
        await run_sync(self._make_root)
        if not self._bubblewrap and (path := shutil.which(self._config.bubblewrap)):
            with suppress(subprocess.CalledProcessError):  # some hosts forbid user namespaces
                await anyio.run_process([path, *_BUBBLEWRAP_TRIAL])
                self._bubblewrap = path

    async def describe_node(self, name: str) -> NodeDescription:
        disk = psutil.disk_usage(str(self.context.state_dir))
        capacity = {
            "cpu": str(psutil.cpu_count()),
            "memory": f"{psutil.virtual_memory().total // 1024}Ki",
            "ephemeral-storage": f"{disk.total // 1024}Ki",
        }
        return NodeDescription(capacity=capacity, architecture=platform.machine())

    def refusal(self, manifest: Mapping[str, Any]) -> str | None:
        unsupported = "; ".join(unsupported_features(manifest, self._bubblewrap))
        return self._config.refusal(manifest) or unsupported or None

    async def open_sandbox(self, run: Run) -> Sandbox:
        booted = datetime.fromtimestamp(psutil.boot_time(), UTC)
        return Sandbox(addresses=self.context.node_addresses, started_at=booted)

    async def start(self, run: Run, pod: Pod) -> State:
        container = self._container(run)
        await run_sync(self._make_root)
        if isinstance(await run_sync(container.state), Gone):
            spec, work = pod.container(run.container), container.directory / "work"
            config = await run_sync(make_shim_config, pod, spec, work, self._bubblewrap)
            rotation = {"log_size": self._config.log_size, "log_files": self._config.log_files}
            await container.launch(config | rotation)
        return (await self.observe([run])).get(run.key) or Running(handle=run.key)

    async def observe(self, runs: Sequence[Run]) -> Mapping[str, State]:
        states = await run_sync(self._states, runs)
        for run in runs:
            if isinstance(states.get(run.key), Running) and run.key not in self._watched:
                self._watched.add(run.key)
                self._tasks.start_soon(self._watch_exit, run)
        return states

    async def stop(self, run: Run, grace: float) -> State | None:
        with suppress(ProcessLookupError):
            async with self._container(run).request(
                signal=signal.SIGTERM if grace else signal.SIGKILL
            ):
                pass
        return (await self.observe([run])).get(run.key)

    async def remove(self, run: Run) -> None:
        await self.context.remove_tree(self._container(run).directory)
        self._warned.discard(run.key)

    async def discover(self) -> Iterable[Run]:
        root = anyio.Path(await run_sync(self._make_root))
        return [Run(key=path.name, handle=path.name) async for path in root.iterdir()]

    async def logs(self, run: Run, options: LogOptions) -> AsyncIterator[LogChunk]:
        async with aclosing(read_log(self._container(run), follow=options.follow)) as pieces:
            async for _, chunk in pieces:
                yield chunk

    async def exec(self, run: Run, command: Sequence[str], streams: Streams) -> int:
        async with self._container(run).request(exec=list(command), tty=streams.tty) as response:
            if error := response.fields.get("error"):
                await streams.stderr.send(f"{error}\n".encode())
                return 127
            (feed, *outputs), ended = response.ends, anyio.Event()
            async with anyio.create_task_group() as inputs:
                inputs.start_soon(feed.feed_from, streams)
                inputs.start_soon(feed.follow_size, streams)
                async with anyio.create_task_group() as copies:
                    sinks = streams.stdout, streams.stderr  # a terminal has only the first
                    for output, sink in zip(outputs, sinks, strict=False):
                        copies.start_soon(output.copy_to, sink, ended)
                    code = await response.connection.receive(1)
                    ended.set()
                inputs.cancel_scope.cancel()
        return code[0] if code else _KILLED

    async def attach(self, run: Run, streams: Streams) -> None:
        container = self._container(run)
        async with (
            container.request(attach=streams.stdin is not None) as response,
            anyio.create_task_group() as inputs,
        ):

            async def feed() -> None:
                await response.ends[0].feed_from(streams)
                with suppress(OSError):
                    await response.connection.send(b"\n")  # at which the shim honours stdinOnce

            if response.ends:
                inputs.start_soon(feed)
                inputs.start_soon(response.ends[0].follow_size, streams)
            async with aclosing(follow_log(container, *response.fields["log"])) as log:
                async for stream, chunk in log:
                    await (streams.stdout if stream == 1 else streams.stderr).send(chunk.data)
            inputs.cancel_scope.cancel()

    async def port_forward(self, run: Run, port: int) -> ByteStream:
        return await anyio.connect_tcp("localhost", port)

    async def stats(self, node: str, runs: Sequence[Run]) -> Stats:
        return await run_sync(partial(self._stats, runs))

    def _make_root(self) -> Path:
        (root := self.context.state_dir / "processes").mkdir(mode=0o700, exist_ok=True)
        return root

    def _states(self, runs: Sequence[Run]) -> dict[str, State]:
        """A container that has lost its shim is left out until its processes are gone."""
        states = {run.key: self._container(run).state() for run in runs}
        lost = [key for key, state in states.items() if _has_no_known_end(state)]
        for key in () if kill_marked(lost) else lost:
            if not kill_marked([key]):
                del states[key]
        return states

    def _stats(self, runs: Sequence[Run]) -> Stats:
        times, memory = psutil.cpu_times(), psutil.virtual_memory()
        busy = times.user + times.nice + times.system
        tree = ProcessTree()
        usages = (((run.key, run.container), self._container(run).usage(tree)) for run in runs)
        return Stats(
            node=Usage(cpu_seconds=busy, memory_bytes=memory.total - memory.available),
            containers={key: usage for key, usage in usages if usage},
        )

    def _container(self, run: Run) -> Container:
        return Container(Path(self._root, run.key), partial(self._warn_once, run.key))

    def _warn_once(self, key: str, problem: str) -> None:
        if key not in self._warned:
            self._warned.add(key)
            self.context.event(key, "InvalidProcessStatus", problem, warning=True)

    async def _watch_exit(self, run: Run) -> None:
        try:
            with suppress(OSError), self._container(run).connect() as peer:
                await anyio.wait_readable(peer)
            self.context.changed(run.key)
        finally:
            self._watched.discard(run.key)


def _has_no_known_end(state: State) -> bool:
    return isinstance(state, Gone) or (isinstance(state, Ended) and state.exit_code is None)
