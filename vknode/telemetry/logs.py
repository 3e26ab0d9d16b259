"""Structured logs on standard error: a stable event name, then fields."""

import logging
import sys

import structlog
from structlog.typing import Processor

from vknode.telemetry import traces

_FIELDS: list[Processor] = [
    structlog.processors.add_log_level,
    structlog.processors.TimeStamper(fmt="iso"),
    traces.add_ids,
]


def configure_logs(level: str, style: str) -> None:
    structlog.configure(
        processors=[*_FIELDS, *_renderers(style)],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )


def capture_library_logs(level: str, style: str) -> None:
    """Render what libraries log like our own lines. Their debug output can hold secrets."""
    formatter = structlog.stdlib.ProcessorFormatter
    handler = logging.StreamHandler()
    handler.setFormatter(
        formatter(
            foreign_pre_chain=[*_FIELDS, structlog.stdlib.add_logger_name],
            processors=[formatter.remove_processors_meta, *_renderers(style)],
        )
    )
    lowest = max(logging.getLevelNamesMapping()[level.upper()], logging.INFO)
    logging.basicConfig(handlers=[handler], level=lowest)
    logging.captureWarnings(True)


def _renderers(style: str) -> list[Processor]:
    terminal = sys.stderr.isatty()
    if style == "json" or (style == "auto" and not terminal):
        return [structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]
    # Quoting keeps a value from forging a line; a plain traceback shows no local variables.
    return [
        structlog.dev.ConsoleRenderer(
            colors=terminal, repr_native_str=True, exception_formatter=structlog.dev.plain_traceback
        )
    ]
