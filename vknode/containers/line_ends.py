"""The line ends of a container's log, as `kubectl logs` shows them on a kubelet."""

from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import replace

from vknode.concurrency.generators import closing
from vknode.contract.access import LogChunk


async def without_carriage_returns(log: AsyncIterator[LogChunk]) -> AsyncGenerator[LogChunk, None]:
    """Yield the log with LF for each CR LF, which is how a terminal ends its lines."""
    held: LogChunk | None = None  # a CR at the end of a chunk, which an LF may yet follow
    async with closing(log) as chunks:
        async for chunk in chunks:
            data = held.data + chunk.data if held else chunk.data
            held = None
            if data.endswith(b"\r"):
                held = replace(chunk, data=b"\r")
                data = data[:-1]
            yield replace(chunk, data=data.replace(b"\r\n", b"\n"))
    if held:
        yield held
