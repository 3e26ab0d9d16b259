"""`kubectl logs`: every option, applied to whatever a provider yields."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import aclosing
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

import anyio
from aiohttp import web

from vknode import clock
from vknode.contract.access import LogChunk, LogOptions
from vknode.errors import ungrouped

Source = Callable[[LogOptions], AsyncGenerator[LogChunk, None]]

_HEAD_WAIT = 0.5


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
                since = datetime.fromisoformat(query["sinceTime"]).astimezone(UTC)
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
    at_line_start = True
    whole = source(options) if options.tail is None else _tail(source, options, options.tail)
    async with aclosing(whole) as chunks:
        async for chunk in chunks:
            data = chunk.data
            if not data or (options.since and chunk.time and chunk.time < options.since):
                continue
            if query.timestamps:
                stamp = f"{(chunk.time or clock.now()).astimezone(UTC):%Y-%m-%dT%H:%M:%S.%f}000Z "
                inner = data[:-1].replace(b"\n", f"\n{stamp}".encode())
                data = stamp.encode() * at_line_start + inner + data[-1:]
            at_line_start = data.endswith(b"\n")
            yield data[:room]
            if room is not None and (room := room - len(data)) <= 0:
                return


async def _tail(source: Source, options: LogOptions, lines: int) -> AsyncGenerator[LogChunk, None]:
    """Count the lines, then read again and skip, so that the log is never buffered."""
    for attempts_left in (2, 1, 0):
        count, beginning = await _count_lines(source(replace(options, follow=False)))
        skip, first = max(0, count - lines), True
        async with aclosing(source(options)) as chunks:
            async for chunk in chunks:
                if first and skip and chunk.time != beginning:  # it was rotated meanwhile
                    if attempts_left:
                        break
                    skip = 0
                *skipped, rest = chunk.data.split(b"\n", skip)
                skip, first = skip - len(skipped), False
                if not skip:
                    yield replace(chunk, data=rest)
            else:
                return


async def _count_lines(chunks: AsyncGenerator[LogChunk, None]) -> tuple[int, datetime | None]:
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
