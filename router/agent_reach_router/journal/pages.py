"""Reading a bounded part of a table."""

from typing import Any, NamedTuple

from agent_reach_router.journal.script import MAX_BATCH, Row, Script, Sql

# A page ends early once it holds this much, so that large records cannot exhaust memory.
_PAGE_BYTES = 8 * 1024 * 1024


class Position(NamedTuple):
    """A row's place in a listing."""

    created_at: float
    id: str


def first_column(select: str, *params: Any) -> Script[list[str]]:
    rows = yield Sql(f"{select} LIMIT {MAX_BATCH}", params)
    return [row[0] for row in rows]


def within_page(rows: list[Row], limit: int) -> list[Row]:
    """Each row starts with its size."""
    total = 0
    for count, row in enumerate(rows[:limit], 1):
        total += row[0]
        if total >= _PAGE_BYTES:
            return rows[:count]
    return rows[:limit]
