"""Reading tasks and their timelines."""

from collections.abc import Sequence
from typing import NamedTuple

from agent_reach_router.journal.pages import Filter, Position, first_column, newest, within_page
from agent_reach_router.journal.routers import LIVE_ROUTERS
from agent_reach_router.journal.script import MAX_BATCH, Row, Script, Sql
from agent_reach_router.journal.task_writes import LAST_SEQ, EventRow, TaskRow

_COLUMNS = ", ".join(TaskRow._fields)
# A partial index is used only by a query that repeats its condition.
_IN_STATE_INDEX = "state <> 'succeeded'"


class TaskFilter(NamedTuple):
    identity_id: str | None = None
    state: str | None = None
    parent_task_id: str | None = None
    labels: Sequence[str] = ()
    since: float | None = None
    before: Position | None = None


class Timeline(NamedTuple):
    events: list[tuple[int, EventRow]]
    more: bool  # there are later events already
    finished: bool  # the task is final, or gone
    mask: bytes | None


class Waits(NamedTuple):
    """What a task's running hop may be waiting for."""

    subtasks: int  # unfinished
    stopped_subtasks: int  # those whose clock is stopped: under a firm deadline, by a hold
    is_for_person: bool  # one of them is itself held
    held_call: bytes | None  # the record of the oldest


def one(task_id: str) -> Script[TaskRow | None]:
    rows = yield Sql(f"SELECT {_COLUMNS} FROM tasks WHERE task_id = ?", (task_id,))
    return TaskRow(*rows[0]) if rows else None


def head(task_id: str) -> Script[tuple[int, str | None] | None]:
    """The task's revision and owner."""
    rows = yield Sql("SELECT revision, owner FROM tasks WHERE task_id = ?", (task_id,))
    return (rows[0][0], rows[0][1]) if rows else None


def mask(task_id: str) -> Script[bytes | None]:
    rows = yield Sql("SELECT mask FROM tasks WHERE task_id = ?", (task_id,))
    return rows[0][0] if rows else None


def page(where: TaskFilter, limit: int) -> Script[tuple[list[Row], Position | None]]:
    """Records with their masks, newest first, and where the next page starts."""
    filters = [Filter("task_labels", "label = ?", [label]) for label in where.labels]
    for column in ("identity_id", "parent_task_id"):
        if (value := getattr(where, column)) is not None:
            filters.append(Filter("tasks", f"{column} = ?", [value]))
    if where.state is not None:
        test = "state = ?" if where.state == "succeeded" else f"state = ? AND {_IN_STATE_INDEX}"
        filters.append(Filter("tasks", test, [where.state]))
    ids, last = yield from newest("tasks", "task_id", filters, where.since, where.before, limit)
    if not ids:
        return [], None
    rows = yield Sql("SELECT task_id, record, mask FROM tasks WHERE task_id IN ?", [ids])
    records = {row[0]: row[1:] for row in rows}
    return [records[each] for each in ids], last


def timeline(task_id: str, after_seq: int, limit: int) -> Script[Timeline]:
    found = yield Sql("SELECT finished_at, mask FROM tasks WHERE task_id = ?", (task_id,))
    finished_at, mask = found[0] if found else (0, None)
    later = "FROM events WHERE task_id = ? AND seq > ? ORDER BY seq LIMIT ?"
    sizes = yield Sql(f"SELECT length(data) {later}", (task_id, after_seq, limit + 1))
    count = len(within_page(sizes, limit))
    rows = yield Sql(
        f"SELECT seq, at, type, hop, attempt, data {later}", (task_id, after_seq, count)
    )
    events = [(row[0], EventRow(*row[1:])) for row in rows]
    return Timeline(events, len(sizes) > count, finished_at is not None, mask)


def last_seqs(task_ids: list[str]) -> Script[dict[str, int]]:
    """Every change adds an event, so this tells whether a task has changed at all."""
    found: dict[str, int] = {}
    for start in range(0, len(task_ids), MAX_BATCH):
        some = task_ids[start : start + MAX_BATCH]
        rows = yield Sql(f"SELECT task_id, {LAST_SEQ} FROM tasks WHERE task_id IN ?", [some])
        found.update((row[0], row[1]) for row in rows)
    return found


def waits(task_id: str) -> Script[Waits]:
    [(count, ticking)] = yield Sql(
        """SELECT count(*), count(deadline) FROM tasks
           WHERE parent_task_id = ? AND finished_at IS NULL""",
        (task_id,),
    )
    held = count > ticking and (
        yield Sql(
            """SELECT 1 FROM tasks WHERE parent_task_id = ? AND finished_at IS NULL
               AND deadline IS NULL AND hold_until IS NOT NULL LIMIT 1""",
            (task_id,),
        )
    )
    calls = yield Sql(
        """SELECT record FROM calls WHERE hold_until > 0 AND call_id IN (
               SELECT call_id FROM (SELECT call_id FROM calls WHERE holds_task_id = ?
                                    ORDER BY created_at LIMIT 1) AS oldest
               UNION ALL SELECT ref FROM operations WHERE task_id = ? AND is_shared = 1)
           ORDER BY created_at LIMIT 1""",
        (task_id, task_id),
    )
    return Waits(count, count - ticking, bool(held), calls[0][0] if calls else None)


def last_progress_at(task_id: str) -> Script[float]:
    rows = yield Sql(
        """SELECT at FROM events WHERE task_id = ?
           AND type IN ('progress', 'text', 'log', 'call', 'delegated')
           ORDER BY seq DESC LIMIT 1""",
        (task_id,),
    )
    return rows[0][0] if rows else 0.0


def abandoned(router_id: str) -> Script[list[Row]]:
    """Tasks whose router's lease has lapsed, each with that router."""
    lapsed = f"owner <> ? AND owner NOT IN ({LIVE_ROUTERS})"
    rows = yield Sql(
        f"""SELECT task_id, owner FROM tasks
            WHERE state IN ('queued', 'running') AND {_IN_STATE_INDEX} AND {lapsed}
            UNION ALL SELECT task_id, owner FROM tasks
            WHERE hold_until IS NOT NULL AND owner IS NOT NULL AND {lapsed} LIMIT {MAX_BATCH}""",
        (router_id, router_id),
    )
    return rows


def orphans() -> Script[list[str]]:
    """Unfinished sub-tasks whose parent has ended."""
    return first_column(
        """SELECT task_id FROM tasks WHERE parent_task_id IS NOT NULL AND finished_at IS NULL
           AND NOT EXISTS (SELECT 1 FROM tasks parent
                           WHERE parent.task_id = tasks.parent_task_id
                           AND parent.finished_at IS NULL)"""
    )


def held_too_long(now: float) -> Script[list[str]]:
    return first_column("SELECT task_id FROM tasks WHERE hold_until <= ?", now)


def finished_before(cutoff: float, limit: int) -> Script[list[TaskRow]]:
    """A sub-task stays while its parent runs, which may yet ask for it again."""
    sizes = yield Sql(
        """SELECT length(record), task_id FROM tasks WHERE created_at < ? AND finished_at < ?
           AND NOT EXISTS (SELECT 1 FROM tasks parent
                           WHERE parent.task_id = tasks.parent_task_id
                           AND parent.finished_at IS NULL)
           ORDER BY created_at LIMIT ?""",
        (cutoff, cutoff, limit),
    )
    if not (ids := [row[1] for row in within_page(sizes, limit)]):
        return []
    rows = yield Sql(f"SELECT {_COLUMNS} FROM tasks WHERE task_id IN ?", [ids])
    return [TaskRow(*row) for row in rows]
