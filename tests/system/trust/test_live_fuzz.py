"""Running services and agents are sent spoiled input. They log no error, and go on working."""

import itertools
import logging
from urllib.parse import quote

import msgpack
import pytest
from aiohttp import web

from agent_reach import Task
from agent_reach.protocol import codec, frames
from agent_reach.protocol.frames import Kind
from agent_reach.protocol.tasks import AT_REST, TaskRecord
from tests.hosting.wire import register, send, skill
from tests.router.tasks.stage import bearer
from tests.system.trust.mutations import garbled, rounds, spoiled, warped

pytestmark = pytest.mark.settings(
    {"registry": {"ttl_sec": 86400}, "router": {"max_attempts": 1, "route_timeout_grace": 0}}
)

TASK = {"skill_id": "echo", "payload": {"n": [1]}, "context": {"goal": "g"}, "priority": 1}


@pytest.fixture(autouse=True)
def _stays_well(cluster, caplog):
    @cluster.agent("echo-agent").skill
    async def echo(payload):
        return payload

    yield
    assert cluster.client().submit_task(Task(skill_id="echo", payload=7)).output == 7
    errors = [each for each in caplog.get_records("call") if each.levelno >= logging.ERROR]
    assert not {logging.Formatter().format(each) for each in errors}


def spoiled_frame(rng, kind, token, body):
    if rng.random() < 0.8:
        return frames.pack(kind, token, spoiled(rng, body, codec.to_json))
    return spoiled(rng, [kind, token, codec.to_json(body)], msgpack.packb)


async def frames_until(socket, last_token):
    """Those that come before the link closes, or up to one whose token starts so."""
    found = []
    async for message in socket:
        found += frames.unpack(message.data)
        if any(token.startswith(last_token) for _, token, _ in found):
            break
    return found


async def test_the_express_route(cluster, http):
    url, records = cluster.router_url + frames.EXPRESS_PATHS[Kind.SUBMIT], 0
    for rng in rounds(40):
        async with http.ws_connect(url, protocols=[frames.SUBPROTOCOL]) as socket:
            last = frames.pack(Kind.SUBMIT, "last", codec.to_json(TASK))
            await socket.send_bytes(spoiled_frame(rng, Kind.SUBMIT, "1", TASK))
            await socket.send_bytes(last)
            for kind, _, body in await frames_until(socket, "last"):
                assert kind == Kind.REPLY
                records += bool(body) and codec.from_json(body, TaskRecord).state in AT_REST
    assert records


async def test_an_agents_end_of_a_link(cluster, http):
    [instance] = send(cluster.registry_url, "GET", "/v1/snapshot").json["instances"]
    runtime, numbers, kinds = instance["manifest"]["runtime"], itertools.count(), set()
    options = {"protocols": [frames.SUBPROTOCOL], "headers": bearer(runtime["auth_token"])}
    for rng in rounds(60):
        hop = {"task_id": "t", "hop": 1, "attempt": 1, "instance_id": "i", "skill_id": "echo"}
        hop |= {"hop_token": f"{next(numbers)}.t", "payload": 1, "timeout_sec": 9, "context": {}}
        kind = rng.choice([Kind.RUN] * 5 + list(Kind))
        async with http.ws_connect(runtime["endpoint"], **options) as socket:
            await socket.send_bytes(spoiled_frame(rng, kind, hop["hop_token"], hop))
            last = codec.to_json(hop | {"hop_token": f"last-{hop['hop_token']}"})
            await socket.send_bytes(frames.pack(Kind.RUN, "", last))
            kinds.update(kind for kind, _, _ in await frames_until(socket, "last"))
    assert Kind.ANSWER in kinds


async def test_a_routers_end_of_a_link(cluster, aiohttp_raw_server):
    said = [
        (Kind.NOTE, {"type": "progress", "data": {"done": 1}}),
        (Kind.NOTE, {"type": "text", "data": "word"}),
        (Kind.ANSWER, {"status": "done", "output": {"n": 1}}),
        (Kind.ANSWER, {"status": "failed", "error": {"code": "c", "detail": "d"}, "traceback": ""}),
        (Kind.ANSWER, {"status": "rejected", "reason": "no", "next": {"tags": ["echo"]}}),
        (
            Kind.ANSWER,
            {
                "status": "handoff",
                "next": {"skill_id": "echo", "payload": 1},
                "context": {"constraints": {"a": 1}, "collected": {"key_facts": ["f"]}},
            },
        ),
    ]

    async def babble(request):
        socket = web.WebSocketResponse(protocols=[frames.SUBPROTOCOL])
        await socket.prepare(request)
        sockets.append(socket)
        async for message in socket:
            for kind, token, _ in frames.unpack(message.data):
                if kind == Kind.RUN:
                    kind, body = rng.choice(said)
                    await socket.send_bytes(spoiled_frame(rng, kind, token, body))
                if kind != Kind.RELEASE:
                    await socket.send_bytes(frames.pack(Kind.ANSWER, token, b'{"status": "done"}'))
        return socket

    endpoint, states = str((await aiohttp_raw_server(babble)).make_url("/")), set()
    sockets = []
    register(cluster, "babbler", skill("babble"), endpoint=endpoint, transport="link")
    async with cluster.async_client() as client:
        for rng in rounds(50):  # noqa: B007 (the agent draws from it)
            record = await client.submit_task(Task(skill_id="babble"))
            assert not record.error or record.error.code != "internal_error"
            assert await client.events(record.task_id)
            states.add(record.state)
    await sockets[-1].close()
    assert {"succeeded", "failed"} <= states


