"""The journal by itself, on each real database."""

import asyncio
import contextlib
import stat

import pytest

from agent_reach.protocol.errors import AgentReachError, Unavailable
from agent_reach_router.journal import migrations, records, routers, task_reads, task_writes, values
from agent_reach_router.journal.journal import Journal, open_database
from agent_reach_router.journal.pages import Position, Window
from agent_reach_router.journal.records import CALLS, TASKS
from agent_reach_router.journal.script import MAX_BATCH, Sql
from agent_reach_router.journal.task_reads import TaskFilter
from agent_reach_router.journal.task_writes import EventRow, Fence, Notes, TaskChange, TaskRow
from agent_reach_router.operations import replies, waits
from agent_reach_router.operations import table as operations

EVENT = EventRow(0, "log", 1, 1, b"null")


sqlite_only = pytest.mark.journals("sqlite")


@pytest.fixture
def opened(journal_url, tmp_path):
    @contextlib.asynccontextmanager
    async def open_journal():
        journal = Journal(open_database(journal_url, tmp_path, lease_sec=5))
        try:
            await journal.open()
            yield journal
        finally:
            await journal.close()

    return open_journal


@pytest.fixture
def path(tmp_path):
    return tmp_path / "journal.sqlite"


@pytest.fixture
async def journal(opened):
    async with opened() as journal:
        yield journal


class Number(int):
    subjects = ()


def sql(text, params=()):
    return (yield Sql(text, params))


def save(journal, revision, task_id="t", router_id="r1", record=b"{}", finished_at=None):
    state, owner = ("running", router_id) if finished_at is None else ("failed", None)
    row = TaskRow(
        task_id,
        "ann",
        None,
        None,
        0,
        revision,
        state,
        owner,
        None,
        None,
        finished_at,
        b"{}",
        record,
    )
    return journal.write_batched(
        task_writes.save, TaskChange(router_id, row, [EVENT], [f"task {task_id}"])
    )


async def seqs(journal):
    return [seq for seq, _ in (await journal.read(task_reads.timeline("t", 0, 100))).events]


async def test_a_later_migration_runs_once_and_keeps_the_data(opened, monkeypatch):
    async with opened() as journal:
        await save(journal, 1)
    later = [*migrations.MIGRATIONS, "CREATE TABLE later (x TEXT)"]
    monkeypatch.setattr(migrations, "MIGRATIONS", later)
    for _ in range(2):
        async with opened() as journal:
            assert await journal.read(sql("SELECT * FROM later")) == []
            assert await seqs(journal) == [1]


async def test_a_migration_that_fails_leaves_the_old_format(journal, monkeypatch):
    broken = [*migrations.MIGRATIONS, "CREATE TABLE half (x TEXT);\nNOT SQL"]
    monkeypatch.setattr(migrations, "MIGRATIONS", broken)
    with pytest.raises(Unavailable):
        await journal.open()
    with pytest.raises(Unavailable, match="half"):
        await journal.read(sql("SELECT 1 FROM half"))


async def test_a_newer_format_is_refused(journal):
    await journal.write(sql("INSERT INTO migrations VALUES (999)"))
    with pytest.raises(AgentReachError, match="needs a newer Agent-Reach"):
        await journal.open()


@sqlite_only
async def test_a_file_that_is_no_journal_is_refused_and_left_alone(opened, path):
    path.write_text("someone's notes\n" * 100)
    with pytest.raises(Unavailable, match="cannot be used"):
        async with opened():
            pass
    assert path.read_text() == "someone's notes\n" * 100


async def test_routers_may_start_together_on_a_new_journal(opened):
    async def start(task_id):
        async with opened() as journal:
            return await save(journal, 1, task_id)

    assert await asyncio.gather(*map(start, "abcd")) == [True] * 4


@sqlite_only
async def test_commits_are_flushed_to_files_that_only_their_owner_can_read(path, journal):
    assert await journal.write(sql("PRAGMA synchronous")) == [(2,)]  # FULL
    modes = {each.name: stat.S_IMODE(each.stat().st_mode) for each in path.parent.iterdir()}
    assert modes == {path.name + suffix: 0o600 for suffix in ("", "-wal", "-shm")}


async def test_a_write_from_a_stale_revision_is_refused_with_its_events(journal):
    assert await asyncio.gather(*(save(journal, n) for n in (1, 1, 2, 2, 4))) == [1, 0, 1, 0, 0]
    assert not await save(journal, 2, record=b"late")
    assert (await journal.read(task_reads.one("t")))[0].record == b"{}"
    assert await seqs(journal) == [1, 2]


async def test_a_fence_passes_only_its_own_tasks_attempt_or_else_its_revision(journal):
    for task_id, revision in (("idle", 1), ("idle", 2), ("busy", 1)):
        await save(journal, revision, task_id)
    await save(journal, 1, "over", finished_at=1)
    await journal.write(sql("UPDATE tasks SET attempt_started_at = 7.5 WHERE task_id = 'busy'"))
    passing = [Fence("idle", 2, None), Fence("busy", 9, 7.5)]
    stale = [Fence("idle", 1, None), Fence("idle", 2, 7.5), Fence("busy", 1, 6.5)]
    fences = [*passing, *stale, Fence("over", 1, None), Fence("gone", 1, None)]

    assert await journal.read(task_writes.passing(fences)) == [each in passing for each in fences]


async def test_nothing_follows_a_final_state(journal):
    await save(journal, 1, finished_at=1)
    assert not await save(journal, 2)
    await journal.write_batched(task_writes.add_notes, Notes("t", [EVENT], 100, 1000))
    assert await seqs(journal) == [1]


