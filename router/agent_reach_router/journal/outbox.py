"""Webhooks waiting to be sent. Each is committed with the change that it tells of."""

from collections.abc import Sequence
from typing import NamedTuple

from agent_reach_router.journal.script import Script, Sql, SqlValues, marks


class Message(NamedTuple):
    message_id: str
    url: str
    body: bytes
    tries: int = 0


def add(messages: Sequence[Message]) -> Script[None]:
    yield SqlValues(
        """INSERT INTO outbox (message_id, url, body, tries, due_at)
           SELECT *, unix_now() FROM ({values}) AS new""",
        messages,
    )


def any_due(url: str) -> Script[bool]:
    rows = yield Sql("SELECT 1 FROM outbox WHERE url = ? AND due_at <= unix_now() LIMIT 1", (url,))
    return bool(rows)


def claim_due(url: str, limit: int, for_sec: float) -> Script[list[Message]]:
    """Other routers leave these alone for `for_sec`; if this one dies, they then take over."""
    rows = yield Sql(
        """UPDATE outbox SET due_at = unix_now() + ?, tries = tries + 1
           WHERE message_id IN (SELECT message_id FROM outbox
                                WHERE url = ? AND due_at <= unix_now() ORDER BY due_at LIMIT ?)
           RETURNING message_id, url, body, tries""",
        (for_sec, url, limit),
    )
    return sorted(Message(*row) for row in rows)


def postpone(message_id: str, by_sec: float) -> Script[None]:
    yield Sql(
        "UPDATE outbox SET due_at = unix_now() + ? WHERE message_id = ?", (by_sec, message_id)
    )


def remove(message_id: str) -> Script[None]:
    yield Sql("DELETE FROM outbox WHERE message_id = ?", (message_id,))


def remove_unwanted(urls: Sequence[str], overdue_sec: float) -> Script[None]:
    """Drop what no router has tried for a long time, because its URL has left the settings."""
    wanted = f"AND url NOT IN ({marks(urls)})" if urls else ""
    yield Sql(f"DELETE FROM outbox WHERE due_at < unix_now() - ? {wanted}", (overdue_sec, *urls))
