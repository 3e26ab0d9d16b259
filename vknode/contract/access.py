"""What passes between a user and a running container: logs, terminals and usage."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime

from anyio.abc import ByteReceiveStream, ByteSendStream

from vknode.concurrency.broadcast import Broadcast


@dataclass(frozen=True, kw_only=True, slots=True)
class LogOptions:
    """`tail` and `since` only save work: vknode applies them again to what you yield."""

    follow: bool = False
    """Go on until the container has ended."""
    previous: bool = False
    """The log from before the back end's own latest restart, if it reports `restarts`."""
    tail: int | None = None
    since: datetime | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class LogChunk:
    """A piece of a log, newlines included: a line, several, or part of one."""

    data: bytes
    time: datetime | None = None
    """When it was written, if that is known."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Streams:
    """The user's end of an exec or an attach. Sending waits while the user is slow to read."""

    stdin: ByteReceiveStream | None
    stdout: ByteSendStream
    stderr: ByteSendStream
    tty: bool = False
    terminal_size: Broadcast[tuple[int, int]] = field(default_factory=lambda: Broadcast((80, 24)))
    """Columns and rows."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Usage:
    cpu_seconds: float
    """In all, since the start."""
    memory_bytes: int
    """The working set, now."""
    cpu_cores: float | None = None
    """The rate of use now, if the back end knows it. Otherwise it follows from two readings."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Stats:
    containers: Mapping[tuple[str, str], Usage] = field(default_factory=dict)
    """By `(run.key, run.container)`."""
    node: Usage | None = None
    """None stands for the sum of the containers."""
