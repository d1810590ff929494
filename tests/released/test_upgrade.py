"""A journal whose router was killed in the middle of all kinds of work, in format 1.

The first release wrote the fixture, by running this module.
"""

import asyncio
import contextlib
import json
import signal
import sqlite3
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path
from unittest import mock

import aiohttp
import pytest

from agent_reach.testing import Cluster
from agent_reach_router.journal import format_2, migrations
from agent_reach_router.journal.journal import Journal, open_database
from agent_reach_router.journal.script import Sql
from tests.released.test_formats import AHEAD_SEC, holds_all_of
from tests.released.test_trees import into_postgres
from tests.router.flows.stage import call, requests, states, step, ticket
from tests.router.gateway.stage import BUSY, Calls, Gate, Outside, hang_up, status
from tests.router.tasks.stage import PlainAgents, delegate, done, handoff, silence, until

FIXTURE = Path(__file__).with_name("formats") / "killed" / "1.zip"
LARGE = "摘要" * 3000
KILLED_MIGRATION = """
import asyncio, os, pathlib, signal, sys
from agent_reach_router.journal import journal, migrations

def until_killed(script, rows=None):
    while True:
        statement = script.send(rows)
        if statement.text.startswith("UPDATE calls"):
            os.kill(os.getpid(), signal.SIGKILL)
        rows = yield statement

database = journal.open_database(sys.argv[1], pathlib.Path(sys.argv[2]), 5)
asyncio.run(database.write(until_killed(migrations.migrate()), ["migrations"]))
"""

pytestmark = pytest.mark.journals("sqlite", "postgres")


def settings(data_dir, system, hooks):
    each = step("each", "open", tags=["item"], for_each="input", max_concurrency=1)
    flows = {
        "half-done": [ticket("open"), each, step("pay", "each", call=call("pay"))],
        "paying": [ticket("open"), step("pay", "open", call=call("pay"))],
        "in-doubt": [ticket("open"), step("then", "open", tags=["last"])],
        "undoing": [ticket("open"), step("nobody", "open")],
    }
    nightly = {"id": "nightly", "cron": "0 2 * * *", "task": {"tags": ["last"]}}
    return {
        "data_dir": str(data_dir),
        "targets": [system.target(retry={"max_attempts": 1})],
        "flows": [{"id": name, "steps": steps} for name, steps in flows.items()],
        "schedules": [nightly],
        "webhooks": [{"url": hooks.url, "secret": "a secret", "events": ["dead_letter"]}],
    }


@pytest.fixture
async def journal(tmp_path, journal_url):
    """Gives a function that runs a statement in it, whatever its format."""
    with zipfile.ZipFile(FIXTURE) as archive:
        archive.extractall(tmp_path)
    database = open_database(journal_url, tmp_path, 5)
    if journal_url != "sqlite":
        with contextlib.closing(sqlite3.connect(tmp_path / "journal.sqlite")) as source:
            await database.write(into_postgres(source), [])

    def statement(*args):
        return (yield Sql(*args))

    yield lambda *args: database.write(statement(*args), [])
    await database.close()


