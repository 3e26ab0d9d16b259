"""The parent of one container's processes. It outlives the agent, and needs only Python itself.

It is run in the container's directory, with its config on standard input and the number of a
listening socket as its argument. It writes the log and `status.json`, and serves one request per
connection. Only it signals the container, and only processes that it has not yet reaped, so no
reused PID is ever hit. Running shims meet later agents, so none of this may change.

    {"signal": N}                         signal the main process
    {"exec": [...], "tty": B}             answer with its streams, and later with its exit code
    {"attach": B}                         answer with the main input and the end of the log
    {"attach": false, "follow": true}     the same, and if it answers "follows", a byte per record

A request and its answer are each one line of JSON. Streams travel with the answer as descriptors,
and an exit code follows it as one byte. `host/container.py` is the other end of the socket.

The shim has one thread, which waits in a selector for output, requests and signals. Read `main` at
the bottom first, and then `Shim.run`. `command.py` starts each command, and confines it.
"""

import json
import os
import selectors
import signal
import socket
import struct
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

if __name__ == "__main__":
    # The package's own `__init__` imports libraries, which a shim has neither time nor room for.
    sys.modules["vknode"] = ModuleType("vknode")
    sys.modules["vknode"].__path__ = [str(Path(__file__).parents[2])]

from vknode.host.shim import linux
from vknode.host.shim.command import Confinement, SpawnedCommand, close_all
from vknode.host.shim.memory import LONGEST_PAUSE, remove_cgroup
from vknode.host.shim.network import join_network
from vknode.host.shim.processes import children_of, descendants_of, take_mark
from vknode.host.shim.status_file import StatusFile

RECORD = struct.Struct(">qBI")
"""This precedes each piece of a log: nanoseconds since 1970, 1 or 2 for the stream, the length."""
SIGTERM_NOTE = "sigterm"
"""A shim with `notes_sigterm` makes this file when it gets the signal, and does not pass it on."""
START_ERROR_CODE = 128
"""This is the exit code of a container whose command could not be started, as in containerd."""

_SIGNALLED_CODE_BASE = 128  # as in a shell, signal N gives the exit code 128 + N
_READ_SIZE = 64 * 1024
_ERROR_LIMIT = 500
_KILL_ROUNDS = 100
_LAST_READS = 100
_MOST_FOLLOWERS = 256  # each takes a descriptor, of which a shim may have only 1,024
# These are in seconds.
_SHARING_INTERVAL = 0.5
_REQUEST_TIMEOUT = 5
_FULL_DISK_PAUSE = 1

_Callback = Callable[[], object]


class Log:
    """This writes the files `log.0`, `log.1` and so on, and keeps the latest few of them."""

    def __init__(self, file_size: int, files_kept: int) -> None:
        self._file_size = file_size
        self._files_kept = files_kept
        self._share_at = 0.0
        self.number = 0
        self.offset = 0
        self._file = self._open(0)

    def write(self, stream: int, data: bytes) -> None:
        """Append a whole record, or nothing if the disk has no room for all of it."""
        record = RECORD.pack(time.time_ns(), stream, len(data)) + data
        with suppress(OSError):  # a full disk loses output, but must not stop the container
            if self.offset >= self._file_size:
                self._rotate()
            written = os.pwrite(self._file, record, self.offset)
            if written == len(record):
                self.offset += written
            else:
                os.ftruncate(self._file, self.offset)

    def share(self, *, at_once: bool = False) -> None:
        """Let other hosts see the log. NFS sends what is written when any descriptor is closed."""
        if at_once or time.monotonic() >= self._share_at:
            self._share_at = time.monotonic() + _SHARING_INTERVAL
            with suppress(OSError):
                os.close(os.dup(self._file))

    def _rotate(self) -> None:
        number = self.number + 1
        Path(f"log.{number - self._files_kept}").unlink(missing_ok=True)
        file = self._open(number)
        os.close(self._file)
        self._file = file
        self.number = number
        self.offset = 0

    @staticmethod
    def _open(number: int) -> int:
        return os.open(f"log.{number}", os.O_WRONLY | os.O_CREAT, 0o600)


