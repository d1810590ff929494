"""Conversations through `/a2a`, with the stock client."""

import asyncio
from typing import Literal

import pytest
from a2a import types
from a2a.utils import errors
from google.protobuf.json_format import MessageToDict

from agent_reach import Hop
from agent_reach_router.api import answers
from tests.router.api.clients import (
    a2a_client,
    all_of,
    content_of,
    each_a2a_version,
    message,
    output_of,
    sent,
    state_of,
)
from tests.router.api.test_a2a import story
from tests.router.tasks.stage import identities, note


def said(task):
    return content_of(task["status"]["message"])


@pytest.fixture
def interview(cluster):
    @cluster.agent().skill(suspend_after_sec=0)
    async def interview(hop: Hop) -> list:
        return [await hop.aask("How many?", returns=int), await hop.aask("Name?")]


@each_a2a_version
@pytest.mark.parametrize("streaming", [False, True])
async def test_a_chat_of_three_turns_has_a_question_in_it(cluster, version, streaming):
    @cluster.agent().skill
    async def chat(text: str, hop: Hop) -> str:
        if text == "sign me up":
            text = await hop.aask("Which plan?", returns=Literal["team", "enterprise"])
        return " < ".join([text, *(turn["output"] for turn in hop.history[-1:])])

    async with a2a_client(cluster.router_url, version, streaming=streaming) as client:

        async def say(text, **ids):
            events = await all_of(client.send_message(message(text, skill_id="chat", **ids)))
            task = await client.get_task(types.GetTaskRequest(id=events[0]["task"]["id"]))
            assert next(iter(events[-1].values()))["status"] == MessageToDict(task.status)
            return MessageToDict(task)

        first = await say("hello")
        asked = await say("sign me up", contextId=first["contextId"])
        second = await say("Team", taskId=asked["id"])
        third = await say("thanks", contextId=first["contextId"])
        stranger = await say("hi")

    words, brief = said(asked)
    assert (state_of(asked), words) == ("INPUT_REQUIRED", "Which plan?")
    assert set(brief["hold"]["schema"]["enum"]) == {"team", "enterprise"}
    assert (second["id"], second["contextId"]) == (asked["id"], first["contextId"])
    assert (output_of(third), output_of(stranger)) == ("thanks < team < hello", "hi")


@pytest.mark.journals("sqlite", "postgres")
async def test_a_message_that_comes_again_never_answers_the_next_question(cluster, interview):
    async with a2a_client(cluster.router_url, streaming=False) as client:
        start = message(skill_id="interview")
        task_id = (await sent(client, start))["id"]
        misfit, three = message("a few", taskId=task_id), message("3", taskId=task_id)
        refused = await sent(client, misfit)
        assert (state_of(refused), said(refused)[1]["error"]["code"]) == (
            "INPUT_REQUIRED",
            "invalid_answer",
        )
        assert "integer" in said(refused)[0] and said(refused)[0].endswith("How many?")

        twins = await asyncio.gather(*(sent(client, three) for _ in range(3)))
        assert [said(each)[0] for each in [*twins, await sent(client, three)]] == ["Name?"] * 4
        stale = message("4", taskId=task_id, metadata=said(refused)[1]["hold"])
        for late in (misfit, stale):
            with pytest.raises(errors.UnsupportedOperationError, match="no open question"):
                await sent(client, late)
        for used in (three, start):
            with pytest.raises(errors.InvalidParamsError, match="new messageId"):
                await sent(client, message("x", taskId=task_id, messageId=used.message.message_id))

        last = message({"answer": "Kim"}, taskId=task_id)
        assert [output_of(await sent(client, last)) for _ in range(2)] == [[3, "Kim"]] * 2


