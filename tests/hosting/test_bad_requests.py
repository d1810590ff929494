"""Whatever is sent, the answer is a problem that names the cause, and never a 5xx."""

import gzip
import json

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent_reach.protocol import codec
from agent_reach.protocol.errors import InvalidRequest
from agent_reach.testing import Cluster
from tests.hosting.wire import manifest, register, send, send_raw, skill

MAX_BYTES = 300_000
PACKED, GZIP = {"Content-Type": codec.MSGPACK}, {"Content-Encoding": "gzip"}


@pytest.fixture(scope="module")
def cluster():
    with Cluster({"limits": {"max_body_bytes": MAX_BYTES}}) as running:
        register(running)
        yield running


def post_everywhere(cluster, body, headers):
    yield send(cluster.registry_url, "POST", "/v1/agents", body, headers=headers)
    for path in ("/v1/route", "/v1/tasks"):
        yield send(cluster.router_url, "POST", path, body, headers=headers)


BODIES = {
    "cut short": (b'{"tags": ["a"', {}, 400, "not valid JSON"),
    "a form": (b"a=b", {}, 400, "not valid JSON"),
    "trailing text": (b'{"tags": ["a"],}', {}, 400, "not valid JSON"),
    "not UTF-8": (b'{"tags": ["\xff"]}', {}, 400, "not valid JSON"),
    "half a character": (b'{"tags": ["\\ud800 "]}', {}, 400, "not valid JSON"),
    "NaN": (b'{"tags": NaN}', {}, 400, "not valid JSON"),
    "a list": (b"[]", {}, 422, "Expected `object`"),
    "too large": (b" " * (MAX_BYTES + 1), {}, 413, "limits.max_body_bytes"),
    "too large inflated": (gzip.compress(b" " * 10**7), GZIP, 413, "limits.max_body_bytes"),
    "not gzip": (b"plain text", GZIP, 400, "cannot be read"),
    "deep": (b"[" * 129 + b"]" * 129, {}, 422, "limits.max_nesting"),
    "bottomless": (b'{"a":' * 50_000, {}, 422, "limits.max_nesting"),
    "packed, deep": (b"\x91" * 129 + b"\x01", PACKED, 422, "limits.max_nesting"),
    "packed, bottomless": (b"\x91" * 100_000, PACKED, 422, "limits.max_nesting"),
    "packed, cut short": (b"\x82\xa1a", PACKED, 400, "not valid msgpack"),
    "packed, reserved byte": (b"\xc1", PACKED, 400, "not valid msgpack"),
    "packed, number as key": (b"\x81\x01\x01", PACKED, 400, "not valid msgpack"),
    "packed, binary key": (msgpack.packb({b"a": 1}), PACKED, 422, "JSON cannot hold"),
    "packed, bytes": (msgpack.packb({"a": b""}), PACKED, 422, "JSON cannot hold"),
    "packed, NaN": (msgpack.packb({"a": float("nan")}), PACKED, 422, "JSON cannot hold"),
    "packed, time": (msgpack.packb([msgpack.Timestamp(0)]), PACKED, 422, "JSON cannot hold"),
}


@pytest.mark.parametrize("name", BODIES)
def test_a_bad_body_is_refused_with_its_cause(cluster, name):
    body, headers, status, words = BODIES[name]
    for reply in post_everywhere(cluster, body, headers):
        assert reply.problem[0] == status
        assert words in reply.json["detail"]


@pytest.mark.parametrize("number", ["1e999", "9" * 5000], ids=["float", "integer"])
def test_a_number_that_nothing_can_hold_is_refused(cluster, number):
    body = f'{{"tags": ["work"], "payload": {number}}}'.encode()
    reply = send(cluster.router_url, "POST", "/v1/route", body)
    assert (reply.problem[0], reply.pointers) == (422, ["/payload"])


TASK = {"tags": ["work"], "payload": "[" * 200}


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        (b"\xef\xbb\xbf" + json.dumps(TASK).encode(), {}),
        (json.dumps(TASK).encode().ljust(MAX_BYTES), {}),
        (gzip.compress(json.dumps(TASK).encode()), GZIP),
        (msgpack.packb(TASK), PACKED),
    ],
    ids=["byte-order mark", "at the limit", "gzip", "msgpack"],
)
def test_a_good_body_is_read_in_each_of_its_forms(cluster, body, headers):
    reply = send(cluster.router_url, "POST", "/v1/route", body, headers=headers)
    assert reply.json["state"] == "routed"


