"""What concerns the whole process of a command: its logs, its signals and its exit.

A stop has two sides. The first signal cancels the command's main task, which may then drain and
clean up. It also starts a timer in a thread, which ends the process when the time for that is up.
So a command exits in time even if a provider has blocked the event loop or left a thread behind.
A second signal cuts the drain short, and starts a shorter timer.
"""

import asyncio
import gc
import os
import signal
import sys
import threading
from asyncio import sslproto
from collections.abc import Awaitable, Callable, Sequence
from types import FrameType

import anyio
import structlog

from vknode.cli.go_flags import IgnoredFlag
from vknode.concurrency.calls import CallExecutor
from vknode.errors import ConfigError, FatalError
from vknode.settings.model import Settings
from vknode.settings.sources import unknown_variables
from vknode.system.connections import raise_descriptor_limit
from vknode.telemetry.logs import capture_library_logs, configure_logs

INTERRUPTED = 128 + signal.SIGINT.value
"""This is the exit code of a command that was stopped before it had its result, as in a shell."""

_EXIT_DEADLINE = 1.6  # so that a stop with nothing to drain or clean up takes under two seconds
_ALLOCATIONS_PER_COLLECTION = 20_000
_TLS_BUFFER_SIZE = 32 * 1024


def start_logging(
    settings: Settings, known: type[Settings], ignored: Sequence[IgnoredFlag]
) -> None:
    """Set up the logs, and warn of the variables and flags that have no effect."""
    configure_logs(settings.log_level, settings.log_format)
    capture_library_logs(settings.log_level, settings.log_format)
    log = structlog.get_logger()
    for name in unknown_variables(known.model_fields):
        log.warning("settings.unknown_variable", variable=name)
    for item in ignored:
        log.warning("settings.ignored_flag", flag=item.flag, hint=item.hint)


def report(error: FatalError) -> int:
    """Tell the user of an error that ends the command, and return the exit code for it."""
    for line in str(error).splitlines():
        print(f"vknode: {line}", file=sys.stderr, flush=True)
    return 2 if isinstance(error, ConfigError) else 1


class Signals:
    """This turns SIGTERM, SIGHUP and Ctrl-C into an orderly stop with the exit code `code`.

    Until `run` is called, a signal raises SystemExit. The handlers are plain ones, because the
    event loop's own would not run while it is blocked.
    """

    def __init__(self, code: int = 0, *, clean_up: float = 0) -> None:
        """Install the handlers."""
        self.code = code
        self.clean_up = clean_up
        """The stop may take this many seconds more than usual."""
        self.drain = 0.0
        """This many seconds may come before the clean-up, unless a second signal cuts them off."""
        self.first: int | None = None
        """This is the signal that has begun the stop, if one has."""
        self._stop: Callable[[], object] = self._exit
        self._hurry: Callable[[], object] = _do_nothing
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._handle)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # under nohup it must stay ignored
            signal.signal(signal.SIGHUP, self._handle_hang_up)

    def run(
        self, main: Callable[[], Awaitable[int | None]], hurry: Callable[[], None] | None = None
    ) -> int:
        """Run `main` on a new event loop until it ends or a signal cancels it. Return the code.

        A second signal calls `hurry`.
        """
        _tune_for_many_pods()
        return asyncio.run(self._run_until_signal(main, hurry or _do_nothing))

    async def _run_until_signal(
        self, main: Callable[[], Awaitable[int | None]], hurry: Callable[[], None]
    ) -> int:
        loop = asyncio.get_running_loop()
        loop.set_default_executor(CallExecutor())
        code = 1  # which is the timer's if an unexpected error passes through
        try:
            with anyio.CancelScope() as scope:
                self._stop = lambda: loop.call_soon_threadsafe(scope.cancel)
                self._hurry = lambda: loop.call_soon_threadsafe(hurry)
                result = await main()
                code = result or 0
            if scope.cancel_called:
                code = self.code
        except FatalError as error:
            code = report(error)  # now, since closing the loop may hang
        finally:
            self._stop = _do_nothing
            self._hurry = _do_nothing
            _exit_soon(code)
        return code

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self.first:
            _exit_soon(self.code, self.clean_up)
            self._hurry()
        else:
            self.first = number
            _exit_soon(self.code, self.drain + self.clean_up)
            self._stop()

    def _handle_hang_up(self, number: int, frame: FrameType | None) -> None:
        """Stop on SIGHUP. A closed terminal sends several, so none counts as a second signal."""
        _discard_output_to_closed_terminal()
        if not self.first:
            self._handle(number, frame)

    def _exit(self) -> None:
        raise SystemExit(self.code)


def _do_nothing() -> None:
    pass


def _exit_soon(code: int, extra: float = 0) -> None:
    """End the process shortly, even if a provider has left a thread or the event loop stuck."""
    timer = threading.Timer(_EXIT_DEADLINE + extra, os._exit, [code])
    timer.daemon = True
    timer.start()


def _tune_for_many_pods() -> None:
    """Change the process-wide settings that only a command, and no library, may touch."""
    raise_descriptor_limit()
    # With thousands of pods, the collector's default pace costs a sixth of all CPU time.
    gc.freeze()
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    # Each TLS connection keeps a buffer of this size, by default 256 KiB. A record is 16 KiB.
    sslproto.SSLProtocol.max_size = _TLS_BUFFER_SIZE


def _discard_output_to_closed_terminal() -> None:
    """Send standard output and standard error to /dev/null, if they can no longer be written.

    Otherwise each log line would raise an error, and so break off the orderly stop.
    """
    for descriptor in (1, 2):
        try:
            os.write(descriptor, b"")
        except OSError:
            null = os.open(os.devnull, os.O_WRONLY)
            os.dup2(null, descriptor)
