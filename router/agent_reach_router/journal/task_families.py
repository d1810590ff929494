"""Listing tasks as A2A asks: by several states and a range of ids, the last changed first.

No index has that order, since every task would pay for it. A page sorts all the tasks that match.
"""

from collections.abc import Collection
from typing import NamedTuple

from agent_reach_router.journal import task_reads
from agent_reach_router.journal.pages import SIZE, Position, within_page
from agent_reach_router.journal.script import Row, Script, Sql

# Counting reads every row that it counts.
_MAX_COUNT = 10_000
# A time that was shown to a client has been rounded to this.
_ROUNDING_SEC = 1e-6
# Every change adds an event.
_CHANGED_AT = """coalesce(finished_at, (SELECT at FROM events WHERE events.task_id = tasks.task_id
                                        ORDER BY seq DESC LIMIT 1), created_at)"""


class Family(NamedTuple):
    identity_id: str | None = None
    states: Collection[str] = ()
    id_ranges: Collection[tuple[str, str]] = ()  # each from its first id to its last
    changed_since: float | None = None


class Listing(NamedTuple):
    records: list[tuple[Row, float]]  # each with its mask, and when it last changed
    next: Position | None
    total: int


def page(family: Family, before: Position | None, limit: int) -> Script[Listing]:
    where, values = _conditions(family)
    [(total,)] = yield Sql(
        f"SELECT count(*) FROM (SELECT 1 FROM tasks WHERE {where} LIMIT {_MAX_COUNT}) counted",
        values,
    )
    if before:
        where, values = f"{where} AND ({_CHANGED_AT}, task_id) < (?, ?)", [*values, *before]
    found = yield Sql(
        f"""SELECT (SELECT {SIZE} FROM tasks WHERE task_id = latest.task_id), at, task_id
            FROM (SELECT {_CHANGED_AT} AS at, task_id FROM tasks WHERE {where}
                  ORDER BY 1 DESC, 2 DESC LIMIT ?) latest
            ORDER BY at DESC, task_id DESC""",
        [*values, limit + 1],
    )
    if not (shown := [Position(*row[1:]) for row in within_page(found, limit)]):
        return Listing([], None, total)
    rows = yield from task_reads.records([each.id for each in shown])
    records = [(row, at) for row, (at, _) in zip(rows, shown, strict=True)]
    return Listing(records, shown[-1] if len(found) > len(shown) else None, total)


def changed_at(task_id: str) -> Script[float | None]:
    rows = yield Sql(f"SELECT {_CHANGED_AT} FROM tasks WHERE task_id = ?", (task_id,))
    return rows[0][0] if rows else None


def _conditions(family: Family) -> tuple[str, Row]:
    tests: list[tuple[str, Row]] = [("TRUE", [])]
    if family.identity_id is not None:
        tests.append(("identity_id = ?", [family.identity_id]))
    if family.states:
        tests.append(("state IN ?", [list(family.states)]))
        if "succeeded" not in family.states:  # the condition of the index on states
            tests.append(("state <> 'succeeded'", []))
    if ranges := family.id_ranges:
        within = " OR ".join("task_id BETWEEN ? AND ?" for _ in ranges)
        tests.append((f"({within})", [end for ends in ranges for end in ends]))
    if family.changed_since is not None:
        tests.append((f"{_CHANGED_AT} >= ?", [family.changed_since - _ROUNDING_SEC]))
    return " AND ".join(test for test, _ in tests), [each for _, values in tests for each in values]
