"""The end of a job's channel on its compute node. It needs only Python itself.

`srun` runs this in the job's directory. It reaches `login/relay.py` as `formats/handshake.py` says,
and then speaks the frames of `formats/frames.py`. It joins each stream to a connection of its own
to a Unix socket of the job. It has one thread, which never waits for a stream, and no listener.

A Unix socket has no reset. So a program ends its data cleanly by shutting down its sending side,
and keeps the socket until it has read the end of ours. To hang up before that is to reset the
stream. The bridge does likewise.
"""

import os
import resource
import select
import socket
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import ModuleType

if __name__ == "__main__":
    # The package's own `__init__` imports libraries, which this program does not have.
    sys.modules["vknode"] = ModuleType("vknode")
    sys.modules["vknode"].__path__ = [str(Path(__file__).parents[3])]

from vknode.providers.slurm.formats import handshake
from vknode.providers.slurm.formats.frames import (
    ByteQueue,
    Frame,
    FrameDecoder,
    FrameKind,
    ReadCounter,
    SendWindow,
    SharedWindow,
    decode_destination,
)

SOCKET = "control"
"""The runner listens here in every release. A whole path would be too long for an address."""

_CALL_BACK_TIMEOUT = 2
_PATIENCE = 60
"""A program has so many seconds to accept a connection, or to read more of a closed stream."""
_RETRY_INTERVAL = 0.05
_READ_SIZE = 512 * 1024
_LARGE_BLOCK = 2 * 2**20
_ENOUGH_UNSENT = 256 * 1024
"""No socket is read while so many bytes wait for the relay."""
_STREAMS_IN_A_TURN = 2
# The kernel's buffers count as the job's memory too, and are twice what is asked for. So only a few
# streams get a large one, once they have delivered as much as that.
_SMALL_SOCKET_BUFFER = 4 * 1024
_LARGE_SOCKET_BUFFER = 128 * 1024
_MOST_LARGE_BUFFERS = 24


