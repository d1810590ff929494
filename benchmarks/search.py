"""How long a search takes among a million tasks, and what indexing takes from the task rate."""

import argparse
import asyncio
import contextlib
import json
import os
import random
import statistics
import time
import urllib.request
from itertools import accumulate
from pathlib import Path
from urllib.parse import urlencode

from agent_reach.protocol import codec
from agent_reach.protocol.names import moment
from agent_reach.protocol.tasks import Error, TaskRecord
from agent_reach_router.journal import searchable, task_reads, task_writes
from agent_reach_router.journal.journal import Journal, open_database
from agent_reach_router.journal.script import MAX_BATCH
from agent_reach_router.tasks.store import labels_of
from benchmarks.load import rate
from benchmarks.processes import Deployment
from benchmarks.rounds import compare
from benchmarks.servers import Postgres, find_program
from benchmarks.throughput import TASK, with_echo_agent

_PAST_SEC = 20 * 86400  # within the default retention
_VOCABULARY = [f"word{rank}" for rank in range(1, 20_001)]
_ZIPF = list(accumulate(1 / rank for rank in range(1, len(_VOCABULARY) + 1)))
SEARCHES = {
    "A word in one task": {"q": "ORD-7"},
    "A word in no task": {"q": "nowhere"},
    "A word in every task": {"q": "refund"},
    "A word in 1 of 500": {"q": "word1000"},
    "A word in all the older half, and no other": {"q": "legacy"},
    "Two words": {"q": "word100 word200"},
    "An e-mail address": {"q": "user77@example.com"},
    "Chinese": {"q": "北京"},
    "A common word, failed": {"q": "refund", "state": "failed"},
    "A common word, one end user": {"q": "refund", "on_behalf_of": "user77"},
    "The start of an id": {"q": f"{7:014x}"},
    "A label": {"label": "team:team7"},
    "An end user": {"on_behalf_of": "user77"},
}
# The router's own command, without the one step that is measured.
_UNINDEXED = """
import runpy
from agent_reach_router.journal import searchable
searchable.task_digests = lambda *_: None
runpy.run_module("agent_reach.server", run_name="__main__")
"""


def ticket(chance, number):
    """Twenty words of a skewed vocabulary, an order number of its own, and one of 50,000 users."""
    text = " ".join(chance.choices(_VOCABULARY, cum_weights=_ZIPF, k=20))
    payload = {"order": f"ORD-{number}", "email": f"user{number % 50_000}@example.com"}
    return payload | {
        "text": f"Refund {text}" + (" 请给北京的客户退款" if number % 50 == 0 else "")
    }


async def fill(journal_url, data_dir, count):
    """Variants of the one task that has run, through the router's own write path."""
    journal = Journal(open_database(journal_url, data_dir, 600))
    chance, now = random.Random(0), time.time()
    await journal.open()
    [task_id], _ = await journal.read(
        task_reads.page(task_reads.TaskFilter(states=["succeeded"]), 1)
    )
    row, _ = await journal.read(task_reads.one(task_id))

    def variant(number):
        record = codec.from_json(row.record, TaskRecord)
        request = record.request
        record.task_id = record.root_task_id = f"{number:014x}{task_id[14:]}"
        record.created_at = moment(now - 60 - _PAST_SEC * (count - number) / count)
        request.payload = ticket(chance, number) | (
            {"plan": "legacy"} if number < count / 2 else {}
        )
        request.labels, request.on_behalf_of = (
            {"team": f"team{number % 20}"},
            f"user{number % 50_000}",
        )
        if number % 100 == 1:
            record.state, record.error = "failed", Error("broke", f"order {number} is locked")
        its_row = row._replace(task_id=record.task_id, revision=1, state=record.state)
        its_row = its_row._replace(created_at=record.created_at.timestamp())
        change = task_writes.TaskChange("", its_row._replace(record=codec.to_json(record)), (), [])
        change.new_labels, change.term_digests = labels_of(record), searchable.task_digests(record)
        return change

    for first in range(0, count, MAX_BATCH):
        batch = [variant(each) for each in range(first, min(first + MAX_BATCH, count))]
        await journal.write(task_writes.save(batch))
    await journal.close()


def forget_files(folder):
    """Takes them out of the operating system's cache. Linux."""
    for path in filter(Path.is_file, Path(folder).rglob("*")):
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def search(site, query):
    began = time.perf_counter()
    with urllib.request.urlopen(f"{site.router_url}/v1/tasks?{urlencode(query)}") as reply:
        found = json.load(reply)["items"]
    return (time.perf_counter() - began) * 1000, len(found)


def measure_searches(name, journal_url, database, count):
    with Deployment({"router": {"journal": journal_url}}) as site:
        with_echo_agent(site).router.terminate()
        asyncio.run(fill(journal_url, site.dir / "router", count))
        print(f"| {name}, {count:,} tasks | Found | Cold ms | Warm ms |\n|---|--:|--:|--:|")
        for what, query in SEARCHES.items():
            if database:
                database.stop()
                forget_files(database.dir)
                database.start()
            forget_files(site.dir / "router")
            site.router.start()
            cold_ms, found = search(site, query)
            warm_ms = statistics.median(search(site, query)[0] for _ in range(5))
            print(f"| {what} | {found} | {cold_ms:.0f} | {warm_ms:.0f} |", flush=True)
            site.router.terminate()
    print()


def measure_indexing(name, new_journal, rounds, seconds):
    chance = random.Random(0)
    bodies = {
        "two words": TASK,
        "a ticket": lambda: TASK | {"payload": ticket(chance, chance.randrange(10**9))},
    }

    def tasks_per_sec(site, body):
        url = f"{site.router_url}/v1/tasks"
        return lambda seconds: asyncio.run(rate(url, body, b'"succeeded"', seconds))

    with contextlib.ExitStack() as exits:
        settings = ({"router": {"journal": new_journal()}} for _ in range(2))
        without, indexed = (exits.enter_context(Deployment(each)) for each in settings)
        without.router.terminate()
        without.router.args[1:3] = "-c", _UNINDEXED
        without.router.start()
        found = [bool(search(with_echo_agent(it), {"q": "hello"})[1]) for it in (without, indexed)]
        assert found == [False, True]
        rows = {}
        for what, body in bodies.items():
            baseline = f"{name}, {what}, no index"
            rows[baseline] = tasks_per_sec(without, body), None
            rows[f"{name}, {what}"] = tasks_per_sec(indexed, body), baseline
        compare(rows, rounds, seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=1_000_000, help="0 measures no searches")
    parser.add_argument("--rounds", type=int, default=15, help="0 measures no indexing")
    parser.add_argument("--seconds", type=float, default=1.5)
    parser.add_argument("--only", choices=["SQLite", "PostgreSQL"])
    options = parser.parse_args()
    for name in [options.only] if options.only else ["SQLite", "PostgreSQL"]:
        if name == "PostgreSQL" and not find_program("initdb"):
            return print("PostgreSQL is not installed, so its rows are left out.")
        with Postgres() if name == "PostgreSQL" else contextlib.nullcontext() as database:
            new_journal = database.new_journal if database else lambda: "sqlite"
            if options.rounds:
                measure_indexing(name, new_journal, options.rounds, options.seconds)
            if options.tasks:
                measure_searches(name, new_journal(), database, options.tasks)


if __name__ == "__main__":
    main()
