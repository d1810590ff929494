"""`/mcp`, as the stock client sees it."""

import asyncio
import contextlib
import json

import pytest
from mcp import MCPError

from agent_reach import Handoff, Hop
from agent_reach_router.api.mcp import server as mcp_server
from tests.hosting.wire import register, skill
from tests.router.api.clients import (
    FLOW,
    OWN_TOOLS,
    WITH_FILES,
    brief_of,
    each_mcp_revision,
    mcp_client,
    text_of,
    tools_of,
)
from tests.router.gateway.stage import hang_up, status
from tests.router.tasks.stage import Gate, done, echo, failed, identities, silence, until

ACCEPT = {"Accept": "application/json, text/event-stream"}
HANDSHAKE = {
    "protocolVersion": "2025-11-25",
    "capabilities": {},
    "clientInfo": {"name": "test", "version": "1"},
}


def rpc(method, params=None, **more):
    return {"jsonrpc": "2.0", "method": method, "params": params or {}, **more}


async def open_session(http, url):
    body = rpc("initialize", HANDSHAKE, id=0)
    async with http.post(f"{url}/mcp", json=body, headers=ACCEPT) as reply:
        return ACCEPT | {"Mcp-Session-Id": reply.headers["Mcp-Session-Id"]}


async def result_in(reply):
    return json.loads((await reply.text()).rpartition("data: ")[2])["result"]


@each_mcp_revision
async def test_a_skill_is_a_tool_whose_result_is_the_end_of_its_chain(cluster, revision):
    agent = cluster.agent("office")

    @agent.skill
    def split(text: str) -> Handoff[list[str]]:
        """Split a text."""
        return Handoff(text.split(), tags=["count"])

    @agent.skill
    def count(payload: list[str]) -> int:
        return len(payload)

    async with mcp_client(cluster.router_url, revision) as client:
        tools = await tools_of(client)
        chained = await client.call_tool("split", {"text": "a b c"})
        wrapped = await client.call_tool("count", {"payload": ["a"]})

    assert list(tools) == ["count", "split", *OWN_TOOLS]
    assert (tools["split"].description, tools["split"].input_schema["required"]) == (
        "Split a text.",
        ["text"],
    )
    assert (text_of(chained), chained.structured_content) == ("3", {"result": 3})
    assert (text_of(wrapped), wrapped.is_error) == ("1", False)
    assert len(cluster.client().get_task(brief_of(chained)["task_id"]).attempts) == 2


@each_mcp_revision
async def test_values_arrive_exactly(cluster, agents, revision):
    await agents.add("echo")
    exact = {"big": 2**70, "one": 1.0, "none": None, "text": "摘要\u2028\r\n"}

    async with mcp_client(cluster.router_url, revision) as client:
        values = await client.call_tool("echo", exact)

    assert repr(values.structured_content) == repr(json.loads(text_of(values))) == repr(exact)


@each_mcp_revision
async def test_files_come_as_content_blocks(cluster, agents, revision):
    await agents.add("echo")
    no_files = {"text": "found", "files": [{"name": "a.txt"}]}

    async with mcp_client(cluster.router_url, revision) as client:
        blocks = (await client.call_tool("echo", WITH_FILES)).content
        assert (await client.call_tool("echo", no_files)).structured_content == no_files

    words, data, image, audio, blob, link, notes = blocks
    assert (words.text, data.text) == ("Here", '{"n":1}')
    assert [(each.type, each.data) for each in (image, audio)] == [
        ("image", "AAAA"),
        ("audio", "AQID"),
    ]
    assert (blob.resource.uri, blob.resource.blob) == ("file:///a%20b.pdf", "BAUG")
    assert (link.uri, notes.resource.uri) == ("https://files.example/a", "memo://1")


@each_mcp_revision
@pytest.mark.settings({"flows": [FLOW]})
async def test_a_flow_is_a_tool_and_keeps_its_name_from_a_skill(cluster, agents, revision):
    await agents.add("work")
    await agents.add("plan", failed())

    async with mcp_client(cluster.router_url, revision) as client:
        tool = (await tools_of(client))["plan"]
        result, refused = [await client.call_tool("plan", each) for each in ({"n": 1}, {})]

    assert (tool.description, tool.input_schema["required"]) == ("Work to a plan", ["n"])
    assert result.structured_content == {"got": 1}
    assert refused.is_error and '"n" is a required' in text_of(refused)