@pytest.mark.journals("sqlite", "postgres")
def test_cursors_and_filters(cluster, client):
    task_id, _ = (client.submit_task(Task(skill_id="echo")).task_id for _ in range(2))
    cursor = send(cluster.router_url, "GET", "/v1/tasks?limit=1").json["next"]
    since = "2026-01-01T00:00:00Z"
    asked = [
        *((cluster.registry_url, f"/{page}?cursor=", cursor) for page in ("tasks", "calls")),
        (cluster.registry_url, "/v1/agents?cursor=", task_id),
        (cluster.registry_url, "/v1/snapshot?since=", "1"),
        *(
            (cluster.router_url, f"/v1/{path}", good)
            for path, good in [
                ("tasks?cursor=", cursor),
                ("tasks?since=", since),
                ("tasks?tag=", "echo"),
                ("tasks?parent_task_id=", task_id),
                ("tasks/", task_id),
                (f"tasks/{task_id}/events?cursor=", "1"),
                ("calls?cursor=", cursor),
                ("calls?since=", since),
                ("calls?target_id=", "bank"),
                ("calls/", task_id),
                ("schedules?cursor=", "nightly"),
            ]
        ),
    ]
    for rng in rounds(60):
        url, path, good = rng.choice(asked)
        path += quote(garbled(rng, good.encode()), safe="")
        assert send(url, "GET", path).status in (200, 404, 422), path
        seen = garbled(rng, b"2").translate(None, bytes(range(32)) + b"\x7f").strip()
        headers = {"Accept": "text/event-stream", "Last-Event-ID": seen}
        events = send(cluster.router_url, "GET", f"/v1/tasks/{task_id}/events", headers=headers)
        assert events.status in (200, 422), seen


async def test_mcp_and_a2a(cluster, http):
    message = {"messageId": "m", "contextId": "c", "metadata": {"skill_id": "echo"}}
    new = message | {"role": "ROLE_USER", "parts": [{"text": "hi"}, {"data": {"n": 1}}]}
    old = message | {"role": "user", "parts": [{"kind": "data", "data": {"n": 1}}]}
    listing = {"pageToken": "1.0_t", "contextId": "c", "status": "TASK_STATE_FAILED"}
    meta = {"progressToken": 1, "traceparent": "00-1"}
    requests = [
        ("/a2a", "SendMessage", {"message": new, "configuration": {"returnImmediately": False}}),
        ("/a2a", "SendStreamingMessage", {"message": new}),
        ("/a2a", "message/send", {"message": old}),
        ("/a2a", "ListTasks", listing | {"statusTimestampAfter": "2026-01-01T00:00:00Z"}),
        ("/a2a", "tasks/get", {"id": "t", "historyLength": 1}),
        ("/mcp", "tools/list", {"cursor": "a"}),
        ("/mcp", "tools/call", {"name": "echo", "arguments": {"n": 1}, "_meta": meta}),
        ("/mcp", "tools/call", {"name": "wait_for_result", "arguments": {"id": "t"}}),
        ("/mcp", "notifications/cancelled", {"requestId": 1}),
    ]
    headers = {
        "Content-Type": "application/json",
        "Accept": "application/json, text/event-stream",
        "Mcp-Session-Id": "0" * 28,
    }
    for rng in rounds(60):
        path, method, params = rng.choice(requests)
        new["messageId"] = old["messageId"] = str(rng.random())  # a reused one is refused
        body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": warped(rng, params)}
        data = spoiled(rng, body, codec.to_json) if rng.random() < 0.2 else codec.to_json(body)
        async with http.post(cluster.router_url + path, data=data, headers=headers) as reply:
            assert reply.status in (200, 202, 400), data
            assert b"-32603" not in await reply.read(), data
