"""Messages as models send them: again in other words, and with values in quotes."""

import asyncio

import pytest

from agent_reach import Task
from agent_reach.protocol import codec
from tests.router.api.clients import FLOW, content_of, output_of, state_of
from tests.router.api.test_a2a import rpc
from tests.router.api.test_refusals import saying
from tests.router.tasks.stage import identities

NIGHTS = {"properties": {"n": {"type": "integer"}, "room": {"type": "string"}}}
BOOK = {"skill_id": "book"}


@pytest.fixture
def say(cluster):
    async def say(text="book it", data=None, metadata=BOOK, token=None, **fields):
        fields["messageId"] = "m"
        params = saying({"text": text}, {"data": data or {"n": 2}}, metadata=metadata, **fields)
        reply = (await asyncio.to_thread(rpc, cluster, "SendMessage", params, token=token)).json
        return reply.get("error") or reply["result"]["task"]

    return say


@pytest.mark.parametrize("context", [{}, {"contextId": "trip"}])
async def test_a_message_id_starts_one_task_whatever_comes_with_it(agents, say, context):
    desk = await agents.add("book")
    await agents.add("other")
    first = await say(**context)

    for change in [
        {"text": "please book it"},
        {"data": {"n": 3}},
        {"metadata": {"skill_id": "other"}},
        {"contextId": "another"},
    ]:
        error = await say(**context | change)
        assert (error["code"], first["id"] in error["message"]) == (-32602, True)
    assert await say(**context) == await say(contextId=first["contextId"]) == first
    assert len(desk.requests) == 1


@pytest.mark.settings({"agents": identities(book={}, ann={}, bob={})})
async def test_each_identity_has_its_own_message_ids(agents, say):
    await agents.add("book")

    tasks = [await say(data={"for": name}, token=name) for name in ("ann", "bob")]

    assert list(map(output_of, tasks)) == [{"for": "ann"}, {"for": "bob"}]


async def test_a_message_joins_the_task_that_it_started_before_an_upgrade(api, agents, say):
    desk = await agents.add("book")
    sender = (await api.run("book"))["identity_id"]
    fields = BOOK | {"intent": "book it", "payload": {"n": 2}}
    sent = codec.digest([sender, "m", Task(**fields)])[:24]
    task_id = f"a2a-{codec.digest(sent)[:16]}{sent}"
    await api.run(**fields, task_id=task_id, context={"a2a_context_id": sent})

    assert ((await say())["id"], len(desk.requests)) == (task_id, 2)


@pytest.mark.parametrize("metadata", [BOOK, {"tags": ["book"]}, {}])
async def test_a_quoted_number_is_read_however_the_skill_is_chosen(agents, say, metadata):
    await agents.add("book", input_schema=NIGHTS, description="Book a hotel room")
    await agents.add("weather", description="Tell the weather")

    task = await say("book a hotel room", {"n": "2", "room": "101"}, metadata)

    assert output_of(task) == {"n": 2, "room": "101"}


@pytest.mark.settings({"flows": [FLOW | {"input_schema": NIGHTS}]})
async def test_a_quoted_number_is_read_for_a_flow(agents, say):
    await agents.add("work")

    assert output_of(await say(data={"n": "2"}, metadata={"flow": "plan"})) == {"got": 2}


async def test_a_strays_reasons_name_the_nearest_skills(agents, say):
    await agents.add("book", description="Book a hotel room")

    task = await say("tell me a joke", metadata={})

    assert state_of(task) == "REJECTED"
    assert "\n- book: the intent scores" in content_of(task["status"]["message"])[0]
