"""Containers that each run under a shim, in `processes/KEY` of the state directory."""

import signal
from abc import abstractmethod
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import anyio
from anyio.abc import ByteStream
from anyio.to_thread import run_sync

from vknode.contract.access import LogChunk, LogOptions, Streams
from vknode.contract.context import Context
from vknode.contract.pod import Pod
from vknode.contract.run import Run
from vknode.contract.state import Ended, Gone, PermanentError, Running, State
from vknode.providers.process.container import Container
from vknode.providers.process.logs import follow_log, read_log
from vknode.providers.process.marks import kill_marked
from vknode.runtime.base import ContainerRuntime

_KILLED = 137


class ShimRuntime(ContainerRuntime):
    """A subclass says what each shim runs."""

    local_volumes = True
    poll_interval = 30  # every end comes with a hint

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._watched: set[str] = set()
        self._warned: set[str] = set()

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        self._root = await run_sync(self._make_root)
        async with anyio.create_task_group() as self._tasks:
            yield
            self._tasks.cancel_scope.cancel()

    @abstractmethod
    def shim_config(self, pod: Pod, name: str, work: Path) -> dict[str, Any]:
        """For the container of this name. `work` is a directory of its own. This may block."""

    async def start(self, run: Run, pod: Pod) -> State:
        container = self._container(run)
        await run_sync(self._make_root)
        if isinstance(await run_sync(container.state), Gone):
            try:
                work = container.directory / "work"
                await container.launch(await run_sync(self.shim_config, pod, run.container, work))
            except PermanentError as error:
                return Ended(exit_code=128, reason="StartError", message=str(error), handle=run.key)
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
