"""`/a2a` and the card, as the stock client sees them."""

import asyncio
import contextlib
import json
from datetime import datetime

import pytest
from a2a import types
from a2a.compat.v0_3.types import AgentCard as OldCard
from a2a.utils import errors
from google.protobuf.json_format import MessageToDict

from agent_reach import Hop
from agent_reach.protocol.names import new_id
from tests.hosting.wire import send
from tests.router.api.clients import (
    FLOW,
    WITH_FILES,
    a2a_client,
    all_of,
    content_of,
    each_a2a_version,
    message,
    output_of,
    sent,
    state_of,
)
from tests.router.tasks.stage import Gate, done, failed, identities, note, silence

CARD = "/.well-known/agent-card.json"


def rpc(cluster, method, params, **more):
    body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
    return send(cluster.router_url, "POST", "/a2a", body, **more)


def old_message(skill_id, *parts):
    metadata = {"skill_id": skill_id}
    return {
        "message": {"messageId": new_id(), "role": "user", "parts": parts, "metadata": metadata}
    }


def story(answers):
    """A stream, as each state with its message, and each piece of the artifact."""
    told = []
    for answer in answers:
        [(kind, body)] = answer.items()
        if kind == "artifactUpdate":
            told.append(("add" if body.get("append") else "set", *content_of(body["artifact"])))
        elif kind == "statusUpdate":
            words = content_of(body["status"].get("message", {"parts": []}))
            told.append((state_of(body), *words[:1]))
    return told


@pytest.mark.settings({"agents": identities(greet={}, fire={}, app={"may_use": ["greet"]})})
async def test_the_card_shows_an_identity_its_skills_in_both_shapes(cluster, agents):
    schema = {"properties": {"name": {"maxLength": 9}}}
    await agents.add("greet", input_schema=schema, description="Say hello", tags=["Polite"])
    await agents.add("fire")
    proxied = {"X-Forwarded-Proto": "https", "X-Forwarded-Host": "fleet.example"}

    card = send(cluster.router_url, "GET", CARD, token="app", headers=proxied).json

    assert card["skills"] == [
        {"id": "greet", "name": "greet", "description": "Say hello", "tags": ["greet", "polite"]}
    ]
    assert repr(card["capabilities"]["extensions"][0]["params"]) == repr(
        {"greet": {"metadata": {"skill_id": "greet"}, "input_schema": schema, "output_schema": {}}}
    )
    old = OldCard.model_validate(card)
    assert (old.url, old.security) == ("https://fleet.example/a2a", [{"token": []}])
    assert {each["url"] for each in card["supportedInterfaces"]} == {old.url}


def test_an_empty_fleet_has_a_card_too(cluster):
    assert OldCard.model_validate(send(cluster.router_url, "GET", CARD).json).skills == []


@each_a2a_version
async def test_a_message_is_a_task_and_its_parts_are_the_payload(cluster, version):
    agent = cluster.agent(tags=["sums"])

    @agent.skill(tags=["two"])
    def add(a: int, b: int) -> dict[str, int]:
        return {"sum": a + b}

    @agent.skill
    def total(payload: list[int]) -> int:
        return sum(payload)

    @agent.skill
    def shout(text: str) -> str:
        return text.upper()

    async with a2a_client(cluster.router_url, version, streaming=False) as client:
        for request, output in [
            (message("please", {"a": 1, "b": 2}, skill_id="add"), {"sum": 3}),
            (message('{"a": 2, "b": 2}', metadata={"tags": ["sums", "two"], "x": 1}), {"sum": 4}),
            (message([1, 2, 3], skill_id="total"), 6),
            (message("one", "two", skill_id="shout"), "ONE\nTWO"),
        ]:
            task = await sent(client, request)
            assert (state_of(task), output_of(task)) == ("COMPLETED", output)
        assert MessageToDict(await client.get_task(types.GetTaskRequest(id=task["id"]))) == task


@each_a2a_version
async def test_a_message_that_names_no_skill_is_placed_by_its_words(cluster, agents, version):
    await agents.add("forecast", done("rain"), description="Tell the weather in a city")
    await agents.add("refund", done("paid"), description="Refund an order")

    async with a2a_client(cluster.router_url, version, streaming=False) as client:
        task = await sent(client, message("What is the weather in Oslo?"))

    assert output_of(task) == "rain"


@each_a2a_version
@pytest.mark.settings({"flows": [FLOW]})
async def test_the_card_says_how_to_start_a_flow(cluster, agents, version):
    await agents.add("work")
    card = send(cluster.router_url, "GET", CARD).json
    metadata = card["capabilities"]["extensions"][0]["params"]["plan"]["metadata"]

    async with a2a_client(cluster.router_url, version) as client:
        answers = await all_of(client.send_message(message("go", {"n": 1}, metadata=metadata)))

    assert story(answers)[-3:] == [
        ("WORKING", {"step_id": "only", "state": "succeeded"}),
        ("set", {"got": 1}),
        ("COMPLETED",),
    ]


