"""Structured logs on standard error: a stable event name, then fields.

The command line calls these functions once, at its start. Every other module only asks structlog
for a logger. A loop that retries should log through `failures.py`.
"""

import logging
import sys

import structlog
from structlog.typing import Processor

from vknode.telemetry import traces

_COMMON_FIELDS: list[Processor] = [
    structlog.processors.add_log_level,
    structlog.processors.TimeStamper(fmt="iso"),
    traces.add_ids,
]


def configure_logs(level: str, style: str) -> None:
    """Send vknode's own lines to standard error. The style `auto` is JSON, except on a terminal."""
    structlog.configure(
        processors=[*_COMMON_FIELDS, *_renderers(style)],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )


def capture_library_logs(level: str, style: str) -> None:
    """Render what libraries log, and Python's warnings, like vknode's own lines."""
    drop_bookkeeping = structlog.stdlib.ProcessorFormatter.remove_processors_meta
    formatter = structlog.stdlib.ProcessorFormatter(
        foreign_pre_chain=[*_COMMON_FIELDS, structlog.stdlib.add_logger_name],
        processors=[drop_bookkeeping, *_renderers(style)],
    )
    handler = logging.StreamHandler()
    handler.setFormatter(formatter)
    asked_level = logging.getLevelNamesMapping()[level.upper()]
    # The debug output of libraries can hold secrets, so it stays off at any level.
    logging.basicConfig(handlers=[handler], level=max(asked_level, logging.INFO))
    logging.captureWarnings(True)


def _renderers(style: str) -> list[Processor]:
    """Return the last processors, which turn a line's fields into text."""
    is_terminal = sys.stderr.isatty()
    if style == "json" or (style == "auto" and not is_terminal):
        return [structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]
    console = structlog.dev.ConsoleRenderer(
        colors=is_terminal,
        repr_native_str=True,  # quoting keeps a value from forging a line
        exception_formatter=structlog.dev.plain_traceback,  # which shows no local variables
    )
    return [console]
