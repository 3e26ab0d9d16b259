from datetime import UTC, datetime

import anyio
import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from vknode import LogChunk
from vknode.kubelet_api.logs import LogQuery, shaped

TIME = datetime(2030, 1, 1, tzinfo=UTC)


@given(st.lists(st.text("a\n", max_size=5)), st.integers(0, 6), st.integers(1, 200), st.booleans())
def test_options_give_the_same_however_a_provider_cuts_its_log(pieces, tail, limit, stamps):
    async def source(options):
        for piece in pieces:
            yield LogChunk(data=piece.encode(), time=TIME)

    async def read():
        query = {"tailLines": str(tail), "limitBytes": str(limit), "timestamps": str(stamps)}
        return b"".join([piece async for piece in shaped(source, LogQuery.of(query))]).decode()

    lines = "".join(pieces).splitlines(keepends=True)
    lines = [f"2030-01-01T00:00:00.{n:09}Z " * stamps + line for n, line in enumerate(lines)]
    assert anyio.run(read) == "".join(lines[-tail:] if tail else [])[:limit]


async def test_timestamps_strictly_increase_and_are_the_same_in_every_read():
    async def source(options):
        """It skips what it may, and its clock steps back."""
        times = [TIME.replace(second=1, microsecond=n) for n in (0, 1, 0)]
        chunks = [LogChunk(data=b"line\n" * 1500, time=time) for time in times]
        for chunk in chunks[-1:] if options.tail else chunks:
            yield chunk

    async def read(**query):
        pieces = shaped(source, LogQuery.of({"timestamps": "true", **query}))
        return b"".join([piece async for piece in pieces]).splitlines()

    whole = await read()
    assert (len(whole), whole) == (4500, sorted(set(whole)))
    assert await read(tailLines="7") == whole[-7:]
    assert await read(sinceTime="2030-01-01T00:00:01.000001Z") == whole[1500:3000]


@pytest.mark.parametrize("query", [{"tailLines": "-1"}, {"limitBytes": "x"}, {"sinceTime": "soon"}])
def test_a_bad_option_is_a_400(query):
    with pytest.raises(web.HTTPBadRequest):
        LogQuery.of(query)


async def test_a_tail_survives_a_rotation_between_its_two_readings():
    firsts = iter([0, 5, 5, 5])

    async def source(options):
        for number in range(next(firsts), 10):
            yield LogChunk(data=b"%d\n" % number, time=TIME.replace(second=number))

    assert [piece async for piece in shaped(source, LogQuery.of({"tailLines": "1"}))] == [b"9\n"]
