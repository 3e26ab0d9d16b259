"""Process-wide concerns of a command: logging, signal handling and exit."""

import asyncio
import gc
import os
import signal
import sys
import threading
from asyncio import sslproto
from collections.abc import Awaitable, Callable
from types import FrameType

import anyio
import structlog

from vknode.concurrency.calls import CallExecutor
from vknode.connections import raise_descriptor_limit
from vknode.errors import ConfigError, FatalError
from vknode.settings.model import Settings
from vknode.settings.sources import unknown_variables
from vknode.telemetry.logs import capture_library_logs, configure_logs

INTERRUPTED = 130
_EXIT_DEADLINE = 1.6


def start_logging(settings: Settings, known: type[Settings]) -> None:
    configure_logs(settings.log_level, settings.log_format)
    capture_library_logs(settings.log_level, settings.log_format)
    for name in unknown_variables(known.model_fields):
        structlog.get_logger().warning("settings.unknown_variable", variable=name)


def exit_soon(code: int, extra: float = 0) -> None:
    """End the process shortly, even if a provider has left a thread or the event loop stuck."""
    timer = threading.Timer(_EXIT_DEADLINE + extra, os._exit, [code])
    timer.daemon = True
    timer.start()


class Signals:
    """Turns SIGTERM and Ctrl-C into an orderly stop with the exit code `code`.

    These are plain handlers, because the event loop's own would not run while it is blocked.
    """

    def __init__(self, code: int = 0, *, clean_up: float = 0) -> None:
        """`clean_up` is how many more seconds than usual the stop may take."""
        self._code = code
        self.clean_up = clean_up
        self._stop: Callable[[], object] = self._exit
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._handle)

    def run(self, main: Callable[[], Awaitable[int | None]]) -> int:
        """Run `main` on a new event loop until it returns an exit code, or a signal cancels it."""

        async def cancellable() -> int:
            loop = asyncio.get_running_loop()
            loop.set_default_executor(CallExecutor())
            code = 1
            try:
                with anyio.CancelScope() as scope:
                    self._stop = lambda: loop.call_soon_threadsafe(scope.cancel)
                    code = await main() or 0
                code = self._code if scope.cancel_called else code
                return code
            except FatalError as error:
                code = report(error)  # now, since closing the loop may hang
                return code
            finally:
                self._stop = lambda: None
                exit_soon(code)

        raise_descriptor_limit()
        # With thousands of pods, the collector's default pace costs a sixth of all CPU time.
        gc.freeze()
        gc.set_threshold(20_000)
        # Each TLS connection keeps a buffer of this size, by default 256 KiB. A record is 16 KiB.
        sslproto.SSLProtocol.max_size = 32 * 1024
        return asyncio.run(cancellable())

    def _handle(self, number: int, frame: FrameType | None) -> None:
        exit_soon(self._code, self.clean_up)
        self._stop()

    def _exit(self) -> None:
        raise SystemExit(self._code)


def report(error: FatalError) -> int:
    """Tell the user, and return the exit code."""
    for line in str(error).splitlines():
        print(f"vknode: {line}", file=sys.stderr, flush=True)
    return 2 if isinstance(error, ConfigError) else 1
