"""Exec and attach, which join a user's streams to those of a process in a container.

Both work on a hijacked connection (`engine.py`). With a terminal, that carries plain bytes. Without
one, the output comes in frames that tell standard output from standard error. Here, `path` is the
engine's path of the exec or of the container.
"""

import os
import re
import signal
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, nullcontext, suppress
from http import HTTPStatus

import anyio
from anyio.streams.buffered import BufferedByteStream

from vknode.contract.access import Streams
from vknode.providers.docker.engine import STDOUT, Engine, EngineError, frames
from vknode.providers.docker.specs import TERMINAL_TYPE

_CLEAN_UP_DEADLINE = 1
_POLL_INTERVAL = 0.02
_RESIZE_ATTEMPTS = 20
_RESIZE_RETRY_DELAY = 0.05
_BROKEN = (anyio.BrokenResourceError, anyio.ClosedResourceError, OSError)
_START_ERROR = re.compile(rb"OCI runtime exec failed: |Error: .*OCI (runtime|permission denied)")
"""Docker and podman say this if a command cannot be run, as if it were the command's output."""


async def execute(
    engine: Engine, name: str, command: Sequence[str], streams: Streams, lock: anyio.Lock | None
) -> int:
    """Run a command in a container and return its exit code, or raise EngineError.

    If there is a `lock`, it is held until the command runs. A cancellation ends the command.
    """
    body = {
        "Cmd": list(command),
        "Env": [f"TERM={TERMINAL_TYPE}"] if streams.tty else [],
        "AttachStdin": streams.stdin is not None,
        "AttachStdout": True,
        "AttachStderr": True,
        "Tty": streams.tty,
    }
    path = ""  # until the exec exists
    try:
        async with AsyncExitStack() as stack:
            async with lock or nullcontext():
                created = await engine.call("POST", f"/containers/{name}/exec", body)
                path = f"/exec/{created['Id']}"
                started = engine.hijack(f"{path}/start", {"Tty": streams.tty})
                connection = await stack.enter_async_context(started)
                if lock:
                    await _wait_until_begun(engine, path)
            await _join(engine, path, connection, streams, tty=streams.tty)
        return await _wait_for_exit_code(engine, path)
    except BaseException:
        if path:
            with anyio.move_on_after(_CLEAN_UP_DEADLINE, shield=True):
                await _kill(engine, path)
        raise


async def attach(engine: Engine, name: str, streams: Streams) -> None:
    """Join the user's streams to a container's own, until the container ends."""
    path = f"/containers/{name}"
    info = await engine.call("GET", f"{path}/json")
    tty = info["Config"]["Tty"]  # the container has or lacks one, whatever the user asks for
    stdin = "0" if streams.stdin is None else "1"
    attached = engine.hijack(f"{path}/attach", stream="1", stdout="1", stderr="1", stdin=stdin)
    async with attached as connection:
        await _join(engine, path, connection, streams, tty=tty)


async def _join(
    engine: Engine, path: str, connection: BufferedByteStream, streams: Streams, *, tty: bool
) -> None:
    """Pass on input, output and the terminal's size, until the output ends."""
    async with anyio.create_task_group() as inputs:
        inputs.start_soon(_copy_input, connection, streams, tty)
        if tty:
            inputs.start_soon(_follow_terminal_size, engine, path, streams)
        refusal = await _copy_output(engine, path, connection, streams, tty=tty)
        inputs.cancel_scope.cancel()
    if refusal:  # raised inside the task group, it would be wrapped in an ExceptionGroup
        raise EngineError(HTTPStatus.INTERNAL_SERVER_ERROR, refusal)


async def _copy_input(connection: BufferedByteStream, streams: Streams, tty: bool) -> None:
    if not streams.stdin:
        return
    with suppress(*_BROKEN):  # the command need not read it all
        async for data in streams.stdin:
            await connection.send(data)
        if not tty:
            await connection.send_eof()


async def _follow_terminal_size(engine: Engine, path: str, streams: Streams) -> None:
    async for columns, rows in streams.terminal_size:
        for _ in range(_RESIZE_ATTEMPTS):
            try:
                await engine.call("POST", f"{path}/resize", h=str(rows), w=str(columns))
            except EngineError:  # it is refused until the process is there
                await anyio.sleep(_RESIZE_RETRY_DELAY)
            else:
                break


async def _copy_output(
    engine: Engine, path: str, connection: BufferedByteStream, streams: Streams, *, tty: bool
) -> str | None:
    """Copy all output to the user. If an exec could not begin, return the engine's message."""
    may_be_refusal = path.startswith("/exec/")  # and then only the first piece
    with suppress(anyio.BrokenResourceError):  # a reset, if input was left unread
        async for stream, data in _output(connection, tty=tty):
            if may_be_refusal and await _is_refusal(engine, path, data):
                return data.decode(errors="replace").strip()
            may_be_refusal = False
            output = streams.stdout if stream == STDOUT else streams.stderr
            await output.send(data)
    return None


async def _is_refusal(engine: Engine, path: str, data: bytes) -> bool:
    """Say whether some output is the engine's own. A command could print the same words."""
    if not _START_ERROR.match(data):
        return False
    info = await engine.call("GET", f"{path}/json")
    return not info["Pid"]


def _output(connection: BufferedByteStream, *, tty: bool) -> AsyncIterator[tuple[int, bytes]]:
    """Return the pieces of a process's output, each with its stream's number."""
    if tty:
        return ((STDOUT, data) async for data in connection)
    return frames(connection.receive_exactly)


async def _wait_until_begun(engine: Engine, path: str) -> None:
    while True:
        info = await engine.call("GET", f"{path}/json")
        if info["Pid"] or info["ExitCode"] is not None:
            return
        await anyio.sleep(_POLL_INTERVAL)


async def _wait_for_exit_code(engine: Engine, path: str) -> int:
    """Return an exec's exit code, which the engine learns a moment after the streams end."""
    while True:
        info = await engine.call("GET", f"{path}/json")
        if not info["Running"]:
            return int(info["ExitCode"])
        await anyio.sleep(_POLL_INTERVAL)


async def _kill(engine: Engine, path: str) -> None:
    """End an exec by its PID, if that is in the container's cgroup. The API has no way to.

    The rest of its process group is hung up on, so a job under `setsid` or `nohup` runs on.
    """
    with suppress(EngineError, OSError):
        info = await engine.call("GET", f"{path}/json")
        pid = info["Pid"]
        if not info["Running"] or not pid:
            return
        # If the engine is on another machine, the PID is that of some other process here.
        cgroups = await anyio.Path(f"/proc/{pid}/cgroup").read_text()
        if info["ContainerID"] in cgroups:
            with suppress(ProcessLookupError):  # it leads no group
                os.killpg(pid, signal.SIGHUP)
            os.kill(pid, signal.SIGKILL)
