"""What passes between a stock client and a provider, and how it is counted."""

import asyncio
import gc
import json
from functools import partial

import openai
import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from agent_reach import CallError, Hop, RetryLater, Task
from agent_reach.protocol.usage import Usage
from agent_reach_hosting.settings.oauth2 import OAuth2
from agent_reach_hosting.settings.sections import BadValue
from agent_reach_hosting.settings.targets import Target
from agent_reach_router.models import apis
from agent_reach_router.models.streams import Reading
from tests.router.models.provider import Provider, events, refusing, streamed
from tests.router.models.stage import COST, KEY, chat, message, respond
from tests.router.tasks.stage import identities, until


async def test_each_protocol_is_metered_alike_and_replayed(stage, provider):
    seen = []

    async def work(hop: Hop):
        asked = []
        for stream in (False, True):
            asked += [
                await chat(hop.model("openai"), stream=stream),
                await respond(hop.model("openai"), stream),
                await message(hop.model("anthropic"), stream),
            ]
        seen.append(asked)
        if hop.attempt == 1:
            raise RetryLater(0)

    record = await (await stage()).run(work)

    assert seen == [[f"reply {n}" for n in range(1, 7)]] * 2
    assert record.usage == Usage(6000, 600, 2400, round(6 * COST, 10), 6, 6, 1)
    sent = provider.requests[2][0].headers
    assert (sent["x-api-key"], sent["anthropic-beta"], sent.get("Authorization")) == (
        KEY,
        "b1",
        None,
    )
    assert provider.requests[0][0].headers["Authorization"] == f"Bearer {KEY}"


async def test_bytes_pass_unchanged_but_for_the_usage_that_we_ask_for(stage, provider, http):
    url = (await stage()).key()["base_url"] + "/chat/completions"
    body = b'{ "model":"small",  "stream": true }'

    async with http.post(url, data=body) as reply:
        got = await reply.read()

    assert provider.requests[0][1] == body[:-1] + b',"stream_options":{"include_usage":true}}'
    assert got == b"".join(provider.chat_completions(json.loads(body), "reply 1")[1])


async def test_a_providers_error_passes_once_and_without_its_key(stage, provider):
    provider.script = [refusing(429, f"slow down, {KEY}", **{"Retry-After": "7"})]

    with pytest.raises(openai.RateLimitError) as raised:
        await chat((await stage()).key())

    assert raised.value.response.headers["Retry-After"] == "7"
    assert "slow down" in str(raised.value) and KEY not in str(raised.value)
    assert len(provider.requests) == 1


@pytest.mark.parametrize("status", [200, 401])
async def test_a_key_is_hidden_however_an_error_escapes_it(stage, provider, http, status):
    async def refuse(request):
        text = r'{"error": {"message": "bad key abc\/def\u002Bghi\u003d"}}'
        return web.json_response(text=text, status=status)

    provider.script = [refuse]
    url = (await stage({"secret": "abc/def+ghi="})).key()["base_url"] + "/chat/completions"

    async with http.post(url, json={"model": "small"}) as reply:
        assert await reply.json() == {"error": {"message": "bad key [redacted]"}}


async def test_a_prompt_is_let_go_once_it_is_sent(stage, provider):
    def held():
        return [it for it in gc.get_objects() if type(it) is apis.ModelRequest and it.body]

    provider.gate.clear()
    asking = asyncio.create_task(chat((await stage()).key(), "held long", stream=True))
    await until(lambda: provider.requests)
    bodies = [each.body for each in held() if b"held long" in each.body]
    provider.gate.set()

    assert (bodies, await asking) == ([], "reply 1")


def test_oauth2_is_refused_on_a_model_target():
    with pytest.raises(BadValue, match="is not for a target with `api`"):
        Target("t", "http://h", api="openai", oauth2=OAuth2("https://h/token", "id", "secret"))


async def test_refusals_have_the_apis_shape_and_invite_no_retry(stage, provider, http):
    allowed = {"allowed_targets": ["openai", "shop"]}
    it = await stage(
        {"models": ["sm*"], "max_request_bytes": 500, "zones": ["eu"]},
        agents=identities(caller=allowed | {"zones": ["us"]}, agent=allowed | {"zones": ["us"]}),
    )

    async def refusal(key, **more):
        with pytest.raises(openai.APIStatusError) as raised:
            await chat(key, retries=2, **more)
        assert raised.value.response.headers["x-should-retry"] == "false"
        return raised.value.status_code, raised.value.code

    assert await refusal(it.key("wrong")) == (401, "unauthenticated")
    assert await refusal(it.key("0" * 32 + ".gone")) == (401, "attempt_over")
    assert await refusal(it.key(target="anthropic")) == (403, "target_not_allowed")
    assert await refusal(it.key(target="shop")) == (404, "not_a_model_target")
    assert await refusal(it.key(target="openai/files")) == (404, "path_not_served")
    assert await refusal(it.key(), model="large") == (403, "model_not_allowed")
    assert await refusal(it.key(), prompt="x" * 500) == (413, "body_too_large")
    with pytest.raises(CallError, match="serves models"):
        await it.client.reach("openai", params={"model": "large"})

    async def work(hop: Hop):
        return await refusal(hop.model("openai"))

    await it.serve(work, zone="us")
    record = await it.client.submit_task(Task(skill_id="work", zone="us"))
    assert record.output == [403, "outside_zone"]
    assert provider.requests == []


