"""Reading and writing operations."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import astuple

from agent_reach.protocol import codec
from agent_reach.protocol.tasks import Hold
from agent_reach_router.journal import task_writes, values
from agent_reach_router.journal.records import CALLS, TASKS
from agent_reach_router.journal.script import Row, Script, Sql, SqlValues
from agent_reach_router.journal.values import Values
from agent_reach_router.operations.operation import Blocked, Kind, Operation, State, Waits

_FIELDS = Operation.__struct_fields__
_COLUMNS = (*_FIELDS, "hold_id")
_PUT = f"""INSERT INTO operations ({", ".join(_COLUMNS)}) {{values}} ON CONFLICT (scope, key)
           DO UPDATE SET {", ".join(f"{each} = excluded.{each}" for each in _COLUMNS[2:])}"""
_CANCEL = "UPDATE operations SET state = 'cancelled', blocked = 0, hold = NULL, hold_id = NULL"
_PENDING = "operations WHERE task_id = ? AND state = 'pending'"


def subject(tree: str) -> str:
    """All writes to a tree, and to its retries, take turns under the subject of its first root."""
    return TASKS.subject(tree.partition(" ")[0])


def holder_of(kind: str, ref: str, root_task_id: str) -> str:
    """Of the large values in an operation. A call's hold refers to those of the call."""
    return CALLS.subject(ref) if kind == "call" else TASKS.subject(root_task_id)


def find(scope: str, key: str) -> Script[Operation | None]:
    return next(iter((yield from _select("scope = ? AND key = ?", scope, key))), None)


def own(task_id: str) -> Script[dict[str, Operation]]:
    return {each.key: each for each in (yield from _select("scope = ?", task_id))}


def referring_to(call_id: str) -> Script[list[Operation]]:
    return _select("ref = ? AND kind = 'call'", call_id)


def with_hold(hold_id: str) -> Script[list[Operation]]:
    """More than one, if several hops wait for the same call."""
    return _select("hold_id = ?", hold_id)


def waits(task_id: str, wake_count: int, *, is_orphan: bool) -> Script[Waits]:
    most = yield Sql(
        f"SELECT blocked FROM {_PENDING} AND kind = 'subtask' ORDER BY blocked DESC LIMIT 1",
        (task_id,),
    )
    oldest = yield Sql(
        f"""SELECT ref, hold FROM {_PENDING} AND kind = 'call' AND blocked = {Blocked.HELD}
            ORDER BY hold_id LIMIT 1""",
        (task_id,),
    )
    hold = None
    for call_id, stored in oldest:
        hold = codec.from_json((yield from values.read_one(CALLS.subject(call_id), stored)), Hold)
    return Waits(wake_count, Blocked(most[0][0]) if most else None, hold, is_orphan)


def pending(task_id: str) -> Script[dict[str, int]]:
    """What each sub-task and call that has not ended waits for."""
    rows = yield Sql(f"SELECT ref, blocked FROM {_PENDING} AND kind <> 'hold'", (task_id,))
    return {row[0]: row[1] for row in rows}


def row_of(operation: Operation, encoder: Values | None = None) -> Row:
    """Without an `encoder`, the large values of its hold are a call's, and stored already."""
    *plain, hold, result = astuple(operation)
    encode = (encoder or Values()).encode
    return (
        *plain,
        hold and encode(hold),
        None if result is None else encode(result),
        hold and hold.hold_id,
    )


def put(rows: Sequence[Row]) -> Script[None]:
    yield SqlValues(_PUT, rows)


def update(
    kind: Kind,
    ref: str,
    state: State,
    blocked: Blocked = Blocked.NO,
    hold: Hold | None = None,
    *,
    reopens: bool = True,
) -> Script[set[str]]:
    """A sub-task or a call has changed. Returns the tasks that have asked for it, to be woken."""
    rows = yield Sql(
        f"""UPDATE operations SET state = ?, blocked = ?, hold = ?, hold_id = ?
                {", failed = 1" if state == "failed" else ""}
            WHERE ref = ? AND kind = ? {"" if reopens else "AND state = 'pending'"}
            RETURNING task_id""",
        (state, blocked.value, hold and Values().encode(hold), hold and hold.hold_id, ref, kind),
    )
    return {row[0] for row in rows}


def abandon(task_id: str) -> Script[None]:
    """Its task has ended, so its sub-tasks are to be cancelled and its held calls discarded."""
    yield from _release_calls(task_id, "TRUE")
    yield Sql(f"{_CANCEL} WHERE task_id = ? AND state = 'pending'", (task_id,))
    yield from task_writes.wake_orphans(task_id)


def abandon_possible_repeats(task_id: str) -> Script[None]:
    """Their hop has ended."""
    call_ids = yield from _release_calls(task_id, "hold_kind = 'possible_repeat'")
    if call_ids:
        yield Sql(f"{_CANCEL} WHERE task_id = ? AND ref IN ?", (task_id, call_ids))


def move_on(scope: str, attempt: int) -> Script[None]:
    """The attempt asks for something, so it has got past the failures that it has met."""
    yield Sql(
        """UPDATE operations SET failed = 0, passed = passed + 1, replayed = replayed + 1
           WHERE scope = ? AND attempt = ? AND failed = 1""",
        (scope, attempt),
    )


def adopt(operation: Operation, task_id: str) -> Script[None]:
    yield Sql(
        "UPDATE operations SET task_id = ? WHERE scope = ? AND key = ?",
        (task_id, operation.scope, operation.key),
    )


def redirect(call_id: str, to_call_id: str) -> Script[None]:
    yield Sql(
        "UPDATE operations SET ref = ? WHERE ref = ? AND kind = 'call'", (to_call_id, call_id)
    )


def _release_calls(task_id: str, condition: str) -> Script[list[str]]:
    rows = yield Sql(
        f"""UPDATE calls SET due_at = 0 WHERE {condition} AND call_id IN (
                SELECT ref FROM {_PENDING} AND kind = 'call' AND blocked = {Blocked.HELD})
            RETURNING call_id""",
        (task_id,),
    )
    return [row[0] for row in rows]


def _select(condition: str, *params: Any) -> Script[list[Operation]]:
    rows = yield Sql(
        f"SELECT {', '.join(_FIELDS)} FROM operations WHERE {condition} ORDER BY attempt, hold_id",
        params,
    )
    found = []
    for *plain, hold, result in rows:
        operation = Operation(**dict(zip(_FIELDS, plain, strict=False)))
        holder = holder_of(operation.kind, operation.ref, operation.root_task_id)
        (hold, result), _ = yield from values.read(holder, [hold or b"null", result or b"null"])
        operation.hold = codec.from_json(hold, Hold) if hold != b"null" else None
        operation.result = codec.from_json(result, object)
        found.append(operation)
    return found