@each_mcp_revision
async def test_what_goes_wrong_is_a_result_with_its_reason(cluster, agents, revision):
    await agents.add("break", failed(retryable=False), input_schema={"required": ["order"]})

    async with mcp_client(cluster.router_url, revision) as client:
        unrouted = await client.call_tool("break", {})
        broken = await client.call_tool("break", {"order": 1})
        with pytest.raises(MCPError, match="no tool 'mend'"):
            await client.call_tool("mend", {})

    assert unrouted.is_error and '/order: "order" is a required' in text_of(unrouted)
    assert brief_of(unrouted)["reasons"][0]["pointer"] == "/order"
    assert broken.is_error and "is failed (broke)" in text_of(broken)


@each_mcp_revision
async def test_a_held_task_says_so_and_can_be_waited_for(cluster, api, agents, revision):
    agent = await agents.add("pay", done({"paid": True}), approval_required=True)

    async with mcp_client(cluster.router_url, revision) as client:
        held = await client.call_tool("pay", {})
        task_id = brief_of(held)["task_id"]
        still = await client.call_tool("wait_for_result", {"id": task_id, "wait_sec": 0})
        waiting = asyncio.ensure_future(client.call_tool("wait_for_result", {"id": task_id}))
        await api.decide(brief_of(held), "approve")
        paid = await waiting

    assert held.is_error and f'wait_for_result with the id "{task_id}"' in text_of(held)
    assert brief_of(held)["hold"]["reason"] in text_of(held) == text_of(still)
    assert (paid.structured_content, len(agent.requests)) == ({"paid": True}, 1)


@each_mcp_revision
async def test_progress_always_grows(cluster, revision):
    @cluster.agent().skill
    def work(hop: Hop) -> None:
        hop.progress("starting")
        hop.progress({"done": 5, "of": 10, "message": "half"})
        hop.stream("so far")
        hop.progress({"done": 2, "of": 10})
        hop.progress({"done": 10, "of": 10})

    reports = []

    async def on_progress(*report):
        reports.append(report)

    async with mcp_client(cluster.router_url, revision) as client:
        await client.call_tool("work", {}, progress_callback=on_progress)
        await until(lambda: len(reports) == 5)

    assert [(round(done), total, words) for done, total, words in reports] == [
        (1, None, "starting"),
        (5, 10, "half"),
        (5, 10, "so far"),
        (5, 10, None),
        (10, 10, None),
    ]
    assert len({done for done, *_ in reports}) == 5


@each_mcp_revision
async def test_a_cancelled_request_cancels_its_task(cluster, api, agents, revision):
    agent = await agents.add("work", silence)

    async with mcp_client(cluster.router_url, revision) as client:
        calling = asyncio.ensure_future(client.call_tool("work", {}))
        request = await agent.request()
        calling.cancel()
        await api.reaches(request["task_id"], "cancelled")


async def test_an_older_clients_cancel_works_at_any_router_and_leaving_is_none(
    router, agents, http
):
    agent = await agents.add("work", silence)
    async with router() as one, router() as two:
        mine, other = [await open_session(http, one.url) for _ in range(2)]
        call, cancel = rpc("tools/call", {"name": "work"}, id=1), {"requestId": 1}
        for number, session in enumerate((mine, other), 1):
            async with http.post(f"{one.url}/mcp", json=call, headers=session):
                await agent.request(number)
        first, second = (each["task_id"] for each in agent.requests)
        await asyncio.sleep(0.5)  # for the router to see that both have left

        await http.post(f"{two.url}/mcp", json=rpc("notifications/cancelled", cancel), headers=mine)

        await one.reaches(first, "cancelled")
        assert (await one.get(second))["state"] == "running"


async def test_a_request_id_that_is_used_again_runs_again(cluster, agents, http):
    await agents.add("work", done("first"), done("second"))
    session, texts = await open_session(http, cluster.router_url), []
    for _ in range(2):
        call = rpc("tools/call", {"name": "work"}, id=1)
        async with http.post(f"{cluster.router_url}/mcp", json=call, headers=session) as reply:
            texts.append((await result_in(reply))["content"][0]["text"])

    assert texts == ["first", "second"]


async def test_a_router_that_stops_leaves_the_task_to_another(router, agents):
    gate = Gate()
    agent = await agents.add("work", gate)
    async with router() as staying, contextlib.AsyncExitStack() as exits:
        leaving = await exits.enter_async_context(router())
        async with mcp_client(leaving.url) as client:
            calling = asyncio.ensure_future(client.call_tool("work", {"n": 1}))
            await agent.request()
            await exits.aclose()
            cut_short = await calling
        gate.set()
        async with mcp_client(staying.url) as client:
            result = await client.call_tool(
                "wait_for_result", {"id": brief_of(cut_short)["task_id"]}
            )

    assert "It is not over" in text_of(cut_short)
    assert result.structured_content == {"n": 1}


