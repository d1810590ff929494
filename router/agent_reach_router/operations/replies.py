"""The replies of models that a hop has been given. A later attempt that asks the same gets them.

A reply is found by the digest of its request, and by a count, since the same request twice in one
attempt is two. Its `ref` names the request in flight, with its router. It has `failed` set until
the handler asks for something else: if the handler raises first, that reply may be the cause.
Its `content` is `unread` while no client has had it, and `hung` once it is not to be joined.
Its `unread_at` is when a client joined it that has since given up.
"""

import math
from typing import Literal, NamedTuple

from agent_reach_router.journal import values
from agent_reach_router.journal.records import TASKS
from agent_reach_router.journal.routers import LIVE_ROUTERS
from agent_reach_router.journal.script import MAX_BATCH, Row, Script, Sql, SqlValues
from agent_reach_router.operations.operation import Operation
from agent_reach_router.operations.side_effects import Level

_PREFIX = "model "
_OF_HOP = f"scope = ? AND key > '{_PREFIX}' AND key < '{_PREFIX}~'"
_LIKE_IT = "FROM operations WHERE scope = ? AND key > ? AND key < ?"
_SELECT = "SELECT key, state, ref, content"


class Found(NamedTuple):
    key: str
    state: Literal["kept", "in_flight", "missing"]


class Ended(NamedTuple):
    ref: str
    reply: bytes | None  # None if there is none to keep
    is_unread: bool


def prefix_of(content: str) -> str:
    return f"{_PREFIX}{content} "


def ref_of(router_id: str, request_id: str) -> str:
    return f"{router_id} {request_id}"


def find(wanted: Operation, *, is_client_retry: bool, is_repeat: bool) -> Script[Found]:
    """`wanted.key` is a prefix, unless this request has found its place before."""
    rows, like_it = [], (wanted.scope, wanted.key, f"{wanted.key}~")
    if not wanted.key.endswith(" "):
        rows = yield Sql(f"{_SELECT} FROM operations WHERE scope = ? AND key = ?", like_it[:2])
        return (yield from _judge(rows[0])) if rows else Found(wanted.key, "missing")
    if is_client_retry:  # of one that has failed, or else is in flight, or else came too late
        rows = yield Sql(
            f"""{_SELECT} {_LIKE_IT} AND attempt = ?
                ORDER BY state = 'failed' DESC, ref <> '' DESC, key DESC LIMIT 1""",
            (*like_it, wanted.attempt),
        )
    if is_repeat and not rows:  # a handler that asked again went on from the reply that it got
        rows = yield Sql(
            f"""{_SELECT} {_LIKE_IT} AND attempt <> ?
                ORDER BY state = 'failed', state = 'pending' OR content = 'unread', key LIMIT 1""",
            (*like_it, wanted.attempt),
        )
    if rows:
        return (yield from _judge(rows[0]))
    last = yield Sql(f"SELECT key {_LIKE_IT} ORDER BY key DESC LIMIT 1", like_it)
    return Found(f"{wanted.key}{int(last[0][0][-8:]) + 1 if last else 1:08}", "missing")


def take(wanted: Operation) -> Script[bytes | None]:
    """The attempt has asked for it. Returns the reply, if that has come."""
    [(result,)] = yield Sql(
        """UPDATE operations
           SET attempt = ?, task_id = ?, root_task_id = ?, begun_at = unix_now(), content = '',
               state = CASE WHEN state = 'failed' THEN 'pending' ELSE state END
           WHERE scope = ? AND key = ? RETURNING result""",
        (wanted.attempt, wanted.task_id, wanted.root_task_id, wanted.scope, wanted.key),
    )
    return (yield from values.read_one(TASKS.subject(wanted.tree_id), result)) if result else None


def move_on(level: Level) -> Script[None]:
    """Failed calls stay as they are: that a model has read of one does not make it permanent."""
    yield Sql(
        """UPDATE operations SET failed = 0
           WHERE scope = ? AND attempt = ? AND failed = 1 AND kind = 'model'""",
        (level.scope, level.attempt),
    )