@each_a2a_version
async def test_files_come_as_parts(cluster, agents, version):
    await agents.add("work", done(WITH_FILES))

    async with a2a_client(cluster.router_url, version, streaming=False) as client:
        task = await sent(client, message(skill_id="work"))

    words, data, image, _, blob, link, notes = task["artifacts"][0]["parts"]
    assert (words["text"], data["data"], notes["text"]) == ("Here", {"n": 1}, "notes")
    assert (image, blob["filename"]) == ({"raw": "AAAA", "mediaType": "image/png"}, "a b.pdf")
    assert link == {"url": "https://files.example/a"}


async def test_a_client_may_write_out_the_fields_that_it_leaves_unset(cluster, agents):
    agent = await agents.add("work")
    params = old_message("work", {"kind": "text", "text": "hello", "data": None})

    await asyncio.to_thread(rpc, cluster, "message/send", params)

    assert agent.requests[0]["payload"] == {"text": "hello"}


async def test_what_a_data_part_would_spoil_travels_exactly(cluster, agents):
    deep = {}
    for _ in range(60):
        deep = {"in": deep}
    agent = await agents.add("work", done({"id": 2**64 + 1}), done(deep), done({"n": 3}))

    async def parts(data):
        params = old_message("work", {"kind": "data", "data": data})
        reply = await asyncio.to_thread(rpc, cluster, "message/send", params)
        return reply.json["result"]["artifacts"][0]["parts"][0]

    assert json.loads((await parts({"id": 2**64 + 1}))["text"]) == {"id": 2**64 + 1}
    assert json.loads((await parts({"second": 2}))["text"]) == deep
    assert repr((await parts({}))["data"]) == "{'n': 3}"
    assert agent.requests[0]["payload"] == {"id": 2**64 + 1}


@each_a2a_version
async def test_a_message_that_is_sent_again_joins_its_task(cluster, agents, version):
    agent = await agents.add("work", done("done"))
    request = message(skill_id="work", contextId="chat")

    async with a2a_client(cluster.router_url, version) as client:
        first, again = [await all_of(client.send_message(request)) for _ in range(2)]
        await all_of(client.send_message(message(skill_id="work", contextId="chat")))

    assert story(first)[-2:] == story(again) == [("set", "done"), ("COMPLETED",)]
    assert again[0]["task"]["contextId"] == "chat"
    assert [each["context"]["a2a_context_id"] for each in agent.requests] == ["chat", "chat"]


@each_a2a_version
async def test_a_stream_drafts_the_artifact_afresh_in_each_attempt(cluster, version):
    @cluster.agent().skill
    def write(hop: Hop) -> str:
        hop.stream("Dear")
        hop.progress({"page": 1})
        if hop.attempt == 1:
            raise OSError
        hop.stream(" Sir")
        return "Dear Sir,"

    async with a2a_client(cluster.router_url, version) as client:
        answers = await all_of(client.send_message(message(skill_id="write")))

    attempt = [("WORKING",), ("set", "Dear"), ("WORKING", {"page": 1})]
    assert list(answers[0]) == ["task"]
    assert story(answers) == [*attempt * 2, ("add", " Sir"), ("set", "Dear Sir,"), ("COMPLETED",)]


async def test_a_task_may_be_silent_for_twice_as_long_as_the_stock_client_waits(cluster, agents):
    async def after_ten_seconds(request):
        await asyncio.sleep(10)
        return done("at last")

    async def last_answer(version, streaming):
        async with a2a_client(cluster.router_url, version, timeout=5, streaming=streaming) as it:
            answers = await all_of(it.send_message(message(skill_id="think")))
        return state_of(*answers[-1].values())

    await agents.add("think", after_ten_seconds)
    await asyncio.to_thread(send, cluster.router_url, "GET", CARD)  # the first use imports the SDK
    ways = [(version, streaming) for version in ("1.0", "0.3") for streaming in (True, False)]

    assert await asyncio.gather(*(last_answer(*way) for way in ways)) == ["COMPLETED"] * 4


@each_a2a_version
async def test_a_task_that_goes_wrong_says_why(cluster, agents, version):
    await agents.add("break", failed(retryable=False), input_schema={"required": ["order"]})

    async with a2a_client(cluster.router_url, version, streaming=False) as client:
        unrouted = await sent(client, message(skill_id="break"))
        broken = await sent(client, message({"order": 1}, skill_id="break"))

    words, brief = content_of(unrouted["status"]["message"])
    assert (state_of(unrouted), brief["reasons"][0]["pointer"]) == ("REJECTED", "/order")
    assert '"order" is a required' in words
    words, brief = content_of(broken["status"]["message"])
    assert (state_of(broken), brief["error"]["code"]) == ("FAILED", "broke")


