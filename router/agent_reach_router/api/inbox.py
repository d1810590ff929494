"""What waits for a person, most urgent first."""

from typing import get_args

from msgspec.structs import replace

from agent_reach.protocol import codec
from agent_reach.protocol.calls import DEAD_LETTERS
from agent_reach.protocol.errors import NotFound
from agent_reach.protocol.tasks import TaskRecord
from agent_reach_hosting.access import ANY_ROLE, Audience
from agent_reach_hosting.exchange import Exchange, Limit, Query
from agent_reach_hosting.grants import GRANT
from agent_reach_hosting.protocol.inbox import InboxItem, InboxPage, InboxQueue
from agent_reach_hosting.routes import Route
from agent_reach_hosting.settings import Settings
from agent_reach_router.api import call_listing
from agent_reach_router.api.paging import cursor_of, position_of
from agent_reach_router.gateway import approvals, claims
from agent_reach_router.journal import inbox, task_reads
from agent_reach_router.journal.journal import Journal
from agent_reach_router.journal.pages import PAGE_BYTES
from agent_reach_router.journal.script import Script
from agent_reach_router.operations import table as operations
from agent_reach_router.tasks import masking

_QUEUES: dict[str, InboxQueue] = {each: each for each in get_args(InboxQueue)}


class InboxQuery(Query):
    as_approver: bool = False  # leaves out the reader's own work, unless it is put to them
    limit: Limit = 50
    cursor: str | None = None


class InboxApi:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal

    def routes(self) -> list[Route]:
        readers: Audience = (*ANY_ROLE, "approver")
        return [Route("GET", "/v1/inbox/{queue}", readers, self.read, "What waits for a person")]

    async def read(self, exchange: Exchange, query: InboxQuery) -> InboxPage:
        if (queue := _QUEUES.get(name := exchange.path("queue"))) is None:
            raise NotFound("not_found", f"there is no queue {name!r}, only {', '.join(_QUEUES)}")
        return await self._journal.read(_page(queue, query, exchange))


def _page(queue: InboxQueue, query: InboxQuery, exchange: Exchange) -> Script[InboxPage]:
    reader, after = _reader(exchange, query), position_of(query.cursor)
    entries, total = yield from inbox.page(queue, reader, after, query.limit + 1)
    items, size = list[InboxItem](), 0
    for count, (position, task_id) in enumerate(entries, 1):
        if task_id:
            item = yield from _held_task(task_id, position.id, exchange.settings)
        else:
            item = yield from _call(position.id, exchange)
        items += [item] if item else []
        size += len(codec.to_json(item))
        if count < len(entries) and (count == query.limit or size >= PAGE_BYTES):
            return InboxPage(items, cursor_of(position), total)
    return InboxPage(items, None, total)


def _reader(exchange: Exchange, query: InboxQuery) -> inbox.Reader | None:
    identity, settings = exchange.identity, exchange.settings
    if "operator" in identity.roles:
        return None
    actions = approvals.actions_of(exchange.request[GRANT].approver_ids(settings), settings)
    return inbox.Reader(None if query.as_approver else identity.id, actions)


def _held_task(task_id: str, hold_id: str, settings: Settings) -> Script[InboxItem | None]:
    held = yield from operations.with_hold(hold_id)
    if not (hold := next((each.hold for each in held if each.task_id == task_id), None)):
        return None
    [(stored, mask)] = yield from task_reads.records([task_id])
    hold = replace(hold, task_id=task_id)
    record = replace(codec.from_json(stored, TaskRecord), hold=hold, holds=[hold])
    return InboxItem(task=masking.shown(record, masking.decode(mask), settings))


def _call(call_id: str, exchange: Exchange) -> Script[InboxItem | None]:
    call = yield from claims.load(call_id)
    if call is None or not (call.record.hold or call.record.state in DEAD_LETTERS):
        return None
    return InboxItem(call=call_listing.shown(exchange, call))
