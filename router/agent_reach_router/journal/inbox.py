"""The queues of what waits for a person. Each is served from the end that runs out first.

Holds all last `router.hold_timeout_sec`, and their ids sort by time, so an id is their order. Only
questions have times of their own.
"""

from collections.abc import Sequence
from typing import NamedTuple

from agent_reach_hosting.protocol.inbox import InboxQueue
from agent_reach_router.journal.pages import Position
from agent_reach_router.journal.script import Row, Script, Sql

_NO_TIME = "CAST(0 AS DOUBLE PRECISION)"
_IS_APPROVAL = "substr(key, 1, 9) = 'approval '"
_HOLDS: dict[InboxQueue, str] = {
    "questions": "kind = 'input'",
    "approvals": f"kind = 'hold' AND {_IS_APPROVAL}",
    "needs_human": f"kind = 'hold' AND NOT {_IS_APPROVAL} AND key <> 'pause'",
    "paused": "kind = 'hold' AND key = 'pause'",
}
_CALLS: dict[InboxQueue, str] = {
    "approvals": "state = 'awaiting_approval'",
    # One that a flow has asked a person about is decided at that hold.
    "dead_letters": """state IN ('failed', 'unknown') AND call_id NOT IN (
        SELECT ref FROM operations WHERE hold_id IS NOT NULL AND kind = 'hold')""",
}


class Reader(NamedTuple):
    """Whose part of the inbox is read, if not an operator's."""

    identity_id: str | None  # its own tasks and calls
    actions: Sequence[str]  # and the calls to these that await approval


class Entry(NamedTuple):
    position: Position  # its id is a hold's if there is a task, and otherwise a call's
    task_id: str | None


def page(
    queue: InboxQueue, reader: Reader | None, after: Position | None, limit: int
) -> Script[tuple[list[Entry], int]]:
    """Some entries, and how many the queue has."""
    select, params = _entries(queue, reader)
    [(total,)] = yield Sql(f"SELECT count(*) FROM ({select}) AS queue", params)
    rows = yield Sql(
        f"SELECT * FROM ({select}) AS queue WHERE (at, id) > (?, ?) ORDER BY at, id LIMIT ?",
        [*params, *(after or (0.0, "")), limit],
    )
    return [Entry(Position(at, its_id), task_id) for at, its_id, task_id in rows], total


def entry_at(queue: InboxQueue, index: int) -> Script[Entry | None]:
    select, params = _entries(queue, None)
    rows = yield Sql(
        f"SELECT * FROM ({select}) AS queue ORDER BY at, id LIMIT 1 OFFSET ?", [*params, index]
    )
    return Entry(Position(*rows[0][:2]), rows[0][2]) if rows else None


def _entries(queue: InboxQueue, reader: Reader | None) -> tuple[str, Row]:
    selects, params = list[str](), list[object]()
    if test := _HOLDS.get(queue):
        at = "operations.due_at" if queue == "questions" else _NO_TIME
        selects.append(
            f"""SELECT {at} AS at, hold_id AS id, tasks.task_id FROM operations CROSS JOIN tasks
                WHERE tasks.task_id = operations.task_id AND finished_at IS NULL
                AND hold_id IS NOT NULL AND {test} {"AND identity_id = ?" if reader else ""}"""
        )
        params += [reader.identity_id] if reader else []
    if test := _CALLS.get(queue):
        at = "created_at" if queue == "dead_letters" else _NO_TIME
        whose = "AND (identity_id = ? OR held_action IN ?)" if reader else ""
        selects.append(
            f"""SELECT {at} AS at, call_id AS id, NULL AS task_id FROM calls
                WHERE {test} AND state <> 'delivered' {whose}"""
        )
        params += [reader.identity_id, [*reader.actions]] if reader else []
    return " UNION ALL ".join(selects), params