async def test_a_skill_that_is_restarting_is_waited_for(cluster, agents):
    await agents.remove(await agents.add("work", silence))
    async with mcp_client(cluster.router_url) as client:
        await until(lambda: is_gone(client))
        calling = asyncio.ensure_future(client.call_tool("work", {"n": 1}))
        await agents.add("work", echo)
        assert (await calling).structured_content == {"n": 1}


async def is_gone(client):
    return "work" not in await tools_of(client)


async def test_a_long_list_comes_in_pages(cluster, monkeypatch):
    monkeypatch.setattr(mcp_server, "_PAGE_SIZE", 2)
    register(cluster, "worker", *map(skill, "abcd"))

    async with mcp_client(cluster.router_url) as client:
        first = await client.list_tools()
        second = await client.list_tools(cursor=first.next_cursor)

    assert [tool.name for tool in first.tools + second.tools] == [*"ab", *OWN_TOOLS, *"cd"]
    assert second.next_cursor is None


@each_mcp_revision
async def test_an_action_is_a_tool_that_goes_through_the_gateway(gateway, outside, revision):
    tickets, plain = await outside(), await outside()
    calls = await gateway(tickets.target(secret="the-targets-key"), plain.plain_target("hook"))

    async with mcp_client(calls.url, revision) as client:
        query = (await tools_of(client))["tickets__query"]
        found = await client.call_tool("tickets__query", {"id": "a/b", "full": True})
        await client.call_tool("hook", {"text": "hello"})
        refused = await client.call_tool("tickets__query", {})

    assert (query.input_schema["required"], query.annotations.read_only_hint) == (["id"], True)
    assert found.structured_content == {"number": 1}
    assert [(each.path, each.headers["Authorization"]) for each in tickets.seen] == [
        ("/tickets/a%2Fb?full=true", "Bearer the-targets-key")
    ]
    assert plain.seen[0].json["text"] == "hello"
    assert refused.is_error and "/params/id" in text_of(refused)
    assert [each["state"] for each in await calls.log()] == ["refused", "delivered", "delivered"]


@pytest.mark.parametrize(
    ("answer", "options", "is_error", "words"),
    [
        (status(404), {}, True, "tickets answered 404"),
        (hang_up, {}, True, "may have taken effect"),
        (status(503), {}, True, "may have taken effect"),
        (status(308, Location="/new"), {}, True, "a redirect to /new"),
        (status(429), {}, True, "is failed"),
        (status(429), {"default_result": "none today"}, False, "none today\nThe call"),
    ],
)
async def test_a_call_that_goes_wrong_says_how(gateway, outside, answer, options, is_error, words):
    calls = await gateway((await outside(answer)).target(retry={"max_attempts": 1}, **options))

    async with mcp_client(calls.url) as client:
        result = await client.call_tool("tickets__create", {})

    assert result.is_error == is_error
    assert words in text_of(result)


async def test_each_identity_has_its_own_tools_limits_and_results(gateway, outside):
    tickets = await outside()
    everyone = identities(
        greet={},
        fire={},
        boss={"roles": ["operator"]},
        app={"may_use": ["greet"], "allowed_targets": ["tickets:pay"], "rate_limit": "1/hour"},
        worker={"roles": ["agent"], "allowed_targets": ["tickets:query"]},
    )
    calls = await gateway(tickets.target(), agents=everyone)
    for skill_id in ("greet", "fire"):
        await calls.agents.add(skill_id)

    async with (
        mcp_client(calls.url, token="app") as app,
        mcp_client(calls.url, token="worker") as worker,
    ):
        assert list(await tools_of(app)) == ["greet", "tickets__pay", *OWN_TOOLS]
        assert list(await tools_of(worker)) == ["tickets__query", "wait_for_result"]
        for client, name in [(app, "fire"), (app, "tickets__create"), (worker, "greet")]:
            with pytest.raises(MCPError, match="has no tool"):
                await client.call_tool(name, {})
        [on_record] = await calls.as_("boss").log()
        assert (on_record["action"], on_record["state"]) == ("create", "refused")

        greeted, held = [await app.call_tool(name, {}) for name in ("greet", "tickets__pay")]
        assert "Try again in" in text_of(await app.call_tool("tickets__pay", {"again": True}))
        assert (brief_of(held)["state"], tickets.seen) == ("awaiting_approval", [])
        await calls.as_("boss").decide(brief_of(held), "approve")

        for its_id in (brief_of(greeted)["task_id"], brief_of(held)["call_id"]):
            assert not (await app.call_tool("wait_for_result", {"id": its_id})).is_error
            spied = await worker.call_tool("wait_for_result", {"id": its_id})
            assert "there is no task or call" in text_of(spied)
