"""One container as the agent sees it: a directory, and the shim that listens in it."""

import json
import os
import socket
import sys
import tempfile
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import anyio

from vknode.contract.state import Ended, Gone, Running, State
from vknode.providers.process import shim
from vknode.providers.process.pipes import Pipe
from vknode.providers.process.status import Status, read_status


@dataclass(frozen=True)
class Response:
    fields: dict[str, Any]
    ends: list[Pipe]
    connection: Pipe


class Container:
    def __init__(
        self, directory: Path, on_invalid_status: Callable[[str], None] = lambda problem: None
    ) -> None:
        """`on_invalid_status` is called by each `state` that finds `status.json` damaged."""
        self.directory = directory
        self._status_file = directory / "status.json"
        self._on_invalid_status = on_invalid_status

    async def launch(self, config: dict[str, Any]) -> None:
        """The socket listens before the shim starts, so a starting container counts as alive."""
        with socket.socket(socket.AF_UNIX) as listener:
            with self._address() as address:
                await anyio.Path(address).unlink(missing_ok=True)
                listener.bind(address)
            listener.listen(1024)
            done = await anyio.run_process(
                [sys.executable, "-I", "-S", "-X", "utf8", shim.__file__, str(listener.fileno())],
                input=json.dumps(config).encode(),
                cwd=self.directory,
                env={name: os.environ[name] for name in os.environ.keys() & {"LD_LIBRARY_PATH"}},
                pass_fds=[listener.fileno()],
                start_new_session=True,
                check=False,
            )
        if done.stderr:
            raise RuntimeError(f"the shim failed: {done.stderr.decode().splitlines()[-1]}")

    def state(self) -> State:
        """This blocks."""
        alive = self.alive()  # first, since a shim records the end before it exits
        status, problem = read_status(self._status_file)
        if problem:
            self._on_invalid_status(problem)
        if not status:
            return Running(handle=self.directory.name) if alive else Gone()
        began = _time(status.started_at)
        if status.exit_code is not None:
            return Ended(
                exit_code=status.exit_code,
                reason="" if status.error is None else "StartError",
                message=status.error or "",
                started_at=began,
                finished_at=_time(status.finished_at),
                handle=self.directory.name,
            )
        if alive:
            return Running(started_at=began, handle=self.directory.name)
        message = problem or "its shim was killed, or the host restarted"
        return Ended(message=message, started_at=began)

    def alive(self) -> bool:
        try:
            self.connect().close()
        except ConnectionRefusedError:
            return False
        except BlockingIOError:
            pass  # its backlog is full, so it is listening
        return True

    def connect(self) -> socket.socket:
        """Raises ConnectionRefusedError if there is no shim, and only then."""
        peer = socket.socket(socket.AF_UNIX)
        peer.setblocking(False)
        try:
            with self._address() as address:
                peer.connect(address)
        except OSError as error:
            peer.close()
            if isinstance(error, FileNotFoundError):
                raise ConnectionRefusedError from error
            raise
        return peer

    @asynccontextmanager
    async def request(self, **fields: object) -> AsyncIterator[Response]:
        """Raises ProcessLookupError if the container is not running."""
        try:
            with self.connect() as peer:
                connection = Pipe(peer.fileno())
                await connection.send(json.dumps(fields).encode() + b"\n")
                await anyio.wait_readable(peer)
                line, numbers, _, _ = socket.recv_fds(peer, 1, 3)
                ends = [Pipe(number) for number in numbers]
                try:
                    while line and not line.endswith(b"\n"):  # byte by byte: an exit code follows
                        line = line + byte if (byte := await connection.receive(1)) else b""
                    if not line:
                        raise ConnectionResetError
                    yield Response(json.loads(line), ends, connection)
                finally:
                    for end in ends:
                        end.close()
        except ConnectionError as error:
            raise ProcessLookupError("the container is not running") from error

    def status(self) -> Status:
        """This blocks."""
        return read_status(self._status_file)[0] or Status()

    @contextmanager
    def _address(self) -> Iterator[str]:
        """A short path to the socket, whose real path is too long for a socket address."""
        if sys.platform == "linux":  # this way needs no room on any disk
            number = os.open(self.directory, os.O_PATH)
            try:
                yield f"/proc/self/fd/{number}/control"
            finally:
                os.close(number)
        else:
            with tempfile.TemporaryDirectory() as short:
                Path(short, "c").symlink_to(self.directory)
                yield f"{short}/c/control"


def _time(seconds: float | None) -> datetime | None:
    return datetime.fromtimestamp(seconds, UTC) if seconds else None
