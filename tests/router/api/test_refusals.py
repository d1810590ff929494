"""`/mcp` and `/a2a` have the router's guards, and refuse bad requests in their own terms."""

import json
import subprocess
import sys

import pytest

from agent_reach.protocol.names import new_id
from agent_reach.testing import Cluster
from tests.hosting.wire import NOWHERE, send
from tests.router.api.test_a2a import CARD, rpc
from tests.router.tasks.stage import identities

ROUTES = [("POST", "/mcp"), ("POST", "/a2a"), ("POST", "/mcp/"), ("POST", "/a2a/"), ("GET", CARD)]


@pytest.fixture(scope="module")
def small():
    with Cluster({"limits": {"max_body_bytes": 4096, "max_nesting": 16}}) as cluster:
        yield cluster


@pytest.mark.parametrize("route", ROUTES)
def test_an_open_router_refuses_web_pages(small, route):
    for header, value in [("Origin", "http://evil.example"), ("Host", "evil.example")]:
        reply = send(small.router_url, *route, headers={header: value})
        assert reply.problem == (403, f"foreign_{header.lower()}")


@pytest.mark.settings({"agents": identities(former={"enabled": False}, agent={"roles": ["agent"]})})
def test_with_identities_each_protocol_needs_one(cluster):
    for route in ROUTES:
        for token in ["unknown"] if CARD in route else ["unknown", None]:
            assert send(cluster.router_url, *route, token=token).problem == (401, "unauthenticated")
        assert send(cluster.router_url, *route, token="former").status == 403
    assert rpc(cluster, "ListTasks", {}, token="agent").problem == (403, "role_required")


@pytest.mark.parametrize("path", ["/mcp", "/a2a"])
@pytest.mark.parametrize(
    ("body", "status", "code", "cause"),
    [
        (b"{", 400, -32700, "not valid JSON"),
        (b'{"id": NaN}', 400, -32700, "not valid JSON"),
        (b"[" * 17 + b"]" * 17, 400, -32600, "max_nesting"),
        (b" " * 4097, 413, -32600, "max_body_bytes"),
    ],
    ids=["cut", "nan", "deep", "large"],
)
def test_a_body_that_cannot_be_read(small, path, body, status, code, cause):
    reply = send(small.router_url, "POST", path, body)

    assert (reply.status, reply.json["error"]["code"]) == (status, code)
    assert cause in reply.json["error"]["message"]


def saying(*parts, **fields):
    return {"message": {"messageId": new_id(), "role": "ROLE_USER", "parts": parts, **fields}}


HELLO = {"text": "hello"}


