"""The way to the helper on the login node, locally or through the system's ssh.

The command line is always `bash -s`, so no login shell parses anything of ours. The script that
follows holds only the site's configuration. Whatever concerns a pod is sent as JSON.
"""

import json
import os
import shlex
import subprocess
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from importlib.resources import files
from itertools import count
from typing import Any

import anyio
from anyio.abc import Process
from anyio.streams.buffered import BufferedByteReceiveStream
from anyio.to_thread import run_sync

from vknode.providers.slurm.bundle import bundle
from vknode.providers.slurm.config import SlurmConfig

_SSH = ("-T", "-oBatchMode=yes", "-oConnectTimeout=20", "-oServerAliveInterval=15")
_INHERITED = ("PATH", "HOME", "USER", "LOGNAME", "LANG", "SLURM_CONF")
_BOOT = files(__package__).joinpath("boot.py").read_text()
_LINE_LIMIT = 256 * 2**20
_STDERR_KEPT = 600
_START_TIMEOUT = 120
_CLOSED = (anyio.BrokenResourceError, anyio.ClosedResourceError, anyio.IncompleteRead, OSError)


class LinkError(ConnectionError):
    """The helper cannot be reached. A request may have been carried out all the same."""


class CallError(Exception):
    def __init__(self, message: str, kind: str) -> None:
        super().__init__(message)
        self.kind = kind


def with_setup(config: SlurmConfig, *command: str) -> str:
    """Shell lines that run the site's `setup`, and then its Python with these arguments."""
    launch = shlex.join([config.python, *command])
    return f"{{ :\n{config.setup}\n}} </dev/null >&2\nexec {launch}\n"


async def runner_path(config: SlurmConfig) -> str:
    return f"{config.work_dir}/runners/{await run_sync(lambda: bundle().digest)}"


class Channel:
    """One run of the helper, and the lines of JSON to and from it. Methods raise LinkError."""

    def __init__(self, process: Process, config: SlurmConfig) -> None:
        assert process.stdin and process.stdout  # noqa: PT018
        self._process, self._config = process, config
        self._input, self._output = process.stdin, BufferedByteReceiveStream(process.stdout)
        self._sending = anyio.Lock()

    @classmethod
    async def open(cls, config: SlurmConfig, root: str) -> "Channel":
        command, variables = ["bash", "-s"], None
        if config.ssh:
            *options, host = shlex.split(config.ssh)
            command = ["ssh", *options, *_SSH, "--", host, *command]
        else:
            variables = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        try:
            process = await anyio.open_process(
                command, stderr=subprocess.PIPE, env=variables, start_new_session=True
            )
        except OSError as error:
            raise LinkError(f"cannot run {command[0]}: {error.strerror}. Install it") from error
        try:
            with anyio.fail_after(_START_TIMEOUT):
                await (channel := cls(process, config))._boot(root)
        except BaseException:
            await channel.aclose()
            raise
        return channel

    async def send(self, message: object) -> None:
        await self._write(json.dumps(message).encode() + b"\n")

    async def receive(self) -> Any:
        return json.loads(await self._read_line())

    async def aclose(self) -> None:
        """The end of its input lets the helper, or srun, leave in good order."""
        with anyio.move_on_after(0.5, shield=True), suppress(*_CLOSED):
            await self._input.aclose()
            await self._process.wait()
        with anyio.CancelScope(shield=True), suppress(*_CLOSED):
            if self._process.returncode is None:
                self._process.kill()
            await self._process.aclose()

    async def _boot(self, root: str) -> None:
        runner = await runner_path(self._config)
        script = with_setup(self._config, "-c", _BOOT, self._config.work_dir, runner, root)
        with suppress(LinkError):  # the read will say why
            await self._write(f"{{\n{script}}}\n".encode())
        while (line := await self._read_line()) not in (b"vknode has", b"vknode needs"):
            pass  # a login script's banner
        if line.endswith(b"needs"):
            archive = await run_sync(bundle().archive)
            await self._write(b"%d\n" % len(archive) + archive)

    async def _write(self, data: bytes) -> None:
        try:
            async with self._sending:
                await self._input.send(data)
        except _CLOSED:
            raise LinkError("the connection to the login node is lost") from None

    async def _read_line(self) -> bytes:
        try:
            return await self._output.receive_until(b"\n", _LINE_LIMIT)
        except _CLOSED:
            raise LinkError(await self._last_words()) from None

    async def _last_words(self) -> str:
        said = b""
        with anyio.move_on_after(2), suppress(*_CLOSED):
            assert self._process.stderr
            async for data in self._process.stderr:
                said = (said + data)[-_STDERR_KEPT:]
            await self._process.wait()
        text, code = " ".join(said.decode(errors="replace").split()), self._process.returncode
        if self._config.ssh and code == 255:
            return f"{text.rstrip('.')}: make `ssh {self._config.ssh} true` work with no prompt"
        if code == 127:
            return f"{text}: set `python` to Python 3.11 or later, or load a module in `setup`"
        return text or "the connection to the login node is lost"


class Link:
    """Any number of calls at a time, over one channel."""

    def __init__(self) -> None:
        self._channel: Channel | None = None
        self._numbers = count()
        self._waiting: dict[int, anyio.Event] = {}
        self._answers: dict[int, Any] = {}

    @asynccontextmanager
    async def connected(self, config: SlurmConfig, root: str) -> AsyncIterator[None]:
        """Raises LinkError, perhaps in a group, as soon as the channel breaks."""
        self._channel = channel = await Channel.open(config, root)
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._read_answers, channel)
                yield
                tasks.cancel_scope.cancel()
        finally:
            self._channel = None
            for answered in self._waiting.values():
                answered.set()
            await channel.aclose()

    async def call(self, name: str, /, **arguments: object) -> Any:
        """Raises LinkError or CallError."""
        if not self._channel:
            raise LinkError("there is no connection to the login node")
        self._waiting[number := next(self._numbers)] = answered = anyio.Event()
        try:
            await self._channel.send({"id": number, "call": name, "with": arguments})
            await answered.wait()
        finally:
            del self._waiting[number]
            answer = self._answers.pop(number, None)
        if not answer:
            raise LinkError("the connection to the login node is lost")
        if "error" in answer:
            raise CallError(answer["error"], answer["kind"])
        return answer["result"]

    async def _read_answers(self, channel: Channel) -> None:
        while answer := await channel.receive():
            if answered := self._waiting.get(answer["id"]):
                self._answers[answer["id"]] = answer
                answered.set()
