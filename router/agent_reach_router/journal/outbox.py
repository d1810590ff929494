"""Webhooks waiting to be sent. Each is committed with the change that it tells of.

A message about a task refers to the task's record, which is not removed until it has been sent. An
open task's record moves on, so each revision that messages tell of is kept, once for all of them.
Its large values stay where they are.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from agent_reach_router.journal import values
from agent_reach_router.journal.pages import SIZE, within_page
from agent_reach_router.journal.records import TASKS
from agent_reach_router.journal.script import Script, Sql, SqlValues


class Message(NamedTuple):
    message_id: str
    url: str
    body: bytes  # with a `task_id`, all but the record
    task_id: str | None = None
    revision: int | None = None  # of that task, unless it has finished
    tries: int = 0


_COLUMNS = ", ".join(Message._fields)


def add(messages: Sequence[Message]) -> Script[None]:
    if messages:
        [(now,)] = yield Sql("SELECT unix_now()")
        rows = [(*message, now) for message in messages]
        yield SqlValues(f"INSERT INTO outbox ({_COLUMNS}, due_at) {{values}}", rows)


def keep_record(task_id: str) -> Script[int | None]:
    """As it stands, for messages to refer to. Returns its revision, or None if it has finished."""
    task = "FROM tasks WHERE task_id = ? AND finished_at IS NULL"
    rows = yield Sql(f"SELECT revision {task}", (task_id,))
    yield Sql(
        f"""INSERT INTO outbox_records SELECT task_id, revision, record {task}
            ON CONFLICT DO NOTHING""",
        (task_id,),
    )
    return rows[0][0] if rows else None


def read_whole(message: Message) -> Script[tuple[bytes, bytes, bytes | None]]:
    """Of a message about a task: its body, the task's record and the task's mask."""
    [(tree_id, stored, mask)] = yield Sql(
        """SELECT coalesce(tree_id, task_id), coalesce((
                   SELECT record FROM outbox_records kept
                   WHERE kept.task_id = tasks.task_id AND kept.revision = ?), record), mask
           FROM tasks WHERE task_id = ?""",
        (message.revision, message.task_id),
    )
    (body, record), _ = yield from values.read(TASKS.subject(tree_id), (message.body, stored))
    return body, record, mask


def any_due(url: str) -> Script[bool]:
    rows = yield Sql("SELECT 1 FROM outbox WHERE url = ? AND due_at <= unix_now() LIMIT 1", (url,))
    return bool(rows)


def claim_due(url: str, limit: int, for_sec: float) -> Script[list[Message]]:
    """Other routers leave these alone for `for_sec`; if this one dies, they then take over.

    Fewer than `limit` if they are very large.
    """
    sizes = yield Sql(
        f"""SELECT length(body) + coalesce((SELECT {SIZE} FROM tasks
                                            WHERE tasks.task_id = outbox.task_id), 0), message_id
            FROM outbox WHERE url = ? AND due_at <= unix_now() ORDER BY due_at LIMIT ?""",
        (url, limit),
    )
    rows = yield Sql(
        f"""UPDATE outbox SET due_at = unix_now() + ?, tries = tries + 1
            WHERE message_id IN ? RETURNING {_COLUMNS}""",
        (for_sec, [row[1] for row in within_page(sizes, limit)]),
    )
    return sorted(Message(*row) for row in rows)


def settle(pauses_sec: Mapping[str, float | None]) -> Script[None]:
    """Each message is due again after its pause. With none, it is done with."""
    done = [key for key, pause_sec in pauses_sec.items() if pause_sec is None]
    later = [(pause_sec, key) for key, pause_sec in pauses_sec.items() if pause_sec is not None]
    gone = yield Sql("DELETE FROM outbox WHERE message_id IN ? RETURNING task_id, revision", [done])
    yield SqlValues(
        """DELETE FROM outbox_records AS kept WHERE task_id = ? AND revision = ? AND NOT EXISTS (
               SELECT 1 FROM outbox WHERE task_id = kept.task_id AND revision = kept.revision)""",
        [*{tuple(row) for row in gone if row[1]}],
    )
    yield SqlValues("UPDATE outbox SET due_at = unix_now() + ? WHERE message_id = ?", later)


def remove_unwanted(urls: list[str], overdue_sec: float) -> Script[None]:
    """Drop what no router has tried for a long time, because its URL has left the settings."""
    yield Sql(
        "DELETE FROM outbox WHERE due_at < unix_now() - ? AND url NOT IN ?", (overdue_sec, urls)
    )