async def test_an_open_retry_keeps_its_tree_and_the_last_task_takes_all_along(journal):
    async def run(text):
        return await journal.write(sql(text))

    async def removable():
        return [each.task_id for each in await journal.read(task_reads.finished_before(9, 9))]

    await save(journal, 1, "first", finished_at=1)
    await save(journal, 1, "retry")
    await run("UPDATE tasks SET tree_id = 'first' WHERE task_id = 'retry'")
    await run("INSERT INTO mailbox VALUES ('first ann', 's', 'first', 'go', 1, NULL)")
    await journal.write(values.add([("task first", "digest", b"1")]))
    assert await removable() == []

    await save(journal, 2, "retry", finished_at=2)
    for task_id, left in (("retry", 2), ("first", 0)):
        assert await removable() == [task_id]
        await journal.write(task_writes.delete([task_id], {"first"}, []))
        assert len(await run("SELECT 1 FROM mailbox UNION ALL SELECT 1 FROM large_values")) == left


async def test_a_lapsed_lease_offers_its_tasks_and_the_old_owner_is_told(journal):
    await journal.write(routers.renew_lease("r1", 60))
    await save(journal, 1)
    assert await journal.read(records.abandoned(TASKS, "r2")) == {}
    await journal.write(routers.renew_lease("r1", -1))
    assert await journal.read(records.abandoned(TASKS, "r2")) == {"t": "r1"}
    await save(journal, 2, router_id="r2")
    assert await journal.write(routers.take_wakeups("r1")) == {"t"}
    assert not await journal.read(routers.has_wakeups("r1"))


async def test_writes_that_come_together_share_commits_and_get_their_own_results(journal):
    sizes = []

    def double(numbers):
        sizes.append(len(numbers))
        yield Sql("SELECT 1")
        return [2 * each for each in numbers]

    writes = [journal.write_batched(double, Number(n)) for n in range(MAX_BATCH + 7)]
    writes[0].cancel()
    assert await asyncio.gather(*writes[1:]) == [2 * n for n in range(1, MAX_BATCH + 7)]
    assert sizes == [MAX_BATCH, 7]


async def test_a_failed_commit_keeps_nothing_and_the_next_one_works(journal):
    writes = save(journal, 1), journal.write_batched(lambda _: sql("NOT SQL"), Number())
    assert list(map(type, await asyncio.gather(*writes, return_exceptions=True))) == [
        Unavailable,
        Unavailable,
    ]
    assert journal.fault
    assert (await save(journal, 1), journal.fault) == (True, None)


async def test_pages_of_large_records_end_early_and_equal_times_are_not_skipped(journal):
    for task_id in "abc":
        await save(journal, 1, task_id, record=task_id.encode() * 2**22)
    first, last = await journal.read(task_reads.page(TaskFilter(), 50))
    rest, end = await journal.read(task_reads.page(TaskFilter(window=Window(beyond=last)), 50))
    assert (first, rest, end) == (["c", "b"], ["a"], None)


def page(since=None, **where):
    return task_reads.page(TaskFilter(window=Window(since, beyond=Position(9, "t")), **where), 50)


@pytest.mark.parametrize(
    ("script", "index"),
    [
        (lambda: page(), "tasks_by_age"),
        (lambda: page(since=1), "tasks_by_age"),
        (lambda: page(states=["succeeded"]), "tasks_by_age"),
        (lambda: page(states=["failed"]), "tasks_by_state"),
        (lambda: page(identity_id="ann"), "tasks_by_identity"),
        (lambda: page(parent_task_id="p"), "tasks_by_parent"),
        (lambda: page(labels=["tag:a"]), "walked USING PRIMARY KEY (label=?"),
        (lambda: records.abandoned(TASKS, "r1"), "owned_tasks"),
        (lambda: records.abandoned(CALLS, "r1"), "calls_by_state"),
        (lambda: records.due(TASKS, 1), "tasks_by_hold"),
        (lambda: records.due(CALLS, 1), "calls_by_hold"),
        (lambda: task_writes.wake_orphans("p"), "open_subtasks"),
        (lambda: operations.waits("p", None, is_suspended=False), "operations_by_task"),
        (lambda: waits.earliest(), "due_waits"),
        (lambda: replies.abandoned(), "replies_in_flight"),
        (lambda: task_reads.finished_before(1, 10), "tasks_by_age"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@sqlite_only
async def test_filters_and_sweeps_use_an_index_and_sort_nothing(journal, script, index):
    text, params = next(script())
    plan = str(await journal.read(sql(f"EXPLAIN QUERY PLAN {text}", params)))
    assert index in plan
    assert "TEMP B-TREE" not in plan


async def test_of_writes_from_one_revision_at_many_routers_one_is_accepted(opened):
    async with contextlib.AsyncExitStack() as stack:
        journals = [await stack.enter_async_context(opened()) for _ in range(3)]
        for revision in range(1, 8):
            writes = [
                save(journal, revision, task_id)
                for shift, journal in enumerate(journals)
                for task_id in ("tuv" * 2)[shift : shift + 3]  # each in another order
            ]
            assert sum(await asyncio.gather(*writes)) == 3
        assert await seqs(journals[0]) == list(range(1, 8))


@pytest.mark.journals("postgres")
async def test_busy_readers_pass_nobody_who_waits_for_a_connection(journal):
    waiting, passed = [], []

    def query(reader):
        passed.append(waiting.index(reader))
        waiting.remove(reader)
        yield Sql("SELECT 1")

    async def keep_reading(reader):
        for _ in range(20):
            waiting.append(reader)
            await journal.database.read(query(reader))

    await asyncio.gather(*map(keep_reading, range(30)))

    assert max(passed) < 5, "only those who have one of the other connections"
