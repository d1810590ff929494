"""Samples of the latest traffic. They cost the same however much the journal holds."""

from agent_reach_router.journal import values
from agent_reach_router.journal.pages import within_page
from agent_reach_router.journal.script import Row, Script, Sql

_SAMPLE = 1000
_SAMPLE_PER_TARGET = 200
_MAX_COUNTED = 100_000
_WAITING = {
    "held_tasks": """tasks WHERE state IN ('awaiting_approval', 'awaiting_input',
                     'needs_human', 'paused') AND state <> 'succeeded'""",
    "held_calls": "calls WHERE state = 'awaiting_approval' AND state <> 'delivered'",
    "dead_letters": "calls WHERE state IN ('failed', 'unknown') AND state <> 'delivered'",
    "webhooks": "outbox",
}


def latest_tasks() -> Script[list[tuple[bytes, bytes]]]:
    """The record and the execution of each, in outline; fewer if those are large."""
    latest = "FROM tasks ORDER BY created_at DESC, task_id DESC LIMIT ?"
    sizes = yield Sql(f"SELECT length(record) + length(execution) {latest}", [_SAMPLE])
    rows = yield Sql(f"SELECT record, execution {latest}", [len(within_page(sizes, _SAMPLE))])
    return [(values.outline(row[0]), values.outline(row[1])) for row in rows]


def latest_calls() -> Script[list[Row]]:
    rows = yield Sql(
        "SELECT task_id, skill_id, target_id, state FROM calls ORDER BY created_at DESC LIMIT ?",
        [_SAMPLE],
    )
    return rows


def latest_calls_to(target_id: str) -> Script[list[bytes]]:
    """Their records, in outline."""
    rows = yield Sql(
        "SELECT record FROM calls WHERE target_id = ? ORDER BY created_at DESC LIMIT ?",
        (target_id, _SAMPLE_PER_TARGET),
    )
    return [values.outline(row[0]) for row in rows]


def backlog() -> Script[dict[str, int]]:
    """What waits for a person or a receiver. Counting stops at a bound."""
    counts = {}
    for kind, rows in _WAITING.items():
        [(counts[kind],)] = yield Sql(
            f"SELECT count(*) FROM (SELECT 1 FROM {rows} LIMIT {_MAX_COUNTED}) AS waiting"
        )
    return counts
