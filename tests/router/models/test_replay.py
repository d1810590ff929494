"""No reply is paid for twice, and none is given where a new one is meant."""

import asyncio

import openai
import pytest
from yarl import URL

from agent_reach import AgentRuntime, Fail, Hop, RetryLater, Task
from tests.hosting.wire import NOWHERE
from tests.router.models.provider import refusing
from tests.router.models.stage import chat
from tests.router.tasks.stage import until


async def test_the_same_request_twice_is_two_and_a_divergence_shows(stage):
    seen = []

    async def work(hop: Hop):
        prompts = ["same", "same", f"it is {hop.attempt} o'clock", f"then {hop.attempt}"]
        seen.append([await chat(hop.model("openai"), each) for each in prompts])
        if hop.attempt == 1:
            raise RetryLater(0)

    it = await stage()
    calls = await it.calls(await it.run(work))

    assert seen[1] == ["reply 1", "reply 2", "reply 5", "reply 6"]
    assert [(each["replayed"], each["diverged"]) for each in calls[4:]] == [
        *[(True, False)] * 2,
        (False, True),
        (False, False),
    ]


async def test_after_a_raise_only_a_reply_that_nothing_followed_is_asked_anew(stage):
    seen = []

    async def work(hop: Hop):
        seen.append([await chat(hop.model("openai"), each) for each in "ab"])
        if hop.attempt == 2:
            await hop.astep("follows", int)
        assert hop.attempt == 3

    await (await stage()).run(work)

    assert seen == [["reply 1", "reply 2"], *[["reply 1", "reply 3"]] * 2]


async def test_a_providers_error_costs_no_reply_beside_it(stage, provider):
    async def late_refusal(request):
        await until(lambda: len(provider.requests) > 1)
        return await refusing(500)(request)

    async def work(hop: Hop):
        failing = asyncio.create_task(chat(hop.model("openai"), "a"))
        await until(lambda: provider.requests)
        return await asyncio.gather(chat(hop.model("openai"), "b"), failing)

    provider.script = [late_refusal]

    assert (await (await stage()).run(work)).output == ["reply 2", "reply 3"]


async def test_a_client_that_leaves_is_charged_and_the_next_attempt_joins(stage, provider):
    async def work(hop: Hop):
        asking = asyncio.create_task(chat(hop.model("openai"), stream=True))
        if hop.attempt == 1:
            await until(lambda: provider.requests)
            asking.cancel()
            raise RetryLater(0)
        asyncio.get_running_loop().call_later(0.2, provider.gate.set)
        return await asking

    provider.gate.clear()
    record = await (await stage()).run(work)

    assert (record.output, len(provider.requests)) == ("reply 1", 1)
    assert (record.usage.model_calls, record.usage.replayed_calls) == (1, 1)


async def test_a_clients_own_retry_joins_its_request_and_no_earlier_one(stage, provider):
    async def work(hop: Hop):
        key = hop.model("openai")
        provider.gate.clear()
        asyncio.get_running_loop().call_later(1, provider.gate.set)
        first = await chat(key, retries=5, timeout=0.7)
        provider.script = [refusing(429, **{"retry-after-ms": "1"})]
        return first, await chat(key, retries=1)

    assert (await (await stage()).run(work)).output == ["reply 1", "reply 3"]


@pytest.mark.parametrize("fault", ["error", "timeout"])
async def test_the_reply_that_a_handlers_own_retry_got_is_the_one_replayed(stage, provider, fault):
    seen = []

    async def is_counted():
        return (await it.client.get_task("t")).usage.model_calls >= 1 + (fault == "timeout")

    async def work(hop: Hop):
        if hop.attempt == 1:
            asking = asyncio.create_task(chat(hop.model("openai")))
            await until(lambda: provider.requests)
            asking.cancel() if fault == "timeout" else provider.gate.set()
            await asyncio.gather(asking, return_exceptions=True)
            provider.gate.set()
        seen.append(await chat(hop.model("openai")))
        await until(is_counted)
        if hop.attempt == 1:
            raise RetryLater(0)
        await chat(hop.model("openai"), "next")

    provider.script = [refusing(500)] if fault == "error" else []
    provider.gate.clear()
    it = await stage()
    calls = await it.calls(await it.run(work, task_id="t"))

    assert (seen, len(provider.requests)) == (["reply 2"] * 2, 3)
    assert not any(each["diverged"] for each in calls)


@pytest.mark.parametrize(
    "target", [{"max_connections": 1, "max_queued": 0}, {"rate_limit": "1/second"}]
)
async def test_a_clients_retry_of_a_refused_request_gets_no_other_ones_reply(
    stage, provider, target
):
    async def work(hop: Hop):
        first = asyncio.create_task(chat(hop.model("openai")))
        await until(lambda: provider.requests)
        asyncio.get_running_loop().call_later(0.3, provider.gate.set)
        return await asyncio.gather(first, chat(hop.model("openai"), retries=3))

    provider.gate.clear()

    assert (await (await stage(target)).run(work)).output == ["reply 1", "reply 2"]


