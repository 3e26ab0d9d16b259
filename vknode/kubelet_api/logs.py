"""`kubectl logs`: every option, applied to whatever a provider yields."""

import io
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import aclosing
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import lru_cache, partial

import anyio
from aiohttp import web

from vknode import clock
from vknode.contract.access import LogChunk, LogOptions
from vknode.errors import ungrouped

_Chunks = AsyncGenerator[LogChunk, None]
Source = Callable[[LogOptions], _Chunks]

_HEAD_WAIT = 0.5
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_LOOK_BACK = timedelta(seconds=1)


@dataclass(frozen=True)
class LogQuery:
    options: LogOptions
    timestamps: bool = False
    limit: int | None = None

    @classmethod
    def of(cls, query: Mapping[str, str]) -> "LogQuery":
        def switch(name: str) -> bool:
            return query.get(name, "").lower() in ("true", "1")

        def number(name: str, least: int) -> int | None:
            if name in query and int(query[name]) < least:
                raise ValueError(f"{name} must be at least {least}")
            return int(query[name]) if name in query else None

        try:
            since = None
            if seconds := number("sinceSeconds", 1):
                now = clock.now()
                since = now - timedelta(seconds=min(seconds, now.timestamp()))
            elif "sinceTime" in query:
                since = max(_EPOCH, datetime.fromisoformat(query["sinceTime"]).astimezone(UTC))
            options = LogOptions(
                follow=switch("follow"),
                previous=switch("previous"),
                tail=number("tailLines", 0),
                since=since,
            )
            return cls(options, switch("timestamps"), number("limitBytes", 1))
        except (ValueError, OverflowError) as error:
            raise web.HTTPBadRequest(text=f"bad log options: {error}") from error


async def shaped(source: Source, query: LogQuery) -> AsyncGenerator[bytes, None]:
    """The log as the user asked for it."""
    options, room = query.options, query.limit
    if query.timestamps:  # a line's stamp depends on the lines before it, so those are read too
        options = replace(options, tail=None, since=options.since and options.since - _LOOK_BACK)

    def read(*, follow: bool, stamped: bool) -> _Chunks:
        return _since(source(replace(options, follow=follow)), query.options.since, stamped)

    final = partial(read, follow=options.follow, stamped=query.timestamps)
    first = partial(read, follow=False, stamped=False)
    lines = query.options.tail
    async with aclosing(final() if lines is None else _tail(first, final, lines)) as chunks:
        async for chunk in chunks:
            if chunk.data:
                yield chunk.data[:room]
            if room is not None and (room := room - len(chunk.data)) <= 0:
                return


async def _since(chunks: _Chunks, since: datetime | None, stamped: bool) -> _Chunks:
    """Stamps strictly increase: lines that share a time are a nanosecond apart."""
    stamp, at_line_start = 0, True
    async with aclosing(chunks):
        async for chunk in chunks:
            if not chunk.data:
                continue
            if stamped:
                time = ((chunk.time or clock.now()).astimezone(UTC) - _EPOCH) // _MICROSECOND * 1000
                stamped_lines = []
                for line in io.BytesIO(chunk.data):
                    if at_line_start:
                        stamp = max(stamp + 1, time)
                        line = b"%s.%09dZ %s" % (_second(stamp // 10**9), stamp % 10**9, line)
                    stamped_lines.append(line)
                    at_line_start = line.endswith(b"\n")
                chunk = replace(chunk, data=b"".join(stamped_lines))
            if since and chunk.time and chunk.time < since:
                at_line_start = True  # so that the rest of a line that was cut has a stamp
            else:
                yield chunk


@lru_cache(1)
def _second(unix_time: int) -> bytes:
    return f"{_EPOCH + timedelta(seconds=unix_time):%Y-%m-%dT%H:%M:%S}".encode()


async def _tail(first: Callable[[], _Chunks], final: Callable[[], _Chunks], lines: int) -> _Chunks:
    """Count the lines, then read again and skip, so that the log is never buffered."""
    for attempts_left in (2, 1, 0):
        count, beginning = await _count_lines(first())
        skip, at_start = max(0, count - lines), True
        async with aclosing(final()) as chunks:
            async for chunk in chunks:
                if at_start and skip and chunk.time != beginning:  # it was rotated meanwhile
                    if attempts_left:
                        break
                    skip = 0
                *skipped, rest = chunk.data.split(b"\n", skip)
                skip, at_start = skip - len(skipped), False
                if not skip:
                    yield replace(chunk, data=rest)
            else:
                return


async def _count_lines(chunks: _Chunks) -> tuple[int, datetime | None]:
    """The number of lines, and the time of the first."""
    lines, last, times = 0, b"\n", list[datetime | None]()
    async with aclosing(chunks):
        async for chunk in chunks:
            lines, last = lines + chunk.data.count(b"\n"), chunk.data[-1:] or last
            times = times or [chunk.time]
    return lines + (last != b"\n"), next(iter(times), None)


async def send_log(request: web.Request, pieces: AsyncIterator[bytes]) -> web.StreamResponse:
    """An error before the headers is the response. A later one aborts the connection."""
    response = web.StreamResponse(headers={"Content-Type": "text/plain"})

    async def begin_even_if_quiet() -> None:
        await anyio.sleep(_HEAD_WAIT)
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