@pytest.mark.parametrize(
    ("method", "params", "code", "cause"),
    [
        ("GetTask", [], -32600, "JSON-RPC"),
        ("Dance", {}, -32601, "Dance"),
        ("GetTask", {"id": 7}, -32602, "id"),
        ("GetTask", {"id": "no\0ne"}, -32001, "no task"),
        ("tasks/get", {}, -32602, "/params/id"),
        ("ListTasks", {"pageSize": 0}, -32602, "pageSize"),
        ("ListTasks", {"pageToken": "x"}, -32602, "earlier page"),
        ("SendMessage", {}, -32602, "messageId"),
        ("SendMessage", saying({"url": "file:///a.pdf"}), -32005, "no URL is fetched"),
        ("SendMessage", saying({"data": 1}, {"data": 2}), -32602, "one data part"),
        ("SendMessage", saying({"data": 10**400}), -32602, "too large"),
        ("SendMessage", saying({"data": {}}), -32602, "skill_id"),
        ("SendMessage", saying(HELLO, metadata={"skill_id": 7}), -32602, "/metadata/skill_id"),
        ("SendMessage", saying(HELLO, role=None), -32602, "role"),
        ("SendMessage", saying(HELLO, role="ROLE_BOSS"), -32602, "role"),
        ("SendMessage", saying(), -32602, "parts"),
        ("SendMessage", saying(HELLO, {}), -32602, "parts[1]"),
        ("SendMessage", saying(HELLO | {"mediaType": "image/png"}), -32005, "image/png"),
        ("SendMessage", saying(HELLO) | {"configuration": {"historyLength": -1}}, -32602, "histo"),
        ("SendStreamingMessage", saying({"url": "file:///a.pdf"}), -32005, "no URL"),
        ("GetTask", {"id": "t", "historyLength": -1}, -32602, "historyLength"),
        ("GetTask", {}, -32602, "id"),
        ("CancelTask", {}, -32602, "id"),
        ("CancelTask", {"id": "none"}, -32001, "no task"),
        ("SubscribeToTask", {"id": "none"}, -32001, "no task"),
        ("ListTasks", {"pageSize": 101}, -32602, "pageSize"),
        ("ListTasks", {"historyLength": -1}, -32602, "historyLength"),
        ("ListTasks", {"status": "TASK_STATE_RUNNING"}, -32602, "TASK_STATE_WORKING"),
        ("ListTasks", {"status": 99}, -32602, "TASK_STATE_WORKING"),
        ("ListTasks", {"statusTimestampAfter": "today"}, -32602, "statusTimestampAfter"),
        ("GetExtendedAgentCard", {}, -32004, "public card"),
        ("CreateTaskPushNotificationConfig", {}, -32003, "not supported"),
        ("GetTaskPushNotificationConfig", {}, -32003, "not supported"),
        ("ListTaskPushNotificationConfigs", {}, -32003, "not supported"),
        ("DeleteTaskPushNotificationConfig", {}, -32003, "not supported"),
        ("SendMessage", saying(HELLO, taskId="none"), -32001, "no task"),
        ("tasks/pushNotificationConfig/set", {}, -32003, "not supported"),
        (
            "SendMessage",
            saying(HELLO) | {"configuration": {"taskPushNotificationConfig": {}}},
            -32003,
            "not supported",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_a2a_request_gets_its_code_and_cause(small, method, params, code, cause):
    error = rpc(small, method, params).json["error"]

    assert error["code"] == code
    assert cause in error["message"]
    assert error["data"][0]["@type"].endswith("google.rpc.ErrorInfo")


@pytest.mark.parametrize(("kind", "code"), [("application/json", -32700), ("text/plain", -32005)])
def test_a_body_that_is_no_json_gets_a2as_kind_of_error(small, kind, code):
    reply = send(small.router_url, "POST", "/a2a", b"hello", headers={"Content-Type": kind})

    [details] = reply.json["error"]["data"]
    assert (reply.json["error"]["code"], details["metadata"]) == (code, {"code": "malformed_body"})


def test_a_boolean_is_no_request_id(small):
    reply = send(small.router_url, "POST", "/a2a", {"jsonrpc": "2.0", "id": False, "method": "x"})

    assert reply.json["error"]["code"] == -32600


def test_an_old_client_that_asks_for_a_stream_gets_an_error_as_one(small):
    reply = rpc(small, "tasks/resubscribe", {"id": "none"})

    assert reply.headers["Content-Type"] == "text/event-stream"
    assert json.loads(reply.body.removeprefix(b"data: "))["error"]["code"] == -32001


WITHOUT_EXTRAS = """
import sys
from agent_reach.testing import Cluster
from urllib.error import HTTPError
from urllib.request import urlopen

with Cluster() as cluster:
    print("loaded:", sorted({"mcp", "a2a", "pydantic"} & sys.modules.keys()))
    sys.modules.update(mcp=None, a2a=None)
    for path in ("/mcp", "/a2a"):
        try:
            urlopen(cluster.router_url + path, b"{}")
        except HTTPError as error:
            print(error.read().decode())
"""


def test_the_extras_wait_for_their_first_use_and_a_missing_one_is_named():
    shown = subprocess.check_output([sys.executable, "-c", WITHOUT_EXTRAS], text=True, timeout=100)

    loaded, mcp, a2a = shown.splitlines()
    assert loaded == "loaded: []"
    assert "pip install '.[mcp]'" in mcp
    assert "pip install '.[a2a]'" in a2a


@pytest.mark.parametrize("arguments", [{"action": "read"}, {"request_id": 7}])
@pytest.mark.settings(
    {
        "agents": identities(reader={"allowed_targets": ["plain:read"]}),
        "targets": [{"id": "plain", "base_url": NOWHERE, "retry": {"max_attempts": 1}}],
    }
)
def test_a_tool_that_is_not_offered_does_nothing_whatever_its_arguments(cluster, arguments):
    params = {"name": "plain", "arguments": arguments}
    body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    headers = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}

    reply = send(cluster.router_url, "POST", "/mcp", body, "reader", headers)

    assert b"has no tool" in reply.body
    assert [call.state for call in cluster.client("reader").list_calls()] == ["refused"]
