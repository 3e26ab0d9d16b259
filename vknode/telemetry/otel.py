"""The part of tracing that needs OpenTelemetry, which comes with the extra `otel`.

Only `traces.py` imports this module, and only when traces are asked for. Read that one first: it
says what each of the tracer's methods is for.
"""

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from importlib.metadata import entry_points, version

from opentelemetry import context, trace
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

from vknode.errors import ConfigError

_FLUSH_DEADLINE = 0.5
_OTLP_EXPORTER_BY_PROTOCOL = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}


class Tracer:
    """The tracer holds the root span of each pod that is starting, by the pod's UID."""

    def __init__(self) -> None:
        """Install a global tracer provider unless there is one. A provider's spans use it too."""
        if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
            trace.set_tracer_provider(_tracer_provider())
        self._tracer = trace.get_tracer("vknode", version("vknode"))
        self._roots: dict[str, trace.Span] = {}

    def begin(self, uid: str, attributes: Mapping[str, str]) -> None:
        no_parent = context.Context()
        self._roots[uid] = self._tracer.start_span("start pod", no_parent, attributes=attributes)

    def end(self, uid: str, phase: str) -> None:
        root = self._roots.pop(uid, None)
        if root is None:
            return
        root.set_attribute("k8s.pod.status.phase", phase)
        if phase == "Failed":
            root.set_status(trace.StatusCode.ERROR)
        root.end()

    def within(self, uid: str) -> AbstractContextManager[object]:
        root = self._roots.get(uid, trace.INVALID_SPAN)
        return _as_current(root)

    @contextmanager
    def span(self, name: str, attributes: Mapping[str, str] | None) -> Iterator[None]:
        if not trace.get_current_span().is_recording():
            yield
            return
        span = self._tracer.start_span(name, attributes=attributes)
        try:
            with _as_current(span):
                yield
        except Exception as error:
            span.set_attribute("error.type", type(error).__name__)
            span.set_status(trace.StatusCode.ERROR)
            raise
        finally:
            span.end()

    def ids(self) -> dict[str, str]:
        """Return the fields that tie a log line to the current span, if there is one."""
        span = trace.get_current_span()
        if not span.is_recording():
            return {}
        ids = span.get_span_context()
        return {"trace_id": f"{ids.trace_id:032x}", "span_id": f"{ids.span_id:016x}"}

    def close(self) -> None:
        """Send what is left, but wait only a moment for a receiver that does not answer."""
        for uid in list(self._roots):
            self.end(uid, "Pending")
        tracer_provider = trace.get_tracer_provider()
        if isinstance(tracer_provider, TracerProvider):
            flush = threading.Thread(target=tracer_provider.force_flush, daemon=True)
            flush.start()
            flush.join(_FLUSH_DEADLINE)


def _as_current(span: trace.Span) -> AbstractContextManager[object]:
    """Make a span the current one. It is not told of errors, whose messages can quote a Secret."""
    return trace.use_span(span, record_exception=False, set_status_on_exception=False)


def _tracer_provider() -> TracerProvider:
    """Build a tracer provider that exports as the `OTEL_*` variables say."""
    defaults = Resource.create({"service.name": "vknode", "service.version": version("vknode")})
    resource = defaults.merge(OTELResourceDetector().detect())
    tracer_provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    listed = _variable("OTEL_TRACES_EXPORTER") or "otlp"
    for entry in listed.split(","):
        name = entry.strip()
        if name != "none":
            tracer_provider.add_span_processor(BatchSpanProcessor(_exporter(name)))
    return tracer_provider


def _exporter(name: str) -> SpanExporter:
    """Make the installed exporter that has this name, or raise ConfigError."""
    if name == "otlp":
        name = _otlp_exporter_name()
    for entry_point in entry_points(group="opentelemetry_traces_exporter", name=name):
        exporter_class = entry_point.load()
        exporter: SpanExporter = exporter_class()
        return exporter
    raise ConfigError(f"OTEL_TRACES_EXPORTER: no exporter {name!r} is installed")


def _otlp_exporter_name() -> str:
    protocol = (
        _variable("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL")
        or _variable("OTEL_EXPORTER_OTLP_PROTOCOL")
        or "http/protobuf"
    )
    if protocol not in _OTLP_EXPORTER_BY_PROTOCOL:
        known = " or ".join(_OTLP_EXPORTER_BY_PROTOCOL)
        raise ConfigError(f"OTEL_EXPORTER_OTLP_PROTOCOL: {protocol!r} is not {known}")
    return _OTLP_EXPORTER_BY_PROTOCOL[protocol]


def _variable(name: str) -> str:
    """Return an environment variable in lower case, or an empty string if it is not set."""
    return os.environ.get(name, "").strip().lower()
