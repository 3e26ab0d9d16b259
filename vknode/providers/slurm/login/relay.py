"""The channels to jobs, on the login node: one `srun` of `job/bridge.py` for each job in use.

The relay passes the frames of `formats/frames.py` on unchanged, and notes only which job each
stream belongs to. It never waits for a job, since the streams' windows bound what can pile up here.
If a channel breaks, its streams are reset, and the next stream starts another.

However many streams it has, a channel takes four descriptors and three threads. One thread starts
`srun` and reads the job's frames, one writes those that the job cannot take at once, and one reads
the errors of `srun`. A lock guards the tables, and what waits to be written.
"""

import os
import socket
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import IO

from vknode.providers.slurm.formats.frames import (
    ByteQueue,
    Frame,
    FrameDecoder,
    FrameKind,
    decode_destination,
)
from vknode.providers.slurm.formats.state_file import RunnerReport
from vknode.providers.slurm.job import bridge
from vknode.providers.slurm.login.callback import meet_bridge
from vknode.providers.slurm.site.commands import Commands, environment
from vknode.providers.slurm.site.directory import JobDirectory
from vknode.providers.slurm.site.failures import Failure

_IDLE_TIME = 60
"""A channel with no streams stays open for so many seconds after its last frame."""
_LOOK_INTERVAL = 5
_EXIT_TIMEOUT = 5
_ERRORS_KEPT = 600
_READ_SIZE = 512 * 1024
# Without `--unbuffered`, Slurm holds back output until the end of a line.
_STEP_OPTIONS = ("--overlap", "--nodes=1", "--ntasks=1", "--mpi=none", "--quiet", "--unbuffered")
_LAST_FRAMES = (FrameKind.CLOSE, FrameKind.RESET)
_LOST = "the connection to the pod's job is lost"


class _JobChannel:
    """This is the state of one `srun`, which carries all the streams to one job."""

    def __init__(self, key: str, lock: threading.Lock) -> None:
        self.key = key
        self.open_at_agent: set[int] = set()
        self.open_at_job: set[int] = set()
        """A stream is in each of these two sets until that end has sent its last frame."""
        self.unsent = ByteQueue()
        self.changed = threading.Condition(lock)
        self.direct: socket.socket | None = None
        self.is_writing = False
        self.is_retired = False
        self.used_at = time.monotonic()
        self.errors = b""

    def flush(self) -> None:
        """Send what the job takes at once, and leave the rest to the thread. Hold the lock."""
        self.used_at = time.monotonic()
        direct = self.direct
        if direct and not self.is_writing:
            with suppress(OSError):
                self.unsent.write_with(lambda parts: direct.sendmsg(parts, (), socket.MSG_DONTWAIT))
        if self.unsent.size:
            self.changed.notify()


