"""The agent's end of one byte stream to a job. `link.py` opens it, and hands it its frames.

`formats/frames.py` has the protocol, and the other end is in `job/bridge.py`.
"""

import math
from collections.abc import Callable
from contextlib import suppress

import anyio
from anyio.abc import ByteStream
from anyio.lowlevel import checkpoint

from vknode.providers.slurm.connection import LinkError, LoginConnection
from vknode.providers.slurm.formats.frames import (
    LARGEST_WINDOW,
    ByteQueue,
    Frame,
    FrameKind,
    ReadCounter,
    SendWindow,
)


class JobStream(ByteStream):
    """This is a connection to a socket of a job. One task may send while another receives.

    All that has arrived can be read. After it, `receive` raises EndOfStream if the job had ended
    its data cleanly. Otherwise it raises ConnectionResetError with the reason, or LinkError if the
    login node was lost. Sending raises those two as soon as they are known.
    """

    def __init__(
        self,
        connection: LoginConnection,
        number: int,
        window: SendWindow,
        forget: Callable[[], None],
    ) -> None:
        """`forget` is called once, when both ends are done with the stream."""
        self._connection = connection
        self._number = number
        self._window = window
        self._forget = forget
        self._counter = ReadCounter()
        self._unread = ByteQueue()
        self._changed: anyio.Event | None = None
        self._sending = anyio.ResourceGuard("writing to")
        self._has_sent_end = False
        self._has_received_end = False
        self._is_closed = False
        self._broken_by: tuple[type[ConnectionError], str] | None = None

    async def receive(self, max_bytes: int = 65536) -> bytes:
        if self._unread.size or self._has_received_end or self._broken_by:
            await checkpoint()
        while not self._unread.size:
            if self._has_received_end and not self._is_closed:
                raise anyio.EndOfStream
            self._raise_if_over()
            await self._wait_for_change()
        data = self._unread.take(max_bytes)
        report = self._counter.count(len(data), has_more=self._unread.size > 0)
        if report:
            self.send_frame(FrameKind.READ, report)
        return data

    async def send(self, item: bytes) -> None:
        """Send the bytes, and wait whenever the job has a whole window of them to read."""
        with self._sending:
            await checkpoint()
            start = 0
            while start < len(item):
                await self._connection.wait_for_turn()
                self._raise_if_over()
                if self._has_sent_end:
                    raise anyio.ClosedResourceError
                piece = item[start : start + self._window.room()]
                if not piece:
                    await self._wait_for_change()
                    continue
                self._window.count_sent(len(piece))
                self.send_frame(FrameKind.DATA, piece)
                start += len(piece)

    async def send_eof(self) -> None:
        with self._sending:
            self._raise_if_over()
            self._has_sent_end = True
            self.send_frame(FrameKind.END)

    async def aclose(self) -> None:
        """Hang up once the job has what was sent. In a cancelled scope, this is `reset`.

        Only after `send_eof` does the job see a clean end. This does not wait.
        """
        is_cancelled = anyio.current_effective_deadline() == -math.inf
        self._close(FrameKind.RESET if is_cancelled else FrameKind.CLOSE)

    def reset(self) -> None:
        """Hang up at once, and drop what the job has not read."""
        self._close(FrameKind.RESET)

    def send_frame(self, kind: FrameKind, payload: bytes = b"") -> None:
        """Send a frame to the job, without waiting."""
        with suppress(LinkError):  # the link is about to break this stream off
            self._connection.send(Frame(kind, self._number, payload))

    def take_frame(self, frame: Frame) -> None:
        """Take in a frame from the job, without waiting."""
        if frame.kind is FrameKind.RESET:
            self.break_off(ConnectionResetError, frame.payload.decode(errors="replace"))
        elif frame.kind is FrameKind.READ:
            self._window.count_read(frame.payload)
        elif frame.kind is FrameKind.END:
            self._has_received_end = not self._broken_by
        elif frame.kind is FrameKind.DATA and not self._is_closed and not self._broken_by:
            if self._unread.size + len(frame.payload) > LARGEST_WINDOW:
                self.break_off(ConnectionResetError, "the pod's job has sent more than it may")
            else:
                self._unread.append(frame.payload)
        self._wake()

    def break_off(self, error: type[ConnectionError], why: str) -> None:
        """Note that the job's end of the stream is gone."""
        if self._broken_by:
            return
        self._broken_by = (error, why)
        self._window.release()
        self._wake()
        if self._is_closed:
            self._forget()

    def _close(self, last_frame: FrameKind) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        self._unread = ByteQueue()
        self.send_frame(last_frame)
        self._wake()
        if self._broken_by:
            self._forget()

    def _raise_if_over(self) -> None:
        if self._is_closed:
            raise anyio.ClosedResourceError
        if self._broken_by:
            error, why = self._broken_by
            raise error(why)

    async def _wait_for_change(self) -> None:
        if not self._changed:
            self._changed = anyio.Event()
        await self._changed.wait()

    def _wake(self) -> None:
        if self._changed:
            self._changed.set()
            self._changed = None
