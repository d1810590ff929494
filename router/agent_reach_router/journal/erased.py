"""Whether a task has been erased, for the writes that its end does not stop.

Each asks under the task's subject. So it comes before the task is marked, and is cleared away with
the rest, or it sees the mark.
"""

from collections.abc import Collection

from agent_reach_router.journal.script import Script, Sql


def among(task_ids: Collection[str]) -> Script[set[str]]:
    if not task_ids:
        return set()
    select = "SELECT task_id FROM tasks WHERE task_id IN ? AND erased_at IS NOT NULL"
    return {row[0] for row in (yield Sql(select, [list(task_ids)]))}


def is_intact(task_id: str) -> Script[bool]:
    return not (yield from among([task_id]))


def calls_among(call_ids: Collection[str]) -> Script[set[str]]:
    if not call_ids:
        return set()
    select = "SELECT call_id FROM calls WHERE call_id IN ? AND erased_at IS NOT NULL"
    return {row[0] for row in (yield Sql(select, [list(call_ids)]))}
