"""Exec, attach and port-forward, from the runner's side.

Each connection to the runner's socket is one session, which `bridge.py` carries to the agent. Each
line on it is a message of `formats/session_messages.py`, which also shows how a session goes.
"""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace

import anyio
from anyio.abc import ByteSendStream, ByteStream
from anyio.streams.buffered import BufferedByteReceiveStream

from vknode.backend.runner import PodRunner
from vknode.concurrency.broadcast import Broadcast
from vknode.contract.access import Streams
from vknode.contract.run import Run
from vknode.errors import explain
from vknode.providers.slurm.formats.session_messages import (
    AgentMessage,
    CommandRequest,
    OutputName,
    PortRequest,
    RunnerMessage,
    SessionExit,
    SessionFailure,
    SessionInput,
    SessionOutput,
    SessionReady,
    SessionResize,
    decode_agent_message,
    encode_runner_message,
)
from vknode.providers.slurm.job.bridge import SOCKET

_LINE_LIMIT = 4 * 2**20
_LAST_OUTPUT_TIMEOUT = 5
_FIRST_TERMINAL_SIZE = (80, 24)
_INPUT_PIECES_BUFFERED = 16
_BROKEN = (anyio.BrokenResourceError, anyio.ClosedResourceError, anyio.IncompleteRead)


@asynccontextmanager
async def serving(runner: PodRunner, run: Run) -> AsyncIterator[None]:
    """Accept sessions for the pod. At the end, they get a moment to deliver their last output."""

    async def serve(stream: ByteStream) -> None:
        await _RunnerSession(stream).serve(runner, run)

    listener = await anyio.create_unix_listener(SOCKET)
    async with listener, anyio.create_task_group() as sessions:
        async with anyio.create_task_group() as accepting:
            accepting.start_soon(listener.serve, serve, sessions)
            yield
            accepting.cancel_scope.cancel()
        sessions.cancel_scope.deadline = anyio.current_time() + _LAST_OUTPUT_TIMEOUT


class _RunnerSession:
    """This carries out one request of the agent, on one connection to the runner's socket."""

    def __init__(self, stream: ByteStream) -> None:
        self._stream = stream
        self._lines = BufferedByteReceiveStream(stream)
        self._sending = anyio.Lock()
        self._size = Broadcast(_FIRST_TERMINAL_SIZE)
        self._feed, self._stdin = anyio.create_memory_object_stream[bytes](_INPUT_PIECES_BUFFERED)

    async def serve(self, runner: PodRunner, run: Run) -> None:
        """Serve the session until the agent hangs up, by when srun has passed everything on."""
        with suppress(Exception), self._feed, self._stdin:  # no session may end the pod
            async with self._stream, anyio.create_task_group() as tasks:
                await self.send(SessionReady())
                request = await self._receive()
                tasks.start_soon(self._read_input, tasks.cancel_scope)
                try:
                    exit_code = await self._perform(runner, run, request)
                    await self.send(SessionExit(exit_code))
                except Exception as error:
                    await self.send(SessionFailure(explain(error)))
                self._stdin.close()

    async def send(self, message: RunnerMessage) -> None:
        line = json.dumps(encode_runner_message(message)).encode() + b"\n"
        async with self._sending:
            await self._stream.send(line)

    async def _receive(self) -> AgentMessage:
        line = await self._lines.receive_until(b"\n", _LINE_LIMIT)
        return decode_agent_message(json.loads(line))

    async def _read_input(self, session: anyio.CancelScope) -> None:
        """Take in the agent's messages, and cancel the session when the agent hangs up."""
        with suppress(*_BROKEN):
            while True:
                match await self._receive():
                    case SessionResize(columns, rows):
                        self._size.set((columns, rows))
                    case SessionInput(None):
                        self._feed.close()
                    case SessionInput(bytes(data)):
                        with suppress(anyio.BrokenResourceError):  # the command has ended
                            await self._feed.send(data)
        session.cancel()

    async def _perform(self, runner: PodRunner, run: Run, request: AgentMessage) -> int:
        """Carry out the session's request, and return the exit code to report."""
        if isinstance(request, PortRequest):
            await self._forward(await runner.port_forward(run, request.port))
            return 0
        assert isinstance(request, CommandRequest)
        run = replace(run, container=request.container)
        stdin = BufferedByteReceiveStream(self._stdin) if request.has_stdin else None
        streams = Streams(
            stdin=stdin,
            stdout=_OutputToAgent(self, "stdout"),
            stderr=_OutputToAgent(self, "stderr"),
            tty=request.tty,
            terminal_size=self._size,
        )
        if request.command is not None:
            return await runner.exec(run, request.command, streams)
        await runner.attach(run, streams)
        return 0

    async def _forward(self, peer: ByteStream) -> None:
        """Copy data between the agent and a port of the pod, until the port has no more."""

        async def send_input() -> None:
            with suppress(OSError, *_BROKEN):
                async for data in self._stdin:
                    await peer.send(data)
                await peer.send_eof()

        async with peer, anyio.create_task_group() as tasks:
            await self.send(SessionReady())
            tasks.start_soon(send_input)
            async for data in peer:
                await self.send(SessionOutput("stdout", data))
            tasks.cancel_scope.cancel()


@dataclass
class _OutputToAgent(ByteSendStream):
    """This is a command's stdout or stderr. Closing it leaves the session open."""

    session: _RunnerSession
    name: OutputName

    async def send(self, item: bytes) -> None:
        await self.session.send(SessionOutput(self.name, item))

    async def aclose(self) -> None:
        pass
