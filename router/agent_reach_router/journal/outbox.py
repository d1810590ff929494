"""Webhooks waiting to be sent. Each is committed with the change that it tells of."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from agent_reach_router.journal.script import Script, Sql, SqlValues


class Message(NamedTuple):
    message_id: str
    url: str
    body: bytes
    tries: int = 0


def add(messages: Sequence[Message]) -> Script[None]:
    if messages:
        [(now,)] = yield Sql("SELECT unix_now()")
        rows = [(*message, now) for message in messages]
        yield SqlValues("INSERT INTO outbox (message_id, url, body, tries, due_at) {values}", rows)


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


def settle(pauses_sec: Mapping[str, float | None]) -> Script[None]:
    """Each message is due again after its pause. With none, it is done with."""
    done = [key for key, pause_sec in pauses_sec.items() if pause_sec is None]
    later = [(pause_sec, key) for key, pause_sec in pauses_sec.items() if pause_sec is not None]
    yield Sql("DELETE FROM outbox WHERE message_id IN ?", [done])
    yield SqlValues("UPDATE outbox SET due_at = unix_now() + ? WHERE message_id = ?", later)


def remove_unwanted(urls: list[str], overdue_sec: float) -> Script[None]:
    """Drop what no router has tried for a long time, because its URL has left the settings."""
    yield Sql(
        "DELETE FROM outbox WHERE due_at < unix_now() - ? AND url NOT IN ?", (overdue_sec, urls)
    )