class Shim:
    """This looks after one running container.

    Making it starts the main command, and raises OSError or ValueError if that fails.
    """

    def __init__(self, config: dict[str, Any], listener: socket.socket, status: StatusFile) -> None:
        self._config = config
        self._status = status
        self._log = Log(config["log_size"], config["log_files"])
        self._selector = selectors.DefaultSelector()
        # By PID, each running exec has its command and the peer that waits for its exit code.
        self._execs: dict[int, tuple[SpawnedCommand, socket.socket]] = {}
        self._followers: set[socket.socket] = set()
        if config.get("network"):
            gateway = join_network(config["network"])
            self._when_readable(gateway, partial(self._lose_network, gateway))
        self._confinement = Confinement(config)
        kept = config.get("descriptors", ())
        self._main = SpawnedCommand(self._confinement, config["command"], config["tty"], kept)
        self.pid = self._main.process.pid

        self._input: int | None = self._main.ends[0]
        if not (config["stdin"] or config["tty"]):
            self._close_input()
        self._when_readable(listener, partial(self._accept, listener))

        # Each output is a pair of the stream's number in the log, and our end of it.
        self._outputs = list(enumerate(self._main.ends[1:], start=1))
        if self._confinement.namespaces:
            self._outputs += enumerate(self._confinement.namespaces.outputs(), start=1)
        for stream, end in self._outputs:
            os.set_blocking(end, False)
            self._when_readable(end, partial(self._copy_to_log, stream, end))

    def run(self) -> dict[str, Any]:
        """Serve until the main process ends, and return the fields that say how it ended."""
        # A signal only writes its number to this socket, and the loop then acts on it.
        signals, signal_writer = socket.socketpair()
        signal_writer.setblocking(False)
        signal.set_wakeup_fd(signal_writer.fileno(), warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGTERM):
            signal.signal(number, lambda *_: None)  # a handler that did more could be re-entered
        self._when_readable(signals, partial(self._forward_sigterm, signals))

        code = self._reap()
        while code is None:
            self._take_turn()
            code = self._reap()

        signal.set_wakeup_fd(-1)  # or a signal would write to the next file with that number
        self._kill_all()
        self._copy_last_output()
        memory = self._confinement.memory
        if code and memory and memory.has_killed():
            return {"exit_code": code, "out_of_memory": 1}
        return {"exit_code": code}

    def _take_turn(self) -> None:
        """Kill the container if there is cause to, and then wait for events and handle them."""
        if not self._status.exists():
            self._main.signal(signal.SIGKILL)
        timeout = self._watch_memory()
        for key, _ in self._selector.select(timeout):
            if self._is_watched(key.fd):  # an earlier callback may have unregistered it
                key.data()
        self._log.share()

    def _when_readable(self, source: int | socket.socket, callback: _Callback) -> None:
        self._selector.register(source, selectors.EVENT_READ, callback)

    def _is_watched(self, descriptor: int) -> bool:
        return descriptor in self._selector.get_map()

    # The container's output

    def _copy_to_log(self, stream: int, end: int) -> bool:
        """Copy one piece of an output to the log, and say whether there was one."""
        try:
            data = os.read(end, _READ_SIZE)
        except BlockingIOError:
            return False
        except OSError:  # this is how a terminal ends
            data = b""
        if not data:
            self._selector.unregister(end)
            return False
        self._log.write(stream, data)
        for follower in self._followers:
            with suppress(OSError):  # one whose socket is full has been told enough
                follower.send(b"\n")
        if "echo" in self._config:
            descriptor = self._config["echo"][stream - 1]
            with suppress(OSError), os.fdopen(descriptor, "wb", closefd=False) as copy:
                copy.write(data)
        return True

    def _copy_last_output(self) -> None:
        for stream, end in self._outputs:
            for _ in range(_LAST_READS):  # without a subreaper, a survivor might write for ever
                if not self._is_watched(end):
                    break
                if not self._copy_to_log(stream, end):
                    break
        self._log.share(at_once=True)

    # The container's processes

    def _processes(self) -> list[int]:
        """Return the container's processes. In a shared PID namespace, some are not below us."""
        namespaces = self._confinement.namespaces
        if namespaces and namespaces.joins_processes:
            return namespaces.processes()
        return descendants_of(os.getpid())

    def _watch_memory(self) -> float:
        """Kill the container if it is over its limit. Return the seconds until the next look."""
        memory = self._confinement.memory
        if not memory:
            return LONGEST_PAUSE
        if memory.is_exceeded(self._processes):
            self._main.signal(signal.SIGKILL)
        return memory.pause()

    def _lose_network(self, gateway: socket.socket) -> None:
        """Kill the container, as a kubelet does when a sandbox dies. Its gateway has ended."""
        self._selector.unregister(gateway)
        self._main.signal(signal.SIGKILL)

    def _forward_sigterm(self, signals: socket.socket) -> None:
        numbers = signals.recv(_READ_SIZE)
        if signal.SIGTERM not in numbers:
            return
        if self._config.get("notes_sigterm"):
            with suppress(OSError):
                Path(SIGTERM_NOTE).touch()
        else:
            self._main.signal(signal.SIGTERM)

    def _reap(self) -> int | None:
        """Collect the children that have ended. Return the main one's exit code, once it has."""
        with suppress(ChildProcessError):
            while self._main.process.returncode is None:
                pid, wait_status = os.waitpid(-1, os.WNOHANG)
                if not pid:
                    break
                self._child_ended(pid, wait_status)
        return self._main.process.returncode

    def _child_ended(self, pid: int, wait_status: int) -> None:
        """Pass on the exit code of the main command or an exec. Any other child is an orphan."""
        code = _exit_code(wait_status)
        if pid == self.pid:
            self._main.process.returncode = code
        elif pid in self._execs:
            command, peer = self._execs.pop(pid)
            command.process.returncode = code
            with suppress(OSError):
                peer.send(bytes([code]))

    def _kill_all(self) -> None:
        """Kill and reap whatever is left of the container."""
        if sys.platform != "linux":
            with suppress(OSError):
                os.killpg(self.pid, signal.SIGKILL)
        namespaces = self._confinement.namespaces
        if namespaces and namespaces.joins_processes:
            _kill_until_gone(namespaces.processes)
        # Orphans become our children, whatever their process group, so this reaches them all.
        while True:
            children = {*children_of(os.getpid()), *self._execs}
            if not children:
                return
            for pid in children:
                with suppress(PermissionError):
                    os.kill(pid, signal.SIGKILL)
            pid, wait_status = os.wait()
            self._child_ended(pid, wait_status)

    # The agent's requests

    def _accept(self, listener: socket.socket) -> None:
        peer, _ = listener.accept()
        self._when_readable(peer, partial(self._read_request, peer))

    def _read_request(self, peer: socket.socket) -> None:
        self._selector.unregister(peer)
        on_hang_up: _Callback = _do_nothing
        try:
            peer.settimeout(_REQUEST_TIMEOUT)
            with peer.makefile("rb") as lines:
                request = json.loads(lines.readline())
                on_hang_up = self._serve(request, peer)
        except (OSError, ValueError) as error:
            with suppress(OSError):
                _answer(peer, {"error": str(error)}, [])
        self._when_readable(peer, partial(self._disconnect, peer, on_hang_up))

    def _disconnect(self, peer: socket.socket, on_hang_up: _Callback) -> None:
        self._selector.unregister(peer)
        self._followers.discard(peer)
        peer.close()
        on_hang_up()

    def _serve(self, request: dict[str, Any], peer: socket.socket) -> _Callback:
        """Answer a request. Return what to do when the peer hangs up, or says anything more."""
        if "exec" in request:
            return self._serve_exec(request, peer)
        if "attach" in request:
            return self._serve_attach(request, peer)
        self._main.signal(request["signal"])
        _answer(peer, {}, [])
        return _do_nothing

    def _serve_exec(self, request: dict[str, Any], peer: socket.socket) -> _Callback:
        command = SpawnedCommand(self._confinement, request["exec"], request["tty"])
        self._execs[command.process.pid] = (command, peer)
        with suppress(OSError):
            _answer(peer, {}, command.ends)
        close_all(command.ends)
        return partial(command.signal, signal.SIGKILL)

    def _serve_attach(self, request: dict[str, Any], peer: socket.socket) -> _Callback:
        ends = [] if self._input is None else [self._input]
        follows = request.get("follow", False) and len(self._followers) < _MOST_FOLLOWERS
        _answer(peer, {"log": [self._log.number, self._log.offset], "follows": follows}, ends)
        if follows:
            peer.setblocking(False)
            self._followers.add(peer)
        peer_has_input = request["attach"]
        if peer_has_input and self._config["stdin_once"]:
            return self._close_input
        return _do_nothing

    def _close_input(self) -> None:
        if self._input is not None:
            os.close(self._input)
            self._input = None


