"""OpenTelemetry spans. Without an endpoint they cost nothing, and only carry the caller's trace id."""

from collections.abc import Callable, Mapping

from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from octavo_protocol import Metrics, OctavoError

_PROPAGATOR = TraceContextTextMapPropagator()


class Tracing:
    def __init__(self, endpoint: str | None) -> None:
        self._tracer: trace.Tracer = trace.NoOpTracer()
        self.flush: Callable[[], object] = lambda: None
        if endpoint:
            self._export_to(endpoint)

    def start(self, name: str, headers: Mapping[str, str]) -> trace.Span:
        return self._tracer.start_span(name, _PROPAGATOR.extract(headers), trace.SpanKind.SERVER)

    def add_phases(self, parent: trace.Span, submitted_ns: int, metrics: Metrics) -> None:
        """Made afterwards from an answer's times, so that the engine knows nothing of tracing."""
        marks = [0, min(metrics.queue_ms, metrics.ttft_ms), metrics.ttft_ms, metrics.total_ms]
        times = [submitted_ns + int(mark * 1e6) for mark in marks]
        context = trace.set_span_in_context(parent)
        for name, start, end in zip(("queue", "prefill", "decode"), times, times[1:], strict=False):
            self._tracer.start_span(name, context, start_time=start).end(end)

    def _export_to(self, endpoint: str) -> None:
        try:
            from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
            from opentelemetry.sdk.resources import OTELResourceDetector, Resource
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor
        except ImportError:
            raise OctavoError.invalid(
                "--otlp-traces-endpoint needs the OpenTelemetry SDK. Install octavo-core's extra `otel`."
            ) from None
        resource = Resource.create({"service.name": "octavo"}).merge(OTELResourceDetector().detect())
        provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint, timeout=3)))
        self._tracer = provider.get_tracer("octavo")
        self.flush = provider.shutdown
