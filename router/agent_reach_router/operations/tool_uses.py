"""A hop's calls and sub-tasks whose answers a model may not have read.

A client that gives up on a tool tells its model that the tool failed, and need not tell us. So a
use is promised from its start, and is outstanding from `unread_at` until it is answered in time.
The rows that it has made outstanding carry that very time, which tells them from those that failed.
"""

from agent_reach_router.journal import call_reads, task_writes
from agent_reach_router.journal.script import Script, Sql

_USE = "task_id = ? AND ref = ?"


def begin(task_id: str, ref: str, router_id: str) -> Script[None]:
    yield Sql(f"UPDATE operations SET is_promised = 1, is_awaited = 1 WHERE {_USE}", (task_id, ref))
    yield from _make_outstanding(task_id, ref)  # asking for it again has undone that
    yield from task_writes.wake([task_id], router_id)


def mark_unread(task_id: str, ref: str) -> Script[None]:
    yield Sql(
        f"""UPDATE operations SET unread_at = unix_now()
            WHERE {_USE} AND is_promised = 1 AND unread_at = 0""",
        (task_id, ref),
    )
    yield from _make_outstanding(task_id, ref)


def give_up_all(task_id: str) -> Script[None]:
    """The client has cancelled one of them, by an id that only it knows."""
    rows = yield Sql(
        """UPDATE operations SET is_awaited = 0
           WHERE task_id = ? AND is_promised = 1 AND state = 'pending' RETURNING ref""",
        (task_id,),
    )
    for (ref,) in rows:
        yield from mark_unread(task_id, ref)


def mark_read(task_id: str, ref: str, tree: str) -> Script[None]:
    """Not if a repeat is held meanwhile: that suggests that the client did not wait."""
    rows = yield Sql(
        f"SELECT scope, key, unread_at FROM operations WHERE {_USE} AND is_awaited = 1",
        (task_id, ref),
    )
    for scope, key, unread_at in rows:
        if unread_at and (yield from call_reads.possible_repeats(tree)):
            continue
        if unread_at:
            for test, params in _rows_of(scope, key, ref):
                yield Sql(
                    f"UPDATE side_effects SET failed_at = NULL WHERE {test} AND failed_at = ?",
                    (*params, unread_at),
                )
        yield Sql(
            """UPDATE operations SET is_promised = 0, is_awaited = 0, unread_at = 0
               WHERE scope = ? AND key = ?""",
            (scope, key),
        )


def _make_outstanding(task_id: str, ref: str) -> Script[None]:
    rows = yield Sql(
        f"SELECT scope, key, unread_at FROM operations WHERE {_USE} AND unread_at > 0",
        (task_id, ref),
    )
    for scope, key, unread_at in rows:
        for test, params in _rows_of(scope, key, ref):
            yield Sql(
                f"UPDATE side_effects SET failed_at = ? WHERE {test} AND failed_at IS NULL",
                (unread_at, *params),
            )


def _rows_of(scope: str, key: str, ref: str) -> list[tuple[str, tuple[str, ...]]]:
    """If it is a call, and if it is a sub-task."""
    return [("call_id = ?", (ref,)), ("scope = ? AND branch = ? AND branch <> ''", (scope, key))]
