"""The part of `traces.py` that needs the extra `otel`."""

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
_OTLP = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}


class Tracer:
    def __init__(self) -> None:
        """Installs a tracer provider, which providers' spans use too, unless there is one."""
        if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
            trace.set_tracer_provider(_provider())
        self._tracer = trace.get_tracer("vknode", version("vknode"))
        self._starts: dict[str, trace.Span] = {}

    def begin(self, uid: str, attributes: Mapping[str, str]) -> None:
        self._starts[uid] = self._tracer.start_span(
            "start pod", context.Context(), attributes=attributes
        )

    def end(self, uid: str, phase: str) -> None:
        if start := self._starts.pop(uid, None):
            start.set_attribute("k8s.pod.phase", phase)
            if phase == "Failed":
                start.set_status(trace.StatusCode.ERROR)
            start.end()

    def within(self, uid: str) -> AbstractContextManager[object]:
        return _current(self._starts.get(uid, trace.INVALID_SPAN))

    @contextmanager
    def span(self, name: str, attributes: Mapping[str, str] | None) -> Iterator[None]:
        if not trace.get_current_span().is_recording():
            yield
            return
        span = self._tracer.start_span(name, attributes=attributes)
        try:
            with _current(span):
                yield
        except Exception as error:
            span.set_attribute("error.type", type(error).__name__)
            span.set_status(trace.StatusCode.ERROR)
            raise
        finally:
            span.end()

    def ids(self) -> dict[str, str]:
        if not (span := trace.get_current_span()).is_recording():
            return {}
        ids = span.get_span_context()
        return {"trace_id": f"{ids.trace_id:032x}", "span_id": f"{ids.span_id:016x}"}

    def close(self) -> None:
        """Send what is left, but wait only a moment for a receiver that does not answer."""
        for uid in list(self._starts):
            self.end(uid, "Pending")
        if isinstance(provider := trace.get_tracer_provider(), TracerProvider):
            (flush := threading.Thread(target=provider.force_flush, daemon=True)).start()
            flush.join(_FLUSH_DEADLINE)


def _current(span: trace.Span) -> AbstractContextManager[object]:
    return trace.use_span(span, record_exception=False, set_status_on_exception=False)


def _provider() -> TracerProvider:
    ours = Resource.create({"service.name": "vknode", "service.version": version("vknode")})
    provider = TracerProvider(
        resource=ours.merge(OTELResourceDetector().detect()), shutdown_on_exit=False
    )
    for name in (_variable("OTEL_TRACES_EXPORTER") or "otlp").split(","):
        if name.strip() != "none":
            provider.add_span_processor(BatchSpanProcessor(_exporter(name.strip())))
    return provider


def _exporter(name: str) -> SpanExporter:
    if name == "otlp":
        protocol = _variable("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
        if not (name := _OTLP.get(protocol or "http/protobuf", "")):
            raise ConfigError(
                f"OTEL_EXPORTER_OTLP_PROTOCOL: {protocol!r} is not {' or '.join(_OTLP)}"
            )
    for entry in entry_points(group="opentelemetry_traces_exporter", name=name):
        exporter: SpanExporter = entry.load()()
        return exporter
    raise ConfigError(f"OTEL_TRACES_EXPORTER: no exporter {name!r} is installed")


def _variable(*names: str) -> str:
    """The first that is set."""
    return next(filter(None, (os.environ.get(name, "").strip().lower() for name in names)), "")
