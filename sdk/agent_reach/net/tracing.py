"""W3C trace context, and OpenTelemetry spans for those who have asked for them.

Even a span that does nothing would cost a twentieth of a task, so with tracing off nothing of
OpenTelemetry is loaded, and a `traceparent` is passed on as it came.
"""

import contextlib
import hashlib
import logging
import os
import random
import re
import sys
from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING, Literal

from agent_reach.protocol.errors import missing_extra

if TYPE_CHECKING:
    from agent_reach.net.spans import Attributes, Spans

# A later version may add fields. It is passed on as version 00, without them.
_TRACEPARENT = re.compile(
    r"(?!ff|00.{54})[0-9a-f]{2}(-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2})(-.*)?"
)
_ENDPOINTS = "OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"
_NOTHING = contextlib.nullcontext()

Kind = Literal["client", "server", "internal"]


def is_on() -> bool:
    """The environment asks for spans, or the program has set up OpenTelemetry for itself."""
    return (_is_asked_for() or _program_traces()) and _is_installed()


def continued(header: str | None) -> str:
    """The caller's `traceparent`, or a new trace. See `is_made_up`."""
    if header and (known := _TRACEPARENT.fullmatch(header)):
        return f"00{known[1]}"
    trace_id = f"{random.getrandbits(128):032x}"
    is_sampled = is_on() and _spans().would_sample(trace_id)
    return f"00-{trace_id}-{trace_id[:16]}-0{is_sampled:d}"


def is_made_up(traceparent: str) -> bool:
    """Its parent id repeats the start of its trace id, to say that there is no such span."""
    return traceparent[3:19] == traceparent[36:52]


def outward(traceparent: str | None) -> dict[str, str]:
    """The header for another's system. A trace that we made up and do not record is left out.

    Its flags say "not sampled", which would turn that system's own tracing off.
    """
    is_real = traceparent and (is_on() or not is_made_up(traceparent))
    return {"traceparent": traceparent} if traceparent and is_real else {}


def child(traceparent: str, name: str) -> str:
    """The `traceparent` of a span that `record` will report later, on whichever router.

    Its id follows from its name, so it need not be stored.
    """
    if not is_on():
        return traceparent
    span_id = hashlib.blake2b(name.encode(), digest_size=8).hexdigest()
    return f"{traceparent[:36]}{span_id}{traceparent[52:]}"


def record(
    title: str,
    kind: Kind,
    parent: str,
    name: str,
    times: tuple[float, float],
    attributes: "Attributes",
    error: str | None,
) -> None:
    """Report `child(parent, name)`, which has ended. Call this only while tracing is on."""
    own, above = child(parent, name), None if is_made_up(parent) else parent
    _spans().record(title, kind, own, above, times, attributes, error)


def span(
    title: str, kind: Kind, attributes: "Attributes", parent: str | None = None
) -> contextlib.AbstractContextManager[object]:
    """The current span for the length of a block, under `parent` or else the current one."""
    if not is_on():
        return _NOTHING
    above = None if parent is None or is_made_up(parent) else parent
    return _spans().current(title, kind, above, attributes)


def mark_failed(code: str) -> None:
    if is_on():
        _spans().mark_failed(code)


def headers() -> Mapping[str, str]:
    """What carries the current span to another process."""
    return _spans().headers() if is_on() else {}


@cache
def _spans() -> "Spans":
    from agent_reach.net.spans import Spans

    return Spans()


@cache
def _is_asked_for() -> bool:
    chosen = os.environ.get("OTEL_TRACES_EXPORTER", "").strip().lower()
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true" or chosen == "none":
        return False
    return bool(chosen) or any(map(os.environ.get, _ENDPOINTS))


def _program_traces() -> bool:
    if "opentelemetry.sdk.trace" not in sys.modules:
        return False
    trace = sys.modules["opentelemetry.trace"]
    return not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)


@cache
def _is_installed() -> bool:
    try:
        _spans()
    except ImportError:
        logging.getLogger("agent_reach").warning(
            "no spans are sent: %s (for the SDK alone, './sdk[otel]')", missing_extra("otel")
        )
        return False
    return True
