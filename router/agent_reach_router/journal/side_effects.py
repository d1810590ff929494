"""The unsafe calls of a tree, listed under every hop that could come to replace them.

A call has a row at its own hop and one at each hop above, which says by which attempt it got there.
Asking for the call again, or rejoining the sub-task that made it, moves the row to the new attempt.
So the calls that are outstanding to an attempt are those whose rows belong to another, and an index
finds them without reading the rest of a large tree.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from agent_reach_router.journal.script import Script, Sql, SqlValues

MAX_SHOWN = 20


class Level(Struct, frozen=True, array_like=True):
    """One hop on the way from a tree's root down to a call."""

    scope: str  # the hop; a retry of its task keeps it
    attempt: int
    branch: str = ""  # the key of the sub-task that leads on; empty at the call's own hop


class SideEffect(NamedTuple):
    call_id: str
    action: str | None  # with its target; None for a call that is safe to repeat
    request_id: str | None
    content: str


class Vantage(NamedTuple):
    """A level as it stands now. Work that one attempt has asked for is no rival to itself."""

    scope: str
    branch: str
    attempt: int
    first_attempt: int
    begun_at: float = math.inf


def subject(tree: str) -> str:
    return f"tree {tree}"


def vantages(levels: Sequence[Level]) -> Script[list[Vantage]]:
    """A sub-task counts for the attempt that last rejoined it."""
    found = []
    for level in levels:
        rows = level.branch and (
            yield Sql(
                """SELECT attempt, first_attempt, begun_at FROM operations
                   WHERE scope = ? AND key = ?""",
                (level.scope, level.branch),
            )
        )
        asked_by = rows[0] if rows else (level.attempt, level.attempt)
        found.append(Vantage(level.scope, level.branch, *asked_by))
    return found


def outstanding(tree: str, seen_from: list[Vantage], new: SideEffect) -> Script[list[SideEffect]]:
    """Those that `new` may repeat, the closest first: none with another name and content."""
    here = "scope = ? AND action = ?"
    rows_where = (
        f"SELECT call_id, request_id, content, 0 AS in_doubt FROM side_effects WHERE {here}"
    )
    found: dict[str, SideEffect] = {}
    for each in seen_from:
        place, attempts = (each.scope, new.action), [each.attempt, each.first_attempt]
        own_branch = each.branch or None
        rows = yield Sql(
            f"""SELECT call_id, request_id, content FROM (
                    {rows_where} AND is_latest = 1 AND attempt < ?
                    UNION {rows_where} AND is_latest = 1 AND attempt > ?
                    UNION {rows_where} AND failed_at <= ?
                    UNION SELECT calls.call_id, request_id, content, 1 FROM calls
                        CROSS JOIN side_effects WHERE side_effects.call_id = calls.call_id
                        AND {here} AND tree = ? AND effect = 'perhaps_applied' AND created_at <= ?
                        AND coalesce(branch <> ?, TRUE)
                ) AS rival
                WHERE call_id <> ? AND (content = ? OR coalesce(request_id = ?, TRUE))
                AND EXISTS (SELECT 1 FROM calls WHERE calls.call_id = rival.call_id AND (
                    effect IN ('applied', 'perhaps_applied')
                    OR state IN ('running', 'awaiting_approval')))
                AND (in_doubt = 1 OR NOT EXISTS (
                    SELECT 1 FROM side_effects WHERE scope = ? AND call_id = rival.call_id AND (
                        branch = ? OR ((attempt IN ? OR first_attempt IN ?)
                                       AND coalesce(failed_at > ?, TRUE)))))
                ORDER BY content = ? DESC, coalesce(request_id = ?, FALSE) DESC, call_id
                LIMIT {MAX_SHOWN}""",
            [
                *(*place, each.attempt, *place, each.attempt, *place, each.begun_at),
                *(*place, tree, each.begun_at, own_branch),
                *(new.call_id, new.content, new.request_id),
                *(each.scope, own_branch, attempts, attempts, each.begun_at),
                *(new.content, new.request_id),
            ],
        )
        found |= {row[0]: SideEffect(row[0], new.action, *row[1:]) for row in rows}
    return list(found.values())


def last_asked_by(scope: str, call_id: str) -> Script[int | None]:
    """The attempt, if one at this hop has asked for the call itself."""
    rows = yield Sql(
        "SELECT attempt FROM side_effects WHERE scope = ? AND call_id = ? AND branch = ''",
        (scope, call_id),
    )
    return rows[0][0] if rows else None


def add(effect: SideEffect, seen_from: Sequence[Vantage], *, is_new: bool) -> Script[None]:
    """The call has been made, or asked for again, from there."""
    if not is_new:
        yield Sql(
            "UPDATE side_effects SET is_latest = 0 WHERE call_id = ? AND scope IN ?",
            (effect.call_id, [each.scope for each in seen_from]),
        )
    yield SqlValues(
        """INSERT INTO side_effects (call_id, action, request_id, content, scope, branch, attempt,
                                     first_attempt) {values}
           ON CONFLICT (scope, call_id, branch)
           DO UPDATE SET attempt = excluded.attempt, is_latest = 1, failed_at = NULL""",
        [(*effect, *each[:4]) for each in seen_from],
    )


def rejoin(level: Level, *, runs_again: bool) -> Script[None]:
    yield Sql(
        f"""UPDATE side_effects SET attempt = ? {", failed_at = NULL" * runs_again}
            WHERE scope = ? AND branch = ? AND branch <> ''""",
        (level.attempt, level.scope, level.branch),
    )


def end_branch(level: Level, succeeded_by: Sequence[Level] | None, now: float) -> Script[None]:
    """A sub-task has ended. What it did in vain is outstanding to all that is begun from now on.

    That is everything if it did not succeed, and else what its successful attempts did not ask for.
    """
    mark = "UPDATE side_effects SET failed_at = ? WHERE scope = ? AND branch = ? AND branch <> ''"
    if succeeded_by is None:
        yield Sql(mark, (now, level.scope, level.branch))
        return
    yield SqlValues(
        f"""{mark} AND call_id IN (
                SELECT call_id FROM side_effects WHERE scope = ? GROUP BY call_id
                HAVING max(CASE WHEN attempt = ? AND failed_at IS NULL THEN 1 ELSE 0 END) = 0)""",
        [(now, level.scope, level.branch, hop.scope, hop.attempt) for hop in succeeded_by],
    )


def is_relied_on(scope: str, above: Sequence[Level]) -> Script[bool]:
    """Whether work elsewhere in the tree has taken a call under this scope for its own."""
    rows = yield Sql(
        """SELECT 1 FROM side_effects own CROSS JOIN side_effects other
           WHERE own.scope = ? AND other.call_id = own.call_id
           AND other.scope IN ? AND other.branch NOT IN ? LIMIT 1""",
        (scope, [each.scope for each in above], [each.branch for each in above]),
    )
    return bool(rows)


def forget(scopes: list[str]) -> Script[None]:
    """The calls under these have been undone, so making them again repeats nothing."""
    yield Sql(
        """DELETE FROM side_effects
           WHERE call_id IN (SELECT call_id FROM side_effects WHERE scope IN ?)""",
        [scopes],
    )
