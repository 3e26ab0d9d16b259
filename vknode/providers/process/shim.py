"""The parent of one container's processes. It outlives the agent, and needs only Python itself.

It is run in the container's directory, with its config on standard input and the number of a
listening socket as its argument. It writes the log and `status.json`, and serves one request per
connection. Only it signals the container, and only processes that it has not yet reaped, so no
reused PID is ever hit. Running shims meet later agents, so none of this may change.

    {"signal": N}                         signal the main process
    {"exec": [...], "tty": B}             answer with its streams, and later with its exit code
    {"attach": B}                         answer with the main input and the end of the log

On Linux, all of a container's processes inherit a mark, by which they can be found if the shim is
killed. It is the soft limit on file locks, which Linux does not use.
"""

import ctypes
import fcntl
import hashlib
import json
import os
import re
import resource
import selectors
import signal
import socket
import struct
import subprocess
import sys
import termios
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

VERSION = 1
RECORD = struct.Struct(">qBI")
"""Before each piece of a log: nanoseconds since 1970, 1 or 2 for the stream, and the length."""
_PR_SET_CHILD_SUBREAPER = 36
_RLIMIT_LOCKS = 10
_PIECE = 64 * 1024
_STATUS_SIZE = 4096
_WRAPPER_ERROR = re.compile(rb"(?:bwrap|setpriv|setsid): ([^\r\n]{1,500})\r?\n")


def mark_of(key: str) -> int:
    return 1 << 62 | int.from_bytes(hashlib.sha256(key.encode()).digest()[:7])


class Job:
    """A command in a process group of its own. `ends` are our ends of its input and outputs."""

    def __init__(self, config: dict[str, Any], command: Sequence[str], tty: bool) -> None:
        if tty:
            master, slave = os.openpty()
            self.ends, theirs = [os.dup(master), master], [slave, os.dup(slave), os.dup(slave)]
        else:
            (stdin, feed), (out, stdout), (err, stderr) = os.pipe(), os.pipe(), os.pipe()
            self.ends, theirs = [feed, out, err], [stdin, stdout, stderr]
        self._sandboxed = bool(sandbox := config["sandbox"])
        # The command needs a session of its own, or its Ctrl-C or `kill 0` would end bubblewrap.
        lead = [config["setsid"], "--ctty"] if tty and sandbox else []
        if sandbox and not lead:
            sandbox = [sandbox[0], "--new-session", *sandbox[1:]]
        take_terminal = partial(fcntl.ioctl, 0, termios.TIOCSCTTY, 0)
        try:
            if config["uid"] is not None:  # so that it can open /dev/stdout
                for end in theirs:
                    os.fchown(end, config["uid"], -1)
            self.process = subprocess.Popen(
                [*sandbox, *lead, *config["become"], *command],
                stdin=theirs[0],
                stdout=theirs[1],
                stderr=theirs[2],
                env=config["env"],
                cwd=config["cwd"],
                start_new_session=True,
                preexec_fn=take_terminal if tty and not lead else None,
            )
        except BaseException:
            _close(self.ends)
            raise
        finally:
            _close(theirs)

    def signal(self, number: int) -> None:
        """SIGKILL goes to the whole group. bubblewrap forwards no signal, so its child gets it."""
        if self.process.returncode is None:
            inner = _children(self.process.pid) if self._sandboxed else []
            for pid in inner or [self.process.pid]:
                with suppress(OSError):
                    if number == signal.SIGKILL:
                        os.killpg(os.getpgid(pid), number)
                    else:
                        os.kill(pid, number)


class Log:
    """Files named `log.0`, `log.1` and so on, of which the latest few are kept."""

    def __init__(self, size: int, files: int) -> None:
        self._size, self._files = size, files
        self.number, self.offset = 0, 0
        self._file = os.open("log.0", os.O_WRONLY | os.O_CREAT, 0o600)

    def write(self, stream: int, data: bytes) -> None:
        record = RECORD.pack(time.time_ns(), stream, len(data)) + data
        with suppress(OSError):  # a full disk loses output, but must not stop the container
            if self.offset >= self._size:
                Path(f"log.{self.number + 1 - self._files}").unlink(missing_ok=True)
                file = os.open(f"log.{self.number + 1}", os.O_WRONLY | os.O_CREAT, 0o600)
                os.close(self._file)
                self._file, self.number, self.offset = file, self.number + 1, 0
            if os.pwrite(self._file, record, self.offset) == len(record):
                self.offset += len(record)
            else:
                os.ftruncate(self._file, self.offset)


