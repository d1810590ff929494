"""The language model's step, against a stand-in for an OpenAI-compatible endpoint."""

import asyncio
import json

import pytest
from aiohttp import web

from agent_reach import Router, Task
from agent_reach.testing import Cluster
from tests.hosting.wire import register, skill
from tests.router.tasks.stage import Gate, resolved, silence

SKILLS = [
    skill("by_air", description="Book a trip by air", tags=["travel"]),
    skill("by_sea", description="Book a trip by sea", tags=["travel"]),
    skill("refund", description="Give the money back"),
]
CLOSE = "book a trip"


def says(text):
    return lambda _: web.json_response({"choices": [{"message": {"content": text}}]})


class Site:
    def __init__(self):
        self.answer, self.requests = says("2"), []

    async def complete(self, request):
        self.requests.append((request.headers["Authorization"], await request.json()))
        return await resolved(self.answer, request)

    async def route(self, intent=CLOSE, **task):
        decision = await self.router.route(Task(intent=intent, **task))
        return decision.skill_id, decision.matched_by or decision.reasons[0].code


@pytest.fixture
async def site(aiohttp_server, request):
    site, app = Site(), web.Application()
    app.router.add_post("/v1/chat/completions", site.complete)
    url = str((await aiohttp_server(app)).make_url("/v1/"))
    llm = {"base_url": url, "model": "m", "api_key": "key", "timeout_sec": 30}
    settings = {"router": {"intent": {"llm": llm | getattr(request, "param", {})}}}
    async with Cluster(settings) as cluster, Router(cluster.router_url) as site.router:
        register(cluster, "agency", *SKILLS, zone="inside")
        yield site


async def test_it_sees_the_intent_and_the_close_skills_and_no_payload(site):
    private = {"payload": "private", "context": {"goal": "private"}}
    assert await site.route(**private) == ("by_sea", "llm")
    [(authorization, body)] = site.requests
    question = json.loads(body["messages"][-1]["content"])
    assert (authorization, body["model"], question["request"]) == ("Bearer key", "m", CLOSE)
    assert [each["name"] for each in question["skills"]] == ["by_air", "by_sea"]
    assert "private" not in json.dumps(body)


async def test_it_is_not_asked_about_a_clear_match_a_poor_one_or_a_zoned_task(site):
    assert await site.route("money back") == ("refund", "lexical")
    assert await site.route("xyz") == (None, "below_threshold")
    assert (await site.route(zone="inside"))[1] == "lexical"
    assert site.requests == []


async def test_it_breaks_a_tie_of_tags(site):
    assert await site.route(tags=["travel"]) == ("by_sea", "llm")


async def test_it_may_choose_none(site):
    site.answer = says("0")
    assert await site.route() == (None, "llm_declined")
    assert (await site.route(tags=["travel"]))[1] == "tags"


async def test_one_question_is_asked_once(site):
    site.answer = gate = Gate(says("2"))
    burst = asyncio.gather(*(site.route() for _ in range(5)))
    await site.route("money back")  # an open question holds up no other task
    gate.set()
    assert {*await burst, await site.route()} == {("by_sea", "llm")}
    assert len(site.requests) == 1


async def test_the_number_may_come_with_words(site):
    answers = " **2**.\n", '{"skill": 2}', "<think>1 or 3?</think>Skill 2", "选第2个"
    for number, text in enumerate(answers):
        site.answer = says(text)
        assert await site.route(CLOSE + "!" * number) == ("by_sea", "llm")


async def test_after_a_bad_answer_the_matchers_best_stands_and_nothing_is_cached(site):
    bad = [
        *map(says, ["3", "refund", "1 or 2", "", None, "9" * 5000]),
        lambda _: web.json_response({"choices": []}),
        lambda _: web.Response(text="<html>"),
        lambda _: web.Response(body=b" " * 2**21),
        lambda _: web.Response(status=500),
        lambda request: web.Response(status=307, headers={"Location": request.path}),
    ]
    for site.answer in bad:
        assert await site.route() == ("by_air", "lexical")
    assert len(site.requests) == len(bad)


@pytest.mark.parametrize("site", [{"timeout_sec": 0.05}], indirect=True)
async def test_a_silent_endpoint_is_given_up_on(site):
    site.answer = silence
    assert await site.route() == ("by_air", "lexical")
