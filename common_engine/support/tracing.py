"""OpenTelemetry spans, which are recorded only if the process has an OTLP endpoint to send them to."""

from typing import Any

from common_engine.support.errors import StartupError

_provider: Any = None


def configure_tracing(service: str, endpoint: str | None) -> None:
    global _provider
    if endpoint is None:
        return
    try:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError:
        raise StartupError("--otlp-traces-endpoint needs an extra. Install it: pip install '.[otel]'.") from None
    _provider = TracerProvider(resource=Resource.create({"service.name": f"baton-{service}"}))
    _provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint, timeout=2), schedule_delay_millis=1000))


def flush_traces() -> None:
    if _provider:
        _provider.shutdown()


class Span:
    """A span that starts when it is made. `parent` and `traceparent` are W3C trace context headers."""

    def __init__(self, name: str, parent: str) -> None:
        self.traceparent = ""
        self._span: Any = None
        if _provider:
            from opentelemetry import trace
            from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

            propagator = TraceContextTextMapPropagator()
            carrier: dict[str, str] = {}
            self._span = _provider.get_tracer("baton").start_span(name, propagator.extract({"traceparent": parent}))
            propagator.inject(carrier, trace.set_span_in_context(self._span))
            self.traceparent = carrier.get("traceparent", "")

    def end(self, **attributes: str | float) -> None:
        if self._span:
            self._span.set_attributes({f"baton.{name}": value for name, value in attributes.items()})
            self._span.end()
