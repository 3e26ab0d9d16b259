"""One container as the agent sees it: a directory, and the shim that listens in it.

The agent keeps nothing about a container in memory, so a later agent finds the same facts. The
container is alive while something listens on its socket, and `status.json` says the rest.
`shim/main.py` has the other end of the socket, and defines the requests.

    control                     the shim's socket
    status.json, spare.N        how the container began and ended, and room for that
    log.N                       its output
    work, root, temporary-N     the files that it writes
"""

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
from vknode.host.pipes import Pipe
from vknode.host.shim import main as shim
from vknode.host.status import Status, read_status
from vknode.system.disks import bytes_in
from vknode.system.trees import remove_tree

_WRITABLE = ("work", "root", "temporary-*")
_BACKLOG = 1024
_MOST_STREAMS = 3
PYTHON_FLAGS = ("-I", "-S", "-X", "utf8")
"""A shim or a gateway is isolated from the user's Python settings, and loads no site packages."""
# Python itself may need this to start, as it does on many clusters.
_INHERITED_VARIABLES = {"LD_LIBRARY_PATH"}


@dataclass(frozen=True)
class ShimAnswer:
    """This is what a shim has answered to a request."""

    fields: dict[str, Any]
    ends: list[Pipe]
    """These are the streams that came with the answer: an input first, and then any outputs."""
    connection: Pipe
    """The exit code of an exec arrives here, and closing this kills the exec."""


class HostContainer:
    """This is a handle on the container that has a directory, whether or not it has started.

    `on_invalid_status` is called by each `state` that finds `status.json` damaged.
    """

    def __init__(
        self, directory: Path, on_invalid_status: Callable[[str], None] = lambda problem: None
    ) -> None:
        self.directory = directory
        self._status_file = directory / "status.json"
        self._on_invalid_status = on_invalid_status

    async def launch(self, config: dict[str, Any]) -> None:
        """Start a shim, and return once it has started the command or recorded that it cannot.

        The socket listens before the shim starts, so a starting container counts as alive.
        """
        passed = [*config.get("descriptors", ()), *config.get("echo", ())]
        with socket.socket(socket.AF_UNIX) as listener:
            with self._address() as address:
                await anyio.Path(address).unlink(missing_ok=True)
                listener.bind(address)
            listener.listen(_BACKLOG)
            done = await anyio.run_process(
                [sys.executable, *PYTHON_FLAGS, shim.__file__, str(listener.fileno())],
                input=json.dumps(config).encode(),
                cwd=self.directory,
                env=variables_for_python(),
                pass_fds=[listener.fileno(), *passed],
                start_new_session=True,
                check=False,
            )
        if done.stderr:
            end_of_traceback = done.stderr.decode().splitlines()[-1]
            raise RuntimeError(f"the shim failed: {end_of_traceback}")

    def state(self) -> State:
        """Return the container's state. An end has no exit code if no shim saw it. This blocks."""
        is_alive = self.alive()  # this comes first, since a shim records the end before it exits
        status, problem = read_status(self._status_file)
        if problem:
            self._on_invalid_status(problem)

        handle = self.directory.name
        if not status:
            return Running(handle=handle) if is_alive else Gone()
        started_at = _as_datetime(status.started_at)
        if status.exit_code is not None:
            return Ended(
                exit_code=status.exit_code,
                reason=_reason_for_end(status),
                message=status.error or "",
                started_at=started_at,
                finished_at=_as_datetime(status.finished_at),
                handle=handle,
            )
        if is_alive:
            return Running(started_at=started_at, handle=handle)
        message = problem or "its shim was killed, or the host restarted"
        return Ended(message=message, started_at=started_at)

    def status(self) -> Status:
        """Return the valid fields that the shim has recorded so far. This blocks."""
        status, _ = read_status(self._status_file)
        return status or Status()

    def alive(self) -> bool:
        """Say whether a shim listens on the container's socket."""
        try:
            self.connect().close()
        except ConnectionRefusedError:
            return False
        except BlockingIOError:
            pass  # its backlog is full, so it is listening
        return True

    def connect(self) -> socket.socket:
        """Connect to the shim. Raises ConnectionRefusedError if there is none, and only then."""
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
    async def request(self, **fields: object) -> AsyncIterator[ShimAnswer]:
        """Send the shim a request, and keep its answer's streams open for the block.

        Raises ProcessLookupError if the container is not running.
        """
        try:
            with self.connect() as peer:
                connection = Pipe(peer.fileno())
                await connection.send(json.dumps(fields).encode() + b"\n")
                await anyio.wait_readable(peer)
                # Nothing is awaited from here to the `try`, so no cancellation leaks a descriptor.
                first_byte, descriptors, _, _ = socket.recv_fds(peer, 1, _MOST_STREAMS)
                ends = [Pipe(descriptor) for descriptor in descriptors]
                try:
                    line = await _complete_line(first_byte, connection)
                    yield ShimAnswer(json.loads(line), ends, connection)
                finally:
                    for end in ends:
                        end.close()
        except ConnectionError as error:
            raise ProcessLookupError("the container is not running") from error

    def disk_usage(self) -> int:
        """Return the bytes of the container's log and of the files that it wrote. This blocks."""
        paths = [*self.directory.glob("log.*"), *self._written_paths()]
        return sum(map(bytes_in, paths))

    def remove_files(self) -> None:
        """Remove what an ended container has written, except its log. This blocks."""
        for path in self._written_paths():
            remove_tree(path)

    def _written_paths(self) -> list[Path]:
        return [path for pattern in _WRITABLE for path in self.directory.glob(pattern)]

    @contextmanager
    def _address(self) -> Iterator[str]:
        """Give a short path to the socket, whose real path is too long for a socket address."""
        if sys.platform == "linux":  # this way needs no room on any disk
            descriptor = os.open(self.directory, os.O_PATH)
            try:
                yield f"/proc/self/fd/{descriptor}/control"
            finally:
                os.close(descriptor)
        else:
            with tempfile.TemporaryDirectory() as short:
                Path(short, "c").symlink_to(self.directory)
                yield f"{short}/c/control"


def variables_for_python() -> dict[str, str]:
    """Return the whole environment of a shim or a gateway."""
    return {name: os.environ[name] for name in _INHERITED_VARIABLES if name in os.environ}


async def _complete_line(first_byte: bytes, connection: Pipe) -> bytes:
    """Read the rest of a line. This goes byte by byte, since an exit code may follow it."""
    line = b""
    byte = first_byte
    while byte:
        line += byte
        if byte == b"\n":
            return line
        byte = await connection.receive(1)
    raise ConnectionResetError


def _reason_for_end(status: Status) -> str:
    if status.error is not None:
        return "StartError"
    if status.out_of_memory:
        return "OOMKilled"
    return ""


def _as_datetime(timestamp: float | None) -> datetime | None:
    if not timestamp:
        return None
    return datetime.fromtimestamp(timestamp, UTC)
