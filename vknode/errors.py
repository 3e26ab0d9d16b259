"""The errors that end the agent, and helpers to report any error.

Every other error is dealt with where it happens, or leads to a restart of the task that raised it
(`concurrency/supervise.py`). A FatalError passes through all of that, up to the command line.
"""

from collections.abc import Iterator
from contextlib import contextmanager

_MESSAGE_LIMIT = 1000


class FatalError(Exception):
    """The agent cannot go on. The message names the cause and the fix; the command exits 1."""


class ConfigError(FatalError):
    """The configuration is wrong. The message has one problem to a line; the command exits 2."""


def explain(error: BaseException) -> str:
    """Describe an error in a text of bounded length, for a log line, an Event or a status."""
    error = _first_leaf(error)
    text = str(error)
    if not text or isinstance(error, KeyError):  # a bare key explains nothing
        text = f"{type(error).__name__} {text}".strip()
    return text[:_MESSAGE_LIMIT]


@contextmanager
def ungrouped() -> Iterator[None]:
    """Undo the wrapping by task groups, so that callers can write a plain `except`.

    Only one error of a group is raised: its first FatalError if it has any, or else its first.
    """
    try:
        yield
    except BaseExceptionGroup as group:
        fatal_errors = group.subgroup(FatalError)
        error = _first_leaf(fatal_errors or group)
        raise error from error.__cause__


def _first_leaf(error: BaseException) -> BaseException:
    """Return the first error inside nested groups. An error that is no group is its own leaf."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