@each_a2a_version
@pytest.mark.parametrize(("verdict", "end"), [("approve", "COMPLETED"), ("deny", "REJECTED")])
async def test_a_hold_ends_the_stream_and_a_subscription_sees_the_rest(
    cluster, api, agents, version, verdict, end
):
    await agents.add("pay", approval_required=True)

    async with a2a_client(cluster.router_url, version) as client:
        held = (await all_of(client.send_message(message(skill_id="pay"))))[-1]["statusUpdate"]
        with pytest.raises(errors.UnsupportedOperationError, match="an operator decides"):
            await all_of(client.send_message(message("yes, go on", taskId=held["taskId"])))
        rest = client.subscribe(types.SubscribeToTaskRequest(id=held["taskId"]))
        assert MessageToDict((await anext(rest)).task.status) == held["status"]
        words, brief = content_of(held["status"]["message"])
        await api.decide(brief, verdict)

        assert story(await all_of(rest))[-1][0] == end
    assert state_of(held) == "INPUT_REQUIRED"
    assert brief["hold"]["reason"] in words


async def test_an_old_client_is_told_that_a_hold_is_the_last_event(cluster, agents):
    await agents.add("pay", approval_required=True)

    reply = rpc(cluster, "message/stream", old_message("pay", {"kind": "text", "text": "go"}))

    last = json.loads(reply.body.rpartition(b"data: ")[2])["result"]
    assert (last["status"]["state"], last["final"]) == ("input-required", True)


@each_a2a_version
async def test_another_router_follows_and_cancels_a_task(router, agents, version):
    agent = await agents.add("work", silence, done())
    async with (
        router() as one,
        router() as two,
        a2a_client(one.url, version, streaming=False, polling=True) as first,
        a2a_client(two.url, version) as second,
    ):
        task_id = (await sent(first, message(skill_id="work")))["id"]
        await note(one, await agent.request(), "progress", "before")
        await one.reaches(task_id, "running")
        updates = second.subscribe(types.SubscribeToTaskRequest(id=task_id))
        assert (await anext(updates)).task.id == task_id

        cancelled = await second.cancel_task(types.CancelTaskRequest(id=task_id))

        assert state_of(MessageToDict(cancelled)) == "CANCELED"
        assert story(await all_of(updates))[-1][0] == "CANCELED"
        finished = types.CancelTaskRequest(id=(await one.run("work"))["task_id"])
        with pytest.raises(errors.TaskNotCancelableError):
            await second.cancel_task(finished)
        with pytest.raises(errors.UnsupportedOperationError, match="has ended"):
            await all_of(second.subscribe(types.SubscribeToTaskRequest(id=finished.id)))


async def test_a_router_that_stops_ends_its_streams_and_not_their_tasks(router, agents):
    gate = Gate()
    await agents.add("work", gate)
    async with router() as staying, contextlib.AsyncExitStack() as exits:
        leaving = await exits.enter_async_context(router())
        async with a2a_client(leaving.url) as client:
            updates = client.send_message(message(skill_id="work"))
            task_id = (await anext(updates)).task.id
            await exits.aclose()
            with pytest.raises(errors.InternalError, match="subscribe to the task again"):
                await all_of(updates)
        gate.set()
        assert (await staying.final(task_id))["state"] == "succeeded"


@pytest.mark.journals("sqlite", "postgres")
@pytest.mark.settings({"agents": identities(work={}, app={}, spy={}, boss={"roles": ["operator"]})})
async def test_an_identity_lists_and_reads_its_own_tasks(cluster, api, agents):
    await agents.add("work", done("done"))
    url = cluster.router_url

    async def listed(client, **filters):
        page = await client.list_tasks(types.ListTasksRequest(**filters))
        return [task.id for task in page.tasks], page

    async with (
        a2a_client(url, token="app", streaming=False) as app,
        a2a_client(url, token="spy") as spy,
        a2a_client(url, token="boss") as boss,
    ):
        a = (await sent(app, message(skill_id="work")))["contextId"]
        b = (await sent(app, message(skill_id="nothing", contextId=a)))["id"]
        c = await api.as_("app").run("work")
        ids, page = await listed(app, page_size=2)
        [first], last = await listed(app, page_size=2, page_token=page.next_page_token)

        assert (ids, page.total_size, last.next_page_token) == ([c["task_id"], b], 3, "")
        assert not page.tasks[0].artifacts
        assert (await listed(app, include_artifacts=True))[1].tasks[0].artifacts
        assert (await listed(app, context_id=a))[0] == [b, first]
        assert (await listed(app, context_id=page.tasks[0].context_id))[0] == [c["task_id"]]
        assert (await listed(app, status="TASK_STATE_REJECTED"))[0] == [b]
        assert (await listed(app, status="TASK_STATE_AUTH_REQUIRED"))[0] == []
        since = datetime.fromisoformat(c["created_at"])
        assert (await listed(app, status_timestamp_after=since))[0] == [c["task_id"]]
        assert [len((await listed(each))[0]) for each in (spy, boss)] == [0, 3]
        for ask in (
            spy.get_task(types.GetTaskRequest(id=b)),
            spy.cancel_task(types.CancelTaskRequest(id=b)),
            all_of(spy.subscribe(types.SubscribeToTaskRequest(id=b))),
        ):
            with pytest.raises(errors.TaskNotFoundError):
                await ask
