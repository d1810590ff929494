"""What has become of each due time of each schedule.

A schedule's cursor and its firings move in one transaction, so routers agree on every outcome. The
task is submitted afterwards, by any router, under an id that makes a second submission a repeat.
"""

from collections.abc import Sequence
from typing import NamedTuple

from agent_reach_router.journal.script import Row, Script, Sql, SqlValues

KEPT = 100  # firings, for each schedule, and any older ones that are open
_IS_OPEN = """(outcome = 'due' OR outcome = 'fired' AND EXISTS (
    SELECT 1 FROM tasks WHERE tasks.task_id = firings.task_id AND finished_at IS NULL))"""


class FiringRow(NamedTuple):
    schedule_id: str
    due_at: float
    outcome: str  # `due` from the decision to fire until the task is in the journal
    reason: str | None
    task_id: str | None  # that it has started or, if it was skipped, that was in its way


def subject(schedule_id: str) -> str:
    return f"schedule {schedule_id}"


def cursor(schedule_id: str, timing: str) -> Script[float | None]:
    """The moment up to which the due times have been handled."""
    rows = yield Sql(
        "SELECT handled_until FROM schedules WHERE schedule_id = ? AND timing = ?",
        (schedule_id, timing),
    )
    return rows[0][0] if rows else None


def move_cursor(schedule_id: str, timing: str, to: float) -> Script[None]:
    yield Sql(
        """INSERT INTO schedules (schedule_id, timing, handled_until) VALUES (?, ?, ?)
           ON CONFLICT (schedule_id, timing)
           DO UPDATE SET handled_until = excluded.handled_until""",
        (schedule_id, timing, to),
    )


def open_task_id(schedule_id: str) -> Script[str | None]:
    rows = yield Sql(
        f"SELECT task_id FROM firings WHERE schedule_id = ? AND {_IS_OPEN} ORDER BY due_at LIMIT 1",
        (schedule_id,),
    )
    return rows[0][0] if rows else None


def add(schedule_id: str, new: Sequence[FiringRow]) -> Script[None]:
    yield SqlValues("INSERT INTO firings {values} ON CONFLICT DO NOTHING", new)
    yield Sql(
        f"""DELETE FROM firings WHERE schedule_id = ? AND NOT {_IS_OPEN} AND due_at <= (
                SELECT due_at FROM firings WHERE schedule_id = ?
                ORDER BY due_at DESC LIMIT 1 OFFSET {KEPT})""",
        (schedule_id, schedule_id),
    )


def due() -> Script[list[FiringRow]]:
    rows = yield Sql("SELECT * FROM firings WHERE outcome = 'due' ORDER BY due_at")
    return [FiringRow(*row) for row in rows]


def settle(firing: FiringRow) -> Script[None]:
    yield Sql(
        """UPDATE firings SET outcome = ?, reason = ?, task_id = ?
           WHERE schedule_id = ? AND due_at = ? AND outcome = 'due'""",
        (*firing[2:], *firing[:2]),
    )


def latest(schedule_id: str) -> Script[list[tuple[FiringRow, str | None]]]:
    """Newest first, each with its task's state."""
    rows = yield Sql(
        """SELECT firings.*, tasks.state FROM firings LEFT JOIN tasks USING (task_id)
           WHERE schedule_id = ? ORDER BY due_at DESC LIMIT ?""",
        (schedule_id, 2 * KEPT),
    )
    return [(FiringRow(*row[:-1]), row[-1]) for row in rows]


def forget_after(schedule_id: str, moment: float) -> Script[None]:
    yield Sql("DELETE FROM firings WHERE schedule_id = ? AND due_at > ?", (schedule_id, moment))


def forget_all_but(
    timings: Sequence[Row], schedule_ids: Sequence[str], *, keeps_absent: bool
) -> Script[None]:
    """A schedule that comes back, or gets other times, starts from then and has missed nothing."""
    for row in (yield Sql("SELECT schedule_id, timing FROM schedules")):
        if tuple(row) not in timings and (row[0] in schedule_ids or not keeps_absent):
            yield Sql("DELETE FROM schedules WHERE schedule_id = ? AND timing = ?", tuple(row))
    for (schedule_id,) in (yield Sql("SELECT DISTINCT schedule_id FROM firings")):
        if schedule_id not in schedule_ids and not keeps_absent:
            yield Sql("DELETE FROM firings WHERE schedule_id = ?", (schedule_id,))