class Shim:
    def __init__(self, config: dict[str, Any], listener: socket.socket) -> None:
        self._config = config
        self._log = Log(config["log_size"], config["log_files"])
        self._selector = selectors.DefaultSelector()
        self._execs: dict[int, tuple[Job, socket.socket]] = {}
        self._output = b""
        self._main = Job(config, config["command"], config["tty"])
        self.pid = self._main.process.pid
        self._input: int | None = self._main.ends[0]
        if not (config["stdin"] or config["tty"]):
            self._close_input()
        self._on(
            listener,
            lambda: self._on(peer := listener.accept()[0], partial(self._read_request, peer)),
        )
        for stream, end in enumerate(self._main.ends[1:], start=1):
            os.set_blocking(end, False)
            self._on(end, partial(self._copy, stream, end))

    def run(self) -> dict[str, Any]:
        """Serve until the main process ends, or our directory is removed. Returns how it ended."""
        wake, waker = socket.socketpair()
        waker.setblocking(False)
        signal.set_wakeup_fd(waker.fileno(), warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGTERM):
            signal.signal(number, lambda *_: None)  # a handler that did more could be re-entered
        self._on(wake, partial(self._forward_sigterm, wake))
        while (code := self._reap()) is None:
            if not Path("status.json").exists():
                self._main.signal(signal.SIGKILL)
            for key, _ in self._selector.select(1):
                if key.fd in self._selector.get_map():
                    key.data()
        signal.set_wakeup_fd(-1)  # or a signal would write to the next file with that number
        self._kill_all()
        for stream, end in enumerate(self._main.ends[1:], start=1):
            for _ in range(100):  # without a subreaper, a survivor might write for ever
                if end not in self._selector.get_map() or not self._copy(stream, end):
                    break
        # A wrapper that cannot run the command prints one line, and that is all there is.
        wrapped = self._config["sandbox"] or self._config["become"]
        if wrapped and code in (1, 126, 127) and (error := _WRAPPER_ERROR.fullmatch(self._output)):
            return {"exit_code": 128, "error": error[1].decode(errors="replace")}
        return {"exit_code": code}

    def _on(self, source: int | socket.socket, handle: Callable[[], object]) -> None:
        self._selector.register(source, selectors.EVENT_READ, handle)

    def _forward_sigterm(self, wake: socket.socket) -> None:
        if signal.SIGTERM in wake.recv(_PIECE):
            self._main.signal(signal.SIGTERM)

    def _copy(self, stream: int, end: int) -> bool:
        try:
            data = os.read(end, _PIECE)
        except BlockingIOError:
            return False
        except OSError:  # how a terminal ends
            data = b""
        if data:
            self._log.write(stream, data)
            self._output += data[: _STATUS_SIZE - len(self._output)]
        else:
            self._selector.unregister(end)
        return bool(data)

    def _reap(self) -> int | None:
        """Collect the children that have ended. Returns the main one's code, once it has."""
        with suppress(ChildProcessError):
            while self._main.process.returncode is None:
                pid, status = os.waitpid(-1, os.WNOHANG)
                if not pid:
                    break
                self._ended(pid, status)
        return self._main.process.returncode

    def _ended(self, pid: int, status: int) -> None:
        code = os.waitstatus_to_exitcode(status)
        code = code if code >= 0 else 128 - code
        if pid == self.pid:
            self._main.process.returncode = code
        elif pid in self._execs:
            job, peer = self._execs.pop(pid)
            job.process.returncode = code
            with suppress(OSError):
                peer.send(bytes([code]))

    def _kill_all(self) -> None:
        """Orphans become our children, whatever their process group, so this reaches them all."""
        if sys.platform != "linux":
            with suppress(OSError):
                os.killpg(self.pid, signal.SIGKILL)
        while children := {*_children(os.getpid()), *self._execs}:
            for pid in children:
                with suppress(PermissionError):
                    os.kill(pid, signal.SIGKILL)
            self._ended(*os.wait())

    def _read_request(self, peer: socket.socket) -> None:
        self._selector.unregister(peer)
        hung_up: Callable[[], object] = _nothing
        try:
            peer.settimeout(5)
            with peer.makefile("rb") as lines:
                hung_up = self._serve(json.loads(lines.readline()), peer)
        except (OSError, ValueError) as error:
            with suppress(OSError):
                _answer(peer, {"error": str(error)}, [])
        self._on(peer, partial(self._disconnect, peer, hung_up))

    def _disconnect(self, peer: socket.socket, hung_up: Callable[[], object]) -> None:
        self._selector.unregister(peer)
        peer.close()
        hung_up()

    def _serve(self, request: dict[str, Any], peer: socket.socket) -> Callable[[], object]:
        """Returns what to do when the peer hangs up, or says anything more."""
        if "exec" in request:
            job = Job(self._config, request["exec"], request["tty"])
            self._execs[job.process.pid] = job, peer
            with suppress(OSError):
                _answer(peer, {}, job.ends)
            _close(job.ends)
            return partial(job.signal, signal.SIGKILL)
        if "attach" in request:
            ends = [] if self._input is None else [self._input]
            _answer(peer, {"log": [self._log.number, self._log.offset]}, ends)
            once = request["attach"] and self._config["stdin_once"]
            return self._close_input if once else _nothing
        self._main.signal(request["signal"])
        _answer(peer, {}, [])
        return _nothing

    def _close_input(self) -> None:
        if self._input is not None:
            os.close(self._input)
            self._input = None


