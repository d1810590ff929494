"""Usage adds up over a tree, and budgets stop it."""

import asyncio
import contextlib

import openai
import pytest

from agent_reach import AgentReachError, Budget, CallError, Hop, InvalidRequest, Task
from agent_reach.protocol.usage import Usage
from tests.router.models.stage import COST, chat
from tests.router.tasks.stage import identities


async def test_usage_adds_up_over_the_tree_and_in_reports(stage):
    async def work(depth: int, hop: Hop):
        await chat(hop.model("openai"))
        if depth:
            await hop.adelegate(Task(skill_id="work", payload={"depth": depth - 1}))
        else:
            hop.add_usage(output_tokens=5, cost=1, model="speech")

    it = await stage()
    root = await it.run(work, payload={"depth": 3}, labels={"team": "a"}, on_behalf_of="kim")
    await chat(it.key())

    async def report(*by):
        return [(*each.group.values(), each.cost) for each in await it.client.usage(*by)]

    assert root.usage == Usage(4000, 405, 1600, 1.048, 4, 0, 4)
    assert [each.usage.tasks for each in await it.client.list_tasks()] == [1, 2, 3, 4]
    assert await report("model") == [("speech", 1), ("small", 0.06)]
    assert await report("end_user", "skill") == [("kim", "work", 1.048), (None, None, COST)]
    assert await report("label") == [("team:a", 1.048)]
    assert await report("day", "label:team") == [(f"{root.created_at:%Y-%m-%d}", "a", 1.048)]
    assert await report() == [(1.06,)]
    with pytest.raises(InvalidRequest, match="expected some of"):
        await report("colour")


async def test_a_spent_budget_fails_the_tree_and_a_retry_goes_on(stage, provider):
    async def child(hop: Hop):
        replies = []
        with contextlib.suppress(openai.APIStatusError):
            for prompt in "abc":
                replies.append(await chat(hop.model("openai"), prompt, retries=2))
        return replies

    async def root(hop: Hop):
        below = await hop.adelegate(Task(skill_id="child"))
        try:
            await hop.areach("shop")
        except CallError as error:
            return [below.output, error.code]
        return below.output

    it = await stage()
    await it.serve(root, child)
    record = await it.client.submit_task(Task(skill_id="root", budget={"cost": 2 * COST}))

    assert (record.state, record.error.code) == ("failed", "budget_exceeded")
    assert (record.output, len(record.attempts)) == ([["reply 1", "reply 2"], "budget_exceeded"], 1)
    assert (await it.client.retry(record.task_id)).error.code == "budget_exceeded"
    retried = await it.client.retry(record.task_id, budget=Budget(cost=3 * COST))
    assert (retried.state, retried.output) == ("succeeded", ["reply 1", "reply 2", "reply 3"])
    assert (retried.usage.model_calls, retried.usage.replayed_calls) == (1, 2)


async def test_fifty_requests_over_two_routers_overshoot_by_one_at_most(stage, provider):
    who = {"allowed_targets": ["*"], "budget": {"cost": 10.5 * COST}}
    routers = [await stage(agents=identities(caller=who)) for _ in range(2)]

    asking = (chat(routers[n % 2].key(), "x" * 3000, max_tokens=100, retries=2) for n in range(50))
    replies = await asyncio.gather(*asking, return_exceptions=True)

    refusals = [each for each in replies if not isinstance(each, str)]
    assert (len(provider.requests), len(refusals)) == (11, 39)
    assert {(each.status_code, each.code) for each in refusals} == {(402, "budget_exceeded")}
    assert {each.request.headers["x-stainless-retry-count"] for each in refusals} == {"0"}


async def test_an_identitys_budget_counts_what_it_spent_before_and_what_its_tasks_spend(stage):
    async def work(hop: Hop):
        return await chat(hop.model("openai"))

    allowed = {"allowed_targets": ["*"]}
    await chat((await stage(agents=identities(caller=allowed))).key())
    it = await stage(agents=identities(caller={"budget": {"tokens": 2000}}, agent=allowed))
    await it.serve(work)

    first, second = [await it.client.submit_task(Task(skill_id="work")) for _ in range(2)]

    assert first.state == "succeeded"
    assert second.error.detail == "the budget of caller for this day is spent: 2200 of 2000 tokens"


async def test_a_budget_that_was_lifted_counts_what_was_spent_meanwhile(stage):
    free = {"allowed_targets": ["*"]}
    limited = free | {"budget": {"tokens": 2000}}
    for who in (limited, free):
        await chat((await stage(agents=identities(caller=who))).key())

    with pytest.raises(openai.APIStatusError, match="2200 of 2000 tokens"):
        await chat((await stage(agents=identities(caller=limited))).key())


async def test_a_money_budget_refuses_an_unpriced_model_and_lets_a_free_one_pass(stage):
    who = {"allowed_targets": ["*"], "budget": {"cost": 0}}
    key = (await stage(agents=identities(caller=who))).key()

    assert await chat(key, model="free") == "reply 1"
    with pytest.raises(openai.APIStatusError, match="has no price"):
        await chat(key, model="odd")


@pytest.mark.parametrize(("budget", "count"), [({"tasks": 3}, 3), (None, 5)])
async def test_a_runaway_tree_ends(stage, budget, count):
    async def leaf():
        return None

    async def root(hop: Hop):
        with contextlib.suppress(AgentReachError):
            while True:
                await hop.adelegate(Task(skill_id="leaf"))

    it = await stage(router={"max_tasks_per_tree": 5})
    await it.serve(root, leaf)
    record = await it.client.submit_task(Task(skill_id="root", budget=budget))

    assert (record.error.code, record.usage.tasks) == ("budget_exceeded", count)
