"""The index against a full scan, with rows that share their times, and with tiny thresholds."""

import random

import pytest

from agent_reach_router.journal import full_text, pages, task_reads, task_writes, words
from agent_reach_router.journal.full_text import HasTerms
from agent_reach_router.journal.journal import Journal, open_database
from agent_reach_router.journal.pages import IdStart, Window
from agent_reach_router.journal.records import TASKS
from agent_reach_router.journal.script import Sql
from agent_reach_router.journal.task_writes import TaskChange, TaskRow

pytestmark = pytest.mark.journals("sqlite", "postgres")
SHARES = {"all": 1, "half": 0.5, "few": 0.05, "none": 0}
START, DAY = 22_000 * 86400, 86400


@pytest.fixture
async def journal(journal_url, tmp_path, monkeypatch):
    monkeypatch.setattr(pages, "_PROBE_ROWS", 20)
    monkeypatch.setattr(pages, "_FEW_IDS", 20)
    monkeypatch.setattr(full_text, "_SHORT_WALK", 10)
    monkeypatch.setattr(full_text, "_PENDING_ROWS", 70)
    it = Journal(open_database(journal_url, tmp_path, 5))
    await it.open()
    yield it
    await it.close()


def change(task_id, at, state, terms, revision=1):
    row = TaskRow(task_id, "a", None, None, at, revision, state, *[None] * 4, b"{}", b"{}")
    return TaskChange("r", row, (), [], term_digests=words.digests(terms))


def select(text):
    return (yield Sql(text))


async def test_any_filters_and_window_find_what_a_full_scan_finds(journal, journal_url):
    chance, stored = random.Random(0), {}

    def some_time(first_day, last_day):
        return START + chance.randint(first_day, last_day) * DAY + chance.randint(-8, 8) / 5000

    def some_terms():
        return {word for word, share in SHARES.items() if chance.random() < share}

    for revision, numbers in ((1, range(300)), (2, range(0, 300, 3))):
        for first in range(0, len(numbers), 25):
            batch = []
            for task_id in (f"t{each}" for each in numbers[first : first + 25]):
                at = stored[task_id][0] if revision > 1 else some_time(0, 3)
                stored[task_id] = at, chance.choice(["succeeded", "failed", "queued"]), some_terms()
                batch.append(change(task_id, *stored[task_id], revision))
            assert all(await journal.write(task_writes.save(batch)))
    gone = chance.sample(sorted(stored), 50)
    await journal.write(task_writes.delete(gone, set(gone), []))
    stored = {key: value for key, value in stored.items() if key not in gone}
    everything = full_text.all_rows_in_sqlite("task_terms")
    indexed = await journal.read(
        select(everything if journal_url == "sqlite" else "TABLE task_terms")
    )
    assert sorted(row[1] for row in indexed) == sorted(stored)

    for _ in range(150):
        terms, start = {*chance.choices(list(SHARES), k=2)}, chance.choice(["t1", "t29", "x"])
        states = chance.sample(["succeeded", "failed", "queued"], chance.randrange(3))
        since, until = some_time(-1, 1), some_time(2, 4)
        window = Window(since, until, oldest_first=chance.random() < 0.5)
        also, found = [[HasTerms(TASKS, terms), IdStart(start)]], []
        while not found or window.beyond:
            where = task_reads.TaskFilter(states=states, also=also, window=window)
            ids, last = await journal.read(task_reads.page(where, chance.randrange(1, 40)))
            found, window = [*found, ids], window._replace(beyond=last)
        expected = [
            (at, task_id)
            for task_id, (at, state, its_terms) in stored.items()
            if (terms <= its_terms or task_id.startswith(start))
            and state in (states or [state])
            and since <= at < until
        ]
        expected.sort(reverse=not window.oldest_first)
        assert [each for ids in found for each in ids] == [each for _, each in expected]