async def test_an_answers_stream_and_a_subscription_show_what_follows_it(cluster, api):
    @cluster.agent().skill
    async def sign(hop: Hop) -> str:
        hop.stream("Dear")
        await hop.aask("Ready?", returns=bool)
        await hop.areceive("signed")
        hop.stream(" Sir")
        return "Dear Sir,"

    async with a2a_client(cluster.router_url) as client:
        task_id = (await all_of(client.send_message(message(skill_id="sign"))))[0]["task"]["id"]
        watching = client.subscribe(types.SubscribeToTaskRequest(id=task_id))
        await anext(watching)
        refused = await all_of(client.send_message(message("perhaps", taskId=task_id)))
        answering = asyncio.create_task(all_of(client.send_message(message("Yes", taskId=task_id))))
        await api.reaches(task_id, "waiting")
        waiting = MessageToDict(await client.get_task(types.GetTaskRequest(id=task_id)))
        await api.act(task_id, "signals", name="signed")
        answered, watched = await answering, await all_of(watching)

    [(state, words)] = story(refused)
    assert state == "INPUT_REQUIRED" and "does not fit" in words
    assert (state_of(waiting), said(waiting)[1]["waiting_for"]["wanted"]) == ("WORKING", "signed")
    assert ("WORKING", "it waits for the signal signed") in story(answered)
    assert story(answered)[-3:] == [("add", " Sir"), ("set", "Dear Sir,"), ("COMPLETED",)]
    assert story(watched)[-4:] == story(answered)[-4:]


async def test_what_is_said_before_a_question_is_in_the_stream_that_it_ends(cluster, api, agents):
    async def offer(hop):
        await note(api, hop, "text", "We have two plans.")
        asked = {"hop_token": hop["hop_token"], "key": "plan", "question": "Which?"}
        await api.call("POST", f"/{hop['task_id']}/waits", asked)

    await agents.add("offer", offer)

    async with a2a_client(cluster.router_url) as client:
        updates = await all_of(client.send_message(message(skill_id="offer")))

    assert story(updates)[-2:] == [("set", "We have two plans."), ("INPUT_REQUIRED", "Which?")]


@pytest.mark.settings({"agents": identities(pay={}, ann={}, boss={"roles": ["operator"]})})
async def test_not_even_an_operators_message_decides_an_approval(cluster, api, agents):
    payer = await agents.add("pay", approval_required=True)

    async with a2a_client(cluster.router_url, token="boss", streaming=False) as client:
        held = await sent(client, message(skill_id="pay"))
        for metadata in ({}, said(held)[1]["hold"]):
            with pytest.raises(errors.UnsupportedOperationError):
                await sent(client, message("yes", taskId=held["id"], metadata=metadata))
    async with a2a_client(cluster.router_url, token="ann", streaming=False) as client:
        with pytest.raises(errors.TaskNotFoundError):
            await sent(client, message("yes", taskId=held["id"]))

    record = await api.as_("boss").get(held["id"])
    assert (record["state"], payer.requests) == ("awaiting_approval", [])


@pytest.mark.parametrize(
    ("reply", "schema", "answer"),
    [
        ("42", {"type": "string"}, "42"),
        ("yes", True, "yes"),
        (" 42\n", {"type": "integer"}, 42),
        ("No", {"type": "boolean"}, False),
        ("null", {"type": ["integer", "null"]}, None),
        ("TEAM ", {"$ref": "#/$defs/Plan", "$defs": {"Plan": {"enum": ["team"]}}}, "team"),
        ('{"n": "2"}', {"type": "object", "properties": {"n": {"type": "integer"}}}, {"n": 2}),
        ("2", {"type": "object", "properties": {"n": {"type": "integer"}}}, {"n": 2}),
        ({"answer": "2"}, {"type": "integer"}, 2),
        ({"answer": 2}, {"type": "object"}, {"answer": 2}),
        ("yes and no", {"type": "boolean"}, "yes and no"),
    ],
)
def test_a_reply_is_read_as_its_schema_needs(reply, schema, answer):
    assert repr(answers.read(reply, schema, 10)) == repr(answer)
