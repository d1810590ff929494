"""Accepted work when a skill fails, an agent is away or there is too much to do.

`benchmarks.failure_modes` has the same days at full size.
"""

import asyncio
import os

import pytest
from aiohttp import web

from tests.router.tasks.stage import (
    Gate,
    delegate,
    done,
    echo,
    ending,
    failed,
    identities,
    note,
    resolved,
    silence,
    until,
)

pytestmark = pytest.mark.journals("sqlite")

NO_GRACE = {"router": {"route_timeout_grace": 0.05}}
TWO_CALLERS = identities(flood={}, modest={}, work={}, boss={})


def one_at_a_time(count=1):
    return {"runtime": {"max_concurrency": count}}


async def start_all(api, count, *tags, **task):
    return [await api.start(*tags, payload=number, **task) for number in range(count)]


async def states(api, task_ids):
    return {(await api.final(each))["state"] for each in task_ids}


async def waits_for(api, task_id, reason):
    async def said():
        waiting = (await api.get(task_id))["waiting_for"]
        return waiting and waiting["reason"] == reason and waiting

    return await until(said)


class Provider:
    """An answer that fails while `is_down`."""

    def __init__(self):
        self.is_down, self.refusals = False, 0

    def __call__(self, request):
        self.refusals += self.is_down
        return failed() if self.is_down else done()


class HangUp(web.Response):
    async def prepare(self, request):
        request.transport.abort()
        raise asyncio.CancelledError


class Crashing:
    """A crash drops every hop that is in flight."""

    def __init__(self):
        self.in_flight = set()

    def crash(self):
        for each in self.in_flight:
            each.cancel()
        self.in_flight.clear()

    async def run(self, work):
        self.in_flight.add(job := asyncio.ensure_future(work))
        await asyncio.wait([job])
        self.in_flight.discard(job)
        return HangUp() if job.cancelled() else job.result()


async def in_outage(api, agents, **task):
    provider = Provider()
    for _ in range(3):
        await agents.add("work", provider)
    await agents.add("work", runtime={"zone": "elsewhere"}, input_schema={"type": "string"})
    await api.run("work")
    provider.is_down = True
    return provider, await asyncio.gather(*(api.start("work", **task) for _ in range(30)))


@pytest.mark.settings({"router": {"retry_backoff_sec": 0.2}})
async def test_a_queue_outlasts_an_outage_of_its_skill_and_says_why_it_waits(api, agents, http):
    provider, task_ids = await in_outage(api, agents)
    await asyncio.sleep(2)  # long enough for each to spend three attempts

    waiting = await waits_for(api, task_ids[0], "skill_failing")
    async with http.get(f"{api.url}/v1/queues") as reply:
        queue = (await reply.json())["items"][0]
    provider.is_down = False

    assert await states(api, task_ids) == {"succeeded"}
    assert (waiting["wanted"], waiting["agent_id"]) == ("work", "work")
    assert (queue["wanted"], queue["last_error"]["code"]) == ("work", "broke")
    assert provider.refusals < 3 * len(task_ids)


@pytest.mark.journals("sqlite", "postgres")
async def test_a_router_that_starts_during_an_outage_knows_that_the_skill_has_worked(
    router, agents
):
    provider = Provider()
    await agents.add("work", provider)
    async with router() as api:
        await api.run("work")
    provider.is_down = True

    async with router(router={"retry_backoff_sec": 0.2}) as api:
        task_ids = await asyncio.gather(*(api.start("work") for _ in range(5)))
        await asyncio.sleep(1.5)
        provider.is_down = False

        assert await states(api, task_ids) == {"succeeded"}


@pytest.mark.settings({"router": {"retry_backoff_sec": 0.5}})
async def test_a_task_whose_time_runs_out_in_an_outage_carries_the_last_error(api, agents):
    _, task_ids = await in_outage(api, agents, timeout_sec=1)

    errors = [(await api.final(each))["error"] for each in task_ids[:10]]

    assert {each["code"] for each in errors} == {"task_timeout"}
    assert all("the last error was broke" in each["detail"] for each in errors)


@pytest.mark.settings({"router": {"retry_backoff_sec": 0.2}})
async def test_a_redeployment_during_an_outage_is_not_taken_for_a_bug(api, agents):
    provider = Provider()
    old = await agents.add("work", provider)
    await api.run("work")
    provider.is_down = True
    task_ids = await asyncio.gather(*(api.start("work") for _ in range(5)))
    await old.request(5)

    await agents.remove(old)
    await agents.add("work", provider)
    await asyncio.sleep(1.5)
    provider.is_down = False

    assert await states(api, task_ids) == {"succeeded"}


