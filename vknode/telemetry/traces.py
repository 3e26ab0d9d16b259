"""One OpenTelemetry trace for each pod's start. Unless traces are asked for, all this does nothing.

A pod's trace lasts from `begin` to `end`. Work for that pod runs `within` it, and each `span` in
that work becomes a step of the trace. `otel.py` does the recording.

Callers pass only names and codes as attributes. No body, query or error message gets into a span,
because any of them can quote a Secret.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING

import structlog
from structlog.typing import EventDict

if TYPE_CHECKING:
    from vknode.telemetry.otel import Tracer

log = structlog.get_logger()

_SWITCHES = (
    "OTEL_EXPORTER_OTLP_ENDPOINT",
    "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT",
    "OTEL_TRACES_EXPORTER",
)
_NOTHING = nullcontext()
_tracer: "Tracer | None" = None


@contextmanager
def exporting() -> Iterator[None]:
    """Trace within the block, if the `OTEL_*` variables say where to.

    This raises ConfigError if they name an exporter or a protocol that is not available.
    """
    global _tracer
    is_asked_for = any(os.environ.get(name, "").strip() for name in _SWITCHES)
    if _tracer or not is_asked_for:
        yield
        return
    try:
        from vknode.telemetry.otel import Tracer
    except ImportError:
        log.warning("traces.unavailable", hint="OTEL_ variables are set: install the extra `otel`")
    else:
        _tracer = Tracer()
    try:
        yield
    finally:
        if _tracer:
            tracer = _tracer
            _tracer = None
            tracer.close()


def begin(uid: str, namespace: str, name: str, node: str) -> None:
    """Begin the trace of a pod's start."""
    if _tracer:
        attributes = {
            "k8s.pod.uid": uid,
            "k8s.namespace.name": namespace,
            "k8s.pod.name": name,
            "k8s.node.name": node,
        }
        _tracer.begin(uid, attributes)


def end(uid: str, phase: str) -> None:
    """End the trace of a pod's start, if it has one, with the phase that the pod has reached."""
    if _tracer:
        _tracer.end(uid, phase)


def within(uid: str) -> AbstractContextManager[object]:
    """Make a pod's trace the current one. Once the pod's start is over, no trace is current."""
    return _tracer.within(uid) if _tracer else _NOTHING


def span(name: str, attributes: Mapping[str, str] | None = None) -> AbstractContextManager[object]:
    """Time the block as a step of the current trace, if there is one."""
    return _tracer.span(name, attributes) if _tracer else _NOTHING


def add_ids(_logger: object, _level: str, line: EventDict) -> EventDict:
    """Add the IDs of the current trace and span to a log line. This is a structlog processor."""
    if _tracer:
        return {**line, **_tracer.ids()}
    return line
