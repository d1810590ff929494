"""Reading calls."""

from typing import NamedTuple

from agent_reach_router.journal import pages, values
from agent_reach_router.journal.call_writes import CallRow
from agent_reach_router.journal.pages import AnyOf, Position, Where, Window, first_column
from agent_reach_router.journal.records import CALLS, tree_is_open
from agent_reach_router.journal.script import Script, Sql

_COLUMNS = ", ".join(CallRow._fields)
_REPEATS = "(SELECT sum(count) FROM call_repeats WHERE call_repeats.call_id = calls.call_id)"
# A partial index is used only by a query that repeats its condition.
_IN_STATE_INDEX = "state <> 'delivered'"


class WholeRow(NamedTuple):
    row: CallRow
    repeats: int
    digests: set[str]  # of its large values


def one(call_id: str) -> Script[WholeRow | None]:
    return next(iter((yield from _some([call_id]))), None)


def page(
    filters: list[AnyOf], window: Window, limit: int
) -> Script[tuple[list[WholeRow], Position | None]]:
    """In the window's order, and where the next page starts."""
    found, last = yield from pages.page("calls", "call_id", filters, window, limit)
    rows = yield from _some([each.id for each in found])
    return rows[::-1] if window.oldest_first else rows, last


def held_for(actions: list[str]) -> Where:
    """The calls to one of these actions that are held for approval."""
    test = f"state = 'awaiting_approval' AND {_IN_STATE_INDEX} AND held_action IN ?"
    return Where("calls", test, [actions])


def possible_repeats(tree: str) -> Script[list[str]]:
    rows = yield Sql(
        "SELECT call_id FROM calls WHERE tree = ? AND hold_kind = 'possible_repeat'", (tree,)
    )
    return [row[0] for row in rows]


def ended_and_older_than(cutoff: float) -> Script[list[str]]:
    return first_column(
        f"""SELECT call_id FROM calls WHERE created_at < ? AND owner IS NULL AND hold_kind IS NULL
            AND NOT {tree_is_open("coalesce(calls.tree_id, calls.task_id)")} ORDER BY created_at""",
        cutoff,
    )


def _some(call_ids: list[str]) -> Script[list[WholeRow]]:
    if not call_ids:
        return []
    rows = yield Sql(
        f"""SELECT {_COLUMNS}, {_REPEATS} FROM calls WHERE call_id IN ?
            ORDER BY created_at DESC, call_id DESC""",
        [call_ids],
    )
    found = []
    for *columns, repeats in rows:
        row = CallRow(*columns)
        whole, digests = yield from values.read(
            CALLS.subject(row.call_id), (row.delivery, row.record)
        )
        row = row._replace(delivery=whole[0], record=whole[1])
        found.append(WholeRow(row, int(repeats or 0), digests))
    return found