@pytest.mark.parametrize("is_killed", [False, True])
async def test_each_open_thing_finishes_and_no_call_is_sent_again(
    journal, journal_url, tmp_path, http, monkeypatch, is_killed
):
    monkeypatch.setattr(format_2, "_PAGE", 2)  # so that a parent's sub-tasks span pages
    system, hooks = Outside([{"number": 100}]), Outside([{}])
    async with system.server, hooks.server:
        await journal("UPDATE outbox SET url = ?, due_at = 0", [hooks.url])
        if is_killed:
            command = [sys.executable, "-c", KILLED_MIGRATION, journal_url, tmp_path]
            assert (await asyncio.to_thread(subprocess.run, command)).returncode == -signal.SIGKILL
        own = settings(tmp_path, system, hooks) | {"router": {"journal": journal_url}}
        async with Cluster(own) as cluster:
            calls, agents = Calls(http, cluster.router_url), PlainAgents(http, cluster.registry_url)
            api = calls.tasks
            for path, recorded in json.loads((tmp_path / "served.json").read_text()).items():
                now = await calls.send("GET", path)
                assert holds_all_of(now, recorded), f"{now}\nwas {recorded}"

            async def parent(request):
                return done((await delegate(api, request, "guarded", task_id="child"))[1]["output"])

            async def payer(request):
                held = await calls.reach("pay", request_id="pay", hop_token=request["hop_token"])
                return done((await calls.final(held))["result"]["data"])

            items = await agents.add("item")
            guarded = await agents.add("guarded", approval_required=True)
            for skill in (("slow",), ("last",), ("parent", parent), ("payer", payer)):
                await agents.add(*skill)

            await api.act("paused", "resume")
            await api.decide(await api.get("stray"), "resolve", tags=["last"])
            [below] = (await api.get("parent"))["holds"]
            await api.act("parent", "approve", hold_id=below["hold_id"])
            for task_id in ("held", "payer", "paying", "half-done"):
                await api.decide(await api.reaches(task_id, "awaiting_approval"), "approve")
            await api.decide(await api.get("in-doubt"), "resolve", output={"number": 9})
            await api.decide(await api.get("undoing"), "resolve", output=None)

            outputs = {
                **dict.fromkeys(("running", "queued", "paused", "held", "stray"), LARGE),
                **{each: {"number": 100} for each in ("payer", "paying", "half-done")},
                "in-doubt": {"number": 9},
                "parent": {},
            }
            assert {each: (await api.final(each))["output"] for each in outputs} == outputs
            undone = await api.final("undoing")
            assert (undone["state"], states(undone)["open"]) == ("unrouted", "compensated")
            assert [each["payload"] for each in items.requests] == [2, 3]
            assert len(guarded.requests) == 2
            for name, state in (("lost", "unknown"), ("sending", "unknown"), ("once", "delivered")):
                assert (await calls.reach(request_id=name))["state"] == state
            assert requests(system) == ["POST /payments"] * 3

            [busy] = await calls.log(state="failed")
            assert (await calls.act(busy, "retry"))["state"] == "delivered"
            await until(
                lambda: {"lost", "busy"} <= {e.json["data"]["request_id"] for e in hooks.seen}
            )
            assert (await calls.send("POST", "/v1/schedules/nightly/run"))["state"] == "succeeded"
            await agents.close()


async def test_it_is_not_migrated_under_an_older_router(journal, journal_url, tmp_path):
    await journal("INSERT INTO routers VALUES ('older', unix_now() + 60)")
    newer = Journal(open_database(journal_url, tmp_path, 5))
    with pytest.raises(Exception, match="until all older routers stop"):
        await newer.open()

    await journal("DELETE FROM routers")
    await newer.open()
    await newer.close()

    # One that was only frozen can neither renew its lease nor write a record.
    for write in (
        "UPDATE routers SET lease_until = 0",
        "UPDATE tasks SET progress = record",
        "UPDATE calls SET progress = record",
    ):
        with pytest.raises(Exception, match="column"):
            await journal(write)


@pytest.mark.journals("sqlite")
async def test_a_run_is_not_read_again_for_each_of_its_items(journal, tmp_path):
    await journal(
        """WITH RECURSIVE numbers (n) AS (SELECT 1 UNION SELECT n + 1 FROM numbers WHERE n < 50)
           INSERT INTO tasks SELECT task_id || n, identity_id, parent_task_id, created_at, revision,
               state, owner, deadline, hold_until, finished_at, progress,
               CAST(json_set(CAST(record AS TEXT), '$.task_id', task_id || n) AS BLOB)
           FROM tasks, numbers WHERE parent_task_id = 'half-done'"""
    )
    reads = []

    def watched(script, rows=None):
        with contextlib.suppress(StopIteration):
            while statement := script.send(rows):
                if statement.text.startswith("SELECT record, execution"):
                    reads.extend(statement.params)
                rows = yield statement

    database = open_database("sqlite", tmp_path, 5)
    await database.write(watched(migrations.migrate()), [])
    await database.close()

    assert len({each for each in reads if ":2-each" in each}) > 50
    assert reads.count("half-done") == 3  # for itself, its sub-tasks and its calls


