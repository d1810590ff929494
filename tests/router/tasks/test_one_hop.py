"""One hop: what the agent is sent, and what follows from each kind of reply."""

import gzip
import json
import time
from email.utils import formatdate

import msgpack
import pytest
from aiohttp import web

from agent_reach import Hop
from tests.router.tasks.stage import done, echo, ending, failed, rejected, story

TRACE = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"


@pytest.mark.parametrize("transport", ["link", "http", "connect"])
async def test_a_task_comes_back_with_its_exact_numbers(cluster, api, transport):
    @cluster.agent("mirror", transport=transport).skill
    def reflect(payload: dict, hop: Hop) -> dict:
        return payload

    payload = {"big": [2**53 + 1, 2**64, -(10**40)], "one": [1, 1.0, True], "text": "中文\u2028"}
    record = await api.run("reflect", payload=payload)
    assert (ending(record), story(record)) == (("succeeded", None), [("reflect", "done")])
    assert json.dumps(record["output"]) == json.dumps(payload)
    assert json.dumps(await api.get(record["task_id"])) == json.dumps(record)


async def test_msgpack_is_exact_and_gives_way_to_json_past_64_bits(api, agents, http):
    await agents.add("work", echo, done(2**64))
    numbers = [2**64 - 1, -(2**63), 1, 1.0]
    options = {
        "data": msgpack.packb({"tags": ["work"], "payload": numbers}),
        "headers": dict.fromkeys(["Content-Type", "Accept"], "application/msgpack"),
    }
    async with http.post(f"{api.url}/v1/tasks", **options) as reply:
        assert repr(msgpack.unpackb(await reply.read())["output"]) == repr(numbers)
    async with http.post(f"{api.url}/v1/tasks", **options) as reply:
        assert (await reply.json())["output"] == 2**64


async def test_the_hop_request_has_the_documented_fields_and_headers(api, agents, http):
    agent = await agents.add("work", runtime={"auth_token": "s3cret"}, avg_duration_sec=20)
    task = {"task_id": "t1", "tags": ["work"], "payload": [1], "intent": "do it"}
    async with http.post(f"{api.url}/v1/tasks", json=task, headers={"traceparent": TRACE}) as reply:
        text = await reply.text()
    [request], [headers] = agent.requests, agent.headers
    assert request.pop("hop_token") not in text
    assert "s3cret" not in text
    assert request == {
        "task_id": "t1",
        "hop": 1,
        "attempt": 1,
        "instance_id": agent.instance_id,
        "skill_id": "work",
        "payload": [1],
        "intent": "do it",
        "context": json.loads(text)["context"],
        "task_payload": None,
        "previous": [],
        "rejections": [],
        "sent_at": 0,
        "timeout_sec": 2 * 20 + 3,
        "traceparent": TRACE,
        "root_task_id": "t1",
        "caller_id": "anonymous",
        "labels": {},
        "on_behalf_of": None,
        "session_id": None,
        "history": [],
        "is_repeat": False,
    }
    assert headers["Authorization"] == "Bearer s3cret"
    assert (headers["Idempotency-Key"], headers["traceparent"]) == ("t1:1:1", TRACE)


async def test_an_output_that_breaks_its_schema_is_a_failed_attempt_naming_the_field(api, agents):
    schema = {"properties": {"total": {"type": "integer"}}}
    await agents.add("work", done({"total": "7"}), done({"total": 7}), output_schema=schema)
    record = await api.run("work")
    error = record["attempts"][0]["error"]
    assert (error["code"], record["output"]) == ("invalid_output", {"total": 7})
    assert "/total" in error["detail"]


async def test_a_failed_attempt_is_tried_again_on_another_instance(api, agents):
    seen = []

    def fail_first(request):
        seen.append(request["instance_id"])
        return failed() if len(seen) == 1 else done()

    replicas = [await agents.add("work", fail_first) for _ in range(2)]
    await api.run("nobody")  # the router catches up with the registry before it says `unrouted`
    assert story(await api.run("work")) == [("work", "failed"), ("work", "done")]
    assert set(seen) == {each.instance_id for each in replicas}


@pytest.mark.parametrize(("retryable", "count"), [(True, 3), (False, 1)])
async def test_max_attempts_means_exactly_that_many_requests(api, agents, retryable, count):
    agent = await agents.add("work", failed(retryable))
    assert ending(await api.run("work", task_id="t")) == ("failed", "broke")
    keys = [each["Idempotency-Key"] for each in agent.headers]
    assert keys == [f"t:1:{number + 1}" for number in range(count)]


@pytest.mark.parametrize("transport", ["link", "http"])
async def test_the_sdk_adds_no_retries_of_its_own(cluster, api, transport):
    attempts = []

    @cluster.agent(transport=transport).skill
    def work(hop: Hop) -> int:
        attempts.append(hop.attempt)
        raise RuntimeError("no")

    assert (await api.run("work"))["state"] == "failed"
    assert attempts == [1, 2, 3]


