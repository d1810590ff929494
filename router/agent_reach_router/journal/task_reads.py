"""Reading tasks and their timelines."""

from collections.abc import Sequence
from typing import NamedTuple

from agent_reach_router.journal import pages, usage, values
from agent_reach_router.journal.pages import (
    SIZE,
    AnyOf,
    Position,
    Where,
    Window,
    in_states,
    within_page,
)
from agent_reach_router.journal.records import TASKS, root_label, tree_is_open
from agent_reach_router.journal.script import Row, Script, Sql
from agent_reach_router.journal.task_writes import EventRow, TaskRow
from agent_reach_router.journal.usage import TaskUsage

_TREE_ID = "coalesce(tree_id, task_id)"
_COLUMNS = ", ".join(TaskRow._fields)


class TaskFilter(NamedTuple):
    identity_id: str | None = None
    states: Sequence[str] = ()
    parent_task_id: str | None = None
    labels: Sequence[str] = ()
    also: Sequence[AnyOf] = ()
    window: Window = Window()


class Timeline(NamedTuple):
    events: list[tuple[int, EventRow]]
    more: bool  # there are later events already
    finished: bool  # the task is final, or gone
    mask: bytes | None


class Head(NamedTuple):
    revision: int
    wake_count: int
    finished_at: float | None
    is_orphan: bool
    used: TaskUsage


_HEAD = f"""revision, wake_count, finished_at, parent_task_id IS NOT NULL AND NOT EXISTS (
               SELECT 1 FROM tasks parent
               WHERE parent.task_id = tasks.parent_task_id AND parent.finished_at IS NULL),
           {usage.COLUMNS} FROM tasks LEFT JOIN task_usage USING (task_id) WHERE task_id = ?"""


def one(task_id: str) -> Script[tuple[TaskRow, Head] | None]:
    rows = yield Sql(f"SELECT {_COLUMNS}, {_HEAD}", (task_id,))
    width = len(TaskRow._fields)
    return (TaskRow(*rows[0][:width]), _head(rows[0][width:])) if rows else None


def head(task_id: str) -> Script[Head | None]:
    rows = yield Sql(f"SELECT {_HEAD}", (task_id,))
    return _head(rows[0]) if rows else None


def _head(row: Row) -> Head:
    return Head._make([*row[:4], usage.decode(row[4:])])


def records(task_ids: list[str], *, whole: bool = True) -> Script[list[Row]]:
    """In the same order, each with its mask."""
    select = f"SELECT task_id, {_TREE_ID}, record, mask FROM tasks WHERE task_id IN ?"
    found = {}
    for task_id, tree_id, record, mask in (yield Sql(select, [task_ids])):
        if whole:
            record = yield from values.read_one(TASKS.subject(tree_id), record)
        found[task_id] = record if whole else values.outline(record), mask
    return [found[each] for each in task_ids]


def sizes(task_ids: list[str]) -> Script[dict[str, int]]:
    rows = yield Sql(f"SELECT task_id, {SIZE} FROM tasks WHERE task_id IN ?", [task_ids])
    return {row[0]: row[1] for row in rows}


def mask(task_id: str) -> Script[bytes | None]:
    rows = yield Sql("SELECT mask FROM tasks WHERE task_id = ?", (task_id,))
    return rows[0][0] if rows else None


def page(where: TaskFilter, limit: int) -> Script[tuple[list[str], Position | None]]:
    """Ids, in the window's order, and where the next page starts."""
    filters: list[AnyOf] = [[_labelled(label)] for label in dict.fromkeys(where.labels)]
    for column in ("identity_id", "parent_task_id"):
        if (value := getattr(where, column)) is not None:
            filters.append([Where("tasks", f"{column} = ?", [value])])
    if where.states:
        filters.append(in_states("tasks", where.states, usual="succeeded"))
    filters += where.also
    found, last = yield from pages.page("tasks", "task_id", filters, where.window, limit)
    return [each.id for each in found], last


def in_tree(root_task_id: str) -> AnyOf:
    root = Where("tasks", "task_id = ? AND parent_task_id IS NULL", [root_task_id])
    return [root, _labelled(root_label(root_task_id))]


def _labelled(label: str) -> Where:
    return Where("task_labels", "label = ?", [label])


def timeline(
    task_id: str, after_seq: int, limit: int, types: Sequence[str] = ()
) -> Script[Timeline]:
    found = yield Sql(
        f"SELECT finished_at, mask, {_TREE_ID} FROM tasks WHERE task_id = ?", (task_id,)
    )
    finished_at, mask, tree_id = found[0] if found else (0, None, task_id)
    of_type, only = ("AND type IN ?", [[*types]]) if types else ("", [])
    later = f"FROM events WHERE task_id = ? AND seq > ? {of_type} ORDER BY seq LIMIT ?"
    sizes = yield Sql(f"SELECT length(data) {later}", (task_id, after_seq, *only, limit + 1))
    rows = yield Sql(
        f"SELECT seq, at, type, hop, attempt, data {later}",
        (task_id, after_seq, *only, len(within_page(sizes, limit))),
    )
    rows = within_page([(values.bytes_referred_to(row[-1]), *row) for row in rows], limit)
    data, _ = yield from values.read(TASKS.subject(tree_id), (row[-1] for row in rows))
    events = [
        (row[1], EventRow._make([*row[2:-1], each])) for row, each in zip(rows, data, strict=True)
    ]
    return Timeline(events, len(sizes) > len(rows), finished_at is not None, mask)


def last_progress_at(task_id: str) -> Script[float]:
    rows = yield Sql(
        """SELECT at FROM events WHERE task_id = ?
           AND type IN ('progress', 'text', 'log', 'call', 'delegated', 'step_run', 'wait_ended',
                        'model_call')
           ORDER BY seq DESC LIMIT 1""",
        (task_id,),
    )
    return rows[0][0] if rows else 0.0


def finished_before(cutoff: float, limit: int) -> Script[list[TaskRow]]:
    """A tree's first root goes last, so that no new task can take the id that names the tree."""
    sizes = yield Sql(
        f"""SELECT length(record), task_id FROM tasks old WHERE created_at < ? AND finished_at < ?
            AND NOT {tree_is_open("coalesce(old.tree_id, old.task_id)")}
            AND NOT EXISTS (SELECT 1 FROM outbox WHERE outbox.task_id = old.task_id)
            AND NOT EXISTS (SELECT 1 FROM tasks WHERE tasks.tree_id = old.task_id)
            ORDER BY created_at LIMIT ?""",
        (cutoff, cutoff, limit),
    )
    if not (ids := [row[1] for row in within_page(sizes, limit)]):
        return []
    rows = yield Sql(f"SELECT {_COLUMNS} FROM tasks WHERE task_id IN ?", [ids])
    return [TaskRow(*row) for row in rows]
