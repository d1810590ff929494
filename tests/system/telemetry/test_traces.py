"""Real processes, and the spans that they really export."""

import contextlib
import json
import os
import re
import sys
import urllib.request
from typing import NamedTuple

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from agent_reach.net import tracing
from benchmarks.processes import Deployment, wait_until
from tests.docs.running import output_of

TRACE_ID = "7d1e" * 8
SAMPLED, UNSAMPLED = (f"00-{TRACE_ID}-00000000000000a1-{flags}" for flags in ("01", "00"))
CALLER = """
from agent_reach import Client, Task
assert Client().submit_task(Task(tags=["begin"])).state == "succeeded"
"""
CALLER_WITH_A_PROVIDER = f"""
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
provider = TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter()))
trace.set_tracer_provider(provider)
with trace.get_tracer("shop").start_as_current_span("checkout"):
    exec({CALLER!r})
"""
ONE_TASK = """\
submit_task (caller)
  task (agent-reach)
    hop begin (agent-reach)
      run begin (front)
      task (agent-reach)
        hop look_up (agent-reach)
          run look_up (back)
    hop finish (agent-reach) failed
      run finish (back) failed
    hop finish (agent-reach)
      run finish (back)
        call sink (agent-reach)
"""


class Span(NamedTuple):
    began: int
    label: str
    trace_id: str
    span_id: str
    parent_id: str


def exported(sink):
    return sorted(
        Span(
            span.start_time_unix_nano,
            f"{span.name} ({service.value.string_value}){' failed' * (span.status.code == 2)}",
            *(each.hex() for each in (span.trace_id, span.span_id, span.parent_span_id)),
        )
        for path, _, body in list(sink.received)
        if path == "/v1/traces"
        for batch in ExportTraceServiceRequest.FromString(body).resource_spans
        for service in batch.resource.attributes
        if service.key == "service.name"
        for scope in batch.scope_spans
        for span in scope.spans
    )


def tree(spans, parent_id="", depth=0):
    return "".join(
        f"{'  ' * depth}{span.label}\n{tree(spans, span.span_id, depth + 1)}"
        for span in spans
        if span.parent_id == parent_id
    )


def given_to_the_target(sink):
    return [headers.get("traceparent") for path, headers, _ in sink.received if path == "/target"]


@contextlib.contextmanager
def fleet(sink):
    """Everything is stopped at the end of the block, which makes it send the spans it still has."""
    with Deployment(sink.settings) as deployment:
        agents = [
            deployment.python(
                "-m", "tests.system.telemetry.agents", name, env={"OTEL_SERVICE_NAME": name}
            )
            for name in ("front", "back")
        ]
        wait_until(lambda: len(deployment.instances()) == 2, timeout=60)
        yield deployment
        assert [each.terminate() for each in (*agents, deployment.router)] == [0, 0, 0]


def submit(deployment, traceparent):
    headers = {"traceparent": traceparent} if traceparent else {}
    url = f"{deployment.router_url}/v1/tasks"
    with urllib.request.urlopen(urllib.request.Request(url, b'{"tags": ["begin"]}', headers)) as r:
        return json.load(r)["output"]


@pytest.fixture(autouse=True)
def _only_our_collector(monkeypatch, sink):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)
    tracing.is_on()  # so that this process has made up its mind, and sends nothing
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", sink.url)


def test_a_task_is_one_trace_across_caller_router_agents_and_target(sink):
    with fleet(sink) as deployment:
        for script in (CALLER, CALLER_WITH_A_PROVIDER):
            env = deployment.env | {"OTEL_SERVICE_NAME": "caller"}
            output_of([sys.executable, "-c", script], env)
        submit(deployment, None)
        submit(deployment, UNSAMPLED)

    spans, (*traced, untraced) = exported(sink), given_to_the_target(sink)
    traces = [[span for span in spans if span.trace_id == each[3:35]] for each in traced]
    assert [tree(each) for each in traces] == [
        ONE_TASK,
        "checkout (caller)\n" + re.sub(r"(?m)^(?=.)", "  ", ONE_TASK),
        re.sub(r"(?m)^  ", "", ONE_TASK.partition("\n")[2]),
    ]
    assert sum(tree(each).count("\n") for each in traces) == len(spans)  # none hangs loose
    for trace, traceparent in zip(traces, traced, strict=True):
        [above_the_target] = (each for each in trace if each.span_id == traceparent[36:52])
        assert above_the_target.label == "call sink (agent-reach)"
    assert re.fullmatch(rf"00-{TRACE_ID}-\w{{16}}-00", untraced)
    assert not any(b"card" in body for path, _, body in sink.received if path == "/v1/traces")


def test_a_model_call_is_a_span_by_the_conventions(sink):
    with fleet(sink) as deployment:
        url = f"{deployment.router_url}/models/llm/chat/completions"
        request = urllib.request.Request(url, b'{"model": "small"}', {"traceparent": SAMPLED})
        urllib.request.urlopen(request).close()

    [span] = [each for each in exported(sink) if each.label.startswith("chat small")]
    assert span.trace_id == TRACE_ID
    assert any(b"gen_ai.usage.input_tokens" in body for _, _, body in sink.received)


def test_without_the_extra_a_traceparent_still_reaches_every_hop_and_call(
    sink, monkeypatch, tmp_path
):
    (tmp_path / "opentelemetry.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    with fleet(sink) as deployment:
        seen = [submit(deployment, each) for each in (SAMPLED, None)]
        assert deployment.router.log.count("no spans are sent") == 1

    made_up = seen[1][0]
    assert seen == [[SAMPLED] * 3, [made_up] * 3] and made_up != SAMPLED
    assert given_to_the_target(sink) == [SAMPLED, None]
    assert not exported(sink)


def test_with_tracing_off_nothing_of_opentelemetry_is_loaded():
    script = """
import sys
from agent_reach import Task
from agent_reach.testing import Cluster
with Cluster() as cluster:
    cluster.agent().skill("one", input_schema={}, output_schema={})(lambda payload: 1)
    assert cluster.client().submit_task(Task(tags=["one"])).output == 1
print([name for name in sys.modules if "opentelemetry" in name])
"""
    assert output_of([sys.executable, "-c", script], {"OTEL_SDK_DISABLED": "True"}) == "[]\n"


@pytest.mark.parametrize(
    "header",
    [
        "",
        SAMPLED.upper(),
        f"{SAMPLED}\r\nX-More: 1",
        f"ff{SAMPLED[2:]}",
        f"00-{'0' * 32}-00000000000000a1-01",
        f"00-{TRACE_ID}-{'0' * 16}-01",
        f"00{SAMPLED[2:]}-more",
    ],
)
def test_a_malformed_traceparent_starts_a_new_trace(header):
    fresh = tracing.continued(header)

    assert tracing.continued(fresh) == fresh
    assert tracing.is_made_up(fresh)
    assert TRACE_ID not in fresh


def test_a_later_version_of_traceparent_is_continued_in_the_one_we_know():
    assert tracing.continued(f"01{SAMPLED[2:]}-more") == SAMPLED