async def test_payloads_that_always_raise_neither_fail_nor_starve_good_ones(api, agents):
    await agents.add("work", lambda it: failed() if it["payload"] == "bad" else done())
    await api.run("work")

    bad = [await api.start("work", payload="bad") for _ in range(30)]

    assert await states(api, await start_all(api, 30, "work")) == {"succeeded"}
    assert "succeeded" not in {(await api.get(each))["state"] for each in bad}


async def test_a_deployment_with_a_bug_fails_its_tasks(api, agents):
    old = await agents.add("work")
    await api.run("work")
    await agents.remove(old)
    agent = await agents.add("work", failed())

    assert await states(api, await start_all(api, 20, "work")) == {"failed"}
    assert len(agent.requests) == 60


@pytest.mark.settings({"router": {"retry_backoff_sec": 60}})
async def test_only_the_first_move_to_another_instance_is_made_at_once(api, agents):
    replicas = [await agents.add("work", failed()) for _ in range(3)]

    waiting = await waits_for(api, await api.start("work"), "backoff")

    assert sorted(len(each.requests) for each in replicas) == [0, 1, 1]
    assert waiting["until"] > waiting["since"]


async def test_an_agent_with_no_sdk_can_ask_for_later_at_no_cost(api, agents):
    later = {"status": "retry_later", "after_sec": 0, "detail": "429"}
    await agents.add("work", *[later] * 5, done("at last"), at_most_once=True)

    record = await api.run("work")

    assert (record["output"], len(record["attempts"])) == ("at last", 6)
    assert record["attempts"][0]["error"] == {"code": "retry_later", "detail": "429"}
    assert not record["attempts"][0]["counts"]


@pytest.mark.settings(NO_GRACE)
@pytest.mark.journals("sqlite", "postgres")
async def test_a_queue_waits_for_the_successor_of_its_only_agent(api, agents):
    gate = Gate()
    leaving = await agents.add("work", gate, **one_at_a_time())
    task_ids = await start_all(api, 5, "work")
    await agents.remove(leaving)
    gate.set()
    await asyncio.sleep(0.3)

    assert (await api.get(task_ids[-1]))["state"] == "queued"
    assert (await waits_for(api, task_ids[-1], "agent_away"))["agent_id"] == "work"
    assert ending(await api.run("work")) == ("unrouted", "unrouted")
    await agents.add("work")
    assert await states(api, task_ids) == {"succeeded"}


async def test_an_instance_that_cannot_be_reached_costs_no_attempt(api, agents):
    dead = await agents.add("work")
    await dead.server.close()
    task_id = await api.start("work")

    async def has_been_tried_often():
        record = await api.get(task_id)
        return len(record["attempts"]) > 3 or record["finished_at"]

    await until(has_been_tried_often)
    await agents.add("work")

    assert await states(api, [task_id]) == {"succeeded"}


@pytest.mark.settings(NO_GRACE)
async def test_a_fallback_comes_before_waiting(api, agents):
    leaving = await agents.add("work", silence, **one_at_a_time())
    await agents.add("spare")
    await api.start("work")
    task_id = await api.start("work", fallback_tags=["spare"])

    await agents.remove(leaving)

    assert (await api.final(task_id))["attempts"][0]["skill_id"] == "spare"


async def test_a_new_task_waits_for_its_first_agent_only_if_it_asks_to(api, agents):
    retry_forever = await api.start("work", on_unrouted="wait")
    assert (await api.ok("POST", "", {"tags": ["wrok"]}, wait=0))["state"] == "unrouted"
    assert (await waits_for(api, retry_forever, "no_agent"))["wanted"] == "work"

    await agents.add("work")

    assert await states(api, [retry_forever]) == {"succeeded"}


async def test_under_overload_a_slot_goes_to_a_task_that_can_still_finish(api, agents):
    async def slowly(request):
        await asyncio.sleep(1)
        return done()

    gate = Gate()
    agent = await agents.add("work", slowly, gate, echo, **one_at_a_time())
    await api.run("work")
    await api.start("work")
    await api.start("work", payload="too late", timeout_sec=1)
    await api.start("work", payload="in time")

    gate.set()

    assert (await agent.request(3))["payload"] == "in time"


