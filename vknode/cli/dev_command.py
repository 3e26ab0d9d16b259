"""The command of `vknode dev -- COMMAND`, which runs on our own terminal.

It stays in our process group, so that it can read the terminal and gets a Ctrl-C as we do. What it
starts is therefore found by a variable that it inherits, as well as by its parents.
"""

import os
import signal
from collections.abc import Mapping, Sequence
from contextlib import suppress

import anyio
import psutil

from vknode.errors import FatalError

GRACE = 10
"""A command that is stopped gets this many seconds to clean up, while its cluster still runs."""

_MARK = "_VKNODE_DEV_COMMAND"
_POLL_INTERVAL = 0.05
_KILL_WAIT = 1


class UserCommand:
    """This is one run of the user's command, with all the processes that it starts."""

    def __init__(self, arguments: Sequence[str]) -> None:
        self._arguments = arguments
        self._mark = os.urandom(8).hex()
        self._processes: set[psutil.Process] = set()
        self._is_running = False
        self._is_hurried = False

    async def run(self, variables: Mapping[str, str]) -> int:
        """Run the command, and return its exit code as a shell would."""
        environment = {**os.environ, **variables, _MARK: self._mark}
        try:
            process = await anyio.open_process(
                self._arguments, stdin=None, stdout=None, stderr=None, env=environment
            )
        except OSError as error:
            raise FatalError(f"cannot run {self._arguments[0]!r}: {error.strerror}") from error
        with suppress(psutil.Error):  # it may have ended already
            self._processes.add(psutil.Process(process.pid))
        self._is_running = True
        async with process:
            try:
                code = await process.wait()
            except anyio.get_cancelled_exc_class():  # the cluster has failed
                with anyio.CancelScope(shield=True):
                    await self.stop()
                raise
        if code < 0:
            signal_number = -code
            return 128 + signal_number
        return code

    async def stop(self, *, is_interrupted: bool = False) -> None:
        """End all that is left of the command, gracefully at first.

        After a Ctrl-C it `is_interrupted` already, and a SIGTERM would break off its clean-up.
        """
        if not self._is_running:
            return
        self._is_running = False
        command = set(self._processes)
        with anyio.move_on_after(GRACE):
            if is_interrupted:
                while command & self._alive() and not self._is_hurried:  # noqa: ASYNC110
                    await anyio.sleep(_POLL_INTERVAL)
            self._send(signal.SIGTERM)
            while self._alive() and not self._is_hurried:  # noqa: ASYNC110 (not all are children)
                await anyio.sleep(_POLL_INTERVAL)
        with anyio.move_on_after(_KILL_WAIT):
            while self._alive():  # one may fork before its signal arrives
                self._send(signal.SIGKILL)
                await anyio.sleep(_POLL_INTERVAL)

    def hurry(self) -> None:
        """Cut the time for cleaning up short."""
        self._is_hurried = True

    def _send(self, number: signal.Signals) -> None:
        """Signal parents first, or a shell could end with its child and never run its trap."""
        for process in sorted(self._alive(), key=_birth_order):
            with suppress(psutil.Error):
                process.send_signal(number)

    def _alive(self) -> set[psutil.Process]:
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get(_MARK) == self._mark:
                    self._processes.add(process)
        alive = set()
        for process in self._processes:
            with suppress(psutil.Error):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    alive.add(process)
                    alive.update(process.children(recursive=True))
        self._processes = alive
        return alive


def _birth_order(process: psutil.Process) -> tuple[float, int]:
    try:
        return process.create_time(), process.pid
    except psutil.Error:  # it has ended meanwhile
        return 0, process.pid


def has_terminal() -> bool:
    """Say whether we are in the foreground of a terminal, whose Ctrl-C reaches the command too."""
    try:
        with open("/dev/tty", "rb") as terminal:  # noqa: PTH123
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
