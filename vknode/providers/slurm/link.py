"""The agent's link to the site: calls to the login helper, and streams to jobs.

All of these share one connection, so the site sees one login however many pods there are. The link
outlives its connections. `queue.py` holds one open, and opens another when that breaks. A break
fails every call and stream that is under way, and nothing is sent again.

`formats/calls.py` has the protocol of calls, and `formats/frames.py` that of streams. The agent's
end of a stream is in `stream.py`.
"""

import json
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from itertools import count
from typing import Any

import anyio

from vknode import Broadcast
from vknode.providers.slurm.config import SlurmConfig
from vknode.providers.slurm.connection import LOST, LinkError, LoginConnection
from vknode.providers.slurm.formats.calls import CallAnswer, LoginCalls, decode_answer, encode_call
from vknode.providers.slurm.formats.frames import (
    MOST_STREAMS,
    Frame,
    FrameKind,
    SendWindow,
    SharedWindow,
    SocketName,
    encode_destination,
)
from vknode.providers.slurm.stream import JobStream

MOST_STREAMS_IN_ALL = 16384
_RECONNECTION_WAIT = 20
_NO_CONNECTION = "there is no connection to the login node"


class _JobInUse:
    """This is what the streams to one job share."""

    def __init__(self) -> None:
        self.window = SharedWindow()
        self.streams = Counter[SocketName]()


class LoginLink:
    """This shares the current connection to the login node among all calls and streams."""

    def __init__(self) -> None:
        self.calls = LoginCalls(self._call)
        self._connection = Broadcast[LoginConnection | None](None)
        self._numbers = count()
        self._waiting: dict[int, anyio.Event] = {}
        self._answers: dict[int, CallAnswer] = {}
        self._streams: dict[int, JobStream] = {}
        self._jobs: dict[str, _JobInUse] = {}

    @asynccontextmanager
    async def connected(self, config: SlurmConfig, root: str) -> AsyncIterator[None]:
        """Hold a connection open. Raise LinkError, perhaps in a group, as soon as it breaks."""
        connection = await LoginConnection.open(config, root)
        self._connection.set(connection)
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(connection.write_forever)
                tasks.start_soon(self._read_forever, connection)
                yield
                tasks.cancel_scope.cancel()
        finally:
            self._connection.set(None)
            for answered in self._waiting.values():
                answered.set()
            for stream in list(self._streams.values()):
                stream.break_off(LinkError, LOST)
            await connection.aclose()

    async def open_stream(self, key: str, socket_name: SocketName) -> JobStream:
        """Begin a stream to a socket in a job's directory. The caller must close it.

        This does not wait for the job, so it is the stream that reports a socket that is not there.
        If there is no connection, wait a while for the next one, and then raise LinkError. Raise
        ConnectionRefusedError if the job or the link has all the streams that it may have.
        """
        connection = self._connection.value or await self._next_connection()
        if len(self._streams) >= MOST_STREAMS_IN_ALL:
            raise ConnectionRefusedError(f"this node has {MOST_STREAMS_IN_ALL} connections already")
        job = self._jobs.setdefault(key, _JobInUse())
        most = MOST_STREAMS[socket_name]
        if job.streams[socket_name] >= most:
            raise ConnectionRefusedError(f"the pod's job has {most} such connections already")
        job.streams[socket_name] += 1
        number = next(self._numbers)
        forget = partial(self._forget_stream, number, key, socket_name)
        stream = JobStream(connection, number, SendWindow(job.window), forget)
        self._streams[number] = stream
        stream.send_frame(FrameKind.OPEN, encode_destination(key, socket_name))
        return stream

    async def _next_connection(self) -> LoginConnection:
        with anyio.move_on_after(_RECONNECTION_WAIT):
            async for connection in self._connection:
                if connection and connection is self._connection.value:
                    return connection
        raise LinkError(_NO_CONNECTION)

    def _forget_stream(self, number: int, key: str, socket_name: SocketName) -> None:
        del self._streams[number]
        job = self._jobs[key]
        job.streams[socket_name] -= 1
        if not job.streams.total():
            del self._jobs[key]

    async def _call(self, name: str, /, **arguments: object) -> Any:
        """Return the result of a call to the helper, or raise LinkError or CallError."""
        connection = self._connection.value
        if not connection:
            raise LinkError(_NO_CONNECTION)
        number = next(self._numbers)
        answered = anyio.Event()
        self._waiting[number] = answered
        try:
            connection.send(Frame(FrameKind.CALL, 0, encode_call(number, name, arguments)))
            await answered.wait()
        finally:
            del self._waiting[number]
            answer = self._answers.pop(number, None)
        if not answer:
            raise LinkError(LOST)
        if answer.error:
            raise answer.error
        return answer.result

    async def _read_forever(self, connection: LoginConnection) -> None:
        """Hand each frame to its stream or its caller. Drop it if that has gone meanwhile."""
        while True:
            for frame in await connection.receive():
                if frame.kind is FrameKind.CALL:
                    self._take_answer(frame.payload)
                elif frame.stream in self._streams:
                    self._streams[frame.stream].take_frame(frame)

    def _take_answer(self, line: bytes) -> None:
        answer = decode_answer(json.loads(line))
        if answer and answer.number in self._waiting:
            self._answers[answer.number] = answer
            self._waiting[answer.number].set()
