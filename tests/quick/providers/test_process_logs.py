"""Reading a shim's log costs what is asked for, and not what the log holds."""

import sys
import tempfile
from contextlib import aclosing
from datetime import UTC, datetime
from pathlib import Path

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vknode import LogOptions
from vknode.host.container import HostContainer
from vknode.host.logs import read_log
from vknode.host.shim.main import RECORD
from vknode.kubelet_api.logs import LogQuery, shaped

FILES = st.lists(st.lists(st.text("a\n", min_size=1, max_size=5), max_size=4), max_size=3)
HALF_A_SECOND = 500_000_000
CONFIG = {
    **dict.fromkeys(["namespaces", "user", "capabilities", "no_new_privileges"]),
    "tty": False,
    "stdin_once": False,
    "env": {},
    "cwd": "/",
    "stdin": True,
    "log_size": 1000,
    "log_files": 2,
}


def write_log(directory, files):
    """Each record is half a second later than the one before."""
    time = 0
    for number, records in enumerate(files, start=9):
        with (directory / f"log.{number}").open("wb") as file:
            for text in records:
                time += HALF_A_SECOND
                file.write(RECORD.pack(time, 1, len(text)) + text.encode())


def reader(directory, *, skips):
    async def read(options):
        passed_on = options if skips else LogOptions()
        async for _, chunk in read_log(HostContainer(directory), passed_on):
            yield chunk

    return read


async def joined(read, query):
    return b"".join([piece async for piece in shaped(read, LogQuery.of(query))])


@given(FILES, st.none() | st.integers(0, 8), st.none() | st.integers(0, 6), st.booleans())
def test_skipping_gives_what_reading_everything_gives(files, tail, since, stamps):
    query = {"timestamps": str(stamps)}
    if tail is not None:
        query["tailLines"] = str(tail)
    if since is not None:
        query["sinceTime"] = datetime.fromtimestamp(since, UTC).isoformat()
    with tempfile.TemporaryDirectory() as directory:
        write_log(Path(directory), files)
        skipping = anyio.run(joined, reader(Path(directory), skips=True), query)
        everything = anyio.run(joined, reader(Path(directory), skips=False), query)
    assert skipping == everything


@pytest.mark.real_time
async def test_a_stamped_tail_takes_only_the_last_second_from_the_log(tmp_path):
    write_log(tmp_path, [["old\n"] * 1000, ["old\n"] * 1000 + ["a\nb\n"]])
    taken = []

    async def read(options):
        async for chunk in reader(tmp_path, skips=True)(options):
            taken.append(chunk)
            yield chunk

    shown = await joined(read, {"tailLines": "1", "timestamps": "true"})
    assert (shown, len(taken)) == (b"1970-01-01T00:16:40.500000001Z b\n", 7)


@pytest.mark.real_time
async def test_a_follower_that_has_fallen_behind_skips_to_the_oldest_file(tmp_path, monkeypatch):
    monkeypatch.setattr(HostContainer, "alive", lambda self: True)
    write_log(tmp_path, [["first\n"]])
    async with aclosing(read_log(HostContainer(tmp_path), LogOptions(follow=True))) as pieces:
        await anext(pieces)
        (tmp_path / "log.9").unlink()
        (tmp_path / "log.15").write_bytes(RECORD.pack(1, 1, 5) + b"late\n")
        with anyio.fail_after(30):
            _, chunk = await anext(pieces)
    assert chunk.data == b"late\n"


@pytest.mark.real_time
async def test_followers_of_a_silent_log_poll_only_when_the_shim_has_too_many(
    tmp_path, monkeypatch
):
    container = HostContainer(tmp_path)
    command = [sys.executable, "-uc", "print('a'); input(); print('b')"]
    await container.launch(CONFIG | {"command": command})
    polled = set()
    alive = HostContainer.alive
    monkeypatch.setattr(HostContainer, "alive", lambda self: polled.add(self) or alive(self))
    outputs = []

    async def follow(*, task_status):
        output = b""
        async with aclosing(read_log(HostContainer(tmp_path), LogOptions(follow=True))) as pieces:
            async for _, chunk in pieces:
                output += chunk.data
                if output == b"a\n":
                    task_status.started()
        outputs.append(output)

    with anyio.fail_after(60):
        async with anyio.create_task_group() as followers:
            try:
                for _ in range(258):
                    await followers.start(follow)
                await anyio.sleep(0.3)
                pollers = len(polled)
            finally:
                async with container.request(attach=True) as answer:
                    await answer.ends[0].send(b"\n")
    assert (pollers, outputs) == (2, [b"a\nb\n"] * 258)