def _do_nothing() -> None:
    pass


def _answer(peer: socket.socket, fields: dict[str, Any], ends: Sequence[int]) -> None:
    line = json.dumps(fields).encode() + b"\n"
    socket.send_fds(peer, [line], ends)


def _exit_code(wait_status: int) -> int:
    code = os.waitstatus_to_exitcode(wait_status)
    if code < 0:  # it is a signal's number, negated
        return _SIGNALLED_CODE_BASE - code
    return code


def _kill_until_gone(find_processes: Callable[[], list[int]]) -> None:
    for _ in range(_KILL_ROUNDS):
        found = find_processes()
        if not found:
            return
        for pid in found:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)


def _record_end(status: StatusFile, listener: socket.socket, end: dict[str, Any]) -> None:
    """Record how the container has ended.

    A copy-on-write disk can be full in spite of the spare file. Then wait for room, or for a kill.
    """
    listener.settimeout(_FULL_DISK_PAUSE)
    finished_at = time.time()
    while status.exists():
        with suppress(OSError):
            status.record_end(finished_at, end)
            return
        if _is_asked_to_kill(listener):
            return


def _is_asked_to_kill(listener: socket.socket) -> bool:
    """Wait a moment for a request, and say whether one came that asks for SIGKILL."""
    with suppress(OSError, ValueError):
        peer, _ = listener.accept()
        with peer:
            peer.settimeout(_FULL_DISK_PAUSE)
            request = json.loads(peer.recv(_READ_SIZE))
            return bool(request.get("signal") == signal.SIGKILL)
    return False


