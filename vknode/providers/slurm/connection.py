"""One run of the login helper, started on this host or through the system's ssh.

The command line is always `bash -s`, so no login shell parses anything of ours. The script that
follows holds only the site's configuration, and ends by running `boot.py`. From then on both sides
send the frames of `formats/frames.py`, and whatever concerns a pod is in those. `link.py` gives the
frames a meaning.
"""

import os
import shlex
import socket
import subprocess
from contextlib import suppress
from importlib.resources import files
from typing import Self

import anyio
from anyio.abc import Process, SocketAttribute, UNIXSocketStream
from anyio.streams.buffered import BufferedByteReceiveStream
from anyio.to_thread import run_sync

from vknode.providers.slurm.boot import HAS_RUNNER, NEEDS_RUNNER, encode_archive
from vknode.providers.slurm.bundle import bundle, runner_path
from vknode.providers.slurm.config import SlurmConfig
from vknode.providers.slurm.formats.frames import LARGEST_CALL, ByteQueue, Frame, FrameDecoder
from vknode.providers.slurm.script import with_setup

LOST = "the connection to the login node is lost"

_SSH_OPTIONS = ("-T", "-oBatchMode=yes", "-oConnectTimeout=20", "-oServerAliveInterval=15")
_INHERITED = ("PATH", "HOME", "USER", "LOGNAME", "LANG", "SLURM_CONF")
"""A helper on this host gets only these of the agent's variables, since its jobs inherit them."""
_BOOT_PROGRAM = files(__package__).joinpath("boot.py").read_text()
_LINE_LIMIT = 256 * 2**20
_READ_SIZE = 512 * 1024
_SOCKET_BUFFER = 256 * 1024
_ENOUGH_UNSENT = 256 * 1024
"""No stream adds data while so many bytes wait for ssh, so a call never waits behind much more."""
_STDERR_KEPT = 600
_START_TIMEOUT = 120
_EXIT_TIMEOUT = 0.5
_LAST_WORDS_TIMEOUT = 2
_SSH_HAS_FAILED = 255
_COMMAND_NOT_FOUND = 127
_CLOSED = (anyio.BrokenResourceError, anyio.ClosedResourceError, anyio.IncompleteRead, OSError)


class LinkError(ConnectionError):
    """The helper cannot be reached. A request may have been carried out all the same."""


