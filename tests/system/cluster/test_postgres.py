"""Routers that share nothing but PostgreSQL, which goes away, stalls and loses its replies."""

import asyncio
import contextlib
import signal

import asyncpg
import pytest

from agent_reach import AsyncClient, Task
from agent_reach.protocol.errors import AgentReachError
from agent_reach_router.journal import postgres as driver
from agent_reach_router.journal import routers
from agent_reach_router.journal.migrations import MIGRATIONS
from tests.router.journal.test_journal import save, sql
from tests.router.tasks.stage import Gate, done, note, read_events, silence, until


async def test_routers_that_start_together_migrate_once(router, agents, postgres, url):
    await agents.add("work")
    apis = await asyncio.gather(*(router() for _ in range(5)))

    assert [(await api.run("work"))["state"] for api in apis] == ["succeeded"] * 5
    assert postgres.sql("SELECT count(*) FROM migrations", url) == str(len(MIGRATIONS))


async def test_any_router_reads_streams_approves_and_cancels_without_polling(
    router, agents, monkeypatch
):
    monkeypatch.setattr(driver.Postgres, "poll_sec", 600)
    agent = await agents.add("pay", silence, approval_required=True)
    one, two, three = [await router() for _ in range(3)]

    held = await one.run("pay", task_id="t")
    assert await two.get("t") == held
    waiter = asyncio.create_task(one.final("t"))
    async with one.stream("t") as stream:
        await two.decide(held, "approve")
        assert await note(three, await agent.request(), "progress") == 204
        cancelled = await three.act("t", "cancel")
        assert await read_events(stream) == await two.events("t")
    assert (await waiter, cancelled["state"]) == (cancelled, "cancelled")
    await until(lambda: agent.hang_ups)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGQUIT], ids=["stopped", "crashed"])
async def test_without_the_database_new_work_is_refused_and_running_work_is_kept(
    site, router, agents, postgres, how
):
    gate = Gate()
    agent = await agents.add("work", gate, at_most_once=True)
    one, two = await router(lease_sec=2), await router(lease_sec=2)
    await one.start("work", task_id="t", payload=7)
    await agent.request()

    await asyncio.to_thread(postgres.stop, how)
    try:
        gate.set()
        async with site.http.post(f"{two.url}/v1/tasks", json={"tags": ["work"]}) as reply:
            problem = await reply.json(content_type=None)
        assert (reply.status, reply.headers["Retry-After"]) == (503, "1")
        assert problem["code"] == "journal_unavailable"
        assert [await site.status(two.url + each) for each in ("/readyz", "/healthz")] == [503, 200]
        await asyncio.sleep(2 * (how == signal.SIGINT))  # so that every lease lapses
    finally:
        await asyncio.to_thread(postgres.start)

    async def both_are_ready():
        return [await site.status(f"{api.url}/readyz") for api in (one, two)] == [200, 200]

    await until(both_are_ready)
    assert ((await two.final("t"))["output"], len(agent.requests)) == (7, 1)
    assert await two.ids() == ["t"]
    assert await two.events("t", "taken_over") == []


@contextlib.asynccontextmanager
async def locked(url, table):
    """By a person's session. Reads go on, and writes wait."""
    person = await asyncpg.connect(url)
    try:
        await person.execute(f"BEGIN; LOCK TABLE {table} IN EXCLUSIVE MODE")
        yield
        await person.execute("COMMIT")
    finally:
        await person.close()


async def test_a_stall_that_lapses_every_lease_moves_no_task(router, agents, url):
    gate = Gate()
    agent = await agents.add("work", gate, at_most_once=True)
    one, two = await router(lease_sec=1), await router(lease_sec=1)
    await one.start("work", task_id="t")
    await agent.request()

    async with locked(url, "routers"):
        await asyncio.sleep(1.7)
    gate.set()
    assert (await two.final("t"))["state"] == "succeeded"
    assert await two.events("t", "taken_over") == []


async def test_a_database_that_stops_answering_is_given_up_on(
    site, router, agents, wire, monkeypatch
):
    monkeypatch.setattr(driver, "_CONNECT_SEC", 1)
    monkeypatch.setattr(driver, "_PATIENCE_SEC", 1)
    await agents.add("work")
    api = await router(wire.journal, lease_sec=1)

    wire.cut()
    assert await api.refusal("POST", "", {"tags": ["work"]}) == (503, "journal_unavailable")
    assert await site.status(f"{api.url}/readyz") == 503
    await wire.mend()

    async with AsyncClient(api.url) as client:
        assert (await client.submit_task(Task(tags=["work"]))).state == "succeeded"


async def test_a_commit_whose_reply_is_lost_is_reported_as_done(router, agents, wire):
    agent, api = await agents.add("work"), await router(wire.journal)
    sprung = wire.trap("reply lost", b"task doubtful", b"COMMIT")

    assert (await api.run("work", task_id="doubtful"))["state"] == "succeeded"
    assert (sprung.is_set(), len(agent.requests)) == (True, 1)


async def test_a_commit_that_never_arrived_is_reported_as_failed(router, agents, wire):
    agent, api = await agents.add("work"), await router(wire.journal)
    wire.trap("request lost", b"task doubtful", b"COMMIT")

    refusal = await api.refusal("POST", "", {"tags": ["work"], "task_id": "doubtful"})
    assert (refusal, await api.ids(), agent.requests) == ((503, "journal_unavailable"), [], [])


@pytest.mark.parametrize("failure", ["request lost", "reply lost"])
async def test_an_outcome_whose_commit_is_in_doubt_is_recorded_once(router, agents, wire, failure):
    agent, api = await agents.add("work", done("unheard-of")), await router(wire.journal)
    sprung = wire.trap(failure, b"unheard-of", b"COMMIT")

    assert (await api.run("work", task_id="t"))["output"] == "unheard-of"
    assert (sprung.is_set(), len(agent.requests)) == (True, 1)
    assert len(await api.events("t", "finished")) == 1


@pytest.mark.parametrize(
    "last_words", [b"task t", b"INSERT INTO events"], ids=["between statements", "in mid-statement"]
)
async def test_a_router_that_freezes_in_a_transaction_loses_its_locks(
    opened, wire, url, last_words
):
    frozen, other = await opened(wire.journal), await opened(url)
    sprung = wire.trap("sender frozen", last_words)
    never = save(frozen, 1)
    await sprung.wait()

    assert await save(other, 1) is True
    await wire.mend()
    with pytest.raises(AgentReachError):
        await never


async def test_slow_reads_keep_no_lease_and_no_commit_waiting(opened, url):
    journal = await opened(url)
    reads = [asyncio.create_task(journal.read(sql("SELECT pg_sleep(8)"))) for _ in range(20)]
    await asyncio.sleep(0)
    try:
        await journal.write(routers.renew_lease("r1", 1))
        assert await save(journal, 1) is True
    finally:
        for read in reads:
            read.cancel()
        await asyncio.gather(*reads, return_exceptions=True)


async def test_a_session_that_is_no_routers_is_waited_for_and_left_alone(opened, url):
    journal = await opened(url)
    async with locked(url, "tasks"):
        saved = save(journal, 1)
        await asyncio.sleep(1.7)
    assert await saved is True