def _close_standard_streams() -> None:
    """Let go of the agent's pipes. Their end tells the agent that the container has begun."""
    nowhere = os.open(os.devnull, os.O_RDWR)
    for stream in (0, 1, 2):
        os.dup2(nowhere, stream)


def main() -> None:
    config = json.load(sys.stdin)
    listener = socket.socket(fileno=int(sys.argv[1]))
    if os.fork():  # the agent's own child ends here, and the shim goes on as an orphan
        return
    if sys.platform == "linux":
        linux.prctl(linux.PR_SET_CHILD_SUBREAPER, 1)
        take_mark(Path.cwd().name)

    # If the disk is full now, this fails before anything has run, and the start is tried again.
    Path("log.0").touch(0o600)
    status = StatusFile()
    status.record_beginning()

    try:
        shim = Shim(config, listener, status)
    except (OSError, ValueError) as error:
        remove_cgroup(Path())
        failure = {"exit_code": START_ERROR_CODE, "error": str(error)[:_ERROR_LIMIT]}
        _record_end(status, listener, failure)
        return
    with suppress(OSError):
        status.record_command(shim.pid)
    _close_standard_streams()

    end = shim.run()
    remove_cgroup(Path())
    _record_end(status, listener, end)


if __name__ == "__main__":
    main()