class LoginConnection:
    """This carries frames to and from one run of the helper. Its methods raise LinkError."""

    def __init__(self, process: Process, stdio: UNIXSocketStream, config: SlurmConfig) -> None:
        self._process = process
        self._config = config
        self._stdio = stdio
        self._socket = stdio.extra(SocketAttribute.raw_socket)
        self._output = BufferedByteReceiveStream(stdio)
        self._decoder = FrameDecoder(LARGEST_CALL)
        self._unsent = ByteQueue()
        self._has_unsent = anyio.Event()
        self._has_room = anyio.Event()
        self._turn = anyio.Lock(fast_acquire=True)
        self._is_closed = False

    @classmethod
    async def open(cls, config: SlurmConfig, root: str) -> Self:
        """Start a helper for the node whose jobs are in `root`. The caller must close it."""
        # A socket passes on more at a time than the pipes of a process, and with fewer copies.
        ours, theirs = socket.socketpair()
        for end in (ours, theirs):
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER)
        with theirs:
            try:
                stdio = await UNIXSocketStream.from_socket(ours)
                connection = cls(await _start_shell(config, theirs), stdio, config)
            except BaseException:
                ours.close()
                raise
        try:
            with anyio.fail_after(_START_TIMEOUT):
                await connection._boot(root)
        except BaseException:
            await connection.aclose()
            raise
        return connection

    def send(self, frame: Frame) -> None:
        """Send a frame, or queue it for `write_forever`. No cancellation can leave half of one."""
        if self._is_closed:
            raise LinkError(LOST)
        was_idle = not self._unsent.size
        self._unsent.append_frame(frame)
        if was_idle:
            with suppress(OSError):  # `write_forever` will try again
                self._unsent.write_with(self._socket.sendmsg)
        if self._unsent.size:
            self._has_unsent.set()

    async def wait_for_turn(self) -> None:
        """Wait until a stream may queue one frame of data. Streams are served in order."""
        if self._unsent.size < _ENOUGH_UNSENT and not self._turn.locked():
            return
        async with self._turn:
            while self._unsent.size >= _ENOUGH_UNSENT and not self._is_closed:
                await self._has_room.wait()

    async def write_forever(self) -> None:
        """Write the frames that `send` has queued, until the connection breaks."""
        with suppress(*_CLOSED):  # the next read will say why
            while True:
                await self._has_unsent.wait()
                while self._unsent.size:
                    await anyio.wait_writable(self._socket)
                    with suppress(BlockingIOError):
                        self._unsent.write_with(self._socket.sendmsg)
                    self._has_room.set()
                    self._has_room = anyio.Event()
                self._has_unsent = anyio.Event()

    async def receive(self) -> list[Frame]:
        """Return the frames that the helper's next bytes complete, which may be none."""
        try:
            return self._decoder.feed(await self._output.receive(_READ_SIZE))
        except (anyio.EndOfStream, *_CLOSED):
            raise LinkError(await self._why_it_ended()) from None
        except ValueError:
            raise LinkError("something on the login node has printed into the connection") from None

    async def aclose(self) -> None:
        """End the helper's input, so that it can leave in good order, and then kill it."""
        self._is_closed = True
        self._has_room.set()
        with anyio.move_on_after(_EXIT_TIMEOUT, shield=True), suppress(*_CLOSED):
            await self._stdio.send_eof()
            await self._process.wait()
        with anyio.CancelScope(shield=True), suppress(*_CLOSED):
            await self._stdio.aclose()
            if self._process.returncode is None:
                self._process.kill()
            await self._process.aclose()

    async def _boot(self, root: str) -> None:
        """Have the shell run `boot.py`, and send vknode if the site does not have it yet."""
        config = self._config
        runner = await runner_path(config.work_dir)
        arguments = (config.work_dir, runner, root, config.cluster())
        script = with_setup(config, "-c", _BOOT_PROGRAM, *arguments)
        with suppress(LinkError):  # the next read will say why
            # The braces make bash read the whole script before it runs any of it.
            await self._write(f"{{\n{script}}}\n".encode())
        line = await self._read_line()
        while line not in (HAS_RUNNER, NEEDS_RUNNER):  # a login script may print a banner
            line = await self._read_line()
        if line == NEEDS_RUNNER:
            archive = await run_sync(bundle().archive)
            await self._write(encode_archive(archive))

    async def _write(self, data: bytes) -> None:
        try:
            await self._stdio.send(data)
        except _CLOSED:
            raise LinkError(LOST) from None

    async def _read_line(self) -> bytes:
        try:
            return await self._output.receive_until(b"\n", _LINE_LIMIT)
        except _CLOSED:
            raise LinkError(await self._why_it_ended()) from None

    async def _why_it_ended(self) -> str:
        """Return the helper's last words, with the way out if the cause is a common one."""
        text = await self._last_words()
        code = self._process.returncode
        if self._config.ssh and code == _SSH_HAS_FAILED:
            return f"{text.rstrip('.')}: make `ssh {self._config.ssh} true` work with no prompt"
        if code == _COMMAND_NOT_FOUND:
            return f"{text}: set `python` to Python 3.11 or later, or load a module in `setup`"
        return text or LOST

    async def _last_words(self) -> str:
        """Wait a moment for the process to exit, and return the end of its stderr as one line."""
        said = b""
        with anyio.move_on_after(_LAST_WORDS_TIMEOUT), suppress(*_CLOSED):
            assert self._process.stderr
            async for data in self._process.stderr:
                said = (said + data)[-_STDERR_KEPT:]
            await self._process.wait()
        return " ".join(said.decode(errors="replace").split())


async def _start_shell(config: SlurmConfig, stdio: socket.socket) -> Process:
    """Start a bash on the login node that reads its script from its standard input."""
    command = ["bash", "-s"]
    if config.ssh:
        *options, host = shlex.split(config.ssh)
        command = ["ssh", *options, *_SSH_OPTIONS, "--", host, *command]
        variables = None
    else:
        variables = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    try:
        return await anyio.open_process(
            command,
            stdin=stdio.fileno(),
            stdout=stdio.fileno(),
            stderr=subprocess.PIPE,
            env=variables,
            start_new_session=True,
        )
    except OSError as error:
        raise LinkError(f"cannot run {command[0]}: {error.strerror}. Install it") from error
