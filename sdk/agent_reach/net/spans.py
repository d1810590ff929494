"""All that touches OpenTelemetry. Only `tracing` loads this, and only when tracing is on."""

import contextlib
import os
from collections.abc import Mapping
from contextvars import ContextVar
from functools import cached_property

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter, SpanExporter
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.sdk.trace.sampling import Decision
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

Attributes = Mapping[str, str | float | None]

_W3C = TraceContextTextMapPropagator()
_chosen: ContextVar[str | None] = ContextVar("traceparent", default=None)


class _ChosenIds(RandomIdGenerator):
    """A router's spans are reported once they have ended, under ids that were given out before."""

    def generate_trace_id(self) -> int:
        return int(own[3:35], 16) if (own := _chosen.get()) else super().generate_trace_id()

    def generate_span_id(self) -> int:
        return int(own[36:52], 16) if (own := _chosen.get()) else super().generate_span_id()


class Spans:
    def would_sample(self, trace_id: str) -> bool:
        sampled = self._own.sampler.should_sample(Context(), int(trace_id, 16), "task")
        return sampled.decision is Decision.RECORD_AND_SAMPLE

    def record(
        self,
        title: str,
        kind: str,
        own: str,
        parent: str | None,
        times: tuple[float, float],
        attributes: Attributes,
        error: str | None,
    ) -> None:
        began, ended = (int(each * 1e9) for each in times)
        reset = _chosen.set(own)
        span = self._own.get_tracer("agent_reach").start_span(
            title, _context(parent), _kind(kind), _named(attributes), start_time=began
        )
        _chosen.reset(reset)
        if error:
            span.set_status(trace.StatusCode.ERROR, error)
        span.end(ended)

    def current(
        self, title: str, kind: str, parent: str | None, attributes: Attributes
    ) -> contextlib.AbstractContextManager[object]:
        provider = trace.get_tracer_provider()  # the program's own, if it has one
        if isinstance(provider, trace.ProxyTracerProvider):
            provider = self._own
        context = _context(parent) if parent or kind == "server" else None
        return provider.get_tracer("agent_reach").start_as_current_span(
            title, context, _kind(kind), _named(attributes), record_exception=False
        )

    def mark_failed(self, code: str) -> None:
        trace.get_current_span().set_status(trace.StatusCode.ERROR, code)

    def headers(self) -> dict[str, str]:
        carrier: dict[str, str] = {}
        _W3C.inject(carrier)
        return carrier

    @cached_property
    def _own(self) -> TracerProvider:
        resource = Resource.create()
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": "agent-reach"}))
        provider = TracerProvider(resource=resource, id_generator=_ChosenIds())
        provider.add_span_processor(BatchSpanProcessor(_exporter()))
        return provider


def _exporter() -> SpanExporter:
    if os.environ.get("OTEL_TRACES_EXPORTER", "").strip().lower() == "console":
        return ConsoleSpanExporter()
    return OTLPSpanExporter()


def _context(traceparent: str | None) -> Context:
    return _W3C.extract({"traceparent": traceparent}, Context()) if traceparent else Context()


def _kind(name: str) -> trace.SpanKind:
    return trace.SpanKind[name.upper()]


def _named(attributes: Attributes) -> dict[str, str | float]:
    """A name with a dot is one of OpenTelemetry's own."""
    named = ((key if "." in key else f"agent_reach.{key}", attributes[key]) for key in attributes)
    return {key: value for key, value in named if value is not None}
