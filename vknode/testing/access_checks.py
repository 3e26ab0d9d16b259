"""The checks of the methods that serve users."""

import math
from collections.abc import Sequence
from contextlib import suppress

import anyio
from anyio.abc import ByteReceiveStream, ByteSendStream
from anyio.to_thread import run_sync

from vknode.concurrency.generators import closing
from vknode.contract.access import LogChunk, LogOptions, Stats, Streams
from vknode.local.ports import reserve_port
from vknode.testing.checks import IDLE, Manifest
from vknode.testing.rig import NODE, NotApplicable, Rig, demanding


class _Output(ByteSendStream):
    data = b""

    async def send(self, item: bytes) -> None:
        self.data += item

    async def aclose(self) -> None:
        pass


class _Input(ByteReceiveStream):
    def __init__(self, pieces: Sequence[bytes], pause: float = 0) -> None:
        self._pieces, self._pause = list(pieces), pause

    async def receive(self, max_bytes: int = 65536) -> bytes:
        await anyio.sleep(self._pause)
        if not self._pieces:
            raise anyio.EndOfStream
        return self._pieces.pop(0)

    async def aclose(self) -> None:
        pass


async def logs(rig: Rig, manifest: Manifest, expected: bytes = b"hello\n") -> None:
    subject, rule = await rig.launch(manifest(IDLE)), "logs must yield LogChunks of bytes, and end"

    async def read() -> bytes:
        async with closing(rig.provider.logs(subject.container, LogOptions())) as chunks:
            found = [chunk async for chunk in chunks]
        assert all(isinstance(chunk, LogChunk) for chunk in found), f"it yielded {found}"
        return b"".join(chunk.data for chunk in found)

    async def shown() -> bool:
        return expected in await rig.call(rule, read)

    await rig.poll(shown, lambda: "logs must show what the command has printed, newline included")


async def follow(rig: Rig, manifest: Manifest) -> None:
    read: set[str] = set()

    class Watched(LogOptions):
        def __getattribute__(self, name: str) -> object:
            read.add(name)
            return super().__getattribute__(name)

    async def count_lines(options: LogOptions, enough: float = math.inf) -> int:
        lines = 0
        async with closing(rig.provider.logs(subject.container, options)) as chunks:
            async for chunk in chunks:
                if (lines := lines + chunk.data.count(b"tick")) >= enough:
                    break
        return lines

    subject = await rig.launch(manifest("trap exit TERM; while sleep 2; do echo tick; done"))
    rule = "With options.follow, logs must go on through a silence, until the container ends"
    wanted = await rig.call(rule, count_lines, LogOptions()) + 2
    lines = await rig.call(rule, count_lines, Watched(follow=True), wanted)
    if lines < wanted and "follow" not in read:
        raise NotApplicable("the provider does not implement options.follow")
    assert lines >= wanted, rule


async def execute(rig: Rig, manifest: Manifest) -> None:
    subject, out, err = await rig.launch(manifest(IDLE)), _Output(), _Output()
    streams = Streams(stdin=_Input([b"\0\xff"]), stdout=out, stderr=err)
    command = ["sh", "-c", 'cat; printf %s "$0" >&2; exit 7', "a 'b' $c"]
    rule = "exec must pass on the input and its end, and return"
    code = await rig.call(rule, rig.provider.exec, subject.container, command, streams)
    assert (code, out.data, err.data) == (7, b"\0\xff", b"a 'b' $c"), (
        "exec must keep arguments, both outputs and the exit code as they are,"
        f" but gave {code}, {out.data!r} and {err.data!r}"
    )


async def attach(rig: Rig, manifest: Manifest) -> None:
    pod = manifest("read line; echo got $line; sleep 1")
    pod["spec"]["containers"][0]["stdin"] = True
    subject, out = await rig.launch(pod), _Output()
    streams = Streams(stdin=_Input([b"it\n"] * 100, pause=0.5), stdout=out, stderr=_Output())
    rule = "attach must return when the container ends"
    await rig.call(rule, rig.provider.attach, subject.container, streams)
    assert out.data == b"got it\n", f"attach must join input and output, but gave {out.data!r}"


async def port_forward(rig: Rig, manifest: Manifest, server: str) -> None:
    port = await run_sync(reserve_port)
    subject = await rig.launch(manifest(f"({server.format(port=port)}) & {IDLE}"))

    async def answers() -> bool:
        with suppress(OSError, anyio.EndOfStream), anyio.move_on_after(5):  # not listening yet
            async with await rig.provider.port_forward(subject.whole, port) as stream:
                await stream.send(b"GET / HTTP/1.0\r\n\r\n")
                return (await stream.receive()).startswith(b"H")
        return False

    with demanding("port_forward must return a ByteStream to the pod's port"):
        await rig.poll(answers, lambda: "the suite's `server_command` did not answer")


async def stats(rig: Rig, manifest: Manifest) -> None:
    run = (await rig.launch(manifest(IDLE))).container

    async def measured() -> bool:
        answer = await rig.call("stats must return Stats", rig.provider.stats, NODE, [run])
        assert isinstance(answer, Stats), f"stats must return Stats, not {answer!r}"
        return (run.key, run.container) in answer.containers

    await rig.poll(measured, lambda: "stats must give usage by (run.key, run.container)")
