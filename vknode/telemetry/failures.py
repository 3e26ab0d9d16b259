"""Keeping a lasting or widespread failure from flooding the log."""

import time
from collections import defaultdict, deque
from functools import partial

import structlog

log = structlog.get_logger()

_BURST = 10


class Throttled:
    """A logger for a fleet. Beyond ten lines a minute, an event is logged at debug level."""

    def __init__(self) -> None:
        self._times: defaultdict[str, deque[float]] = defaultdict(partial(deque, maxlen=_BURST))

    def info(self, event: str, **fields: object) -> None:
        self._log("info", event, fields)

    def warning(self, event: str, **fields: object) -> None:
        self._log("warning", event, fields)

    def _log(self, level: str, event: str, fields: dict[str, object]) -> None:
        times, now = self._times[event], time.monotonic()
        if len(times) == _BURST and now - times[0] < 60:
            level = "debug"
        else:
            times.append(now)
        getattr(log, level)(event, **fields)


class FailureLog:
    """Reports a lasting failure when it begins, changes and ends, rather than at every retry."""

    def __init__(self, activity: str, throttled: Throttled | None = None, **fields: str) -> None:
        self._activity = activity
        self._log = throttled or log
        self._fields = fields
        self.cause = ""

    def failed(self, cause: str) -> None:
        report = log.debug if cause == self.cause else self._log.warning
        report(f"{self._activity}_failed", **self._fields, error=cause)
        self.cause = cause

    def succeeded(self) -> None:
        if self.cause:
            self._log.info(f"{self._activity}_recovered", **self._fields)
            self.cause = ""
