"""Routers keep nothing to themselves: a second one, or the same one restarted, carries on."""

import asyncio
import contextlib
import sqlite3
import threading

import pytest

from agent_reach import AgentRuntime, Hop
from agent_reach_router.journal import sqlite
from agent_reach_router.journal.journal import open_database
from benchmarks.ports import free_port
from tests.router.journal.test_journal import sql
from tests.router.journal_faults import has_event
from tests.router.tasks.stage import (
    Gate,
    delegate,
    done,
    echo,
    handoff,
    note,
    read_events,
    silence,
    story,
    until,
)


def open_journal(tmp_path):
    path = tmp_path / "data" / "journal.sqlite"
    return contextlib.closing(sqlite3.connect(path, timeout=30, isolation_level=None))


async def test_either_router_joins_reads_streams_and_takes_notes(router, agents):
    gate = Gate()
    agent = await agents.add("work", gate)
    async with router() as one, router() as two:
        callers = asyncio.gather(*(api.run("work", task_id="t") for api in (one, two)))
        request = await agent.request()
        async with one.stream("t") as first, two.stream("t") as second:
            assert [await note(api, request, "progress") for api in (one, two)] == [204, 204]
            gate.set()
            assert await read_events(first) == await read_events(second) == await one.events("t")
        assert await callers == [await two.get("t")] * 2
        assert (len(await two.events("t", "progress")), len(agent.requests)) == (2, 1)


async def test_a_cancel_at_another_router_reaches_the_agent_and_the_caller(router, agents):
    agent = await agents.add("work", silence, echo, runtime={"max_concurrency": 1})
    async with router() as one, router() as two:
        caller = asyncio.create_task(one.run("work", task_id="t"))
        await agent.request()
        assert await two.act("t", "cancel") == await caller
        await until(lambda: agent.hang_ups)
        assert (await one.run("work"))["state"] == "succeeded"


async def test_a_sub_task_at_another_router_frees_its_parents_slot(router, agents):
    whole = await agents.add("whole", silence, echo, runtime={"max_concurrency": 1})
    await agents.add("part", silence)
    async with router() as one, router() as two:
        await one.start("whole")
        await delegate(two, await whole.request(), "part", wait=0)
        assert (await one.run("whole"))["state"] == "succeeded"


async def test_a_restart_sends_the_hop_again_with_the_same_key_and_keeps_the_queue(router, agents):
    await agents.add("first", handoff("work", "half"))
    agent = await agents.add("work", silence, echo, runtime={"max_concurrency": 1})
    async with router() as api:
        await api.start("first", task_id="t")
        await agent.request()
        await api.start("work", task_id="queued")
    async with router() as api:
        assert story(await api.final("t")) == [("first", "handoff"), ("work", "done")]
        assert (await api.final("queued"))["state"] == "succeeded"
        assert len(await api.events("t", "taken_over")) == 1
    keys = [each["Idempotency-Key"] for each in agent.headers]
    assert sorted(keys) == ["queued:1:1", "t:2:1", "t:2:1"]


@pytest.mark.parametrize("at_most_once", [False, True])
async def test_a_takeover_fetches_the_result_of_a_running_handler(cluster, router, at_most_once):
    starts, go_on = [], threading.Event()

    def work(hop: Hop) -> bool:
        starts.append(hop.attempt)
        return go_on.wait(30)

    async with router() as two:
        # The cluster's own router has another journal, and would say that the attempt is over.
        agent = AgentRuntime("worker", registry=cluster.registry_url, router=two.url)
        agent.skill(at_most_once=at_most_once)(work)
        with agent:
            async with router() as one:
                await one.start("work", task_id="t")
                await until(lambda: starts)
            await until(lambda: two.events("t", "taken_over"))
            go_on.set()
            assert ((await two.final("t"))["output"], starts) == (True, [1])


