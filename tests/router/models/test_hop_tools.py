"""A framework's MCP client, with a hop's token."""

import asyncio
import contextlib

import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from agent_reach import Hop, RetryLater, Task
from tests.router.tasks.stage import identities, until


@contextlib.asynccontextmanager
async def tools_of(hop):
    async with (
        httpx2.AsyncClient(headers=hop.mcp()["headers"]) as http,
        Client(streamable_http_client(hop.mcp()["url"], http_client=http)) as client,
    ):
        yield client


async def test_tools_are_the_hops_calls_and_subtasks_and_a_retry_finds_them(stage, provider):
    runs, seen = [], []

    async def draw(hop: Hop):
        runs.append(hop.task_id)
        return {"number": len(runs)}

    async def work(hop: Hop):
        async with tools_of(hop) as tools:
            names = [each.name for each in (await tools.list_tools()).tools]
            results = [await tools.call_tool(each, {}) for each in ("shop", "draw", "draw")]
        seen.append([each.structured_content for each in results[1:]])
        if hop.attempt == 1:
            raise RetryLater(0)
        return names

    agent = {"roles": ["agent"], "allowed_targets": ["shop"], "may_use": ["draw"]}
    it = await stage(agents=identities(caller={}, agent=agent))
    await it.serve(draw, work)
    record = await it.client.submit_task(Task(skill_id="work"))

    assert record.output == ["draw", "shop", "wait_for_result"]
    assert seen == [[{"number": 1}, {"number": 2}]] * 2
    assert (len(provider.requests), record.usage.tasks) == (1, 3)


@pytest.mark.parametrize("tool", ["bank__pay", "payer"])
async def test_what_is_held_is_pending_and_the_task_outlasts_it(stage, provider, tool):
    async def payer(hop: Hop):
        await hop.areach("bank", "pay")

    async def work(hop: Hop):
        async with tools_of(hop) as tools:
            results = [await tools.call_tool(tool, {}) for _ in range(2)]
        assert results[0].content == results[1].content
        return results[0].content[0].text

    async def has_returned():
        return (record := await it.client.get_task("t")).output and record

    it = await stage()
    await it.serve(payer, work)
    await it.client.submit_task(Task(task_id="t", skill_id="work"), wait=0)
    held = await until(has_returned)

    assert "do not repeat it" in held.output and held.finished_at is None
    [hold] = held.holds
    provider.gate.clear()
    await it.client.approve("t", hold.hold_id)
    await until(lambda: provider.requests)
    await asyncio.sleep(0.1)
    assert (await it.client.get_task("t")).finished_at is None
    provider.gate.set()
    record = await it.client.wait("t")
    assert (record.state, record.output, len(record.attempts)) == ("succeeded", held.output, 1)
    assert len(provider.requests) == 1


async def test_a_pending_call_in_other_words_is_held_as_a_repeat(stage):
    async def work(hop: Hop):
        async with tools_of(hop) as tools:
            for words in ("a refund", "the refund"):
                await tools.call_tool("bank__pay", {"for": words})
        return "asked"

    async def holds():
        return (record := await it.client.get_task("t")).output and record.holds

    it = await stage()
    await it.run(work, task_id="t")

    assert [each.kind for each in await until(holds)] == ["approval", "possible_repeat"]