@pytest.mark.settings({"agents": TWO_CALLERS, "limits": {"max_queued_tasks": 10}})
async def test_an_identity_with_a_backlog_neither_shuts_out_nor_holds_up_another(api, agents):
    gate, flood, modest = Gate(), api.as_("flood"), api.as_("modest")
    agent = await agents.add("work", gate, **one_at_a_time())
    await start_all(flood, 11, "work", priority=9)
    assert await flood.refusal("POST", "", {"tags": ["work"]}, wait=0) == (429, "queue_full")

    await modest.start("work", payload="mine")
    gate.set()

    assert "mine" in [(await agent.request(number))["payload"] for number in (2, 3)]


@pytest.mark.settings({"limits": {"max_queued_tasks": 2}})
async def test_a_full_queue_still_takes_the_sub_tasks_of_accepted_work_and_first(api, agents):
    gate = Gate()
    worker = await agents.add("work", gate, **one_at_a_time())
    boss = await agents.add("boss", silence)
    await api.start("boss")
    await start_all(api, 3, "work")

    status, _ = await delegate(api, await boss.request(), "work", wait=0, payload="begun")
    gate.set()

    assert status == 202
    assert (await worker.request(2))["payload"] == "begun"


@pytest.mark.settings({"agents": TWO_CALLERS})
async def test_only_so_many_of_one_identitys_handlers_wait_on_an_instance(api, agents):
    async def parent(request):
        if request["payload"] == "plain":
            return done()
        return done((await delegate(api.as_("boss"), request, "work"))[1]["state"])

    gate, api = Gate(), api.as_("flood")
    await agents.add("work", gate)
    boss = await agents.add("boss", parent, **one_at_a_time(8))
    api.session.connector._limit = 0
    task_ids = await start_all(api, 160, "boss")
    await boss.request(128)
    await asyncio.sleep(0.5)

    assert len(boss.requests) <= 128 + 8
    assert (await api.as_("modest").run("boss", payload="plain"))["state"] == "succeeded"
    gate.set()
    assert {(await api.final(each))["output"] for each in task_ids} == {"succeeded"}


async def test_a_payload_that_kills_its_process_fails_alone(api, agents):
    class Process(Crashing):
        async def __call__(self, request):
            if request["payload"] == "poison":
                asyncio.get_running_loop().call_later(0.05, self.crash)
            return await self.run(asyncio.sleep(0.3, done()))

    await agents.add("work", Process())
    others = await start_all(api, 6, "work")
    poison = await api.start("work", payload="poison")

    assert await states(api, others) == {"succeeded"}
    assert ending(await api.final(poison)) == ("failed", "connection_lost")


@pytest.mark.settings(NO_GRACE)
async def test_an_estimated_timeout_starts_again_at_each_sign_of_progress(api, agents):
    async def steadily(request):
        for number in range(25):
            await note(api, request, "progress", number)
            await asyncio.sleep(0.1)
        return done()

    await agents.add("work", steadily, avg_duration_sec=0.5)

    assert [each["status"] for each in (await api.run("work"))["attempts"]] == ["done"]


@pytest.mark.settings(NO_GRACE)
async def test_an_estimated_timeout_doubles_and_a_declared_one_is_firm(api, agents):
    estimated = await agents.add("estimated", silence, avg_duration_sec=0.025)
    declared = await agents.add("declared", silence, timeout_sec=0.05)

    await asyncio.gather(api.run("estimated"), api.run("declared"))

    for agent, expected in ((estimated, [0.1, 0.2, 0.4]), (declared, [0.1] * 3)):
        assert [each["timeout_sec"] for each in agent.requests] == pytest.approx(expected)


@pytest.mark.settings({"router": {"task_timeout_sec": 0.5}})
async def test_the_default_deadline_gives_way_to_a_hops_own_timeout(api, agents):
    async def slowly(request):
        await asyncio.sleep(1)
        return done()

    await agents.add("work", slowly, timeout_sec=60, **one_at_a_time())

    records = await asyncio.gather(*(api.run("work", timeout_sec=it) for it in (None, None, 0.5)))

    assert [each["state"] for each in records] == ["succeeded", "succeeded", "timed_out"]


@pytest.mark.settings({"router": {"task_timeout_sec": 0.3}})
@pytest.mark.parametrize(
    "answer",
    [
        failed(),
        {"status": "retry_later", "after_sec": 0},
        lambda: web.Response(status=503, headers={"Agent-Reach-Handed-Back": "true"}),
        HangUp,
    ],
)
async def test_a_hop_that_ends_badly_after_the_default_deadline_is_run_again(api, agents, answer):
    async def slowly(request):
        await asyncio.sleep(0.5)
        return await resolved(answer)

    await agents.add("work", slowly, echo, avg_duration_sec=30)

    assert (await api.run("work"))["state"] == "succeeded"


