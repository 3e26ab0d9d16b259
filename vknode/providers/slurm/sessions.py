"""Logs, exec, attach and port-forward. `vknode/slurm_runner/sessions.py` has the protocol."""

from base64 import b64decode, b64encode
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing, suppress
from datetime import datetime
from typing import Any

import anyio
from anyio.abc import ByteStream

from vknode import LogChunk, LogOptions, Run, Streams
from vknode.providers.slurm.link import Channel, Link, LinkError

_FOLLOW_INTERVAL = 1


async def read_log(
    link: Link, run: Run, options: LogOptions, has_ended: Callable[[], bool]
) -> AsyncGenerator[LogChunk, None]:
    which = {"container": run.container, "previous": options.previous}
    attempt, position, end = await link.call("find_log", key=run.key, **which), [0, 0], None
    while attempt:
        was_over = has_ended()
        block = await link.call("read_log", key=run.key, attempt=attempt, position=position)
        for time, data in block["pieces"]:
            yield LogChunk(data=b64decode(data), time=datetime.fromisoformat(time))
        position, end = block["position"], end or block["end"]
        if not options.follow and position >= end:
            return
        if not block["pieces"]:
            if block["over"] or was_over or not options.follow:
                return
            await anyio.sleep(_FOLLOW_INTERVAL)


async def run_command(
    channel: Channel, run: Run, command: Sequence[str] | None, streams: Streams
) -> int:
    """With no command, it attaches."""

    async def send_input() -> None:
        with suppress(LinkError):
            if streams.stdin:
                async for data in streams.stdin:
                    await channel.send({"stdin": b64encode(data).decode()})
            await channel.send({"stdin": None})

    async def send_sizes() -> None:
        with suppress(LinkError):
            async for size in streams.terminal_size:
                await channel.send({"size": size})

    async with aclosing(channel):
        how = {"command": command, "stdin": streams.stdin is not None, "tty": streams.tty}
        await _connect(channel, run, {"container": run.container, **how})
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(send_input)
            tasks.start_soon(send_sizes)
            while "exit" not in (message := await _receive(channel)):
                ((name, data),) = message.items()
                await (streams.stdout if name == "stdout" else streams.stderr).send(b64decode(data))
            tasks.cancel_scope.cancel()
    return int(message["exit"])


async def forward(channel: Channel, run: Run, port: int) -> ByteStream:
    try:
        await _connect(channel, run, {"port": port})
        await _receive(channel)
    except BaseException:
        await channel.aclose()
        raise
    return _Forwarded(channel)


async def _connect(channel: Channel, run: Run, request: dict[str, Any]) -> None:
    await channel.send({"call": "connect", "with": {"key": run.key}})
    await channel.receive()
    await channel.send(request)


async def _receive(channel: Channel) -> Any:
    if "error" in (message := await channel.receive()):
        raise ConnectionError(message["error"])
    return message


class _Forwarded(ByteStream):
    def __init__(self, channel: Channel) -> None:
        self._channel, self._pending = channel, b""

    async def receive(self, max_bytes: int = 65536) -> bytes:
        if not self._pending:
            if "exit" in (message := await _receive(self._channel)):
                raise anyio.EndOfStream
            self._pending = b64decode(message["stdout"])
        data, self._pending = self._pending[:max_bytes], self._pending[max_bytes:]
        return data

    async def send(self, item: bytes) -> None:
        await self._channel.send({"stdin": b64encode(item).decode()})

    async def send_eof(self) -> None:
        await self._channel.send({"stdin": None})

    async def aclose(self) -> None:
        await self._channel.aclose()