class JobRelay:
    """This carries frames between the agent and its jobs."""

    def __init__(
        self,
        commands: Commands,
        directory_of: Callable[[str], JobDirectory],
        to_agent: Callable[[list[Frame]], None],
    ) -> None:
        self._commands = commands
        self._directory_of = directory_of
        self._to_agent = to_agent
        self._lock = threading.Lock()
        self._by_key: dict[str, _JobChannel] = {}
        self._by_stream: dict[int, _JobChannel] = {}
        """This has the streams that are open at the agent."""

    def take(self, frames: list[Frame]) -> None:
        """Pass on frames of the agent, without waiting. The agent closes all that it opens."""
        refusals = []
        touched = set()
        with self._lock:
            for frame in frames:
                if frame.kind is FrameKind.OPEN:
                    try:
                        self._add_stream(frame)
                    except RuntimeError as error:  # a login node may limit a user's threads
                        refusals.append(Frame(FrameKind.RESET, frame.stream, str(error).encode()))
                channel = self._by_stream.get(frame.stream)
                if not channel:
                    continue  # its channel has broken
                channel.unsent.append_frame(frame)
                touched.add(channel)
                if frame.kind in _LAST_FRAMES:
                    del self._by_stream[frame.stream]
                    channel.open_at_agent.remove(frame.stream)
            for channel in touched:
                channel.flush()
        if refusals:
            self._to_agent(refusals)

    def _add_stream(self, frame: Frame) -> None:
        """Put a stream on a job's channel, which may be a new one. The caller holds the lock."""
        key, _ = decode_destination(frame.payload)
        channel = self._by_key.get(key)
        if not channel:
            channel = _JobChannel(key, self._lock)
            _start_thread(self._run, channel)
            self._by_key[key] = channel
        channel.open_at_agent.add(frame.stream)
        channel.open_at_job.add(frame.stream)
        self._by_stream[frame.stream] = channel

    def _run(self, channel: _JobChannel) -> None:
        """Serve a channel for as long as it lasts, and then reset the streams that it still has."""
        try:
            self._carry(channel)
            why = " ".join(channel.errors.decode(errors="replace").split()) or _LOST
        except Exception as error:  # whatever it is, the streams must hear of it
            why = str(error)
        with self._lock:
            self._retire(channel)
            for number in channel.open_at_agent:
                del self._by_stream[number]
        reason = why.encode(errors="replace")
        self._to_agent([Frame(FrameKind.RESET, number, reason) for number in channel.open_at_job])

    def _carry(self, channel: _JobChannel) -> None:
        """Run `srun`, and pass on the job's frames until either of the two ends."""
        srun = subprocess.Popen(
            self._srun_command(channel.key),
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=environment(),
        )
        assert srun.stdin
        assert srun.stdout
        threads = []
        try:
            threads.append(_start_thread(self._read_errors, channel, srun.stderr))
            direct = meet_bridge(srun.stdout.fileno(), srun.stdin.fileno())
            with self._lock:
                channel.direct = direct
            threads.append(_start_thread(self._write_to_job, channel, srun.stdin))
            self._read_from_job(channel, (direct or srun.stdout).fileno())
        except (EOFError, ConnectionError):
            pass  # the errors of `srun` say more
        finally:
            with self._lock:
                self._retire(channel)
                _shut_down(channel.direct)
            _end_srun(srun)
            for thread in threads:
                thread.join(_EXIT_TIMEOUT)
            srun.stdin.close()
            srun.stdout.close()
            with self._lock:
                if channel.direct:
                    channel.direct.close()

    def _srun_command(self, key: str) -> list[str]:
        """Return the command that runs this release's bridge beside a runner, with its Python."""
        directory = self._directory_of(key)
        report = RunnerReport(directory.load("state.json"))
        host = directory.load("host.json")
        if report.is_final or not (host or report.exists):
            raise Failure("the pod's job is not running")
        where = [f"--jobid={directory.read('claim')}", f"--chdir={directory.path}"]
        if host:
            where.append(f"--nodelist={host['node']}")
        python = host["python"] if host else report.python
        program = [python, "-I", "-S", bridge.__file__]
        return self._commands.words("srun", *where, *_STEP_OPTIONS, *program)

    def _read_from_job(self, channel: _JobChannel, descriptor: int) -> None:
        """Pass on a job's frames, but none that would speak for the helper or for another job."""
        decoder = FrameDecoder()
        while True:
            data = os.read(descriptor, _READ_SIZE)
            if not data:
                return
            try:
                frames = decoder.feed(data)
            except ValueError:  # the site's epilog may print too
                return
            allowed = []
            with self._lock:
                for frame in frames:
                    if frame.stream in channel.open_at_job and frame.kind is not FrameKind.CALL:
                        allowed.append(frame)
                        if frame.kind is FrameKind.RESET:
                            channel.open_at_job.remove(frame.stream)
            self._to_agent(allowed)

    def _write_to_job(self, channel: _JobChannel, stdin: IO[bytes]) -> None:
        """Write what `flush` leaves, until the channel is retired."""
        direct = channel.direct
        with suppress(OSError, ValueError):  # the reader finds that it is broken, or has closed it
            write = direct.sendmsg if direct else partial(os.writev, stdin.fileno())
            while True:
                data = self._next_to_write(channel)
                if not data.size:
                    break
                while data.size:
                    data.write_with(write)
        with self._lock:
            _shut_down(direct)
        stdin.close()

    def _next_to_write(self, channel: _JobChannel) -> ByteQueue:
        """Wait for bytes to write. Return none once the channel is retired, as an idle one is."""
        with self._lock:
            channel.is_writing = False
            while not channel.unsent.size and not channel.is_retired:
                channel.changed.wait(_LOOK_INTERVAL)
                has_streams = channel.open_at_agent or channel.open_at_job
                if not has_streams and time.monotonic() > channel.used_at + _IDLE_TIME:
                    self._retire(channel)
            channel.is_writing = True
            data = channel.unsent
            channel.unsent = ByteQueue()
            return data

    def _read_errors(self, channel: _JobChannel, stderr: IO[bytes]) -> None:
        """Keep the last words of `srun`. When that ends, end the direct connection too."""
        with stderr:
            for data in iter(lambda: stderr.read(_ERRORS_KEPT), b""):
                channel.errors = (channel.errors + data)[-_ERRORS_KEPT:]
        with self._lock:
            _shut_down(channel.direct)

    def _retire(self, channel: _JobChannel) -> None:
        """Give the channel no more streams, and wake its writer. The caller holds the lock."""
        if self._by_key.get(channel.key) is channel:
            del self._by_key[channel.key]
        channel.is_retired = True
        channel.changed.notify()


def _start_thread(function: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def _shut_down(direct: socket.socket | None) -> None:
    """End a direct connection, which makes the bridge exit and wakes whoever waits for it."""
    if direct:
        with suppress(OSError):
            direct.shutdown(socket.SHUT_RDWR)


def _end_srun(srun: subprocess.Popen[bytes]) -> None:
    """Give `srun` a moment to follow its bridge, and then end it. That ends only its own step."""
    for end in (srun.terminate, srun.kill):
        with suppress(subprocess.TimeoutExpired):
            srun.wait(_EXIT_TIMEOUT)
        end()
    with suppress(subprocess.TimeoutExpired):
        srun.wait(_EXIT_TIMEOUT)
