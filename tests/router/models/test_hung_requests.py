"""A request that the provider never answers holds up nothing for long."""

import asyncio

import pytest
from aiohttp import web

from agent_reach import Hop, Task
from tests.router.models.stage import COST, chat
from tests.router.tasks.stage import identities, until

AGENT = {"roles": ["agent"], "allowed_targets": ["*"]}


@pytest.fixture
def wakes(provider):
    """The provider hangs on its first request until this is set."""
    event = asyncio.Event()

    async def hang(request):
        await event.wait()
        return web.json_response(provider.chat_completions({"model": "small"}, "late")[0])

    provider.script = [hang]
    return event


async def test_a_request_that_a_client_has_joined_in_vain_is_sent_anew(stage, provider, wakes):
    async def work(hop: Hop):
        return await chat(hop.model("openai"), retries=4, timeout=0.8)

    it = await stage()
    record = await it.run(work)
    wakes.set()

    assert (record.output, len(record.attempts), len(provider.requests)) == ("reply 2", 1, 2)
    assert (await it.calls(record))[0]["error"]["code"] == "given_up"


async def test_an_ended_tasks_request_is_not_joined_and_reserves_nothing(stage, provider, wakes):
    async def work(hop: Hop):
        return await chat(hop.model("openai"))

    async def is_all_counted():
        return (await it.client.usage())[0].model_calls == 3

    it = await stage(agents=identities(caller={"budget": {"cost": 2 * COST}}, agent=AGENT))
    await it.serve(work)
    for task_id in "hung", "next":
        await it.client.submit_task(Task(task_id=task_id, skill_id="work"), wait=0)
        await until(lambda: provider.requests)

    async def why():
        return [each.data for each in await it.client.events("next") if each.type == "log"]

    assert "reserved" in (await until(why))[0]["message"]
    await it.client.cancel("hung")
    records = await it.client.retry("hung"), await it.client.wait("next")
    assert {each.output for each in records} == {"reply 2", "reply 3"}
    wakes.set()
    await until(is_all_counted)