def has_diverged(level: Level) -> Script[bool]:
    """Whether this attempt's first new request leaves earlier replies unused."""
    rows = yield Sql(
        f"""SELECT DISTINCT first_attempt = ? FROM operations WHERE {_OF_HOP}
            AND (first_attempt = ? OR (attempt <> ? AND state = 'completed' AND content = ''))""",
        (level.attempt, level.scope, level.attempt, level.attempt),
    )
    return [bool(row[0]) for row in rows] == [False]


def end(ended: list[Ended]) -> Script[None]:
    yield SqlValues(
        """UPDATE operations
           SET state = ?, result = ?, content = ?, ref = '', failed = 1, begun_at = unix_now()
           WHERE ref = ?""",
        [
            ("completed" if it.reply else "failed", it.reply, "unread" * it.is_unread, it.ref)
            for it in ended
        ],
    )


def in_flight(task_id: str) -> Script[list[str]]:
    rows = yield Sql(
        "SELECT ref FROM operations WHERE task_id = ? AND state = 'pending' AND kind = 'model'",
        (task_id,),
    )
    return [row[0] for row in rows]


def abandoned() -> Script[list[Row]]:
    """The `ref`, task and tree of requests whose router's lease has lapsed."""
    rows = yield Sql(
        f"""SELECT ref, task_id, tree_id FROM operations WHERE kind = 'model' AND state = 'pending'
            AND NOT EXISTS ({LIVE_ROUTERS} AND ref LIKE router_id || ' %') LIMIT {MAX_BATCH // 2}"""
    )
    return rows


def give_up(refs: list[str]) -> Script[set[str]]:
    """Returns their tasks. The `ref` stays: a router that was only frozen may yet bring a reply."""
    rows = yield Sql(
        """UPDATE operations SET state = 'failed' WHERE ref IN ? AND state = 'pending'
           RETURNING task_id""",
        [refs],
    )
    return {row[0] for row in rows}


def mark_joined_in_vain(joined: Operation, since: float) -> Script[None]:
    yield Sql(
        "UPDATE operations SET unread_at = ? WHERE scope = ? AND key = ? AND ref <> ''",
        (since, joined.scope, joined.key),
    )


def waited_for_in_vain(task_ids: dict[str, str]) -> Script[dict[str, float]]:
    """Takes the task that began each `ref`. Gives since when, or infinity if that has ended."""
    joined = yield Sql(
        "SELECT ref, unread_at FROM operations WHERE ref IN ? AND unread_at > 0", [[*task_ids]]
    )
    rows = yield Sql(
        "SELECT task_id FROM tasks WHERE task_id IN ? AND finished_at IS NOT NULL",
        [[*task_ids.values()]],
    )
    ended = {row[0] for row in rows}
    found = {row[0]: row[1] for row in joined}
    return found | {ref: math.inf for ref, task_id in task_ids.items() if task_id in ended}


def mark_hung(ref: str) -> Script[bool]:
    """False if it has ended meanwhile."""
    rows = yield Sql("UPDATE operations SET content = 'hung' WHERE ref = ? RETURNING key", (ref,))
    return bool(rows)


def forget_last(level: Level) -> Script[None]:
    """The handler has raised. A reply that it never had cannot be the cause, and an error from the
    provider would explain it better.
    """
    last = "FROM operations WHERE scope = ? AND attempt = ? AND failed = 1 AND kind = 'model'"
    yield Sql(
        f"""DELETE {last} AND content <> 'unread'
            AND NOT EXISTS (SELECT 1 {last} AND state = 'failed')""",
        [level.scope, level.attempt] * 2,
    )


def forget_since(level: Level, seconds: float) -> Script[None]:
    """They are a finished step's. A later step that asks the same means to ask anew."""
    yield Sql(
        f"""DELETE FROM operations WHERE {_OF_HOP} AND attempt = ? AND state = 'completed'
            AND begun_at > unix_now() - ?""",
        (level.scope, level.attempt, seconds),
    )


def _judge(row: Row) -> Script[Found]:
    key, state, ref, content = row
    if state == "completed":
        return Found(key, "kept")
    if content == "hung":
        return Found(key, "missing")
    is_live = ref and (yield Sql(f"{LIVE_ROUTERS} AND router_id = ?", [ref.partition(" ")[0]]))
    return Found(key, "in_flight" if is_live else "missing")
