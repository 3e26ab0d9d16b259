"""Keeping a lasting or widespread failure from flooding the log.

A failure repeats in two ways. One task retries the same thing, and a `FailureLog` reports that only
when the cause changes. Or every node of a fleet meets the same trouble, and a `Throttled` logger
that they share reports only the first few. Whatever is held back is still logged at debug level.
"""

import time
from collections import defaultdict, deque
from functools import partial

import structlog

log = structlog.get_logger()

_LINES_PER_WINDOW = 10
_WINDOW = 60


class Throttled:
    """This is a logger for a fleet. Beyond ten lines a minute, an event drops to debug level."""

    def __init__(self) -> None:
        self._times_by_event: defaultdict[str, deque[float]] = defaultdict(
            partial(deque, maxlen=_LINES_PER_WINDOW)
        )

    def info(self, event: str, **fields: object) -> None:
        self._log("info", event, fields)

    def warning(self, event: str, **fields: object) -> None:
        self._log("warning", event, fields)

    def _log(self, level: str, event: str, fields: dict[str, object]) -> None:
        times = self._times_by_event[event]
        now = time.monotonic()
        if len(times) == _LINES_PER_WINDOW and now - times[0] < _WINDOW:
            level = "debug"
        else:
            times.append(now)
        write = getattr(log, level)
        write(event, **fields)


class FailureLog:
    """A failure log reports when a failure begins, changes and ends, rather than at every retry.

    Its events are named `ACTIVITY_failed` and `ACTIVITY_recovered`, and each carries `fields`.
    """

    def __init__(self, activity: str, throttled: Throttled | None = None, **fields: str) -> None:
        self._activity = activity
        self._log = throttled or log
        self._fields = fields
        self.cause = ""
        """This says why the latest attempt failed. It is empty if that attempt succeeded."""

    def failed(self, cause: str) -> None:
        """Log a failed attempt: as a warning, or at debug level if its cause is nothing new."""
        event = f"{self._activity}_failed"
        if cause == self.cause:
            log.debug(event, **self._fields, error=cause)
        else:
            self._log.warning(event, **self._fields, error=cause)
        self.cause = cause

    def succeeded(self) -> None:
        """Log a recovery, if the attempt before this one failed."""
        if self.cause:
            self._log.info(f"{self._activity}_recovered", **self._fields)
            self.cause = ""
