"""`kubectl logs`: every option, applied to whatever a provider yields.

A provider is told the options so that it can skip work, but it need not apply them, and it may cut
its log into chunks anywhere. So the chunks pass through a chain of generators here. `_selected`
drops what is not wanted and adds timestamps, `_tail` tells it how many lines to drop, and `shaped`
stops at the limit on bytes. `send_log` writes the result. No step holds more than one chunk.
"""

import io
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import aclosing
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Self, TypeAlias

import anyio
from aiohttp import web

from vknode.contract.access import LogChunk, LogOptions
from vknode.errors import ungrouped
from vknode.system import clock

_Chunks: TypeAlias = AsyncGenerator[LogChunk, None]
ReadLog: TypeAlias = Callable[[LogOptions], _Chunks]
"""This reads one container's log from its provider. It may be called several times."""

_HEADERS_WAIT = 0.5
_TAIL_ATTEMPTS = 3
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_NANOSECONDS_PER_MICROSECOND = 1000
_NANOSECONDS_PER_SECOND = 10**9
_LOOK_BACK = timedelta(seconds=1)


@dataclass(frozen=True)
class LogQuery:
    """A log query is what the user has asked for. Only its `options` go to the provider."""

    options: LogOptions
    timestamps: bool = False
    limit: int | None = None
    """The answer has at most this many bytes."""

    @classmethod
    def of(cls, query: Mapping[str, str]) -> Self:
        """Read the query of a request, or raise HTTPBadRequest."""
        try:
            since = _earliest_time(query)
            options = LogOptions(
                follow=_switch(query, "follow"),
                previous=_switch(query, "previous"),
                tail=_number(query, "tailLines", least=0),
                since=since,
            )
            limit = _number(query, "limitBytes", least=1)
        except (ValueError, OverflowError) as error:
            raise web.HTTPBadRequest(text=f"bad log options: {error}") from error
        return cls(options, _switch(query, "timestamps"), limit)


def _switch(query: Mapping[str, str], name: str) -> bool:
    return query.get(name, "").lower() in ("true", "1")


def _number(query: Mapping[str, str], name: str, *, least: int) -> int | None:
    if name not in query:
        return None
    number = int(query[name])
    if number < least:
        raise ValueError(f"{name} must be at least {least}")
    return number


def _earliest_time(query: Mapping[str, str]) -> datetime | None:
    """Return the time from which a query wants the log, if any. It is never before 1970."""
    seconds = _number(query, "sinceSeconds", least=1)
    if seconds:
        now = clock.now()
        return now - timedelta(seconds=min(seconds, now.timestamp()))
    if "sinceTime" in query:
        given = datetime.fromisoformat(query["sinceTime"]).astimezone(UTC)
        return max(_EPOCH, given)
    return None


async def shaped(read_log: ReadLog, query: LogQuery) -> AsyncGenerator[bytes, None]:
    """Yield the bytes of a log, as the user has asked for them."""
    options = await _options_for_provider(read_log, query)
    since = query.options.since

    def read_to_count() -> _Chunks:
        return _selected(read_log(replace(options, follow=False)), since, 0, stamped=False)

    def read_to_send(to_skip: int) -> _Chunks:
        return _selected(read_log(options), since, to_skip, stamped=query.timestamps)

    if query.options.tail is None:
        chunks = read_to_send(0)
    else:
        chunks = _tail(read_to_count, read_to_send, query.options.tail)
    room = query.limit
    async with aclosing(chunks):
        async for chunk in chunks:
            if chunk.data:
                yield chunk.data[:room]
            if room is not None:
                room -= len(chunk.data)
                if room <= 0:
                    return


async def _options_for_provider(read_log: ReadLog, query: LogQuery) -> LogOptions:
    """Return the options by which a provider may skip parts of its log."""
    options = query.options
    if not query.timestamps:
        return options
    since = options.since
    if options.tail is not None:
        of_tail = replace(options, follow=False, tail=max(1, options.tail))
        async with aclosing(read_log(of_tail)) as chunks:
            first = await anext(chunks, None)
        if first and first.time:
            since = max(first.time.astimezone(UTC), since or _EPOCH)
    # A line's stamp depends on the lines just before it, so those are read too.
    if since:
        since = max(_EPOCH, since - _LOOK_BACK)
    return replace(options, tail=None, since=since)


async def _selected(
    chunks: _Chunks, since: datetime | None, to_skip: int, *, stamped: bool
) -> _Chunks:
    """Yield the chunks that are not known to be older than `since`, with timestamps if asked.

    The first lines of those are left out, `to_skip` of them. That may leave a chunk empty.
    """
    stamper = _LineStamper()
    async with aclosing(chunks):
        async for chunk in chunks:
            if not chunk.data:
                continue
            if since and chunk.time and chunk.time < since:
                stamper.pass_over(chunk.data, chunk.time)
                stamper.at_line_start = True  # so that the rest of a line that was cut has a stamp
                continue
            if to_skip:
                skipped = _first_lines(chunk.data, to_skip)
                to_skip -= skipped.count(b"\n")
                stamper.pass_over(skipped, chunk.time)
                chunk = replace(chunk, data=chunk.data[len(skipped) :])
            yield stamper.stamp(chunk) if stamped else chunk