@pytest.mark.settings({"router": {"task_timeout_sec": 2.5}})
@pytest.mark.journals("sqlite", "postgres")
async def test_the_default_deadline_does_not_count_a_wait_for_sub_tasks(api, agents):
    async def parent(request):
        return done((await delegate(api, request, "work"))[1]["state"])

    async def briefly(request):
        await asyncio.sleep(0.7)
        return done()

    await agents.add("work", briefly, **one_at_a_time())
    await agents.add("boss", parent)

    records = await asyncio.gather(*(api.run("boss") for _ in range(5)))

    assert [each["error"] or each["output"] for each in records] == ["succeeded"] * 5


@pytest.mark.settings({"limits": {"max_events": 5, "max_note_bytes": 4000}})
@pytest.mark.journals("sqlite", "postgres")
async def test_streamed_text_is_bounded_by_its_size_and_not_by_its_pieces(api, agents):
    async def write(request):
        for piece in request["payload"]:
            await note(api, request, "text", piece)
        return done()

    await agents.add("work", write)

    async def arrives_of(pieces):
        task_id = (await api.run("work", payload=pieces))["task_id"]
        text = "".join(each["data"] for each in await api.events(task_id, "text"))
        return text, [each["data"] for each in await api.events(task_id, "truncated")]

    many, large = [f"{each} " for each in range(30)], [os.urandom(500).hex() for _ in range(6)]
    assert await arrives_of(many) == ("".join(many), [])
    text, cuts = await arrives_of(large)
    assert (len(text) <= 4000, cuts) == (True, [{"limit": "limits.max_note_bytes"}])


async def test_a_parent_and_its_sub_task_that_met_three_crashes_both_finish(api, agents):
    process, gate = Crashing(), Gate()

    async def work(request):
        if request["payload"] == "child":
            return await gate(request)
        reply = await delegate(api, request, "work", payload="child", task_id="child")
        return done(reply[1]["state"])

    await agents.add("work", lambda request: process.run(work(request)))
    task_id = await api.start("work")
    for _ in range(3):
        await until(lambda: len(process.in_flight) == 2)
        process.crash()
    gate.set()

    assert (await api.final(task_id))["output"] == "succeeded"


@pytest.mark.settings({"agents": TWO_CALLERS})
async def test_one_identitys_bad_payloads_do_not_starve_anothers_task(api, agents):
    flood, modest = api.as_("flood"), api.as_("modest")
    agent = await agents.add("work", lambda it: failed() if it["payload"] == "bad" else done())
    await modest.run("work")
    await asyncio.gather(*(flood.start("work", payload="bad") for _ in range(50)))

    task_id = await modest.start("work")
    before = len(agent.requests)
    await asyncio.gather(*(flood.start("work", payload="bad") for _ in range(5)))

    assert await states(modest, [task_id]) == {"succeeded"}
    assert [each["task_id"] for each in agent.requests].index(task_id) <= before + 2


async def test_a_fallback_that_comes_during_an_outage_takes_the_queue(api, agents):
    _, task_ids = await in_outage(api, agents, fallback_tags=["spare"])
    await waits_for(api, task_ids[-1], "skill_failing")

    await agents.add("spare")

    assert await states(api, task_ids) == {"succeeded"}


@pytest.mark.parametrize("code", ["rejected", "unreachable", "retry_later"])
async def test_an_agents_own_code_is_not_taken_for_the_routers(api, agents, code):
    async def parent(request):
        await delegate(api, request, "pay", task_id="payment")
        return failed() | {"error": {"code": code, "detail": ""}}

    pay = await agents.add("pay", failed(False) | {"error": {"code": code}}, at_most_once=True)
    boss = await agents.add("boss", parent)

    assert ending(await api.run("boss")) == ("failed", code)
    assert (len(pay.requests), len(boss.requests)) == (1, 3)


async def test_a_sub_task_that_no_agent_ever_answers_does_not_wait_for_ever(
    api, agents, monkeypatch
):
    monkeypatch.setattr("agent_reach_router.tasks.queueing.REMEMBERED_SEC", 0.2)
    boss = await agents.add("boss", silence)
    await api.start("boss")

    _, child = await delegate(api, await boss.request(), "nobody", wait=0, on_unrouted="wait")

    await until(lambda: api.events(child["task_id"], "clock_started"))