def _nothing() -> None:
    pass


def _answer(peer: socket.socket, answer: dict[str, Any], ends: Sequence[int]) -> None:
    socket.send_fds(peer, [json.dumps(answer).encode() + b"\n"], ends)


def _close(ends: Sequence[int]) -> None:
    for end in ends:
        os.close(end)


def _children(parent: int) -> list[int]:
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, IndexError):  # it has just ended
            if int((process / "stat").read_bytes().rpartition(b")")[2].split()[1]) == parent:
                found.append(int(process.name))
    return found


def _record(status: dict[str, Any], spare: str, **fields: object) -> None:
    """Write into a spare file, for which the disk has room already, and put that in place."""
    status |= fields
    with Path(spare).open("r+") as file:
        file.write(json.dumps(status).ljust(_STATUS_SIZE))
        file.flush()
        os.fsync(file)
    Path(spare).replace("status.json")


def _record_end(status: dict[str, Any], listener: socket.socket, **end: object) -> None:
    """A copy-on-write disk can be full all the same. Then wait for room, or for a kill."""
    listener.settimeout(1)
    finished_at = time.time()
    while Path("status.json").exists():
        with suppress(OSError):
            return _record(status, "spare.2", finished_at=finished_at, **end)
        with suppress(OSError, ValueError), listener.accept()[0] as peer:
            peer.settimeout(1)
            if json.loads(peer.recv(_PIECE)).get("signal") == signal.SIGKILL:
                return


def main() -> None:
    config, listener = json.load(sys.stdin), socket.socket(fileno=int(sys.argv[1]))
    if os.fork():
        return
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        with suppress(ValueError):  # the hard limit is lower
            resource.setrlimit(_RLIMIT_LOCKS, (mark_of(Path.cwd().name), resource.RLIM_INFINITY))
    # If the disk is full now, this fails before anything has run, and the start is tried again.
    Path("log.0").touch(0o600)
    for number in range(3):
        Path(f"spare.{number}").write_text(" " * _STATUS_SIZE)
    status: dict[str, Any] = {"version": VERSION}
    _record(status, "spare.0", shim=os.getpid(), started_at=time.time())
    try:
        shim = Shim(config, listener)
    except (OSError, ValueError) as error:
        return _record_end(status, listener, exit_code=128, error=str(error)[:500])
    with suppress(OSError):
        _record(status, "spare.1", pid=shim.pid, spawned_at=time.time())
    nowhere = os.open(os.devnull, os.O_RDWR)
    for stream in range(3):  # which tells the agent that the container has begun
        os.dup2(nowhere, stream)
    _record_end(status, listener, **shim.run())


if __name__ == "__main__":
    main()
