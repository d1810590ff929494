"""Listing tasks by several states and by a range of ids, with a count, as A2A asks for them."""

from collections.abc import Collection
from typing import NamedTuple

from agent_reach_router.journal.pages import Position, within_page
from agent_reach_router.journal.script import Row, Script, Sql

# Counting reads every row that it counts.
_MAX_COUNT = 10_000


class Family(NamedTuple):
    identity_id: str | None = None
    states: Collection[str] = ()
    id_ranges: Collection[tuple[str, str]] = ()  # each from its first id to its last
    open_at: float | None = None  # those that had not finished before this time


class Listing(NamedTuple):
    records: list[Row]  # each with its mask, newest first
    next: Position | None
    total: int


def page(family: Family, before: Position | None, limit: int) -> Script[Listing]:
    where, values = _conditions(family)
    [(total,)] = yield Sql(
        f"SELECT count(*) FROM (SELECT 1 FROM tasks WHERE {where} LIMIT {_MAX_COUNT}) counted",
        values,
    )
    if before:
        where, values = f"{where} AND (created_at, task_id) < (?, ?)", [*values, *before]
    found = yield Sql(
        f"""SELECT length(record), created_at, task_id FROM tasks WHERE {where}
            ORDER BY created_at DESC, task_id DESC LIMIT ?""",
        [*values, limit + 1],
    )
    if not (shown := [Position(*row[1:]) for row in within_page(found, limit)]):
        return Listing([], None, total)
    rows = yield Sql(
        "SELECT record, mask FROM tasks WHERE task_id IN ? ORDER BY created_at DESC, task_id DESC",
        [[position.id for position in shown]],
    )
    return Listing(rows, shown[-1] if len(found) > len(shown) else None, total)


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
    if family.open_at is not None:
        tests.append(("(finished_at IS NULL OR finished_at >= ?)", [family.open_at]))
    return " AND ".join(test for test, _ in tests), [each for _, values in tests for each in values]
