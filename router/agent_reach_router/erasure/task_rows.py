"""Emptying the tasks of a tree, and then removing what belongs to them.

A task is marked in the transaction that empties it, and from then on nothing is written for it (see
`journal/erased.py`). So whatever is removed after that stays removed. No transaction is large.
"""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from agent_reach.protocol import codec
from agent_reach.protocol.tasks import TaskRecord
from agent_reach_router.erasure import remains, table, usage_rows
from agent_reach_router.erasure.table import ErasureRow
from agent_reach_router.gateway.erasing import code_of
from agent_reach_router.journal import full_text, values
from agent_reach_router.journal.records import LAST_SEQ, TASKS
from agent_reach_router.journal.script import MAX_BATCH, Row, Script, Sql, SqlValues
from agent_reach_router.tasks.execution import ExecutionState
from agent_reach_router.tasks.store import labels_of

_BATCH_BYTES = 2**20
_BATCH_TASKS = 100
_BYTES_PER_EVENT = 512
_IN_TREES = "(task_id IN ? AND tree_id IS NULL OR tree_id IN ?)"


class Member(NamedTuple):
    task_id: str
    tree_id: str
    identity_id: str
    is_root: bool
    is_open: bool
    is_erased: bool
    size: int  # roughly, with its timeline


def members(tree_ids: Collection[str]) -> Script[list[Member]]:
    """Roots first: once those are marked, nothing can start their tree again."""
    rows = yield Sql(
        f"""SELECT task_id, coalesce(tree_id, task_id), identity_id, parent_task_id IS NULL,
                   finished_at IS NULL, erased_at IS NOT NULL,
                   length(record) + {LAST_SEQ} * {_BYTES_PER_EVENT} + coalesce(bytes, 0)
            FROM tasks LEFT JOIN note_totals USING (task_id) WHERE {_IN_TREES}""",
        [[*tree_ids]] * 2,
    )
    return sorted(map(Member._make, rows), key=lambda each: not each.is_root)


def in_batches(tasks: list[Member]) -> Iterator[list[Member]]:
    batch: list[Member] = []
    size = 0
    for each in tasks:
        if batch and (size + each.size > _BATCH_BYTES or len(batch) == _BATCH_TASKS):
            yield batch
            batch, size = [], 0
        batch.append(each)
        size += each.size
    if batch:
        yield batch


def empty(erasure: ErasureRow, batch: list[Member], all_kept_since: float) -> Script[bool]:
    """False, and nothing changes, if one of their trees has been retried meanwhile.

    Retention has removed no task that has used anything since `all_kept_since`.
    """
    reopened = yield Sql(
        f"SELECT identity_id FROM tasks WHERE {_IN_TREES} AND finished_at IS NULL",
        [[*{each.tree_id for each in batch}]] * 2,
    )
    if any(row[0] == erasure.identity_id for row in reopened):
        return False
    rows = yield Sql(
        """SELECT task_id, coalesce(tree_id, task_id), created_at, record, execution FROM tasks
           WHERE task_id IN ? AND erased_at IS NULL""",
        [[each.task_id for each in batch]],
    )
    records: list[TaskRecord] = []
    emptied: list[Row] = []
    labels: list[Row] = []
    for task_id, _, created_at, stored, execution in rows:
        records.append(record := codec.from_json(values.outline(stored), TaskRecord))
        left = remains.of_record(record, erasure.mark)
        state = remains.of_execution(codec.from_json(values.outline(execution), ExecutionState))
        emptied.append((codec.to_json(left), codec.to_json(state), erasure.asked_at, task_id))
        labels += [(each, created_at, task_id) for each in labels_of(record) - labels_of(left)]
    task_ids = [row[0] for row in rows]
    yield SqlValues(
        """UPDATE tasks SET record = ?, execution = ?, erased_at = ?, mask = NULL, value_bytes = 0,
               revision = revision + 1 WHERE task_id = ?""",
        emptied,
    )
    yield SqlValues(
        "DELETE FROM task_labels WHERE (label, created_at, task_id) = (?, ?, ?)", labels
    )
    yield from full_text.remove(TASKS, task_ids)
    yield from _empty_timelines(erasure, records, {row[0]: row[1] for row in rows})
    # The webhook for a task's end takes the record as it is when it is sent, so that one stays.
    yield Sql("DELETE FROM outbox WHERE task_id IN ? AND revision IS NOT NULL", [task_ids])
    yield Sql("DELETE FROM outbox_records WHERE task_id IN ?", [task_ids])
    yield from usage_rows.forget_names_of(records, all_kept_since)
    yield from table.count(erasure, tasks=len(rows))
    return True


def remove_operations(task_ids: list[str]) -> Script[bool]:
    """Some of them, like the next two. Each says whether there were any."""
    return _remove_some("operations", ("scope", "key"), "result", "task_id", task_ids)


def remove_signals(tree_ids: list[str]) -> Script[bool]:
    return _remove_some("mailbox", ("tree", "signal_id"), "data", "tree_id", tree_ids)


def remove_values(holders: list[str]) -> Script[bool]:
    return _remove_some("large_values", ("holder", "digest"), "data", "holder", holders)


def _empty_timelines(
    erasure: ErasureRow, records: list[TaskRecord], tree_ids: dict[str, str]
) -> Script[None]:
    """The two new events come after the old ones, so a stream that resumes still gets its end."""
    task_ids = [*tree_ids]
    decisions = yield Sql(
        "SELECT * FROM events WHERE task_id IN ? AND type IN ?", [task_ids, [*remains.DECISIONS]]
    )
    events: list[Row] = []
    for *head, stored in decisions:
        whole = yield from values.read_one(TASKS.subject(tree_ids[head[0]]), stored)
        data = remains.of_decision(codec.from_json(whole, dict[str, Any]))
        events.append((*head, codec.to_json(data)))
    rows = yield Sql(f"SELECT task_id, {LAST_SEQ} FROM tasks WHERE task_id IN ?", [task_ids])
    last_seqs = {row[0]: row[1] for row in rows}
    for record in records:
        task_id, at = record.task_id, erasure.asked_at
        seq, end = max(last_seqs[task_id], 1), {"state": record.state}
        ended = codec.to_json(end | {"error": code_of(record.error)})
        by = codec.to_json({"by": erasure.asked_by})
        events.append((task_id, seq, at, "erased", None, None, by))
        events.append((task_id, seq + 1, at, "finished", None, None, ended))
    yield Sql("DELETE FROM events WHERE task_id IN ?", [task_ids])
    yield SqlValues("INSERT INTO events {values}", events)


def _remove_some(
    name: str, key: tuple[str, str], large: str, column: str, ids: list[str]
) -> Script[bool]:
    rows = yield Sql(
        f"""SELECT coalesce(length({large}), 0), {", ".join(key)} FROM {name}
            WHERE {column} IN ? LIMIT {MAX_BATCH}""",
        [ids],
    )
    doomed, size = [], 0
    for length, *its_key in rows:
        if size < _BATCH_BYTES:
            doomed.append(its_key)
            size += length
    yield SqlValues(f"DELETE FROM {name} WHERE {key[0]} = ? AND {key[1]} = ?", doomed)
    return bool(rows)
