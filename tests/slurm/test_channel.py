"""Byte streams to a job's sockets, through real SSH and srun, with the test at both of their ends.

A job's directory is shared with this machine, so the test itself can listen on a socket there.
"""

import hashlib
import random
import resource
import socket
from contextlib import AsyncExitStack, asynccontextmanager, chdir
from pathlib import Path

import anyio
import pytest
from anyio.abc import UNIXSocketStream
from anyio.streams.buffered import BufferedByteReceiveStream
from anyio.to_thread import run_sync

from tests.support.channel import KEY, linked, stand_in_job
from tests.support.waiting import until
from vknode.providers.slurm.formats.frames import (
    LARGEST_WINDOW,
    LEAST_WINDOW,
    MOST_STREAMS,
    SHARED_WINDOW,
)

pytestmark = pytest.mark.real_time

MEBIBYTE = 2**20
PATIENCE = 120
ESTABLISHED = "01"


class Channel:
    """This has a link to a job, and the listener of that job's `gateway` socket."""

    def __init__(self, link, listener, stack):
        self.link = link
        self._listener = listener
        self._stack = stack

    async def open(self):
        return await self._stack.enter_async_context(await self.link.open_stream(KEY, "gateway"))

    async def accept(self):
        await anyio.wait_readable(self._listener)
        connection, _ = self._listener.accept()
        return await self._stack.enter_async_context(await UNIXSocketStream.from_socket(connection))

    async def pair(self):
        """Returns the agent's end of a new stream, and the job's."""
        return await self.open(), await self.accept()


@pytest.fixture
def job(site):
    with stand_in_job(site, "sleep", "600") as job:
        yield job


@pytest.fixture
def channel_to(site, job):
    """Returns a function that connects to the job. Its arguments are more lines of `setup`."""

    @asynccontextmanager
    async def connect(*setup):
        config = site.config(site.shared / "work dir")
        config["setup"] += setup
        with chdir(job.directory):
            listener = socket.create_server("gateway", family=socket.AF_UNIX, backlog=100)
        (job.directory / "gateway").chmod(0o666)
        with listener, anyio.fail_after(PATIENCE):
            async with linked(config, job.directory) as link, AsyncExitStack() as stack:
                yield Channel(link, listener, stack)

    return connect


@pytest.fixture
def firewall(site):
    """The login node answers on no port that its kernel chooses, so `srun` gets other ones."""
    rule = ["iif", "lo", "ipproto", "tcp", "sport", "32768-60999", "dport", "32768-60999"]
    with site.configured("SrunPortRange=61001-62000"):
        site("ip", "rule", "add", *rule, "blackhole")
        try:
            yield
        finally:
            site("ip", "rule", "delete", *rule, "blackhole")


def bridge_of(site):
    pythons = site.hosts["c1"].processes("python3")
    (bridge,) = [process for process in pythons if process.cmdline()[-1].endswith("bridge.py")]
    return bridge


def tcp_states_of(process):
    """Returns the states of a process's sockets, which psutil cannot see on another host."""
    proc = Path(f"/proc/{process.pid}")
    files = {str(descriptor.readlink()) for descriptor in (proc / "fd").iterdir()}
    rows = [line.split() for line in (proc / "net/tcp").read_text().splitlines()]
    return [row[3] for row in rows if f"socket:[{row[9]}]" in files]


async def read_all(stream):
    return b"".join([data async for data in stream])


async def check_transfer(source, sink, size):
    """Sends every kind of byte, and then a clean end."""
    data = random.Random(size).randbytes(size)

    async def send():
        await source.send(data)
        await source.send_eof()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(send)
        received = await read_all(sink)
    assert hashlib.sha256(received).digest() == hashlib.sha256(data).digest()


async def check_both_ways(channel, size):
    near, far = await channel.pair()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(check_transfer, near, far, size)
        tasks.start_soon(check_transfer, far, near, size + 1)