async def test_a_persons_retry_replays_unless_it_is_fresh(stage):
    async def work(hop: Hop):
        replies = [await chat(hop.model("openai"), each) for each in "ab"]
        raise Fail(" ".join(replies))

    it = await stage()
    first = await it.run(work)
    again = await it.client.retry(first.task_id)
    fresh = await it.client.retry(again.task_id, fresh=True)

    assert (again.error.detail, fresh.error.detail) == ("reply 1 reply 3", "reply 4 reply 5")


async def test_a_step_does_not_get_the_sample_of_a_finished_one(stage):
    async def work(hop: Hop):
        key, samples = hop.model("openai"), []
        for number in range(2):
            samples.append(await hop.astep(f"sample {number}", chat, key))
            if hop.attempt == 1:
                raise RetryLater(0)
        return samples

    assert (await (await stage()).run(work)).output == ["reply 1", "reply 2"]


async def test_a_branch_that_is_suspended_in_a_request_goes_on_with_its_reply(stage, provider):
    async def work(hop: Hop):
        waiting = asyncio.create_task(hop.areceive("never"))
        reply = await chat(hop.model("openai"))
        waiting.cancel()
        return reply

    async def is_suspended():
        return any(each.status == "suspended" for each in (await it.client.get_task("t")).attempts)

    it = await stage()
    await it.serve(work, suspend_after_sec=0.5)
    provider.gate.clear()
    await it.client.submit_task(Task(task_id="t", skill_id="work"), wait=0)
    await until(is_suspended)
    provider.gate.set()

    assert ((await it.client.wait("t")).output, len(provider.requests)) == ("reply 1", 1)


@pytest.mark.parametrize("prompt", ["kept", "new", None])
async def test_a_token_that_has_worked_gets_nothing_after_its_attempt(stage, provider, prompt):
    async def work(hop: Hop):
        await chat(hop.model("openai"), "kept")
        return hop.model("openai")

    key = (await (await stage()).run(work)).output

    with pytest.raises(openai.AuthenticationError, match="attempt is over"):
        async with openai.AsyncOpenAI(**key) as llm:
            await (chat(key, prompt) if prompt else llm.models.list())
    assert len(provider.requests) == 1


async def test_a_reply_that_came_after_its_client_left_outlasts_a_raise(stage, provider):
    async def work(hop: Hop):
        asking = asyncio.create_task(chat(hop.model("openai")))
        if hop.attempt == 1:
            await until(lambda: provider.requests)
            asking.cancel()
            await asyncio.sleep(0.3)
            provider.gate.set()
            await until(lambda: it.calls(hop))
            raise TimeoutError
        return await asking

    provider.gate.clear()
    it = await stage()

    assert ((await it.run(work)).output, len(provider.requests)) == ("reply 1", 1)


async def test_cuts_on_the_way_to_the_router_cost_no_attempt_and_no_reply(stage, provider):
    """The router has sent the whole reply, so it cannot know that nobody got it."""

    async def swallow_the_reply(reader, writer):
        router = URL(it.cluster.router_url)
        reply, request = await asyncio.open_connection(router.host, router.port)

        async def forward():
            while data := await reader.read(65536):
                request.write(data)

        forwarding = asyncio.create_task(forward())
        await reply.read(1)
        forwarding.cancel()
        request.close()
        writer.close()

    async def work(hop: Hop):
        base_url = f"{cut_url if hop.attempt < 4 else it.cluster.router_url}/models/openai"
        return await chat(hop.model("openai") | {"base_url": base_url})

    it = await stage()
    async with await asyncio.start_server(swallow_the_reply, "127.0.0.1") as cut:
        cut_url = f"http://127.0.0.1:{cut.sockets[0].getsockname()[1]}"
        urls = {"registry": it.cluster.registry_url, "router": [it.cluster.router_url, cut_url]}
        agent = AgentRuntime("agent", token="agent", **urls)
        agent.skill(work)
        async with agent:
            record = await it.client.submit_task(Task(skill_id="work"))

    assert (record.output, len(provider.requests)) == ("reply 1", 1)
    assert [each.counts for each in record.attempts[:-1]] == [False] * 3


async def test_a_connection_error_from_elsewhere_costs_attempts(stage):
    async def work(hop: Hop):
        await chat({"base_url": NOWHERE, "api_key": "own"})

    record = await (await stage()).run(work)

    assert (record.state, [each.counts for each in record.attempts]) == ("failed", [True] * 3)
