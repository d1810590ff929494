"""Reading a bounded part of a table."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from agent_reach_router.journal.script import MAX_BATCH, Row, Script, Sql

# A page ends early once it holds this much, so that large records cannot exhaust memory.
PAGE_BYTES = 8 * 1024 * 1024
_PROBE_ROWS = 1000
SIZE = "length(record) + value_bytes"


class Position(NamedTuple):
    """A row's place in a listing."""

    created_at: float
    id: str


class Filter(NamedTuple):
    """The rows of a table that pass a test. An index should hold them in the order of their age."""

    table: str
    test: str
    params: Row = ()


def newest(
    table: str,
    id_column: str,
    filters: list[Filter],
    since: float | None,
    before: Position | None,
    limit: int,
) -> Script[tuple[list[str], Position | None]]:
    """The ids of the rows that pass every filter, newest first, and where the next page starts."""
    lead, *others = (yield from _rarest_first(filters)) or [Filter(table, "TRUE")]
    same_row = f"also.created_at = walked.created_at AND also.{id_column} = walked.{id_column}"
    tests: list[tuple[str, Row]] = [(lead.test, lead.params)]
    for other, test, params in others:
        tests.append((f"EXISTS (SELECT 1 FROM {other} also WHERE {test} AND {same_row})", params))
    if since is not None:
        tests.append(("created_at >= ?", [since]))
    if before is not None:
        tests.append((f"(created_at, {id_column}) < (?, ?)", before))
    found = yield Sql(
        f"""SELECT (SELECT {SIZE} FROM {table} WHERE {id_column} = walked.{id_column}),
            created_at, {id_column} FROM {lead.table} walked
            WHERE {" AND ".join(test for test, _ in tests)}
            ORDER BY created_at DESC, {id_column} DESC LIMIT ?""",
        [*(value for _, values in tests for value in values), limit + 1],
    )
    shown = [Position(*row[1:]) for row in within_page(found, limit)]
    return [each.id for each in shown], shown[-1] if len(found) > len(shown) else None


def _rarest_first(filters: list[Filter]) -> Script[list[Filter]]:
    """SQLite does not know which value is rare. It is the one whose rows reach furthest back."""
    if len(filters) < 2:
        return filters
    reaches = []
    for table, test, params in filters:
        rows = yield Sql(
            f"""SELECT created_at FROM {table} WHERE {test}
                ORDER BY created_at DESC LIMIT 1 OFFSET {_PROBE_ROWS}""",
            params,
        )
        reaches.append(rows[0][0] if rows else 0.0)
    return [each for _, each in sorted(zip(reaches, filters, strict=True))]


def first_column(select: str, *params: Any) -> Script[list[str]]:
    rows = yield Sql(f"{select} LIMIT {MAX_BATCH}", params)
    return [row[0] for row in rows]


def within_page(rows: Sequence[Row], limit: int) -> list[Row]:
    """Each row starts with its size."""
    total = 0
    for count, row in enumerate(rows[:limit], 1):
        total += row[0]
        if total >= PAGE_BYTES:
            return [*rows[:count]]
    return [*rows[:limit]]