async def test_the_rate_limit_and_the_breaker_apply(stage, provider):
    it = await stage({"rate_limit": "3/hour", "breaker": {"failures": 2}})
    provider.script, codes = [refusing(500)] * 2, []

    for _ in range(4):
        with pytest.raises(openai.APIStatusError) as raised:
            await chat(it.key())
        codes.append(raised.value.code)

    assert codes == [None, None, "breaker_open", "rate_limited"]


@pytest.mark.parametrize("breaks", [True, False])
async def test_a_stream_that_is_cut_off_is_estimated_and_not_kept(stage, provider, breaks):
    half = events({"choices": [{"index": 0, "delta": {"content": "ha"}}]})
    provider.script, seen = [partial(streamed, pieces=half, breaks=breaks)], []

    async def work(hop: Hop):
        try:
            seen.append(await chat(hop.model("openai"), stream=True, max_tokens=50))
        except openai.APIError as error:
            seen.append(error.code)
        if hop.attempt == 1:
            raise RetryLater(0)

    it = await stage()
    first, second = await it.calls(await it.run(work))

    assert seen == ["connection_lost" if breaks else "ha", "reply 2"]
    assert (first["estimated"], first["output_tokens"], second["estimated"]) == (True, 50, False)


async def test_a_stream_that_the_provider_fails_is_not_charged_its_whole_limit(stage, provider):
    failure = events({"error": {"message": "overloaded"}})
    provider.script = [partial(streamed, pieces=failure)]
    it = await stage()

    with pytest.raises(openai.APIError, match="overloaded"):
        await chat(it.key(), stream=True, max_tokens=64_000)

    [used] = await until(it.client.usage)
    assert 0 < used.output_tokens < len(failure[0])


def test_a_stream_of_several_choices_is_whole_only_when_all_have_ended():
    target, data = Target("t", "http://h", api="openai"), b'{"model": "m", "n": 2}'
    reading = Reading(target, apis.read(target, "chat/completions", {}, {}, data, 64), keeps=True)

    for index in range(2):
        assert not reading.is_whole
        reading.feed(*events({"choices": [{"index": index, "finish_reason": "stop"}]}))
    assert reading.is_whole


async def test_an_unknown_price_is_null_and_a_listed_one_is_found(stage):
    async def work(model: str, hop: Hop):
        await chat(hop.model("openai"), model=model)

    it = await stage()
    await it.serve(work)
    models = "odd", "gpt-realtime-translate", "free", "gpt-4o"  # the second is priced by the hour
    tasks = [Task(skill_id="work", payload={"model": it}) for it in models]

    costs = [(await it.client.submit_task(task)).usage.cost for task in tasks]

    assert costs == [None, None, 0, (600 * 2.5 + 400 * 1.25 + 100 * 10) / 1e6]


@pytest.mark.parametrize("target", [{}, {"record_prompts": True, "redact": ["cardNumber"]}])
async def test_prompts_are_kept_only_if_asked_for(stage, target):
    async def work(hop: Hop):
        await chat(hop.model("openai"), "a secret", metadata={"cardNumber": "xyzw"}, user="xyzw")

    it = await stage(target)
    shown = str(await it.calls(await it.run(work)))

    assert ("a secret" in shown, "xyzw" in shown) == (bool(target), False)


@given(
    st.sampled_from(["chat_completions", "responses", "messages"]),
    st.lists(st.integers(0, 900)),
    st.sampled_from([b"\n", b"\r\n"]),
    st.sampled_from(["plain", '"usage": {"x": 1} [DONE] "message_stop"']),
)
def test_a_stream_reads_the_same_however_it_is_cut_up(endpoint, cuts, newline, text):
    target = Target("t", "http://h", api="anthropic" if endpoint == "messages" else "openai")
    data = b'{"model": "m", "stream": true}'
    request = apis.read(target, endpoint.replace("_", "/"), {}, {}, data, 64)
    sent, wanted = (
        [each.replace(b"\n", newline) for each in getattr(Provider(), endpoint)(body, text)[1]]
        for body in map(json.loads, (request.body, data))
    )
    whole, reading, edges = b"".join(sent), Reading(target, request, keeps=True), sorted(cuts)

    pieces = (whole[a:b] for a, b in zip([0, *edges], [*edges, None], strict=True))
    passed = b"".join(reading.feed(each) for each in pieces if not reading.has_ended)

    assert (passed, reading.rest()) == (b"".join(wanted[:-1]), wanted[-1])
    assert reading.is_whole and reading.tokens == (1000, 100, 400, 0)


def test_reasoning_counts_once_wherever_a_provider_puts_it():
    inside = {"prompt_tokens": 10, "completion_tokens": 50, "total_tokens": 60}
    outside = inside | {"completion_tokens": 5}

    assert apis.tokens_in(inside, "openai") == apis.tokens_in(outside, "openai") == (10, 50, 0, 0)