@pytest.mark.settings({"router": {"max_attempts": 1}})
@pytest.mark.parametrize(
    ("status", "retry_after"),
    [(429, "0"), (503, ""), (429, "soon"), (503, formatdate(0, usegmt=True))],
)
async def test_a_busy_answer_costs_no_attempt(api, agents, status, retry_after):
    def busy(request):
        return web.Response(status=status, headers={"Retry-After": retry_after})

    agent = await agents.add("work", busy, busy, echo)
    assert story(await api.run("work")) == [("work", "done")]
    assert [each["attempt"] for each in agent.requests] == [1, 1, 1]


async def test_retry_after_is_obeyed_but_not_past_the_tasks_deadline(api, agents):
    agent = await agents.add(
        "work", lambda _: web.Response(status=429, headers={"Retry-After": "3600"})
    )
    waiting = await api.start("work")
    await api.reaches(waiting, "queued")
    record = await api.run("work", timeout_sec=0.3)
    assert (ending(record), record["attempts"]) == (("timed_out", "task_timeout"), [])
    assert len(agent.requests) == 1


@pytest.mark.settings({"router": {"max_attempts": 1}})
async def test_a_rejection_costs_no_attempt(api, agents):
    await agents.add("first", rejected(tags=["second"]))
    await agents.add("second")
    assert story(await api.run("first")) == [("first", "rejected"), ("second", "done")]


def gzipped(value):
    body = gzip.compress(json.dumps(value).encode())
    return {"body": body, "headers": {"Content-Encoding": "gzip"}}


@pytest.mark.settings({"router": {"max_attempts": 1}, "limits": {"max_body_bytes": 10_000}})
@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ({"text": "fine, thanks"}, "not valid JSON"),
        ({"text": ""}, "not valid JSON"),
        ({"status": 204}, "HTTP 204"),
        ({"status": 502, "text": "<html>Bad Gateway</html>"}, "Bad Gateway"),
        ({"status": 307, "headers": {"Location": "/"}}, "HTTP 307"),
        ({"text": '{"status": "done", "output": NaN}'}, "not valid JSON"),
        ({"text": '{"status": "done", "output": "é"}', "charset": "latin-1"}, "not valid JSON"),
        ({"text": '{"status": "finished"}'}, "/status"),
        ({"text": '{"status": "done", "output": ' + "[" * 200 + "]" * 200 + "}"}, "max_nesting"),
        ({"text": json.dumps(done("x" * 10_000))}, "max_body_bytes"),
        (gzipped(done("x" * 1_000_000)), "max_body_bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_an_unusable_reply_is_a_failed_attempt_that_says_why(api, agents, reply, cause):
    agent = await agents.add("work", lambda _: web.Response(**reply))
    record = await api.run("work")
    assert (ending(record), len(agent.requests)) == (("failed", "bad_reply"), 1)
    assert cause in record["error"]["detail"]


async def test_a_compressed_reply_is_read(api, agents):
    await agents.add("work", lambda _: web.Response(**gzipped(done("small"))))
    assert (await api.run("work"))["output"] == "small"


async def test_a_task_whose_only_instance_stays_down_waits_until_its_deadline(api, agents):
    await (await agents.add("work")).server.close()
    record = await api.run("work", timeout_sec=1)
    assert ending(record) == ("timed_out", "task_timeout")
    assert "the last error was unreachable: cannot connect" in record["error"]["detail"]


async def test_a_payload_that_fits_nobody_is_unrouted_down_to_the_field(api, agents):
    agent = await agents.add("work", input_schema={"properties": {"n": {"type": "integer"}}})
    status, record = await api.call("POST", "", {"tags": ["work"], "payload": {"n": "1"}})
    assert (status, record["state"], agent.requests) == (200, "unrouted", [])
    assert [each["pointer"] for each in record["reasons"]] == ["/n"]


@pytest.mark.settings({"router": {"route_timeout_grace": 60}})
async def test_a_skill_that_just_lost_its_last_instance_gets_time_to_come_back(api, agents):
    agent = await agents.add("work")
    await api.run("work")
    await agents.remove(agent)
    await api.run("nobody")
    task_id = await api.start("work")
    assert (await api.get(task_id))["state"] == "queued"
    await agents.add("work")
    assert story(await api.final(task_id)) == [("work", "done")]


@pytest.mark.settings({"router": {"route_timeout_grace": 0.3}})
async def test_a_skill_that_does_not_come_back_is_unrouted_after_the_grace(api, agents):
    agent = await agents.add("work")
    await api.run("work")
    removed_at = time.monotonic()
    await agents.remove(agent)
    await api.run("nobody")
    assert (await api.run("work"))["state"] == "unrouted"
    assert time.monotonic() - removed_at >= 0.3