def _first_lines(data: bytes, count: int) -> bytes:
    """Return so many lines from the start of some data, or all of it if it has fewer newlines."""
    if data.count(b"\n") < count:
        return data
    *_, rest = data.split(b"\n", count)
    return data[: len(data) - len(rest)]


class _LineStamper:
    """This puts a timestamp before each line of one log, wherever its chunks are cut.

    The stamps strictly increase: lines that share a time are a nanosecond apart.
    """

    def __init__(self) -> None:
        self.at_line_start = True
        self._latest = 0  # in nanoseconds since 1970

    def stamp(self, chunk: LogChunk) -> LogChunk:
        written_at = _unix_nanoseconds(chunk.time or clock.now())
        lines = []
        for line in io.BytesIO(chunk.data):  # unlike `splitlines`, this splits only at \n
            if self.at_line_start:
                self._latest = max(self._latest + 1, written_at)
                second, nanosecond = divmod(self._latest, _NANOSECONDS_PER_SECOND)
                line = b"%s.%09dZ %s" % (_format_second(second), nanosecond, line)
            lines.append(line)
            self.at_line_start = line.endswith(b"\n")
        return replace(chunk, data=b"".join(lines))

    def pass_over(self, data: bytes, time: datetime | None) -> None:
        """Use up the stamps that some output would have had, without writing them."""
        lines_begun = int(self.at_line_start) + data.count(b"\n", 0, -1)
        if lines_begun:
            first_stamp = max(self._latest + 1, _unix_nanoseconds(time or clock.now()))
            self._latest = first_stamp + lines_begun - 1
        self.at_line_start = data.endswith(b"\n")


def _unix_nanoseconds(moment: datetime) -> int:
    microseconds = (moment.astimezone(UTC) - _EPOCH) // _MICROSECOND
    return microseconds * _NANOSECONDS_PER_MICROSECOND


@lru_cache(1)  # lines in a row mostly share their second
def _format_second(unix_time: int) -> bytes:
    moment = _EPOCH + timedelta(seconds=unix_time)
    return f"{moment:%Y-%m-%dT%H:%M:%S}".encode()


async def _tail(
    read_to_count: Callable[[], _Chunks], read_to_send: Callable[[int], _Chunks], lines: int
) -> _Chunks:
    """Yield the last lines of a log, and whatever follows them.

    The log is read twice, so that it is never buffered: once to count its lines, and again to skip
    the surplus. If the second reading begins at another time, the log was rotated in between and
    the count is wrong. Then both are repeated, and the last attempt sends all that there is.
    """
    for attempts_left in reversed(range(_TAIL_ATTEMPTS + 1)):
        to_skip = 0
        first_time = None
        if attempts_left:
            count, first_time = await _count_lines(read_to_count())
            to_skip = max(0, count - lines)
        is_first_chunk = True
        async with aclosing(read_to_send(to_skip)) as chunks:
            async for chunk in chunks:
                was_rotated = is_first_chunk and chunk.time != first_time
                is_first_chunk = False
                if was_rotated and to_skip:
                    break
                yield chunk
            else:
                return


async def _count_lines(chunks: _Chunks) -> tuple[int, datetime | None]:
    """Return the number of lines in a log, and the time of its first chunk."""
    count = 0
    first_time = None
    is_first_chunk = True
    ends_within_a_line = False
    async with aclosing(chunks):
        async for chunk in chunks:
            if is_first_chunk:
                first_time = chunk.time
                is_first_chunk = False
            count += chunk.data.count(b"\n")
            if chunk.data:
                ends_within_a_line = not chunk.data.endswith(b"\n")
    if ends_within_a_line:
        count += 1
    return count, first_time


async def send_log(request: web.Request, pieces: AsyncIterator[bytes]) -> web.StreamResponse:
    """Stream a log as the response to a request.

    The headers wait a moment for the first piece, so that an early error can still be the response.
    A later error aborts the connection, so that the client does not take the log for complete.
    """
    response = web.StreamResponse(headers={"Content-Type": "text/plain"})

    async def begin_even_if_quiet() -> None:
        await anyio.sleep(_HEADERS_WAIT)
        await response.prepare(request)

    try:
        with ungrouped():
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(begin_even_if_quiet)
                async for piece in pieces:
                    await response.prepare(request)
                    await response.write(piece)
                tasks.cancel_scope.cancel()
    except Exception:
        if response.prepared and request.transport:
            request.transport.abort()
        raise
    return response
