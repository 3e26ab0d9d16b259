"""The errors that end the agent, and helpers to report any error."""

from collections.abc import Iterator
from contextlib import contextmanager

_MESSAGE_LIMIT = 1000


class FatalError(Exception):
    """The agent cannot go on. The message names the cause and the fix; the command exits 1."""


class ConfigError(FatalError):
    """The configuration is wrong, one problem to a line; the command exits 2."""


def explain(error: BaseException) -> str:
    """One bounded piece of text for a log line, an Event or a status."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    text = str(error)
    if not text or isinstance(error, KeyError):  # a bare key explains nothing
        text = f"{type(error).__name__} {text}".strip()
    return text[:_MESSAGE_LIMIT]


@contextmanager
def ungrouped() -> Iterator[None]:
    """Undo the wrapping by task groups, so that callers can write a plain `except`."""
    try:
        yield
    except BaseExceptionGroup as group:
        error: BaseException = group.subgroup(FatalError) or group
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        raise error from error.__cause__
