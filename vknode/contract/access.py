"""What passes between a user and a running container: logs, terminals and usage."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime

from anyio.abc import ByteReceiveStream, ByteSendStream

from vknode.concurrency.broadcast import Broadcast


@dataclass(frozen=True, kw_only=True, slots=True)
class LogOptions:
    """This says which log is wanted. `tail` and `since` only save work: vknode applies them too."""

    follow: bool = False
    """If True, go on until the container has ended."""
    previous: bool = False
    """If True, give the log from before the back end's own latest restart of the container."""
    tail: int | None = None
    since: datetime | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class LogChunk:
    """This is a piece of a log, newlines included: a line, several, or part of one."""

    data: bytes
    time: datetime | None = None
    """This is when the piece was written, if that is known."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Streams:
    """This is the user's end of an exec or an attach. Sending waits for a user who is slow."""

    stdin: ByteReceiveStream | None
    stdout: ByteSendStream
    stderr: ByteSendStream
    tty: bool = False
    terminal_size: Broadcast[tuple[int, int]] = field(default_factory=lambda: Broadcast((80, 24)))
    """This holds the number of columns, and then that of rows."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Usage:
    """This is what a container or a node uses."""

    cpu_seconds: float
    """This is the total since the start."""
    memory_bytes: int
    """This is the working set at present."""
    cpu_cores: float | None = None
    """Give the present rate of use if you know it. Otherwise it follows from two readings."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Stats:
    """This is the usage of one node and of its containers."""

    containers: Mapping[tuple[str, str], Usage] = field(default_factory=dict)
    """The key of each container is `(run.key, run.container)`."""
    node: Usage | None = None
    """None stands for the sum of the containers."""