async def test_an_at_most_once_hop_that_a_takeover_cannot_fetch_goes_to_a_person(router, agents):
    agent = await agents.add("pay", silence, at_most_once=True)
    async with router() as api:
        await api.start("pay", task_id="t")
        await agent.request()
    async with router() as api:
        await api.reaches("t", "needs_human")
    assert len(agent.requests) == 1


async def test_a_hold_survives_a_restart(router, agents):
    await agents.add("pay", done("paid"), approval_required=True)
    async with router() as api:
        held = await api.run("pay", task_id="t")
    async with router() as api:
        assert await api.get("t") == held
        await api.decide(held, "approve")
        assert (await api.final("t"))["output"] == "paid"


async def test_a_task_approved_at_a_router_that_knows_no_agents_yet_waits(router, agents, tmp_path):
    await agents.add("pay", done("paid"), approval_required=True)
    async with router() as api:
        held = await api.run("pay", task_id="t")
    (tmp_path / "data" / "router.snapshot").unlink()
    async with router(router={"registry_urls": [f"http://127.0.0.1:{free_port()}"]}) as cut_off:
        await cut_off.decide(held, "approve")
        assert (await cut_off.ok("GET", "/t", wait=0.5))["state"] == "queued"
    async with router() as api:
        assert (await api.final("t"))["output"] == "paid"


@pytest.mark.journals("sqlite")
async def test_a_locked_journal_refuses_new_work_and_loses_none_that_runs(
    router, agents, http, tmp_path, monkeypatch
):
    async def is_ready():
        async with http.get(f"{api.url}/readyz") as reply:
            return reply.status == 200

    monkeypatch.setattr(sqlite, "_BUSY_TIMEOUT_SEC", 0.1)
    gate = Gate()
    agent = await agents.add("work", gate, runtime={"max_concurrency": 2})
    async with router() as api:
        await api.start("work", task_id="t", payload=7)
        await note(api, await agent.request(), "progress")
        with open_journal(tmp_path) as lock:
            lock.execute("BEGIN IMMEDIATE")
            gate.set()
            for _ in range(3):
                refusal = await api.refusal("POST", "", {"tags": ["work"]})
                assert refusal == (503, "journal_unavailable")
            assert (await api.get("t"))["state"] == "running"
            assert not await is_ready()
        assert (await api.final("t"))["output"] == 7
        await until(is_ready)
        assert (len(await api.events("t", "progress")), len(agent.requests)) == (1, 1)
        assert (await api.run("work"))["state"] == "succeeded"


async def test_retention_removes_all_of_a_finished_task_and_nothing_that_is_still_needed(
    router, agents, tmp_path, routers_journal
):
    whole = await agents.add("whole", silence)
    await agents.add("work")
    async with router(router={"retention_days": {"tasks": 0.2 / 86400}}) as api:
        await api.start("whole", task_id="live")
        await delegate(api, await whole.request(), "work", task_id="part")
        await api.run("nobody", task_id="held", on_unrouted="needs_human")
        await api.start("work", task_id="old")

        async def is_gone():
            return (await api.call("GET", "/old"))[0] == 404

        await until(is_gone)
        database = open_database(routers_journal, tmp_path / "data", lease_sec=5)
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(database.close)
            for table in ("tasks", "events", "task_labels"):
                left = await database.read(sql(f"SELECT task_id FROM {table}"))
                assert {row[0] for row in left} == {"live", "part", "held"}


@pytest.mark.journals("sqlite")
async def test_an_answer_that_was_overtaken_is_not_taken_for_a_later_hops(faults, router, agents):
    """One router freezes with an answer in hand, while another carries the task on."""
    gate, frozen = Gate(), faults.freeze(has_event("handoff"))
    await agents.add("first", handoff("second", "on"))
    second = await agents.add("second", gate)
    async with router(router={"lease_sec": 0.3}) as one, router(router={"lease_sec": 0.3}) as other:
        task_id = await one.start("first")
        await second.request()
        frozen.thaw()
        await one.run("first", timeout_sec=0.1)  # by its end, the thawed router has had its say
        gate.set()

        assert story(await other.final(task_id)) == [("first", "handoff"), ("second", "done")]
