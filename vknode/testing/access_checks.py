"""The checks of the methods that serve users: logs, exec, attach, port-forward and stats.

They have the form that `checks.py` describes. Two small streams stand in for the user's kubectl.
"""

import math
from collections.abc import Sequence
from contextlib import suppress

import anyio
from anyio.abc import ByteReceiveStream, ByteSendStream
from anyio.to_thread import run_sync

from vknode.concurrency.generators import closing
from vknode.contract.access import LogChunk, LogOptions, Stats, Streams
from vknode.dev.control_plane.ports import reserve_port
from vknode.testing.checks import EXIT, EXIT_CODE, IDLE, MakeManifest
from vknode.testing.rig import NODE, NotApplicable, Rig, demanding

_TICKS = "trap exit TERM; while sleep 2; do echo tick; done"
_REQUEST_TIMEOUT = 5


class _Output(ByteSendStream):
    """This stream keeps all that is sent to it."""

    data = b""

    async def send(self, item: bytes) -> None:
        self.data += item

    async def aclose(self) -> None:
        pass


class _Input(ByteReceiveStream):
    """This stream gives some pieces, each after a pause, and then ends."""

    def __init__(self, pieces: Sequence[bytes], pause: float = 0) -> None:
        self._pieces = list(pieces)
        self._pause = pause

    async def receive(self, max_bytes: int = 65536) -> bytes:
        await anyio.sleep(self._pause)
        if not self._pieces:
            raise anyio.EndOfStream
        return self._pieces.pop(0)

    async def aclose(self) -> None:
        pass


async def logs(rig: Rig, make_manifest: MakeManifest, expected: bytes = b"hello\n") -> None:
    """Check that `logs` yields what a command has printed, and then ends."""
    trial = await rig.launch(make_manifest(IDLE))

    async def read() -> bytes:
        async with closing(rig.provider.logs(trial.container_run, LogOptions())) as chunks:
            found = [chunk async for chunk in chunks]
        assert all(isinstance(chunk, LogChunk) for chunk in found), f"it yielded {found}"
        return b"".join(chunk.data for chunk in found)

    async def shown() -> bool:
        log = await rig.call("logs must yield LogChunks of bytes, and end", read)
        return expected in log

    await rig.poll(shown, lambda: "logs must show what the command has printed, newline included")


async def follow(rig: Rig, make_manifest: MakeManifest) -> None:
    """Check that a log that is followed goes on through a silence.

    A provider need not support `follow`. One that never reads that option is taken not to.
    """
    options_read: set[str] = set()

    class WatchedOptions(LogOptions):
        """These options note which of their attributes the provider reads."""

        def __getattribute__(self, name: str) -> object:
            options_read.add(name)
            return super().__getattribute__(name)

    trial = await rig.launch(make_manifest(_TICKS))

    async def count_ticks(options: LogOptions, enough: float = math.inf) -> int:
        ticks = 0
        async with closing(rig.provider.logs(trial.container_run, options)) as chunks:
            async for chunk in chunks:
                ticks += chunk.data.count(b"tick")
                if ticks >= enough:
                    break
        return ticks

    rule = "With options.follow, logs must go on through a silence, until the container ends"
    so_far = await rig.call(rule, count_ticks, LogOptions())
    wanted = so_far + 2  # the next tick may come at once, but a silence lies before the one after
    seen = await rig.call(rule, count_ticks, WatchedOptions(follow=True), wanted)
    if seen < wanted and "follow" not in options_read:
        raise NotApplicable("the provider does not implement options.follow")
    assert seen >= wanted, rule


async def execute(rig: Rig, make_manifest: MakeManifest) -> None:
    """Check that `exec` changes nothing in a command's arguments, streams and exit code."""
    trial = await rig.launch(make_manifest(IDLE))
    not_text = b"\0\xff"
    needs_quoting = "a 'b' $c"
    stdout = _Output()
    stderr = _Output()
    streams = Streams(stdin=_Input([not_text]), stdout=stdout, stderr=stderr)
    # It copies its input to standard output, and its argument to standard error.
    command = ["sh", "-c", f'cat; printf %s "$0" >&2; {EXIT}', needs_quoting]

    rule = "exec must pass on the input and its end, and return"
    code = await rig.call(rule, rig.provider.exec, trial.container_run, command, streams)
    assert (code, stdout.data, stderr.data) == (EXIT_CODE, not_text, needs_quoting.encode()), (
        "exec must keep arguments, both outputs and the exit code as they are,"
        f" but gave {code}, {stdout.data!r} and {stderr.data!r}"
    )


async def attach(rig: Rig, make_manifest: MakeManifest) -> None:
    """Check that `attach` joins a container's input and output, and returns when it ends."""
    manifest = make_manifest("read line; echo got $line; sleep 1")
    manifest["spec"]["containers"][0]["stdin"] = True
    trial = await rig.launch(manifest)
    # The input outlasts the container, so it cannot be the end of the input that ends the call.
    stdin = _Input([b"it\n"] * 100, pause=0.5)
    stdout = _Output()
    streams = Streams(stdin=stdin, stdout=stdout, stderr=_Output())

    rule = "attach must return when the container ends"
    await rig.call(rule, rig.provider.attach, trial.container_run, streams)
    assert stdout.data == b"got it\n", (
        f"attach must join input and output, but gave {stdout.data!r}"
    )


async def port_forward(rig: Rig, make_manifest: MakeManifest, server: str) -> None:
    """Check that `port_forward` reaches the HTTP server that the command `server` starts."""
    port = await run_sync(reserve_port)  # since the pod may be on this machine's own network
    server_command = server.format(port=port)
    trial = await rig.launch(make_manifest(f"({server_command}) & {IDLE}"))

    async def answers() -> bool:
        # A failure or a silence only means that the server is not listening yet.
        with suppress(OSError, anyio.EndOfStream), anyio.move_on_after(_REQUEST_TIMEOUT):
            async with await rig.provider.port_forward(trial.pod_run, port) as stream:
                await stream.send(b"GET / HTTP/1.0\r\n\r\n")
                first_piece = await stream.receive()
                return first_piece.startswith(b"H")  # which may be all of `HTTP` that it has
        return False

    with demanding("port_forward must return a ByteStream to the pod's port"):
        await rig.poll(answers, lambda: "the suite's `server_command` did not answer")


async def stats(rig: Rig, make_manifest: MakeManifest) -> None:
    """Check that `stats` comes to give the usage of a running container."""
    trial = await rig.launch(make_manifest(IDLE))
    run = trial.container_run

    async def measured() -> bool:
        answer = await rig.call("stats must return Stats", rig.provider.stats, NODE, [run])
        assert isinstance(answer, Stats), f"stats must return Stats, not {answer!r}"
        return (run.key, run.container) in answer.containers

    await rig.poll(measured, lambda: "stats must give usage by (run.key, run.container)")
