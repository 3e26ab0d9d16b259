"""Logs, exec, attach and port-forward, from the agent's side.

A log is read from the shared file system by the login helper, so it outlives its job. The other
three are sessions with the job's runner, whose side is in `job/sessions.py`.
"""

import json
from base64 import b64decode
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import closing, suppress
from datetime import datetime

import anyio
from anyio.abc import ByteStream
from anyio.streams.buffered import BufferedByteReceiveStream

from vknode import LogChunk, LogOptions, Run, Streams
from vknode.providers.slurm.connection import LinkError
from vknode.providers.slurm.formats.calls import LoginCalls
from vknode.providers.slurm.formats.session_messages import (
    AgentMessage,
    CommandRequest,
    PortRequest,
    RunnerMessage,
    SessionExit,
    SessionFailure,
    SessionInput,
    SessionOutput,
    SessionResize,
    decode_runner_message,
    encode_agent_message,
)
from vknode.providers.slurm.link import LoginLink
from vknode.providers.slurm.stream import JobStream

_FOLLOW_INTERVAL = 1
_ANSWER_TIMEOUT = 120
_LARGEST_PIECE = 64 * 1024
"""The runner buffers a number of messages, so their size must be bounded too."""
_LINE_LIMIT = 4 * 2**20


class _AgentSession:
    """This carries the messages of one session. Its methods raise ConnectionError."""

    def __init__(self, stream: JobStream) -> None:
        self._stream = stream
        self._lines = BufferedByteReceiveStream(stream)
        self._sending = anyio.Lock()

    async def begin(self, request: CommandRequest | PortRequest) -> None:
        """Send the request, and wait for the runner's greeting."""
        with anyio.move_on_after(_ANSWER_TIMEOUT):
            await self.send(request)
            await self.receive()
            return
        raise LinkError(f"srun has not reached the pod's job within {_ANSWER_TIMEOUT}s")

    async def send(self, message: AgentMessage) -> None:
        line = json.dumps(encode_agent_message(message)).encode() + b"\n"
        async with self._sending:
            await self._stream.send(line)

    async def send_input(self, data: bytes) -> None:
        for start in range(0, len(data), _LARGEST_PIECE):
            await self.send(SessionInput(data[start : start + _LARGEST_PIECE]))

    async def receive(self) -> RunnerMessage:
        """Return the runner's next message, unless that reports a failure."""
        try:
            line = await self._lines.receive_until(b"\n", _LINE_LIMIT)
        except anyio.IncompleteRead:
            raise ConnectionResetError("the pod's job has ended") from None
        except anyio.DelimiterNotFound:
            raise ConnectionError("the pod's job has sent something that is no message") from None
        message = decode_runner_message(json.loads(line))
        if isinstance(message, SessionFailure):
            raise ConnectionError(message.text)
        return message

    def close(self) -> None:
        self._stream.reset()


async def read_log(
    calls: LoginCalls, run: Run, options: LogOptions, has_ended: Callable[[], bool]
) -> AsyncGenerator[LogChunk, None]:
    """Yield a container's log. `has_ended` says whether the job is known to be over."""
    attempt = await calls.find_log(run.key, run.container, previous=options.previous)
    if not attempt:
        return
    since = options.since.timestamp() if options.since else None
    had_ended = has_ended()  # ask before each read, so that no last line is missed
    block = await calls.start_log(run.key, attempt, options.tail, since)
    end_at_first = block["end"]  # without `follow`, a growing log is read only up to here
    while True:
        for time, data in block["pieces"]:
            yield LogChunk(data=b64decode(data), time=datetime.fromisoformat(time))
        position = block["position"]
        if not options.follow and position >= end_at_first:
            return
        if not block["pieces"]:
            if block["over"] or had_ended or not options.follow:
                return
            await anyio.sleep(_FOLLOW_INTERVAL)
        had_ended = has_ended()
        block = await calls.read_log(run.key, attempt, position)


async def run_command(
    link: LoginLink, run: Run, command: Sequence[str] | None, streams: Streams
) -> int:
    """Run a command in a container, and return its exit code. With no command, attach to it."""
    request = CommandRequest(run.container, command, streams.stdin is not None, streams.tty)
    with closing(_AgentSession(await link.open_stream(run.key, "control"))) as session:
        await session.begin(request)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(_copy_input, streams, session)
            tasks.start_soon(_copy_terminal_sizes, streams, session)
            exit_code = await _copy_output(session, streams)
            tasks.cancel_scope.cancel()
    return exit_code


async def forward(link: LoginLink, run: Run, port: int) -> ByteStream:
    """Return a connection to one of the pod's ports, which the caller must close."""
    session = _AgentSession(await link.open_stream(run.key, "control"))
    try:
        await session.begin(PortRequest(port))
        await session.receive()  # the runner says that it has connected
    except BaseException:
        session.close()
        raise
    return _JobPortStream(session)


class _JobPortStream(ByteStream):
    """This is a connection to a port of a pod, through a session with its job."""

    def __init__(self, session: _AgentSession) -> None:
        self._session = session
        self._pending = b""

    async def receive(self, max_bytes: int = _LARGEST_PIECE) -> bytes:
        if not self._pending:
            message = await self._session.receive()
            if not isinstance(message, SessionOutput):
                raise anyio.EndOfStream
            self._pending = message.data
        data = self._pending[:max_bytes]
        self._pending = self._pending[max_bytes:]
        return data

    async def send(self, item: bytes) -> None:
        await self._session.send_input(item)

    async def send_eof(self) -> None:
        await self._session.send(SessionInput(None))

    async def aclose(self) -> None:
        self._session.close()


async def _copy_input(streams: Streams, session: _AgentSession) -> None:
    with suppress(ConnectionError):  # `_copy_output` reports it
        if streams.stdin:
            async for data in streams.stdin:
                await session.send_input(data)
        await session.send(SessionInput(None))


async def _copy_terminal_sizes(streams: Streams, session: _AgentSession) -> None:
    with suppress(ConnectionError):  # `_copy_output` reports it
        async for columns, rows in streams.terminal_size:
            await session.send(SessionResize(columns, rows))


async def _copy_output(session: _AgentSession, streams: Streams) -> int:
    """Pass on what the command prints until it exits, and return its exit code."""
    while True:
        match await session.receive():
            case SessionOutput("stdout", data):
                await streams.stdout.send(data)
            case SessionOutput("stderr", data):
                await streams.stderr.send(data)
            case SessionExit(code):
                return code
