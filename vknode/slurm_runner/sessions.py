"""Exec, attach and port-forward, from the runner's side. Later agents must speak this.

`srun` runs `bridge` in the job, which joins its input and output to the runner's socket. Each
message is a line of JSON, since Slurm buffers by lines. Data is in base64.

    runner   {"ready": true}
    agent    {"container": NAME, "command": […] or null to attach, "stdin": B, "tty": B}
             or {"port": N}, which is answered by {"ready": true} once it is connected
    agent    {"stdin": DATA}, {"stdin": null} at its end, {"size": [COLUMNS, ROWS]}
    runner   {"stdout": DATA}, {"stderr": DATA}, and at last {"exit": CODE} or {"error": TEXT}
"""

import json
import os
import socket
import sys
import threading
from base64 import b64decode, b64encode
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import anyio
from anyio.abc import ByteSendStream, ByteStream
from anyio.streams.buffered import BufferedByteReceiveStream

from vknode.concurrency.broadcast import Broadcast
from vknode.contract.access import Streams
from vknode.contract.provider import Provider
from vknode.contract.run import Run
from vknode.errors import explain

_SOCKET = "control"  # in the working directory, whose path is too long for a socket's address
_LINE_LIMIT = 4 * 2**20
_LAST_OUTPUT_TIMEOUT = 5
_BROKEN = (anyio.BrokenResourceError, anyio.ClosedResourceError, anyio.IncompleteRead)


def bridge() -> None:
    peer = socket.socket(socket.AF_UNIX)
    peer.connect(_SOCKET)

    def forward() -> None:
        with suppress(OSError):
            while data := os.read(0, 65536):
                peer.sendall(data)
            peer.shutdown(socket.SHUT_RDWR)

    threading.Thread(target=forward, daemon=True).start()
    with suppress(OSError):
        while data := peer.recv(65536):
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()


@asynccontextmanager
async def serving(provider: Provider, run: Run) -> AsyncIterator[None]:
    """At the end, sessions get a moment to deliver their last output."""
    listener = await anyio.create_unix_listener(_SOCKET)
    async with listener, anyio.create_task_group() as sessions:
        async with anyio.create_task_group() as accepting:
            accepting.start_soon(
                listener.serve, lambda stream: _Session(stream).serve(provider, run), sessions
            )
            yield
            accepting.cancel_scope.cancel()
        sessions.cancel_scope.deadline = anyio.current_time() + _LAST_OUTPUT_TIMEOUT


class _Session:
    def __init__(self, stream: ByteStream) -> None:
        self._stream, self._lines = stream, BufferedByteReceiveStream(stream)
        self._sending = anyio.Lock()
        self._size = Broadcast((80, 24))
        self._feed, self._stdin = anyio.create_memory_object_stream[bytes](16)

    async def serve(self, provider: Provider, run: Run) -> None:
        """It lasts until the agent hangs up, so that srun has passed everything on."""
        with suppress(Exception), self._feed, self._stdin:  # no session may end the pod
            async with self._stream, anyio.create_task_group() as tasks:
                await self.send(ready=True)
                request = await self._receive()
                tasks.start_soon(self._read_input, tasks.cancel_scope)
                try:
                    await self.send(exit=await self._perform(provider, run, request))
                except Exception as error:
                    await self.send(error=explain(error))
                self._stdin.close()

    async def send(self, **message: object) -> None:
        async with self._sending:
            await self._stream.send(json.dumps(message).encode() + b"\n")

    async def _receive(self) -> Any:
        return json.loads(await self._lines.receive_until(b"\n", _LINE_LIMIT))

    async def _read_input(self, session: anyio.CancelScope) -> None:
        with suppress(*_BROKEN):
            while message := await self._receive():
                if "size" in message:
                    self._size.set(tuple(message["size"]))
                elif message["stdin"] is None:
                    self._feed.close()
                else:
                    with suppress(anyio.BrokenResourceError):  # the command has ended
                        await self._feed.send(b64decode(message["stdin"]))
        session.cancel()

    async def _perform(self, provider: Provider, run: Run, request: dict[str, Any]) -> int:
        if "port" in request:
            return await self._forward(await provider.port_forward(run, request["port"]))
        run = replace(run, container=request["container"])
        streams = Streams(
            stdin=BufferedByteReceiveStream(self._stdin) if request["stdin"] else None,
            stdout=_Output(self, "stdout"),
            stderr=_Output(self, "stderr"),
            tty=request["tty"],
            terminal_size=self._size,
        )
        if request["command"] is not None:
            return await provider.exec(run, request["command"], streams)
        await provider.attach(run, streams)
        return 0

    async def _forward(self, peer: ByteStream) -> int:
        async def send_input() -> None:
            with suppress(OSError, *_BROKEN):
                async for data in self._stdin:
                    await peer.send(data)
                await peer.send_eof()

        async with peer, anyio.create_task_group() as tasks:
            await self.send(ready=True)
            tasks.start_soon(send_input)
            async for data in peer:
                await _Output(self, "stdout").send(data)
            tasks.cancel_scope.cancel()
        return 0


@dataclass
class _Output(ByteSendStream):
    session: _Session
    name: str

    async def send(self, item: bytes) -> None:
        await self.session.send(**{self.name: b64encode(item).decode()})

    async def aclose(self) -> None:
        pass