class _BridgedStream:
    """This joins one stream of the channel to one connection to a socket. It never blocks."""

    def __init__(self, bridge: "_Bridge", number: int, socket_name: str) -> None:
        self._bridge = bridge
        self._number = number
        self._socket_name = socket_name
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SMALL_SOCKET_BUFFER)
        self._window = SendWindow(bridge.shared_window)
        self._counter = ReadCounter()
        self._undelivered = ByteQueue()
        self._delivered = 0
        self._events = 0
        self._deadline = time.monotonic() + _PATIENCE
        self._is_connected = False
        self._agent_has_ended = False
        self._agent_has_closed = False
        self._end_is_delivered = False
        self._program_has_ended = False
        self._is_over = False

    def take(self, frame: Frame) -> None:
        """Take in a frame from the agent. `advance` must follow."""
        if frame.kind is FrameKind.DATA and not self._is_over:
            self._undelivered.append(frame.payload)
        elif frame.kind is FrameKind.READ:
            self._window.count_read(frame.payload)
        elif frame.kind is FrameKind.END:
            self._agent_has_ended = True
        elif frame.kind in (FrameKind.CLOSE, FrameKind.RESET):
            self._agent_has_closed = True
            self._deadline = time.monotonic() + _PATIENCE
            self._window.release()
            if frame.kind is FrameKind.RESET:
                self._hang_up("")

    def advance(self, *, may_read: bool = False) -> None:
        """Do whatever can be done now, and tell the bridge what to wait for next."""
        if not self._is_over:
            try:
                self._transfer(may_read)
            except OSError as error:
                what = "has hung up" if self._is_connected else "does not answer"
                self._hang_up(f"the pod's job {what}: {error.strerror}")
        has_deadline = self._agent_has_closed or not self._is_connected
        if has_deadline and time.monotonic() > self._deadline:
            self._hang_up(f"the pod's job has not answered within {_PATIENCE}s")
        if has_deadline and not self._is_over:
            self._bridge.retrying[self._number] = self
        else:
            self._bridge.retrying.pop(self._number, None)
        if self._is_over and self._agent_has_closed:
            self._bridge.streams.pop(self._number, None)

    def _transfer(self, may_read: bool) -> None:
        if not self._is_connected:
            try:
                self._socket.connect(self._socket_name)
            except BlockingIOError:  # its backlog is full, and no event says when that is over
                return
            self._is_connected = True
        self._deliver()
        if self._agent_has_closed and not self._undelivered.size:
            self._hang_up("")
            return
        if may_read and self._wants_to_read():
            self._read()
        events = select.EPOLLOUT if self._undelivered.size else 0
        if self._wants_to_read():
            events |= select.EPOLLIN
        self._wait_for(events)

    def _deliver(self) -> None:
        if self._undelivered.size:
            try:
                count = self._undelivered.write_with(self._socket.sendmsg)
            except BlockingIOError:
                return
            except ConnectionError:
                if self._program_has_ended or self._agent_has_closed:
                    raise
                count = self._undelivered.size  # the reset must follow its last words
                self._undelivered.drop(count)
            self._count_delivered(count)
        if self._agent_has_ended and not self._undelivered.size and not self._end_is_delivered:
            with suppress(ConnectionError):  # `_read` will find that it has hung up
                self._check_for_hang_up()
                self._socket.shutdown(socket.SHUT_WR)
                self._end_is_delivered = True

    def _count_delivered(self, count: int) -> None:
        self._deadline = time.monotonic() + _PATIENCE
        self._delivered += count
        if self._delivered >= _LARGE_SOCKET_BUFFER:
            self._ask_for_a_large_buffer()
        report = self._counter.count(count, has_more=self._undelivered.size > 0)
        if report:
            self._send(FrameKind.READ, report)

    def _ask_for_a_large_buffer(self) -> None:
        holders = self._bridge.with_a_large_buffer
        if self._number not in holders and len(holders) < _MOST_LARGE_BUFFERS:
            holders.add(self._number)
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _LARGE_SOCKET_BUFFER)

    def _wants_to_read(self) -> bool:
        if self._program_has_ended or self._agent_has_closed:
            return False
        return self._window.room() > 0

    def _read(self) -> None:
        try:
            data = self._socket.recv(self._window.room())
        except BlockingIOError:
            return
        if data:
            self._window.count_sent(len(data))
            self._send(FrameKind.DATA, data)
            return
        if not self._end_is_delivered:
            self._check_for_hang_up()
        self._program_has_ended = True
        self._send(FrameKind.END)

    def _check_for_hang_up(self) -> None:
        """Raise BrokenPipeError if the program has closed its socket, and not only ended it."""
        self._socket.send(b"")

    def _wait_for(self, events: int) -> None:
        """With no events, leave the poller altogether, or it would keep reporting a hang-up."""
        if events == self._events:
            return
        descriptor = self._socket.fileno()
        if not events:
            self._bridge.poller.unregister(descriptor)
            del self._bridge.polled[descriptor]
        elif self._events:
            self._bridge.poller.modify(descriptor, events)
        else:
            self._bridge.poller.register(descriptor, events)
            self._bridge.polled[descriptor] = self
        self._events = events

    def _hang_up(self, why: str) -> None:
        if self._is_over:
            return
        self._is_over = True
        self._wait_for(0)
        self._socket.close()
        self._bridge.with_a_large_buffer.discard(self._number)
        self._undelivered = ByteQueue()
        self._send(FrameKind.RESET, why.encode())

    def _send(self, kind: FrameKind, payload: bytes = b"") -> None:
        self._bridge.unsent.append_frame(Frame(kind, self._number, payload))


