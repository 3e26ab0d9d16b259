"""A container's output and terminals: logs, exec and attach."""

from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from datetime import datetime

import anyio
import psutil
from anyio.streams.buffered import BufferedByteStream

from vknode.contract.access import LogChunk, LogOptions, Streams
from vknode.providers.docker.engine import Engine, EngineError, frames

_LINE_LIMIT = 16 * 1024 * 1024
_CLEAN_UP_DEADLINE = 1
_BROKEN = (anyio.BrokenResourceError, anyio.ClosedResourceError, OSError)


async def logs(engine: Engine, name: str, options: LogOptions) -> AsyncIterator[LogChunk]:
    tty = (await engine.call("GET", f"/containers/{name}/json"))["Config"]["Tty"]
    query = dict.fromkeys(("stdout", "stderr", "timestamps"), "1")
    query["follow"] = str(int(options.follow))
    if options.tail is not None:
        query["tail"] = str(options.tail)
    if options.since:
        query["since"] = str(int(options.since.timestamp()))
    async with engine.stream("GET", f"/containers/{name}/logs", None, **query) as content:
        if tty:
            while line := await content.readline(max_line_length=_LINE_LIMIT):
                yield _stamped(line)
        else:
            async for _, data in frames(content.readexactly):
                yield _stamped(data)


async def execute(engine: Engine, name: str, command: Sequence[str], streams: Streams) -> int:
    attached = {
        "AttachStdin": streams.stdin is not None,
        "AttachStdout": True,
        "AttachStderr": True,
    }
    terminal = {"Tty": streams.tty}
    body = {"Cmd": list(command), **attached, **terminal}
    path = f"/exec/{(await engine.call('POST', f'/containers/{name}/exec', body))['Id']}"
    try:
        async with engine.hijack(f"{path}/start", terminal) as connection:
            await _relay(engine, path, connection, streams, tty=streams.tty)
        while True:  # the engine learns of the exit a moment after the streams end
            if not (info := await engine.call("GET", f"{path}/json"))["Running"]:
                return int(info["ExitCode"])
            await anyio.sleep(0.02)
    except BaseException:
        with anyio.move_on_after(_CLEAN_UP_DEADLINE, shield=True):
            await _kill(engine, path)
        raise


async def attach(engine: Engine, name: str, streams: Streams) -> None:
    path = f"/containers/{name}"
    tty = (await engine.call("GET", f"{path}/json"))["Config"]["Tty"]
    query = dict.fromkeys(("stream", "stdout", "stderr"), "1")
    query["stdin"] = str(int(streams.stdin is not None))
    async with engine.hijack(f"{path}/attach", None, **query) as connection:
        await _relay(engine, path, connection, streams, tty=tty)


async def _relay(
    engine: Engine, path: str, connection: BufferedByteStream, streams: Streams, *, tty: bool
) -> None:
    async def feed() -> None:
        if not streams.stdin:
            return
        with suppress(*_BROKEN):  # the command need not read it all
            async for data in streams.stdin:
                await connection.send(data)
            if not tty:
                await connection.send_eof()

    async def resize() -> None:
        async for columns, rows in streams.terminal_size:
            for _ in range(20):  # refused until the process is there
                with suppress(EngineError):
                    await engine.call("POST", f"{path}/resize", h=str(rows), w=str(columns))
                    break
                await anyio.sleep(0.05)

    async with anyio.create_task_group() as inputs:
        inputs.start_soon(feed)
        with suppress(anyio.BrokenResourceError):  # a reset, if input was left unread
            if tty:
                inputs.start_soon(resize)
                async for data in connection:
                    await streams.stdout.send(data)
            else:
                async for stream, data in frames(connection.receive_exactly):
                    await (streams.stdout if stream == 1 else streams.stderr).send(data)
        inputs.cancel_scope.cancel()


async def _kill(engine: Engine, path: str) -> None:
    """The API cannot end an exec, so kill its PID if that is in the container's cgroup."""
    with suppress(EngineError, OSError, psutil.Error):
        info = await engine.call("GET", f"{path}/json")
        if info["Running"] and info["Pid"]:
            process = psutil.Process(info["Pid"])
            if info["ContainerID"] in await anyio.Path(f"/proc/{process.pid}/cgroup").read_text():
                for member in (*process.children(recursive=True), process):
                    member.kill()


def _stamped(line: bytes) -> LogChunk:
    stamp, _, data = line.partition(b" ")
    try:
        return LogChunk(data=data, time=datetime.fromisoformat(stamp.decode()))
    except ValueError:  # podman stamps only the first piece of a long line
        return LogChunk(data=line)