async def make(data_dir):
    system, hooks = Outside([]), Outside([status(500)])
    async with aiohttp.ClientSession() as http, system.server, hooks.server:
        cluster = await Cluster(settings(data_dir, system, hooks)).__aenter__()
        calls, agents = Calls(http, cluster.router_url), PlainAgents(http, cluster.registry_url)
        api = calls.tasks
        skills = {"slow": [silence], "item": [done(1), silence], "first": [handoff("last", LARGE)]}
        skills |= {"last": [done()], "parent": [silence], "payer": [silence]}
        added = {name: await agents.add(name, *answers) for name, answers in skills.items()}
        await agents.add("guarded", approval_required=True)
        await agents.add(
            "slow", silence, agent_id="narrow", tags=["one"], runtime={"max_concurrency": 1}
        )

        for name, answer in (("once", {}), ("lost", hang_up), ("busy", BUSY)):
            system.answers = [answer]
            await calls.reach(request_id=name)
        for name, answers in {
            "in-doubt": [hang_up],
            "undoing": [{"number": 7}, status(404)],
            "paying": [{"number": 8}],
        }.items():
            system.answers = answers
            await api.run(flow=name, task_id=name)
        await api.start(flow="half-done", task_id="half-done", payload=[1, 2, 3])
        await added["item"].request(2)
        await api.run("guarded", task_id="held", payload=LARGE)
        await api.run("nobody", task_id="stray", payload=LARGE, on_unrouted="needs_human")
        for name in ("running", "queued", "paused"):
            await api.ok(
                "POST",
                "",
                {"tags": ["one"], "fallback_tags": ["slow"], "task_id": name, "payload": LARGE},
                wait=0,
            )
        await api.act("paused", "pause")
        for name in ("parent", "payer"):
            await api.start(name, task_id=name)
        await delegate(api, await added["parent"].request(), "guarded", wait=0, task_id="child")
        await calls.reach(
            "pay", request_id="pay", hop_token=(await added["payer"].request())["hop_token"]
        )
        await api.reaches("payer", "awaiting_approval")
        await calls.send("POST", "/v1/schedules/nightly/run")
        paths = [f"/v1/tasks/{each}" for each in ("held", "paused", "stray", "undoing", "in-doubt")]
        served = {path: await calls.send("GET", path) for path in paths}
        assert [(await api.get(each))["state"] for each in ("running", "queued")] == [
            "running",
            "queued",
        ]
        system.answers, seen = [Gate()], len(system.seen)
        await calls.reach(request_id="sending", wait=0)
        await system.has_seen(seen + 1)

        with contextlib.closing(sqlite3.connect(Path(data_dir, "journal.sqlite"))) as live:
            live.execute("VACUUM INTO ?", [f"{data_dir}/copy"])
        with contextlib.closing(sqlite3.connect(Path(data_dir, "copy"))) as copy, copy:
            copy.execute("DELETE FROM routers")  # whose leases would last until 2100
        FIXTURE.parent.mkdir(exist_ok=True)
        with zipfile.ZipFile(FIXTURE, "x", zipfile.ZIP_DEFLATED) as made:
            made.write(Path(data_dir, "copy"), "journal.sqlite")
            made.writestr("served.json", json.dumps(served))
        await asyncio.gather(agents.close(), system.close())
        await cluster.__aexit__()


if __name__ == "__main__":
    real_time = time.time
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch("time.time", lambda: real_time() + AHEAD_SEC),
    ):
        asyncio.run(make(folder))