def test_a_reply_that_msgpack_cannot_hold_comes_as_json(cluster):
    register(cluster, "big", skill("big", input_schema={"const": 2**70}))
    for tag, kind in ("work", codec.MSGPACK), ("big", codec.JSON):
        headers = {"Accept": codec.MSGPACK}
        reply = send(cluster.registry_url, "GET", f"/v1/agents?tag={tag}", headers=headers)
        assert (reply.status, reply.headers["Content-Type"]) == (200, kind)


@pytest.mark.parametrize(("levels", "status"), [(60, 201), (124, 422)])
def test_a_deep_schema_is_taken_or_refused_by_name(cluster, levels, status):
    schema = {}
    for _ in range(levels):
        schema = {"items": schema}
    body = manifest("deep", skill("deep", input_schema=schema))
    reply = send(cluster.registry_url, "POST", "/v1/agents", body)
    assert (reply.status, b"nested too deeply" in reply.body) == (status, status == 422)


def test_a_chain_of_references_that_would_stall_the_compiler_is_refused(cluster):
    links = {f"d{number}": {"$ref": f"#/$defs/d{number + 1}"} for number in range(2000)}
    schema = {"$ref": "#/$defs/d0", "$defs": links | {"d2000": {}}}
    body = manifest("chain", skill("chain", input_schema=schema))
    reply = send(cluster.registry_url, "POST", "/v1/agents", body)
    assert (reply.status, b"more than 2000 different references" in reply.body) == (422, True)


@pytest.mark.parametrize(
    "query", ["limit=0", "limit=1001", "limit=ten", "limit=", "limit=1.5", "limit=nan", "tags=a"]
)
def test_a_bad_query_is_refused_by_name(cluster, query):
    for reply in [
        send(cluster.registry_url, "GET", f"/v1/agents?{query}"),
        send(cluster.router_url, "GET", f"/v1/candidates?{query}"),
        send(cluster.router_url, "GET", f"/v1/tasks?{query}"),
    ]:
        assert (reply.problem[0], reply.pointers) == (422, ["/" + query.partition("=")[0]])


@pytest.mark.parametrize(
    "odd",
    [b"", b"%", b"%00", b"%ff", b"%ed%a0%80", b"\xff", b"%2F..", b"-inf", b"9" * 400],
    ids=lambda odd: repr(odd[:12]),
)
def test_odd_text_in_a_path_or_query_breaks_nothing(cluster, odd):
    targets = {
        cluster.registry_url: "/@ /?tag=@ /?cursor=@ /v1/agents?@=1 /v1/agents?limit=@ "
        "/v1/snapshot?since=@ /v1/snapshot?wait=@ /v1/agents/@/drain /v1/instances/@/report",
        cluster.router_url: "/@ /v1/candidates?tag=@&cursor=@ /v1/tasks/@ /v1/tasks?tag=@ "
        "/v1/tasks?cursor=1_@ /v1/tasks?since=@ /v1/tasks?agent_id=@ /v1/tasks/@/cancel",
    }
    broken = [
        line
        for url, paths in targets.items()
        for path in paths.encode().split()
        for line in (b"GET " + path.replace(b"@", odd), b"POST " + path.replace(b"@", odd))
        if send_raw(url, line + b" HTTP/1.1\r\nHost: localhost\r\n\r\n").status >= 500
    ]
    assert broken == []


def test_an_unknown_route_or_method_is_a_problem_too(cluster):
    for url in (cluster.registry_url, cluster.router_url):
        assert send(url, "GET", "/v2/nothing").problem == (404, "not_found")
    for reply, allowed in [
        (send(cluster.registry_url, "PUT", "/v1/agents"), "GET, HEAD, POST"),
        (send(cluster.router_url, "GET", "/v1/route"), "POST"),
    ]:
        assert (reply.problem, reply.headers["Allow"]) == ((405, "method_not_allowed"), allowed)


def depth(value):
    if isinstance(value, dict):
        value = list(value.values())
    return 1 + max(map(depth, value), default=0) if isinstance(value, list) else 0


brackets = st.sampled_from(["", "[[[[", '"{{', "]]}"])


@given(
    st.recursive(brackets, lambda inner: st.lists(inner) | st.dictionaries(brackets, inner)),
    st.booleans(),
)
def test_the_nesting_check_agrees_with_a_naive_depth(value, packed):
    value = [[value]]
    data = msgpack.packb(value) if packed else json.dumps(value).encode()
    assert codec.parse(data, object, depth(value), packed=packed) == value
    with pytest.raises(InvalidRequest, match="nested deeper"):
        codec.parse(data, object, depth(value) - 1, packed=packed)
