"""Pipes and terminals, by their file descriptors."""

import os
import termios
from contextlib import suppress

import anyio
from anyio.abc import ByteSendStream

from vknode.contract.access import Streams

_PIECE = 64 * 1024


class Pipe:
    def __init__(self, number: int) -> None:
        self._number = number
        os.set_blocking(number, False)

    def close(self) -> None:
        if self._number >= 0:
            os.close(self._number)
            self._number = -1

    async def send(self, data: bytes) -> None:
        while data:
            await anyio.wait_writable(self._number)
            with suppress(BlockingIOError):
                data = data[os.write(self._number, data) :]

    async def receive(self, size: int = _PIECE) -> bytes:
        """Empty at the end."""
        while True:
            await anyio.wait_readable(self._number)
            if (data := self._read(size)) is not None:
                return data

    async def copy_to(self, sink: ByteSendStream, ended: anyio.Event) -> None:
        """Copy until EOF, or until `ended` is set and the pipe is empty: a daemon may hold it."""

        async def interrupt(scope: anyio.CancelScope) -> None:
            await ended.wait()
            scope.cancel()

        while True:
            was_over, data = ended.is_set(), self._read(_PIECE)
            if data:
                await sink.send(data)
                await anyio.lowlevel.checkpoint()
            elif data is not None or was_over:
                return
            else:
                async with anyio.create_task_group() as waits:
                    waits.start_soon(interrupt, waits.cancel_scope)
                    await anyio.wait_readable(self._number)
                    waits.cancel_scope.cancel()

    async def feed_from(self, streams: Streams) -> None:
        """Copy the user's input. Its end is passed on, unless this is a terminal."""
        with suppress(OSError):  # the command need not read it all
            if streams.stdin:
                async for data in streams.stdin:
                    await self.send(data)
        if not os.isatty(self._number):
            self.close()

    async def follow_size(self, streams: Streams) -> None:
        async for columns, rows in streams.terminal_size:
            if self._number >= 0 and os.isatty(self._number):
                termios.tcsetwinsize(self._number, (rows, columns))

    def _read(self, size: int) -> bytes | None:
        try:
            return os.read(self._number, size)
        except BlockingIOError:
            return None
        except OSError:  # how a terminal ends
            return b""
