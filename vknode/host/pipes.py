"""Reading and writing the pipes and terminals that a shim hands over for exec and attach.

They arrive as bare file descriptors. `runtime.py` connects them to the user's streams.
"""

import os
import termios
from contextlib import suppress

import anyio
from anyio.abc import ByteSendStream

from vknode.contract.access import Streams

_READ_SIZE = 64 * 1024
_CLOSED = -1


class Pipe:
    """This is our end of a pipe, a terminal or a socket, for use in the event loop."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        os.set_blocking(descriptor, False)

    def close(self) -> None:
        """Close the descriptor, unless that has been done."""
        if self._descriptor != _CLOSED:
            os.close(self._descriptor)
            self._descriptor = _CLOSED

    async def send(self, data: bytes) -> None:
        """Write all of the data."""
        while data:
            await anyio.wait_writable(self._descriptor)
            with suppress(BlockingIOError):
                written = os.write(self._descriptor, data)
                data = data[written:]

    async def receive(self, size: int = _READ_SIZE) -> bytes:
        """Wait for at most `size` bytes and return them. The result is empty only at the end."""
        while True:
            await anyio.wait_readable(self._descriptor)
            data = self._read_now(size)
            if data is not None:
                return data

    async def copy_to(self, sink: ByteSendStream, ended: anyio.Event) -> None:
        """Copy until EOF, or until `ended` is set and the pipe is empty: a daemon may hold it."""
        while True:
            # This is looked at before the read, so that no last output can arrive between the two.
            had_ended = ended.is_set()
            data = self._read_now(_READ_SIZE)
            if data:
                await sink.send(data)
                await anyio.lowlevel.checkpoint()
            elif data == b"" or had_ended:
                return
            else:
                await self._wait_until_readable_or(ended)

    async def feed_from(self, streams: Streams) -> None:
        """Copy the user's input. Its end is passed on, unless this is a terminal."""
        with suppress(OSError):  # the command need not read it all
            if streams.stdin:
                async for data in streams.stdin:
                    await self.send(data)
        if not self._is_terminal():
            self.close()

    async def follow_size(self, streams: Streams) -> None:
        """Give a terminal each new size of the user's. For a pipe, the sizes are dropped."""
        async for columns, rows in streams.terminal_size:
            if self._is_terminal():
                termios.tcsetwinsize(self._descriptor, (rows, columns))

    def _is_terminal(self) -> bool:
        return self._descriptor != _CLOSED and os.isatty(self._descriptor)

    async def _wait_until_readable_or(self, event: anyio.Event) -> None:
        async def interrupt(scope: anyio.CancelScope) -> None:
            await event.wait()
            scope.cancel()

        async with anyio.create_task_group() as waits:
            waits.start_soon(interrupt, waits.cancel_scope)
            await anyio.wait_readable(self._descriptor)
            waits.cancel_scope.cancel()

    def _read_now(self, size: int) -> bytes | None:
        """Return what can be read at once: None if nothing has come yet, and b"" at the end."""
        try:
            return os.read(self._descriptor, size)
        except BlockingIOError:
            return None
        except OSError:  # this is how a terminal ends
            return b""
