"""Dropping the unsent webhooks that tell of something erased, and that no erased task leads to.

A call's webhook has its whole record, as has a task's from the journal's first format. A hold's may
quote a call of an earlier turn. The outbox is small, and an index for these would seldom be read.
"""

from msgspec import Struct

from agent_reach.protocol import codec
from agent_reach.protocol.tasks import Hold
from agent_reach_router.journal import erased, outbox, values
from agent_reach_router.journal.journal import Journal
from agent_reach_router.journal.pages import within_page
from agent_reach_router.journal.script import Row, Script, Sql, SqlValues

_PAGE = 200
_CANDIDATES = "outbox WHERE message_id > ? AND (task_id IS NULL OR revision IS NOT NULL)"


class _Document(Struct):
    """A record of either kind, or the body of a message."""

    call_id: str | None = None
    task_id: str | None = None
    hold: Hold | None = None
    data: "_Document | None" = None


async def remove_copies(journal: Journal) -> None:
    after = ""
    while found := await journal.read(_next_copies(after)):
        message_ids, records, after = found
        if message_ids or records:
            await journal.write(_remove(message_ids, records), "outbox")


def _next_copies(after: str) -> Script[tuple[list[str], list[Row], str] | None]:
    sizes = yield Sql(
        f"SELECT length(body), message_id FROM {_CANDIDATES} ORDER BY message_id LIMIT {_PAGE}",
        (after,),
    )
    if not (page := [row[1] for row in within_page(sizes, _PAGE)]):
        return None
    rows = yield Sql(
        """SELECT message_id, body, task_id, revision, record FROM outbox
           LEFT JOIN outbox_records USING (task_id, revision) WHERE message_id IN ?""",
        [page],
    )
    message_ids, records = [], list[Row]()
    for message_id, body, task_id, revision, record in rows:
        if (yield from _has_copy(body)):
            message_ids.append(message_id)
        if record and (yield from _has_copy(record)):
            records.append((task_id, revision))
    return message_ids, records, page[-1]


def _has_copy(stored: bytes) -> Script[bool]:
    it = codec.from_json(values.outline(stored), _Document)
    hold = it.data.hold if it.data else it.hold
    quotes = hold.pending["may_repeat"] if hold and hold.kind == "possible_repeat" else ()
    call_ids = [each["call_id"] for each in quotes if each["params"] is not None]
    if it.data and it.data.call_id:
        call_ids.append(it.data.call_id)
    elif it.data and it.data.task_id:
        return not (yield from erased.is_intact(it.data.task_id))
    return bool((yield from erased.calls_among(call_ids)))


def _remove(message_ids: list[str], records: list[Row]) -> Script[None]:
    """A message whose kept record has gone is sent with the present one."""
    yield from outbox.settle(dict.fromkeys(message_ids))
    yield SqlValues("DELETE FROM outbox_records WHERE task_id = ? AND revision = ?", records)
