"""A search of calls. An operator finds all, an approver what is put to them, others their own."""

from agent_reach.protocol.calls import CallRecord
from agent_reach.protocol.search import CallSearch
from agent_reach_hosting.exchange import Exchange
from agent_reach_hosting.grants import GRANT
from agent_reach_router.api.listings import Listing, each_of
from agent_reach_router.gateway import approvals, audit
from agent_reach_router.gateway.stored_call import StoredCall
from agent_reach_router.journal import call_reads, searchable
from agent_reach_router.journal.journal import Journal
from agent_reach_router.journal.pages import Position, Where, Window, in_states
from agent_reach_router.journal.records import CALLS

_COLUMNS = "identity_id", "target_id", "task_id"
_FACETS = "action", "root_task_id"


def shown(exchange: Exchange, call: StoredCall) -> CallRecord:
    identity, record = exchange.identity, audit.shown(call, exchange.settings)
    if "operator" in identity.roles:
        return record
    record = audit.without_notes(record)
    return record if record.identity_id == identity.id else approvals.for_approver(record)


def approver_ids(exchange: Exchange) -> list[str]:
    return exchange.request[GRANT].approver_ids(exchange.settings)


class CallListing(Listing[CallRecord]):
    table = CALLS

    def __init__(self, journal: Journal, exchange: Exchange, search: CallSearch) -> None:
        super().__init__(search)
        self._journal, self._exchange = journal, exchange
        identity, states = exchange.identity, each_of(search.state)
        given = {name: getattr(search, name) for name in _COLUMNS + _FACETS}
        self._equal = equal = {name: value for name, value in given.items() if value is not None}
        facets = [searchable.facet(name, equal[name]) for name in _FACETS if name in equal]
        self._where = self._filters(*facets)
        self._where += [
            [Where("calls", f"{name} = ?", [equal[name]])] for name in _COLUMNS if name in equal
        ]
        if states:
            self._where.append(in_states("calls", states, usual="delivered"))
        if "operator" not in identity.roles:
            own = Where("calls", "identity_id = ?", [identity.id])
            # An approver who makes calls too must ask for that state, to get others' holds.
            wants_holds = "awaiting_approval" in states or set(identity.roles) == {"approver"}
            ids = approver_ids(exchange) if wants_holds else []
            actions = approvals.actions_of(ids, exchange.settings)
            self._where.append([own, call_reads.held_for(actions)] if actions else [own])

    async def _read(
        self, window: Window, limit: int, *, whole: bool
    ) -> tuple[list[CallRecord], Position | None]:
        rows, last = await self._journal.read(call_reads.page(self._where, window, limit))
        return [shown(self._exchange, StoredCall.of(each)) for each in rows], last

    def id_of(self, record: CallRecord) -> str:
        return record.call_id

    def _passes(self, record: CallRecord) -> bool:
        is_equal = all(getattr(record, name) == value for name, value in self._equal.items())
        return is_equal and super()._passes(record)

    def _texts(self, record: CallRecord) -> list[str]:
        return searchable.call_texts(record)

    def _failure(self, record: CallRecord) -> searchable.Failure | None:
        return searchable.call_failure(record)
