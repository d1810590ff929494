"""A framework's MCP client, with a hop's token."""

import asyncio
import contextlib

import httpx2
import pytest
from aiohttp import web
from mcp import Client, MCPError
from mcp.client.streamable_http import streamable_http_client

from agent_reach import Hop, RetryLater, Task
from tests.router.tasks.stage import identities, until


@contextlib.asynccontextmanager
async def tools_of(hop, timeout_sec=None, **options):
    given = hop.mcp(timeout_sec=timeout_sec)
    async with (
        httpx2.AsyncClient(headers=given["headers"]) as http,
        Client(streamable_http_client(given["url"], http_client=http), **options) as client,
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


async def refunder(why: str, hop: Hop):
    await hop.areach("bank", "refund", {"why": why})


@pytest.mark.parametrize("tool", ["bank__refund", "refunder"])
@pytest.mark.parametrize("how", ["hangs up", "cancels", "says nothing", "is answered late"])
async def test_a_tool_that_its_client_gives_up_on_is_not_repeated(stage, provider, tool, how):
    async def work(hop: Hop):
        timeout_sec = {"says nothing": None, "is answered late": 0.1}.get(how, 60)
        async with tools_of(hop, timeout_sec, mode="legacy" if how == "cancels" else "auto") as it:
            first = asyncio.create_task(it.call_tool(tool, {"why": "broken"}))
            await until(lambda: provider.requests)
            if timeout_sec == 60:
                first.cancel()
            await asyncio.sleep(0.4 if timeout_sec else 1.1)
            if how != "says nothing":
                provider.gate.set()
                await asyncio.sleep(0.1)
            second = await it.call_tool(tool, {"why": "damaged"})
            provider.gate.set()
            await asyncio.gather(first, return_exceptions=True)
        return second.content[0].text

    async def returned():
        return (record := await it.client.get_task("t")).output and record

    it = await stage()
    await it.serve(refunder, work)
    provider.gate.clear()
    await it.client.submit_task(Task(task_id="t", skill_id="work"), wait=0)

    assert [each.kind for each in (await until(returned)).holds] == ["possible_repeat"]
    assert len(provider.requests) == 1
    await it.client.cancel("t")


async def test_a_subtask_that_was_given_up_on_does_not_repeat_its_replacement(stage, provider):
    replaced = asyncio.Event()

    async def slow(why: str, hop: Hop):
        if why == "broken":
            await replaced.wait()
        await refunder(why, hop)

    async def work(hop: Hop):
        async with tools_of(hop, 0.2) as tools:
            with pytest.raises(MCPError):
                await tools.call_tool("slow", {"why": "broken"}, read_timeout_seconds=0.5)
            await tools.call_tool("slow", {"why": "damaged"})
        replaced.set()

    async def holds():
        return (await it.client.get_task("t")).holds

    it = await stage()
    await it.serve(slow, work)
    await it.client.submit_task(Task(task_id="t", skill_id="work"), wait=0)

    assert [each.kind for each in await until(holds)] == ["possible_repeat"]
    assert len(provider.requests) == 1
    await it.client.cancel("t")


@pytest.mark.parametrize("tool", ["bank__refund", "refunder"])
async def test_slow_tools_go_side_by_side_and_once_read_hold_nothing_up(stage, provider, tool):
    async def work(hop: Hop):
        async with tools_of(hop) as tools:
            both = asyncio.gather(*(tools.call_tool(tool, {"why": each}) for each in "ab"))
            await until(lambda: len(provider.requests) == 2)
            await asyncio.sleep(1.1)
            provider.gate.set()
            return [
                each.is_error for each in [*await both, await tools.call_tool(tool, {"why": "c"})]
            ]

    it = await stage()
    await it.serve(refunder, work)
    provider.gate.clear()

    assert (await it.client.submit_task(Task(skill_id="work"))).output == [False] * 3


async def test_a_task_outlasts_a_call_that_its_client_gave_up_on(stage, provider):
    async def work(hop: Hop):
        async with tools_of(hop) as tools:
            asking = asyncio.create_task(tools.call_tool("bank__refund", {}))
            await until(lambda: provider.requests)
            asking.cancel()
        return "it failed"

    async def returned():
        return (record := await it.client.get_task("t")).output and record

    it = await stage()
    await it.serve(work)
    provider.gate.clear()
    await it.client.submit_task(Task(task_id="t", skill_id="work"), wait=0)

    assert (await until(returned)).finished_at is None
    provider.gate.set()
    assert (await it.client.wait("t")).state == "succeeded"


@pytest.mark.parametrize("in_steps", [False, True])
async def test_reads_are_the_tasks_calls_and_a_retry_gets_them_in_order(stage, provider, in_steps):
    seen = []

    async def count(request):
        return web.json_response(len(provider.requests))

    async def read(hop) -> str:
        async with tools_of(hop) as tools:
            return (await tools.call_tool("bank__balance", {})).content[0].text

    async def work(hop: Hop):
        for number in range(hop.attempt + 1):
            seen.append(await (hop.astep(f"poll {number}", read, hop) if in_steps else read(hop)))
        if hop.attempt == 1:
            raise RetryLater(0)

    provider.script = [count] * 5
    it = await stage()
    await it.run(work, task_id="t")

    assert seen == ["1", "2", "1", "2", "3"]
    assert len(await it.client.list_calls(task_id="t")) == 3


async def test_an_error_inside_a_clients_block_is_reported_as_itself(stage):
    async def work(hop: Hop):
        async with tools_of(hop):
            raise ValueError("no such order")

    assert (await (await stage()).run(work)).error.detail == "ValueError: no such order"


async def test_a_handler_that_has_returned_is_not_run_again_when_one_of_two_ends(stage, provider):
    async def work(hop: Hop):
        async with tools_of(hop) as tools:
            asking = asyncio.create_task(tools.call_tool("bank__refund", {}))
            await until(lambda: provider.requests)
            await tools.call_tool("bank__pay", {})
            asking.cancel()
        return "asked"

    async def returned():
        return (record := await it.client.get_task("t")).output and record

    it = await stage()
    await it.serve(work)
    provider.gate.clear()
    await it.client.submit_task(Task(task_id="t", skill_id="work"), wait=0)
    [hold] = (await until(returned)).holds
    provider.gate.set()
    await asyncio.sleep(0.5)
    await it.client.approve("t", hold.hold_id)
    record = await it.client.wait("t")

    assert (record.state, len(record.attempts)) == ("succeeded", 1)