class Flood:
    """This sends to readers that do not read, and counts what is taken from it."""

    PIECE = bytes(8192)

    def __init__(self):
        self.sent = 0

    async def send(self, stream, most):
        for _ in range(most // len(self.PIECE)):
            await stream.send(self.PIECE)
            self.sent += len(self.PIECE)

    async def wait_until_stalled(self):
        before = 0
        while not self.sent or self.sent != before:
            before = self.sent
            await anyio.sleep(0.5)


async def test_each_direction_ends_by_itself_and_a_reset_is_no_clean_end(site, channel_to):
    async with channel_to() as channel:
        for order in (list, reversed):
            first, second = order(await channel.pair())
            await check_transfer(first, second, 100)
            await check_transfer(second, first, 100)
        assert tcp_states_of(bridge_of(site)) == [ESTABLISHED]
        helper = site.login.processes("srun")[0].parent()
        assert tcp_states_of(helper) == [ESTABLISHED]

        near, far = await channel.pair()
        await far.send(b"last words")
        await far.aclose()
        assert await near.receive() == b"last words"
        with pytest.raises(ConnectionResetError, match="has hung up"):
            await near.receive()
        with pytest.raises(ConnectionResetError):
            await near.send(b"too late")

        near, far = await channel.pair()
        await near.send(bytes(MEBIBYTE))
        await near.aclose()
        assert len(await read_all(far)) == MEBIBYTE

        near, far = await channel.pair()
        await near.send(bytes(MEBIBYTE))
        await anyio.aclose_forcefully(near)
        await channel.pair()  # frames keep their order, so the reset has arrived
        assert len(await read_all(far)) < MEBIBYTE
        with pytest.raises(anyio.BrokenResourceError):
            await far.send(b"too late")

        async with await channel.link.open_stream(KEY, "control") as missing:
            with pytest.raises(ConnectionResetError, match="does not answer: No such file"):
                await missing.receive()


async def test_a_stalled_stream_holds_one_window_and_stops_no_transfer_or_call(channel_to):
    size = 16 * MEBIBYTE
    async with channel_to() as channel, anyio.create_task_group() as tasks:
        ends = await channel.pair()
        floods = [Flood(), Flood()]
        for flood, end in zip(floods, ends, strict=True):
            tasks.start_soon(flood.send, end, size)
        for flood in floods:
            await flood.wait_until_stalled()
        tasks.start_soon(channel.link.calls.poll, [])
        await check_both_ways(channel, 64 * MEBIBYTE)
        await channel.link.calls.poll([])
        for flood in floods:
            assert LARGEST_WINDOW // 2 < flood.sent < LARGEST_WINDOW + MEBIBYTE
        for end in ends:
            assert await BufferedByteReceiveStream(end).receive_exactly(size) == bytes(size)


async def test_a_job_has_so_many_streams_and_they_share_its_memory(site, channel_to):
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    most = MOST_STREAMS["gateway"]
    async with channel_to("ulimit -Sn 1024") as channel, anyio.create_task_group() as tasks:
        streams = [await channel.open() for _ in range(most)]
        with pytest.raises(ConnectionRefusedError, match=f"has {most} such connections"):
            await channel.open()
        (await channel.link.open_stream(KEY, "control")).reset()  # exec has a limit of its own
        for _ in streams:
            await channel.accept()

        spare = streams.pop()
        flood = Flood()
        for stream in streams:
            tasks.start_soon(flood.send, stream, 4 * MEBIBYTE)
        await flood.wait_until_stalled()
        in_the_kernel = most * 16 * 1024
        assert flood.sent < SHARED_WINDOW + most * LEAST_WINDOW + in_the_kernel
        bridge = bridge_of(site)
        assert bridge.num_threads() == 1
        assert bridge.memory_info().rss < 40 * MEBIBYTE

        spare.reset()
        while True:
            try:
                await check_both_ways(channel, MEBIBYTE)
                break
            except ConnectionRefusedError:  # the job has yet to confirm the reset
                await anyio.sleep(0.05)
        tasks.cancel_scope.cancel()


async def test_a_killed_srun_or_bridge_resets_its_streams_and_spares_the_job(site, job, channel_to):
    async with channel_to() as channel:
        for find_victims in (lambda: site.login.processes("srun"), lambda: [bridge_of(site)]):
            near, far = await channel.pair()
            await near.send(b"open")
            assert await far.receive() == b"open"
            for victim in find_victims():
                victim.kill()
            with pytest.raises(ConnectionResetError):
                await near.receive()
            assert await read_all(far) == b""
        await check_both_ways(channel, 100)
    assert site.jobs(states="RUNNING") == [job.id]
    await run_sync(until, lambda: not site.login.processes("srun"), "srun to follow the helper")


@pytest.mark.usefixtures("firewall")
async def test_behind_a_firewall_streams_go_through_srun_after_a_prologs_text(
    site, job, channel_to
):
    prolog = job.directory / "prolog"
    prolog.write_text("#!/bin/sh\necho print Welcome\necho print to the node\n")
    prolog.chmod(0o755)
    async with channel_to("printf Welcome", f"export SLURM_TASK_PROLOG={prolog}") as channel:
        await check_both_ways(channel, 4 * MEBIBYTE)
        assert tcp_states_of(bridge_of(site)) == []
        near, _ = await channel.pair()
        bridge_of(site).kill()
        with pytest.raises(ConnectionResetError):
            await near.receive()