class _Bridge:
    """This carries frames between the relay and the streams, which keep its tables up to date."""

    def __init__(self, from_relay: int, to_relay: int) -> None:
        self._from_relay = from_relay
        self._to_relay = to_relay
        self._decoder = FrameDecoder()
        self._retry_at = 0.0
        self.unsent = ByteQueue()
        self.shared_window = SharedWindow()
        self.poller = select.epoll()
        self.streams: dict[int, _BridgedStream] = {}
        self.with_a_large_buffer: set[int] = set()
        self.polled: dict[int, _BridgedStream] = {}
        """These streams wait for their sockets, and are listed by descriptor."""
        self.retrying: dict[int, _BridgedStream] = {}
        """These streams have a deadline, and are advanced at intervals."""

    def run(self) -> None:
        """Serve until the relay hangs up, which may raise OSError."""
        os.set_blocking(self._from_relay, False)
        os.set_blocking(self._to_relay, False)
        while True:
            readable = self._wait()
            if self._from_relay in readable:
                data = os.read(self._from_relay, _READ_SIZE)
                if not data:
                    return
                self._take_frames(self._decoder.feed(data))
            if self.poller.fileno() in readable:
                # epoll goes round the sockets that are ready, so each gets its turn.
                for descriptor, _ in self.poller.poll(0, _STREAMS_IN_A_TURN):
                    self.polled[descriptor].advance(may_read=True)
            if self.retrying and time.monotonic() >= self._retry_at:
                self._retry_at = time.monotonic() + _RETRY_INTERVAL
                for stream in list(self.retrying.values()):
                    stream.advance()
            if self.unsent.size:
                with suppress(BlockingIOError):
                    self.unsent.write_with(partial(os.writev, self._to_relay))

    def _wait(self) -> list[int]:
        """Wait until there is something to do, and return the descriptors that can be read."""
        sources = [self._from_relay]
        if self.unsent.size < _ENOUGH_UNSENT:
            sources.append(self.poller.fileno())
        sinks = [self._to_relay] if self.unsent.size else []
        timeout = _RETRY_INTERVAL if self.retrying else None
        readable, _, _ = select.select(sources, sinks, [], timeout)
        return readable

    def _take_frames(self, frames: list[Frame]) -> None:
        touched = {}
        for frame in frames:
            if frame.kind is FrameKind.OPEN:
                self._open(frame)
            stream = self.streams.get(frame.stream)
            if stream:
                stream.take(frame)
                touched[frame.stream] = stream
        for stream in touched.values():
            stream.advance()

    def _open(self, frame: Frame) -> None:
        _, socket_name = decode_destination(frame.payload)
        try:
            self.streams[frame.stream] = _BridgedStream(self, frame.stream, socket_name)
        except OSError as error:
            why = f"the pod's job cannot have another connection: {error.strerror}"
            self.unsent.append_frame(Frame(FrameKind.RESET, frame.stream, why.encode()))


def main() -> None:
    # The usual soft limit of 1,024 descriptors is less than a job's streams.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    # After it has freed a block of this size, glibc keeps smaller ones, and does not map each anew.
    bytes(_LARGE_BLOCK)
    address = os.environ.get("SLURM_LAUNCH_NODE_IPADDR", "")
    _say(b"\n" + handshake.GREETING + address.encode())  # a prolog may have printed half a line
    # The helper sends no more until it has the next line, so nothing stays in this buffer.
    line = sys.stdin.buffer.readline().strip()
    direct = _call_back(address, handshake.Invitation.decode(line)) if line else None
    with suppress(ConnectionError, TimeoutError):
        if direct:
            _say(handshake.DIRECT)
            _Bridge(direct.fileno(), direct.fileno()).run()
        else:
            _say(handshake.STDIO)
            _Bridge(sys.stdin.fileno(), sys.stdout.fileno()).run()


def _say(line: bytes) -> None:
    os.write(sys.stdout.fileno(), line + b"\n")


def _call_back(address: str, invitation: handshake.Invitation) -> socket.socket | None:
    """Return a connection to the helper, or None if it cannot be reached or is another program."""
    try:
        connection = socket.create_connection((address, invitation.port), _CALL_BACK_TIMEOUT)
    except OSError:
        return None
    with suppress(OSError):
        for option in handshake.SOCKET_OPTIONS:
            connection.setsockopt(*option)
        connection.sendall(invitation.bridge_proof)
        if connection.recv(handshake.PROOF_SIZE) == invitation.helper_proof:
            return connection
    connection.close()
    return None


if __name__ == "__main__":
    main()
